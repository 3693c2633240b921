//! The flight recorder: a ring of this rank's recent calls, and the file that it is saved as.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::{self, Display};
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use crate::call::{Checked, digest};
use crate::policy::pace::{History, Pace};
use crate::policy::sampling::Times;
use crate::state::clock::now_us;
use crate::state::identity::Identity;
use crate::state::stats::Timer;
use crate::state::{idle, supervisor};

/// The version of the saved form.
pub(crate) const FORMAT: u32 = 1;
/// How many calls are kept.
pub(crate) const CAPACITY: usize = 2048;
/// A call with more parts than this, as on a large group, is kept as text: it has a count for each of them.
const MAX_KEPT_PARTS: usize = 64;
/// The longest text of such a call, and of a group. Both may list something for each member.
const MAX_CALL_BYTES: usize = 1000;
const MAX_GROUP_BYTES: usize = 200;

/// Stands between a call and its source line, where ranks tell each other what they called.
pub(crate) const SITE_GAP: &str = "  ";

/// What was called.
#[derive(Clone)]
pub(crate) enum What {
    Collective(Arc<Checked>),
    /// A message, a compiled graph, or a collective of many parts.
    Other {
        text: Arc<str>,
        site: Arc<str>,
        digest: u128,
    },
}

impl What {
    pub fn digest(&self) -> u128 {
        match self {
            Self::Collective(checked) => checked.digest,
            Self::Other { digest, .. } => *digest,
        }
    }

    /// The same, in a size that does not grow with the group.
    fn compact(self) -> Self {
        let Self::Collective(checked) = &self else { return self };
        if checked.parts() <= MAX_KEPT_PARTS {
            return self;
        }
        let text = checked.text.get_or_init(|| clipped(checked, MAX_CALL_BYTES).into()).clone();
        Self::Other { text, site: checked.call.site.clone(), digest: checked.digest }
    }
}

/// The first `limit` bytes of `value`'s text, and "..." if there are more. The rest is never formatted.
pub(crate) fn clipped(value: &dyn Display, limit: usize) -> String {
    struct Clipped(String, usize);
    impl fmt::Write for Clipped {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let room = self.1 - self.0.len();
            if text.len() <= room {
                self.0.push_str(text);
                return Ok(());
            }
            let end = (0..=room).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
            self.0.push_str(&text[..end]);
            Err(fmt::Error)
        }
    }
    let mut text = Clipped(String::new(), limit);
    if fmt::write(&mut text, format_args!("{value}")).is_err() {
        text.0.push_str("...");
    }
    text.0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Route {
    Undecided,
    Host,
    Device,
}

#[derive(Clone)]
struct Entry {
    group: Arc<Identity>,
    number: Option<u64>,
    what: What,
    route: Route,
    started_us: u64,
    ended_us: Option<u64>,
    ready_us: Option<u64>,
    finished_us: Option<u64>,
}

/// One call, as it is saved.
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
    /// When the device came to it, if it was timed or staged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_us: Option<u64>,
    /// When the device finished it, if it was timed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_us: Option<u64>,
}

impl Line {
    /// The call and its source line.
    pub fn brief(&self) -> String {
        format!("{:.900}{SITE_GAP}{}", self.call, self.site)
    }

    /// The same, with its number and group.
    pub fn full(&self) -> String {
        let number = self.number.map(|number| format!("#{number} ")).unwrap_or_default();
        format!("{number}{:.900} on {}  {}", self.call, self.group, self.site)
    }
}

/// The first line of a saved record. Each further line is a [`Line`], newest first, so that a file that is cut
/// short loses only the oldest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub format: u32,
    /// The same in the records of all ranks of one world, and in no others. Under tpurun it begins with
    /// `TPU_DIST_ATTEMPT_ID`. Older records lack it.
    #[serde(default)]
    pub attempt: Option<String>,
    #[serde(default)]
    pub saved_us: u64,
    pub rank: WorldRank,
    pub world_size: u32,
    pub failure: Option<String>,
    /// The ranks that this rank's first failure names. tpurun follows them to the root cause.
    #[serde(default)]
    pub at_fault: Vec<WorldRank>,
    pub calls: usize,
    /// tpurun has left out older calls, and groups that another record of the host lists.
    #[serde(default, skip_serializing)]
    pub excerpt: bool,
    /// How much the rank has been waiting. Older records lack it.
    #[serde(default)]
    pub pace: Vec<History>,
    /// The members of each group that the calls name.
    pub groups: BTreeMap<String, Vec<WorldRank>>,
}

/// The most that is read of one file. A full ring is about 1 MiB.
pub(crate) const MAX_FILE_BYTES: u64 = 64 << 20;

/// Makes a folder that only this user can read, unless it exists.
pub(crate) fn make_folder(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Renames a record of another attempt or job to `rank-N.ATTEMPT.json`, so that it is not overwritten.
fn set_aside(path: &Path, attempt: &str) -> io::Result<()> {
    let Ok(file) = fs::File::open(path) else { return Ok(()) };
    let reader = io::BufReader::new(file.take(MAX_FILE_BYTES));
    let header = serde_json::Deserializer::from_reader(reader).into_iter::<Header>().next();
    let fits_a_name = |text: &str| text.len() <= 64 && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let name = match header.and_then(Result::ok).and_then(|header| header.attempt) {
        Some(theirs) if theirs == attempt => return Ok(()),
        Some(theirs) if fits_a_name(&theirs) => theirs,
        _ => format!("before-{}", now_us()),
    };
    fs::rename(path, path.with_extension(format!("{name}.json")))
}

impl Entry {
    fn line(&self) -> Line {
        self.line_in(self.group.to_string())
    }

    fn line_in(&self, group: String) -> Line {
        let (call, site) = match &self.what {
            What::Collective(checked) => (checked.to_string(), &checked.call.site),
            What::Other { text, site, .. } => (text.to_string(), site),
        };
        Line {
            group_id: format!("{:032x}", self.group.key),
            group,
            number: self.number,
            call,
            digest: format!("{:032x}", self.what.digest()),
            site: site.to_string(),
            route: self.route,
            started_us: self.started_us,
            ended_us: self.ended_us,
            ready_us: self.ready_us,
            finished_us: self.finished_us,
        }
    }
}

/// Finds an entry again, for as long as the ring holds it.
#[derive(Clone, Copy)]
pub(crate) struct Mark(usize);

impl Mark {
    /// For a step that is not recorded.
    pub const NONE: Self = Self(usize::MAX - 1);
}

#[derive(Default)]
struct Ring {
    entries: VecDeque<Entry>,
    dropped: usize,
    pace: Pace,
}

impl Ring {
    fn entry(&mut self, mark: Mark) -> Option<&mut Entry> {
        self.entries.get_mut(mark.0.checked_sub(self.dropped)?)
    }
}

#[derive(Default)]
pub(crate) struct Recorder {
    ring: Mutex<Ring>,
    saving: Mutex<()>,
    failure: Mutex<Option<String>>,
}

impl Recorder {
    pub fn start(&self, group: &Arc<Identity>, number: Option<u64>, what: What, route: Route) -> Mark {
        let what = what.compact();
        let (group, started_us, [ended_us, ready_us, finished_us]) = (group.clone(), now_us(), [None; 3]);
        let entry = Entry { group, number, what, route, started_us, ended_us, ready_us, finished_us };
        supervisor::note_call();
        let mut ring = self.ring.lock();
        ring.pace.handle_call(started_us, idle::total_us(started_us));
        ring.pace.handle_kind(entry.what.digest() as u64);
        if ring.entries.len() == CAPACITY {
            ring.entries.pop_front();
            ring.dropped += 1;
        }
        ring.entries.push_back(entry);
        Mark(ring.dropped + ring.entries.len() - 1)
    }

    pub fn end(&self, mark: Mark, route: Route) {
        supervisor::note_end();
        if let Some(entry) = self.ring.lock().entry(mark) {
            (entry.route, entry.ended_us) = (route, Some(now_us()));
        }
    }

    /// The same for a collective that has lasted until now, and not only until its launch.
    pub fn finish(&self, mark: Mark, route: Route) {
        supervisor::note_end();
        let (now_us, mut ring) = (now_us(), self.ring.lock());
        let Some(entry) = ring.entry(mark) else { return };
        (entry.route, entry.ended_us) = (route, Some(now_us));
        let from_us = entry.ready_us.unwrap_or(entry.started_us);
        Timer::Host.add(ring.pace.handle_wait(from_us, now_us));
    }

    /// Notes that a call's inputs have come off the device, for which it has been waiting since `from_us`.
    pub fn note_staged(&self, mark: Mark, from_us: u64) {
        let (now_us, mut ring) = (now_us(), self.ring.lock());
        let Some(entry) = ring.entry(mark) else { return };
        entry.ready_us = Some(now_us);
        // Until then it waited for its vote.
        let started_us = entry.started_us;
        Timer::Host.add(ring.pace.handle_wait(started_us, from_us));
        ring.pace.handle_compute(from_us, now_us);
        Timer::Staging.add(now_us.saturating_sub(from_us));
    }

    /// Notes the times of a launch, and gives what of them no earlier one had covered.
    pub fn note_timed(&self, mark: Mark, [called_us, ready_us, finished_us]: [u64; 3]) -> Times {
        let mut ring = self.ring.lock();
        if let Some(entry) = ring.entry(mark) {
            (entry.ready_us, entry.finished_us) = (Some(ready_us), Some(finished_us));
        }
        let computed_us = ring.pace.handle_compute(called_us, ready_us);
        let waited_us = ring.pace.handle_wait(ready_us, finished_us);
        Timer::Device.add(waited_us);
        Times { computed_us, waited_us }
    }

    pub fn note_untimed(&self, times: Times, called_us: u64) {
        Timer::Device.add(self.ring.lock().pace.handle_assumed(times, called_us));
    }

    /// Notes a wait for a message that began at `from_us`. `distance` is from this rank to the other end.
    pub fn note_message_wait(&self, from_us: u64, distance: i64) {
        let mut ring = self.ring.lock();
        ring.pace.handle_kind(digest(distance) as u64);
        Timer::Messages.add(ring.pace.handle_wait(from_us, now_us()));
    }

    /// The failure for a record: this one, or else the last. A record that tpurun asks for must not erase it.
    pub fn keep_failure(&self, failure: Option<String>) -> Option<String> {
        let mut kept = self.failure.lock();
        *kept = failure.or(kept.take());
        kept.clone()
    }

    pub fn pace(&self) -> Vec<History> {
        self.ring.lock().pace.histories()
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

    /// The oldest collective that has not ended, or else the newest such message, among the communicators whose keys
    /// pass `test`. It comes with that key.
    pub fn oldest_open(&self, test: impl Fn(u128) -> bool + Copy) -> Option<(u128, Line)> {
        let ring = self.ring.lock();
        let mut open =
            ring.entries.iter().filter(move |entry| entry.ended_us.is_none() && test(entry.group.key));
        let entry = open.clone().find(|entry| entry.number.is_some()).or_else(|| open.next_back())?;
        Some((entry.group.key, entry.line()))
    }

    pub fn last(&self) -> Option<Line> {
        self.ring.lock().entries.back().map(Entry::line)
    }

    /// Writes `rank-N.json` in `folder`, whole or not at all.
    pub fn save(
        &self,
        folder: &Path,
        attempt: &str,
        rank: WorldRank,
        world_size: u32,
        failure: Option<String>,
        at_fault: Vec<WorldRank>,
    ) -> io::Result<PathBuf> {
        let _saving = self.saving.lock();
        let entries = self.ring.lock().entries.clone();
        let (mut lines, mut names, mut groups) = (Vec::new(), HashMap::new(), BTreeMap::new());
        for entry in entries.iter().rev() {
            let name = names.entry(entry.group.key).or_insert_with(|| clipped(&entry.group, MAX_GROUP_BYTES));
            let line = entry.line_in(name.clone());
            groups.entry(line.group_id.clone()).or_insert_with(|| entry.group.members.to_vec());
            lines.push(line);
        }

        let calls = lines.len();
        let header = Header {
            format: FORMAT,
            attempt: Some(attempt.to_owned()),
            saved_us: now_us(),
            rank,
            world_size,
            failure,
            at_fault,
            calls,
            excerpt: false,
            pace: self.pace(),
            groups,
        };
        let mut text = serde_json::to_vec(&header)?;
        for line in &lines {
            text.push(b'\n');
            serde_json::to_writer(&mut text, line)?;
        }
        make_folder(folder)?;
        let (draft, path) =
            (folder.join(format!(".rank-{rank}.draft")), folder.join(format!("rank-{rank}.json")));
        let written = fs::File::create(&draft)
            .and_then(|mut file| file.write_all(&text))
            .and_then(|()| set_aside(&path, attempt))
            .and_then(|()| fs::rename(&draft, &path));
        written.inspect_err(|_| _ = fs::remove_file(&draft)).map(|()| path)
    }
}

#[cfg(test)]
mod tests {
    use tpu_dist_collectives::{DType, GroupRank};

    use super::*;
    use crate::call::{Call, Item, Kind, Tensors};
    use crate::state::identity::Shared;

    #[test]
    fn neither_the_ring_nor_a_line_grows_with_the_group() {
        const SIZE: usize = 8192;
        let members = (0..SIZE as u32).map(|index| WorldRank(2 * index)).collect();
        let shared = Arc::new(Shared::new([1, 2], "dp"));
        let group = Arc::new(Identity { key: 1, name: "dp".into(), members, shared });
        let split = || Tensors::Split(vec![SIZE], vec![1; SIZE]);
        let cases = [
            (Kind::AllGather, Tensors::One(vec![3]), Tensors::One(vec![3 * SIZE]), "all_gather f32[3]"),
            (Kind::AllToAll, split(), split(), "all_to_all f32[8192] split [1, 1,"),
        ];
        let recorder = Recorder::default();
        for (number, (kind, input, output, text)) in (1..).zip(cases) {
            let call = Call::new(kind, vec![Item { dtype: DType::F32, input, output }]);
            let checked = Arc::new(Checked::new(call, GroupRank(0), SIZE, false).unwrap());
            recorder.start(&group, Some(number), What::Collective(checked.clone()), Route::Host);
            assert_eq!(Arc::strong_count(&checked), 1);
            let line = recorder.find(1, number).unwrap();
            assert!(line.call.starts_with(text), "{}", line.call);
            assert_eq!((line.digest, &*line.site), (format!("{:032x}", checked.digest), &*checked.call.site));
        }
        let folder = tempfile::tempdir().unwrap();
        let path =
            recorder.save(folder.path(), "test", WorldRank(0), 2 * SIZE as u32, None, Vec::new()).unwrap();
        let saved = fs::read_to_string(path).unwrap();
        assert_eq!(saved.lines().skip(1).filter(|line| line.len() < 1600).count(), 2);
    }

    #[test]
    fn text_is_clipped_between_characters() {
        assert_eq!([clipped(&"aéé", 4), clipped(&"aéé", 5)], ["aé...", "aéé"]);
    }
}
