//! The ranks' calls as one timeline, in the Trace Event Format that Perfetto opens.

use std::io::{self, Write};

use serde_json::{Value, json};
use tpu_dist_collectives::WorldRank;

use crate::state::recorder::Line;

/// A track holds spans that do not overlap. The device's come after the host's.
const DEVICE_TRACKS: usize = 10_000;

pub(super) struct Trace<W> {
    file: W,
    separator: &'static str,
}

impl<W: Write> Trace<W> {
    pub fn new(mut file: W, format: u32) -> io::Result<Self> {
        write!(file, "{{\"format\":{format},\"displayTimeUnit\":\"ms\",\"traceEvents\":[")?;
        Ok(Self { file, separator: "\n" })
    }

    fn event(&mut self, event: &Value) -> io::Result<()> {
        write!(self.file, "{}{event}", std::mem::replace(&mut self.separator, ",\n"))
    }

    /// A call that had not ended lasts until the record was saved.
    pub fn add_rank(&mut self, rank: WorldRank, mut lines: Vec<Line>, saved_us: u64) -> io::Result<()> {
        // Perfetto keeps the process 0 for the kernel.
        let pid = u64::from(rank.0) + 1;
        self.event(
            &json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("rank {rank}")}}),
        )?;
        self.event(
            &json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": rank}}),
        )?;
        lines.sort_by_key(|line| line.started_us);
        // When each track of the host, and of the device, is free again.
        let mut tracks: [Vec<u64>; 2] = Default::default();
        for line in &lines {
            let on_host = (line.started_us, line.ended_us.unwrap_or(saved_us));
            let spans = [Some(on_host), line.ready_us.zip(line.finished_us)];
            for (side, (from, until)) in
                spans.into_iter().enumerate().filter_map(|(side, span)| Some((side, span?)))
            {
                let (tracks, name) = (&mut tracks[side], ["host", "device"][side]);
                let track = tracks.iter().position(|&free| free <= from).unwrap_or(tracks.len());
                let tid = 1 + side * DEVICE_TRACKS + track;
                if track == tracks.len() {
                    tracks.push(0);
                    self.event(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))?;
                }
                tracks[track] = until.max(from);
                let args = json!({
                    "call": line.call, "group": line.group, "number": line.number, "site": line.site,
                    "route": line.route, "unfinished": line.ended_us.is_none(),
                });
                self.event(&json!({
                    "ph": "X", "name": line.call.split(' ').next(), "cat": name, "pid": pid, "tid": tid,
                    "ts": from, "dur": until.saturating_sub(from), "args": args,
                }))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        writeln!(self.file, "\n]}}")?;
        self.file.flush()
    }
}
