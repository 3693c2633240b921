//! Ranks as threads, on one host and on several, against plain arithmetic.

mod links;

use std::sync::mpsc;
use std::time::Duration;

use tpu_dist_collectives::{DType, ReduceOp, WorldRank};
use tpu_dist_fabric::*;

/// Each rank's slice. Ranks of different slices talk over TCP.
const LAYOUTS: [&[u32]; 7] = [
    &[0],
    &[0, 0],
    &[0, 0, 0, 0, 0],
    &[0, 1],
    &[0, 1, 0, 1],
    &[0, 0, 0, 1, 2, 2],
    &[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 2],
];
/// Around the one-step limit, a slot, and the scratch memory.
const COUNTS: [usize; 6] = [0, 1, 37, 9_000, 65_537, 300_001];

fn patient(stall: &Stall) -> bool {
    stall.waited < Duration::from_secs(60)
}

/// Links and messages are encrypted, as between machines. The Python tests have plain ones.
fn job<T: Send>(
    store: &MemoryStore,
    layout: &[u32],
    body: impl Fn(usize, Endpoint, Channel) -> T + Sync,
) -> Vec<T> {
    let members: Vec<WorldRank> = (0..layout.len() as u32).map(WorldRank).collect();
    let finished = std::sync::Barrier::new(layout.len());
    let rank = |rank: WorldRank| {
        let join = Join {
            slice: layout[rank.index()],
            encryption: Encryption::AllTcp,
            ..Join::new(rank, layout.len() as u32)
        };
        let endpoint = Endpoint::join(&mut store.clone(), join, &mut patient).unwrap();
        let channel = endpoint.channel("world", &members).unwrap();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            body(rank.index(), endpoint.clone(), channel)
        }));
        finished.wait();
        result.unwrap()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = members.iter().map(|&r| scope.spawn(move || rank(r))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn run<T>(
    channel: &mut Channel,
    digest: u128,
    body: impl FnOnce(&mut Session) -> Result<T, Error>,
) -> Result<T, Error> {
    body(&mut channel.begin(Call { digest, describe: &|| format!("call {digest}"), watch: &mut patient })?)
}

fn value(rank: usize, index: usize) -> i32 {
    (index as i32).wrapping_mul(7919) % 1000 - 500 + 13 * (rank * rank) as i32
}

fn bytes(values: impl Iterator<Item = i32>) -> Vec<u8> {
    values.flat_map(i32::to_le_bytes).collect()
}

#[test]
fn every_collective_matches_plain_arithmetic() {
    for layout in LAYOUTS {
        let size = layout.len();
        job(&MemoryStore::default(), layout, |me, _, mut channel| {
            for count in COUNTS {
                let total = |index| (0..size).map(|rank| value(rank, index)).sum::<i32>();
                for (op, divisor) in [(ReduceOp::Sum, 1), (ReduceOp::Avg, size as i32)] {
                    let reduction = Reduction::new(DType::I32, op).unwrap();
                    let mut data = bytes((0..count).map(|index| value(me, index)));
                    let region = Region::from(&mut data[..]);
                    run(&mut channel, 1, |s| s.all_reduce(region, region, reduction)).unwrap();
                    assert!(
                        data == bytes((0..count).map(|index| total(index) / divisor)),
                        "{layout:?} {count} {op}"
                    );
                }

                // Member i's part is a prefix whose length depends on i.
                let len = |rank: usize| count * (rank % 3) / 2;
                let mut parts: Vec<Vec<u8>> =
                    (0..size).map(|to| bytes((0..len(to)).map(|index| value(me, index + to)))).collect();
                let inputs: Vec<Region> = parts.iter_mut().map(|part| Region::from(&mut part[..])).collect();
                let mut own = vec![0; 4 * len(me)];
                let output = Region::from(&mut own[..]);
                run(&mut channel, 2, |s| {
                    s.reduce_scatter(&inputs, output, Reduction::new(DType::I32, ReduceOp::Sum)?)
                })
                .unwrap();
                assert!(
                    output.to_vec() == bytes((0..len(me)).map(|index| total(index + me))),
                    "{layout:?} {count}"
                );

                let mut swapped = vec![0; 4 * len(me) * size];
                let outputs: Vec<Region> =
                    Region::from(&mut swapped[..]).split(vec![4 * len(me); size]).collect();
                run(&mut channel, 3, |s| s.all_to_all(&inputs, &outputs, 4 * count)).unwrap();
                assert!(
                    swapped
                        == bytes(
                            (0..size).flat_map(|from| (0..len(me)).map(move |index| value(from, index + me)))
                        )
                );

                run(&mut channel, 4, |s| s.all_gather(output, &inputs)).unwrap();
                assert!(
                    parts.concat()
                        == bytes(
                            (0..size).flat_map(|from| (0..len(from)).map(move |index| total(index + from)))
                        )
                );
            }
        });
    }
}

#[test]
fn scaled_sums_use_each_ranks_factor_and_do_not_overflow() {
    for layout in LAYOUTS {
        let size = layout.len();
        job(&MemoryStore::default(), layout, |me, _, mut channel| {
            let mut reduce = |x: f32, reduction: Reduction| {
                let mut data = x.to_le_bytes();
                let region = Region::from(&mut data[..]);
                run(&mut channel, 1, |s| s.all_reduce(region, region, reduction)).unwrap();
                f32::from_le_bytes(data)
            };
            let premul =
                Reduction::new(DType::F32, ReduceOp::PremulSum).unwrap().with_factor(me as f64 + 0.5);
            assert_eq!(
                reduce(me as f32 + 1.0, premul),
                (0..size).map(|r| (r as f32 + 1.0) * (r as f32 + 0.5)).sum::<f32>()
            );
            assert_eq!(
                reduce(2f32.powi(127), Reduction::new(DType::F32, ReduceOp::Avg).unwrap()),
                2f32.powi(127)
            );
        });
    }
}

#[test]
fn a_mismatch_reaches_every_rank_before_any_output_is_written() {
    for layout in &LAYOUTS[1..] {
        job(&MemoryStore::default(), layout, |me, _, mut channel| {
            let mut data = vec![me as u8; if me == 1 { 8 } else { 1 << 20 }];
            let (region, sum) =
                (Region::from(&mut data[..]), Reduction::new(DType::U8, ReduceOp::Sum).unwrap());
            let Err(Error::Mismatch(calls)) =
                run(&mut channel, if me == 1 { 8 } else { 7 }, |s| s.all_reduce(region, region, sum))
            else {
                panic!("no mismatch")
            };
            assert_eq!((calls.len(), &calls[0][..], &calls[1][..]), (layout.len(), "call 7", "call 8"));
            assert!(data.iter().all(|&byte| byte == me as u8));
        });
    }
}

#[test]
fn a_stall_names_the_absent_rank() {
    job(&MemoryStore::default(), &[0, 0, 0], |me, _, mut channel| {
        if me != 1 {
            return;
        }
        let mut missing = Vec::new();
        let mut watch = |stall: &Stall| {
            missing = stall.missing.to_vec();
            missing.len() < 2
        };
        let outcome = channel
            .begin(Call { digest: 1, describe: &String::new, watch: &mut watch })
            .and_then(|mut s| s.gather_bytes(vec![]));
        assert!(matches!(outcome, Err(Error::Stopped)));
        assert_eq!(missing, [WorldRank(0), WorldRank(2)]);
    });
}

#[test]
fn a_second_attempt_ignores_the_keys_of_the_first() {
    let store = MemoryStore::default();
    let attempt = || {
        job(&store, &[0, 1, 1], |me, endpoint, mut channel| {
            (endpoint.secret("test"), run(&mut channel, 1, |s| s.gather_bytes(vec![me as u8])).unwrap())
        })
    };
    let (first, second) = (attempt(), attempt());
    assert!(second.iter().all(|rank| *rank == (second[0].0, vec![0, 1, 2])));
    assert_ne!(first[0].0, second[0].0);
}

#[test]
fn a_rank_does_not_listen_on_every_interface() {
    for address in ["0.0.0.0", "::"] {
        let join = Join { address: address.parse().unwrap(), ..Join::new(WorldRank(0), 1) };
        let error = Endpoint::join(&mut MemoryStore::default(), join, &mut patient).map(drop).unwrap_err();
        assert!(error.to_string().contains("set TPU_DIST_ADDR to one of this host's"), "{error}");
    }
}

#[test]
fn messages_match_by_tag_even_when_both_sides_send_first() {
    for layout in [[0, 0], [0, 1]] {
        job(&MemoryStore::default(), &layout, |me, endpoint, _| {
            let (peer, (done, receipts)) = (WorldRank(1 - me as u32), mpsc::channel());
            let notify = || {
                let done = done.clone();
                Box::new(move |receipt: Receipt| done.send(receipt.unwrap().0).unwrap())
            };
            let envelope =
                |tag: usize| Envelope { group: 9, tag: tag as i64, dtype: DType::I32, len: 4 << 20 };
            let letter = |from: usize, tag: usize| bytes((0..1 << 20).map(|index| value(from, index + tag)));
            for tag in [0, 1] {
                let data = letter(me, tag);
                // SAFETY: `data` lives until the receipt comes.
                unsafe { endpoint.start_send(peer, envelope(tag), data.as_ptr(), notify()) };
                let _blocked = endpoint.wait_to_send(peer);
                receipts.recv_timeout(Duration::from_secs(60)).unwrap();
            }
            for (tag, from) in [(1, Some(peer)), (0, None)] {
                let mut data = vec![0; 4 << 20];
                let (place, take) = (Some(data.as_mut_ptr()), Box::new(|_| panic!("no transfer was sent")));
                // SAFETY: as above.
                unsafe { endpoint.start_receive_or_parcel(from, envelope(tag), place, take, notify()) };
                let _blocked = endpoint.wait_to_receive(from);
                assert_eq!(receipts.recv_timeout(Duration::from_secs(60)).unwrap(), peer);
                assert!(data == letter(peer.index(), tag));
            }
        });
    }
}

/// Makes `process_vm_readv` fail on this thread, as a container's filter does.
fn forbid_reading_peers() {
    let rule = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        rule(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_process_vm_readv as u32),
        rule(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        rule(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn large_parts_still_move_when_one_rank_may_not_read_its_peers() {
    let part = |rank| bytes((0..100_000).map(|index| value(rank, index)));
    job(&MemoryStore::default(), &[0, 0, 0], |me, _, mut channel| {
        for round in 0..3 {
            if (me, round) == (1, 1) {
                forbid_reading_peers();
            }
            let all = run(&mut channel, 1, |s| s.gather_bytes(part(me))).unwrap();
            assert!(all == (0..3).flat_map(part).collect::<Vec<_>>(), "round {round}");
        }
    });
}
