//! Times rounds over QUIC on loopback and on the simulated network, and prints a Markdown table.

#[path = "../tests/control_plane/job.rs"]
mod job;
#[path = "../tests/control_plane/offers.rs"]
mod offers;
#[allow(dead_code, reason = "only the tests inject faults")]
#[path = "../tests/control_plane/sim.rs"]
mod sim;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::proto::Tree;
use tpu_dist_control_plane::{ControlPlane, MAX_UNCONFIRMED, Offer, Proposal, Verdict};

use crate::job::WAIT;
use crate::offers::{group_call, offer};
use crate::sim::Sim;

fn main() {
    println!("| Case | Ranks | Most peers | Result |\n|---|---:|---:|---|");
    quic_rounds(&layout(2, 2), 20_000);
    posts(&layout(2, 2));
    quic_rounds(&layout(256, 8), 100);
    for per_host in [4, 64] {
        simulated_round(&layout(16_384, per_host), per_host);
    }
}

fn layout(world: u32, per_host: u32) -> Vec<u32> {
    (0..world).map(|rank| rank / per_host).collect()
}

fn print_row(case: &str, hosts: &[u32], result: String) {
    let tree = Tree::new(hosts);
    let peers = (0..tree.world()).map(|rank| tree.neighbours(WorldRank(rank)).count()).max().unwrap();
    println!("| {case} | {} | {peers} | {result} |", hosts.len());
}

/// Runs `work` on a thread for each rank, with an offer on the world, and returns rank 0's result.
fn on_every_rank<T: Send>(hosts: &[u32], work: impl Fn(&ControlPlane, &Offer) -> T + Sync) -> T {
    let job = job::start(hosts, Arc::new(()));
    let (work, offer) = (&work, &offer(1, [group_call(0..hosts.len() as u32, 0)]));
    thread::scope(|scope| {
        let spawn = |rank| scope.spawn(move || work(rank, offer));
        let threads: Vec<_> = job.iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>().remove(0)
    })
}

fn quic_rounds(hosts: &[u32], rounds: usize) {
    let mut times = on_every_rank(hosts, |plane, offer| {
        let round = |_| {
            let started = Instant::now();
            let verdict = plane.propose(offer.clone(), Proposal::Graph).wait(WAIT);
            assert!(matches!(verdict, Some(Ok(Verdict::Launch { .. }))));
            started.elapsed()
        };
        (0..rounds).map(round).collect::<Vec<_>>().split_off(rounds / 10)
    });
    times.sort();
    let (median, p99) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    print_row("Round over QUIC", hosts, format!("median {median:.1?}, p99 {p99:.1?}"));
}

fn posts(hosts: &[u32]) {
    const BURST: u32 = 1024;
    let result = on_every_rank(hosts, |plane, offer| {
        let started = Instant::now();
        let burst = |_| {
            let offers = vec![offer.clone(); BURST as usize];
            let started = Instant::now();
            offers.into_iter().for_each(|offer| assert!(plane.post(offer).is_ok()));
            let each = started.elapsed() / BURST;
            assert_eq!(
                plane.wait_confirmed(plane.launches().saturating_sub(MAX_UNCONFIRMED), WAIT),
                Ok(true)
            );
            each
        };
        let mut times: Vec<_> = (0..1000).map(burst).collect();
        assert_eq!(plane.wait_confirmed(plane.launches(), WAIT), Ok(true));
        times.sort();
        let rate = plane.launches() as f64 / started.elapsed().as_secs_f64();
        format!("median {:.0?} a call, {rate:.0} launches confirmed a second", times[times.len() / 2])
    });
    print_row("`post`", hosts, result);
}

fn simulated_round(hosts: &[u32], per_host: u32) {
    let (mut sim, world) = (Sim::new(hosts, 0), hosts.len() as u32);
    let graph = offer(1, [group_call(0..world, 0)]);
    (0..world).for_each(|rank| sim.propose(rank, graph.clone(), Proposal::Graph));
    let started = sim.now;
    while sim.ranks.iter().any(|rank| rank.node.launches() == 0) {
        assert!(sim.now - started < WAIT);
        sim.run(Duration::from_micros(10));
    }
    let heard = &sim.ranks[0].received;
    let (messages, bytes) = (heard.len(), heard.iter().map(|message| message.len()).sum::<usize>());
    let result = format!(
        "{:.1?} on links of up to {:?}; the root reads {messages} messages, {bytes} B",
        sim.now - started,
        sim.max_delay
    );
    print_row(&format!("Simulated round, {per_host} ranks a host"), hosts, result);
}
