//! Every rank of a failed collective has the same error, with the same table of ranks. A console shows that table once.
//!
//! Only two kinds of line begin such an error: the notice that `tpu_dist` writes itself, and the last line of the
//! traceback of an exception that nothing caught. So whatever a program prints is left alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use parking_lot::Mutex;

/// The most that is remembered. Beyond it, tables are repeated.
const MAX_SHOWN_BYTES: usize = 4 << 20;
/// More than any table has.
const MAX_HELD_ROWS: usize = 256;

/// What this attempt's workers have put on the console.
static SHOWN: Mutex<Shown> = Mutex::new(Shown::NOTHING);

struct Shown {
    /// Each error's first line, with its rows.
    errors: BTreeMap<String, BTreeSet<String>>,
    bytes: usize,
}

impl Shown {
    const NOTHING: Self = Self { errors: BTreeMap::new(), bytes: 0 };

    fn add(&mut self, head: &str, rows: &[String]) {
        if self.bytes < MAX_SHOWN_BYTES {
            self.bytes += head.len() + rows.iter().map(String::len).sum::<usize>();
            self.errors.entry(head.into()).or_default().extend(rows.iter().cloned());
        }
    }
}

fn has_all(table: &BTreeSet<String>, rows: &[String]) -> bool {
    rows.iter().all(|row| table.contains(row))
}

/// A new attempt shows its errors anew.
pub fn forget_tables() {
    *SHOWN.lock() = Shown::NOTHING;
}

/// The error's own words, if `line` begins one. Only an uncaught exception has torch's label.
fn head(line: &str, has_torch_label: bool) -> Option<&str> {
    let after_class = |text| str::split_once(text, "Error: ").filter(|(class, _)| !class.contains(' '));
    match line.strip_prefix("tpu_dist: ") {
        Some(notice) => Some(after_class(notice).map_or(notice, |(_, words)| words)),
        None => Some(after_class(line.strip_prefix("tpu_dist.").filter(|_| has_torch_label)?)?.1),
    }
}

/// How far `line` is indented, if it is a table's row.
fn row_indent(line: &[u8]) -> Option<usize> {
    let text = line.trim_ascii_start();
    let is_row = text.starts_with(b"rank ")
        || text.starts_with(b"ranks ")
        || text.starts_with(b"and ") && text.ends_with(b" more");
    Some(line.len() - text.len()).filter(|&indent| is_row && indent > 0)
}

/// Follows one worker's stderr. The first worker with an error shows its rows as they come. Another's are held until
/// its table ends, and are then dropped unless one of them is new.
#[derive(Default)]
pub struct Tables {
    /// The error whose rows may come next.
    head: Option<String>,
    is_first: bool,
    rows: Vec<String>,
    /// The same rows, as they would be shown.
    lines: Vec<Vec<u8>>,
}

impl Tables {
    /// Whether `bare`, a line without torch's label, goes on with a table.
    pub fn is_next_row(&self, bare: &[u8]) -> bool {
        self.head.is_some() && self.rows.len() < MAX_HELD_ROWS && row_indent(bare).is_some()
    }

    /// Takes the next row, and says whether it is held back.
    pub fn hold(&mut self, bare: &[u8], line: &[u8]) -> bool {
        let row = String::from_utf8_lossy(bare.trim_ascii_start()).into_owned();
        match &self.head {
            Some(head) if self.is_first => SHOWN.lock().add(head, &[row]),
            _ => {
                self.rows.push(row);
                self.lines.push(line.into());
            }
        }
        !self.is_first
    }

    /// The held lines that must be shown after all.
    pub fn release(&mut self) -> Vec<Vec<u8>> {
        let (rows, lines) = (std::mem::take(&mut self.rows), std::mem::take(&mut self.lines));
        let Some(head) = self.head.as_ref().filter(|_| !rows.is_empty()) else { return lines };
        let mut shown = SHOWN.lock();
        if shown.errors.get(head).is_some_and(|table| has_all(table, &rows)) {
            return Vec::new();
        }
        shown.add(head, &rows);
        lines
    }

    /// Takes any other line, after [`Self::release`].
    pub fn note(&mut self, bare: &[u8], has_torch_label: bool) {
        let text = bare.starts_with(b"tpu_dist").then(|| String::from_utf8_lossy(bare));
        self.head = text.and_then(|text| head(&text, has_torch_label).map(str::to_owned));
        if let Some(head) = &self.head {
            let mut shown = SHOWN.lock();
            self.is_first = !shown.errors.contains_key(head);
            shown.add(head, &[]);
        }
    }
}

/// tpurun's own `text`, less the tables that the console has shown. Those that stay count as shown from now on.
pub fn without_shown_tables(text: &str) -> String {
    let (lines, mut shown, mut kept) = (Vec::from_iter(text.lines()), SHOWN.lock(), String::new());
    for run in lines.chunk_by(|a, b| row_indent(a.as_bytes()) == row_indent(b.as_bytes())) {
        if row_indent(run[0].as_bytes()).is_some() {
            let rows: Vec<String> = run.iter().map(|row| row.trim_ascii_start().into()).collect();
            if shown.errors.values().any(|table| has_all(table, &rows)) {
                kept += " (see above)";
                continue;
            }
            shown.add("", &rows);
        }
        run.iter().for_each(|line| _ = write!(kept, "\n{line}"));
    }
    kept.trim_start_matches('\n').into()
}
