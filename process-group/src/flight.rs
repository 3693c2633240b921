//! The flight recorder: a ring of this rank's recent calls, and the file that it is saved as.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use crate::call::Checked;
use crate::group::Identity;

/// The version of the saved form.
pub(crate) const FORMAT: u32 = 1;
/// How many calls are kept.
pub(crate) const CAPACITY: usize = 2048;

/// What was called.
#[derive(Clone)]
pub(crate) enum What {
    Collective(Arc<Checked>),
    /// A message or a compiled graph.
    Other {
        text: Arc<str>,
        site: Arc<str>,
        digest: u128,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Route {
    Undecided,
    Host,
    Device,
}

struct Entry {
    group: Arc<Identity>,
    number: Option<u64>,
    what: What,
    route: Route,
    started_us: u64,
    ended_us: Option<u64>,
}

/// One call, as it is saved and as it is told to other ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Line {
    /// The same on all members.
    pub group_id: String,
    /// The group as messages name it.
    pub group: String,
    /// Among the group's collectives, from 1. A send or a receive has none.
    pub number: Option<u64>,
    pub call: String,
    /// Equal where calls agree.
    pub digest: String,
    pub site: String,
    pub route: Route,
    /// Since the Unix epoch, by this host's clock.
    pub started_us: u64,
    /// When it finished on the host route, or was launched on the device route.
    pub ended_us: Option<u64>,
}

/// The first line of a saved record. Each further line is a [`Line`], newest first, so that a file that is cut
/// short loses only the oldest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub format: u32,
    pub rank: WorldRank,
    pub world_size: u32,
    pub failure: Option<String>,
    pub calls: usize,
    /// The members of each group that the calls name.
    pub groups: std::collections::BTreeMap<String, Vec<WorldRank>>,
}

fn now_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
}

/// Makes a folder that only this user can read, unless it exists.
pub(crate) fn make_folder(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

impl Entry {
    fn line(&self) -> Line {
        let (call, site, digest) = match &self.what {
            What::Collective(checked) => (checked.to_string(), &checked.call.site, checked.digest),
            What::Other { text, site, digest } => (text.to_string(), site, *digest),
        };
        Line {
            group_id: format!("{:032x}", self.group.key),
            group: self.group.to_string(),
            number: self.number,
            call,
            digest: format!("{digest:032x}"),
            site: site.to_string(),
            route: self.route,
            started_us: self.started_us,
            ended_us: self.ended_us,
        }
    }
}

/// Finds an entry again, for as long as the ring holds it.
#[derive(Clone, Copy)]
pub(crate) struct Mark(usize);

#[derive(Default)]
struct Ring {
    entries: VecDeque<Entry>,
    dropped: usize,
}

#[derive(Default)]
pub(crate) struct Recorder {
    ring: Mutex<Ring>,
    saving: Mutex<()>,
}

impl Recorder {
    pub fn start(&self, group: &Arc<Identity>, number: Option<u64>, what: What, route: Route) -> Mark {
        let entry = Entry { group: group.clone(), number, what, route, started_us: now_us(), ended_us: None };
        let mut ring = self.ring.lock();
        if ring.entries.len() == CAPACITY {
            ring.entries.pop_front();
            ring.dropped += 1;
        }
        ring.entries.push_back(entry);
        Mark(ring.dropped + ring.entries.len() - 1)
    }

    pub fn end(&self, mark: Mark, route: Route) {
        let mut ring = self.ring.lock();
        if let Some(entry) = mark.0.checked_sub(ring.dropped).and_then(|index| ring.entries.get_mut(index)) {
            (entry.route, entry.ended_us) = (route, Some(now_us()));
        }
    }

    /// Takes back the newest entry, if it is this one.
    pub fn withdraw(&self, mark: Mark) {
        let mut ring = self.ring.lock();
        if mark.0 + 1 == ring.dropped + ring.entries.len() {
            ring.entries.pop_back();
        }
    }

    /// The call of this number on the group with this key.
    pub fn find(&self, group: u128, number: u64) -> Option<Line> {
        self.ring
            .lock()
            .entries
            .iter()
            .rfind(|entry| entry.group.key == group && entry.number == Some(number))
            .map(Entry::line)
    }

    pub fn last(&self) -> Option<Line> {
        self.ring.lock().entries.back().map(Entry::line)
    }

    /// Writes `rank-N.json` in `folder`, whole or not at all.
    pub fn save(
        &self,
        folder: &Path,
        rank: WorldRank,
        world_size: u32,
        failure: Option<String>,
    ) -> io::Result<PathBuf> {
        let _saving = self.saving.lock();
        let ring = self.ring.lock();
        let lines: Vec<Line> = ring.entries.iter().rev().map(Entry::line).collect();
        let mut groups = std::collections::BTreeMap::new();
        for (entry, line) in ring.entries.iter().rev().zip(&lines) {
            groups.entry(line.group_id.clone()).or_insert_with(|| entry.group.members.to_vec());
        }
        drop(ring);

        let mut text = serde_json::to_vec(&Header {
            format: FORMAT,
            rank,
            world_size,
            failure,
            calls: lines.len(),
            groups,
        })?;
        for line in &lines {
            text.push(b'\n');
            serde_json::to_writer(&mut text, line)?;
        }
        make_folder(folder)?;
        let (draft, path) =
            (folder.join(format!(".rank-{rank}.draft")), folder.join(format!("rank-{rank}.json")));
        let written = fs::File::create(&draft)
            .and_then(|mut file| file.write_all(&text))
            .and_then(|()| fs::rename(&draft, &path));
        written.inspect_err(|_| _ = fs::remove_file(&draft)).map(|()| path)
    }
}
