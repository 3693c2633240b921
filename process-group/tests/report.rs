//! What `report` costs on the records of a large job: the memory that it holds, and the bytes that it reads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use serde_json::json;

/// A full ring.
const FULL: u64 = 2048;
const MIB: usize = 1 << 20;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    static HELD: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(HELD.get()));
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn bytes_read() -> usize {
    let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap()
}

/// Each of a mesh's dimensions as its length and stride. A dimension of all ranks is the world's group.
type Mesh = [(u32, u32)];

/// Writes the records of ranks that call each dimension in turn, and gives their size. The last rank comes late to
/// every call, and rank 5 differs in its oldest.
fn write_records(folder: &Path, ranks: u32, mesh: &Mesh, calls: u64) -> usize {
    let write = |rank: u32| {
        let first = |&(length, stride): &(u32, u32)| rank - rank / stride % length * stride;
        let id = |axis: usize| format!("{axis:016x}{:016x}", first(&mesh[axis]));
        let members =
            |axis: usize| (0..mesh[axis].0).map(move |index| first(&mesh[axis]) + index * mesh[axis].1);
        let groups: serde_json::Map<_, _> =
            (0..mesh.len()).map(|axis| (id(axis), members(axis).collect())).collect();
        let ids: Vec<_> = (0..mesh.len()).map(id).collect();
        let path = folder.join(format!("rank-{rank}.json"));
        let mut file = BufWriter::new(File::create(&path).unwrap());
        let header = json!({"format": 1, "rank": rank, "world_size": ranks, "failure": null, "calls": calls, "groups": groups});
        write!(file, "{header}").unwrap();
        for call in (0..calls).rev() {
            let (axis, number) = (call as usize % mesh.len(), 1 + call / mesh.len() as u64);
            let (id, rows) = (&ids[axis], if (rank, call) == (5, 0) { 1023 } else { 1024 });
            let at = 1_800_000_000_000_000 + 1000 * call + if rank == ranks - 1 { 500 } else { 0 };
            write!(
                file,
                "\n{{\"group_id\":\"{id}\",\"group\":\"group \\\"axis {axis}\\\"\",\"number\":{number},\
                 \"call\":\"all_reduce sum bf16[{rows}, 512]\",\"digest\":\"{rows:032x}\",\"site\":\"train.py:88\",\
                 \"route\":\"device\",\"started_us\":{at},\"ended_us\":{at}}}"
            )
            .unwrap();
        }
        file.flush().unwrap();
        path.metadata().unwrap().len() as usize
    };
    (0..ranks).map(write).sum()
}

/// Checks the report and how much is read for it, and gives the most memory that it held.
fn peak_bytes(ranks: u32, mesh: &Mesh, calls: u64) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let size = write_records(folder.path(), ranks, mesh, calls);
    let (read_before, start) = (bytes_read(), Instant::now());
    PEAK.set(HELD.get());
    let report = tpu_dist_process_group::report(folder.path(), None).unwrap().text;
    let (peak, read) = ((PEAK.get() - HELD.get()) as usize, bytes_read() - read_before);
    println!("{ranks} ranks, {size} bytes: read {read}, held {peak}, took {:?}", start.elapsed());

    let late = format!("Slowest: rank {} came last to {calls} of", ranks - 1);
    let delay = format!("held the others up for {:.3} s", calls as f64 * 0.0005);
    for words in ["diverged at call #1 on group \"axis 0\"", "all_reduce sum bf16[1023, 512]", &late, &delay]
    {
        assert!(report.contains(words), "no {words:?} in {report}");
    }
    assert!(report.matches("diverged").count() == 1 && !report.contains("never made"), "{report}");
    // Every first line is read twice, and so are the records of the group that diverged.
    assert!(read <= 2 * size + size / 4);
    peak
}

#[test]
fn full_records_are_not_held_in_memory() {
    // 150 MB of records. The pairs are of ranks far apart, as across two slices.
    assert!(peak_bytes(256, &[(8, 1), (16, 8), (2, 128), (256, 1)], FULL) < 6 * MIB);
}

#[test]
fn many_ranks_and_groups_cost_little_each() {
    assert!(peak_bytes(8192, &[(8, 1), (32, 8), (16, 256), (2, 4096)], 16) < 6 * MIB);
}

#[test]
#[ignore = "a measurement, which writes 5 GB"]
fn full_records_of_8192_ranks() {
    assert!(peak_bytes(8192, &[(8, 1), (512, 8), (2, 4096), (8192, 1)], FULL) < 16 * MIB);
}
