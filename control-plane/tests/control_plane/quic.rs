//! Real QUIC endpoints on loopback, as threads of one process.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tpu_dist_collectives::WorldRank;
use tpu_dist_control_plane::{
    Config, ControlPlane, Error, Failure, Gather, Observer, Peer, Proposal, Verdict, inspect,
};

use crate::feed::HOSTS;
use crate::job::{WAIT, bind, config, listen, start, start_with_peers};
use crate::offers::{group_call, offer, ranks};

/// Writes down what it is told.
#[derive(Default)]
pub struct Log {
    pub lines: Mutex<Vec<String>>,
    pub probe: Option<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl Observer for Log {
    fn answer(&self, question: &[u8]) -> Vec<u8> {
        question.to_ascii_uppercase()
    }
    fn notice(&self, from: WorldRank, payload: &[u8]) {
        self.lines.lock().push(format!("{from} says {}", payload.escape_ascii()));
    }
    fn gone(&self, rank: WorldRank, clean: bool) {
        self.lines.lock().push(format!("{rank} {}", if clean { "left" } else { "lost" }));
    }
    fn failed(&self, _: &Failure) {
        self.lines.lock().push("failed".into());
    }
    fn alive(&self, _: WorldRank) -> Option<bool> {
        self.probe.as_ref().map(|probe| probe())
    }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

fn barrier(job: &[ControlPlane]) {
    let tickets: Vec<_> = job.iter().map(|rank| rank.propose(offer(0, []), Proposal::Firm)).collect();
    for ticket in tickets {
        assert_eq!(ticket.wait(WAIT), Some(Ok(Verdict::Launch { partitions: vec![] })));
    }
}

#[test]
fn posts_and_proposals_share_one_numbering() {
    for hosts in [&[0][..], &HOSTS] {
        let job = start(hosts, Arc::new(()));
        let world = group_call(0..hosts.len() as u32, 0);
        for rank in &job {
            (0..2000)
                .for_each(|launch| assert_eq!(rank.post(offer(launch as u8, [world.clone()])), Ok(launch)));
        }
        barrier(&job);
        // Nothing asks for this one to be sent.
        job.iter().for_each(|rank| assert_eq!(rank.post(offer(1, [])), Ok(2001)));
        eventually(|| job.iter().all(|rank| rank.confirmed() == 2002));
        assert_eq!(job[0].wait_confirmed(2002, Duration::ZERO), Ok(true));
        assert_eq!(job[0].wait_confirmed(2003, Duration::from_millis(1)), Ok(false));
    }
}

#[test]
fn a_mismatch_reaches_every_rank_once_and_sticks() {
    let log = Arc::new(Log::default());
    let job = start(&HOSTS, log.clone());
    (0..).zip(&job).for_each(|(rank, plane)| assert_eq!(plane.post(offer(rank / 3, [])), Ok(0)));
    for rank in &job {
        let failure = rank.wait_confirmed(1, WAIT).unwrap_err();
        assert!(matches!(&failure, Failure::Mismatch { launch: 0, sides } if sides[1].ranks == ranks([3])));
        assert_eq!(rank.post(offer(0, [])), Err(failure.clone()));
        assert_eq!(rank.decline(group_call(0..4, 0)).wait(WAIT), Some(Err(failure)));
    }
    assert_eq!(*log.lines.lock(), ["failed"; 4]);
}

#[test]
fn surveys_and_announcements_cross_the_tree() {
    let log = Arc::new(Log::default());
    let job = start(&HOSTS, log.clone());
    job[3].announce_once(0, &ranks(0..4), b"stop".to_vec());
    let survey = job[3].survey(&ranks(0..4), b"where".to_vec(), Duration::MAX);
    assert_eq!(survey.answers, [(ranks(0..4), b"WHERE".to_vec())]);
    assert_eq!(*log.lines.lock(), ["3 says stop"; 3]);
}

#[test]
fn the_ranks_that_are_left_reach_each_other_and_a_visitor_reaches_them() {
    let log = Arc::new(Log::default());
    let (job, peers) = start_with_peers(&[0, 0, 1, 1, 2, 2], log.clone());
    let gatherings: Vec<_> =
        (0..).zip(&job).map(|(rank, plane)| plane.gather(rank * rank, Gather::All)).collect();
    assert!(gatherings.iter().all(|gathering| gathering.wait(WAIT) == Some(vec![0, 1, 4, 9, 16, 25])));

    for (count, leaver) in [(5, 0), (9, 2), (12, 1)] {
        job[leaver].close(WAIT);
        eventually(|| log.lines.lock().len() == count);
    }
    assert!(log.lines.lock().iter().all(|line| line.ends_with("left")));
    let answers = [(ranks(3..6), b"WHERE".to_vec())];
    assert_eq!(job[5].survey(&ranks(3..6), b"where".to_vec(), WAIT).answers, answers);
    let won: Vec<_> = job[3..].iter().map(|plane| plane.elect(7, &ranks(3..6), WAIT, WAIT)).collect();
    assert_eq!(won, [true, false, false]);

    let found = inspect(&config(4, &peers), b"where", WAIT).unwrap();
    assert_eq!(found.survey.answers, answers);
    assert_eq!(found.gone, [0, 2, 1].map(|rank| (WorldRank(rank), true)));
    let error = inspect(&Config { secret: [2; 32], ..config(4, &peers) }, b"where", WAIT).unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    assert_eq!(log.lines.lock().len(), 12);
}

#[test]
fn a_root_that_leaves_first_confirms_what_was_posted_and_is_no_fault() {
    let log = Arc::new(Log::default());
    let job = start(&HOSTS, log.clone());
    job.iter().for_each(|rank| assert_eq!(rank.post(offer(1, [])), Ok(0)));
    (0..2).for_each(|_| job[0].close(WAIT));
    eventually(|| *log.lines.lock() == ["0 left"; 3]);
    assert!(job.iter().all(|rank| rank.confirmed() == 1 && rank.failure().is_none()));

    let failure = Failure::Gone { rank: WorldRank(0), launch: 1, clean: true };
    assert_eq!(job[3].post(offer(1, [])), Err(failure.clone()));
    eventually(|| log.lines.lock()[3..] == ["failed"]);
    assert_eq!(job[0].propose(offer(1, []), Proposal::Firm).wait(Duration::ZERO), Some(Err(failure)));
}

#[test]
fn closing_ends_a_wait() {
    let job = start(&[0, 0], Arc::new(()));
    let ticket = job[1].propose(offer(1, []), Proposal::Graph);
    assert_eq!(ticket.wait(Duration::from_millis(20)), None);
    job[1].close(Duration::ZERO);
    assert!(matches!(ticket.wait(WAIT), Some(Err(Failure::Gone { .. }))));
}

#[test]
fn start_names_what_is_wrong() {
    let (mut listeners, peers) = bind(&[0, 0, 0]);
    let hasty = Config { connect_timeout: Duration::from_millis(50), ..config(0, &peers) };
    let error = ControlPlane::start(listeners.remove(0), hasty, Arc::new(())).err();
    assert!(matches!(error, Some(Error::Timeout { missing, .. }) if missing == ranks([1, 2])));

    let error = ControlPlane::start(listen(), config(3, &peers), Arc::new(())).err();
    assert!(matches!(error, Some(Error::Rank { world: 3, .. })));

    let all_dead = Arc::new(Log { probe: Some(Box::new(|| false)), ..Log::default() });
    let error = ControlPlane::start(listen(), config(0, &peers), all_dead).err();
    assert!(matches!(error, Some(Error::Lost { rank: WorldRank(1) })));
}

/// Passes datagrams between one caller and `callee`. The callee's first answer is followed by a moment in which
/// all that the caller sends is lost, as when the callee's queue overflows.
fn lossy_path_to(callee: SocketAddr) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(WAIT)).unwrap();
    let addr = socket.local_addr().unwrap();
    thread::spawn(move || {
        let (mut caller, mut answered, mut datagram) = (addr, None, [0; 2048]);
        while let Ok((len, from)) = socket.recv_from(&mut datagram) {
            if from == callee {
                answered.get_or_insert_with(Instant::now);
                socket.send_to(&datagram[..len], caller).unwrap();
            } else if answered.is_none_or(|at| at.elapsed() > Duration::from_millis(200)) {
                caller = from;
                socket.send_to(&datagram[..len], callee).unwrap();
            }
        }
    });
    addr
}

#[test]
fn a_late_parent_and_a_lost_datagram_do_not_stall_the_start() {
    let (mut listeners, peers) = bind(&[0, 1]);
    let lossy = [Peer { addr: lossy_path_to(peers[0].addr), ..peers[0] }, peers[1]];
    let listener = listeners.remove(1);
    let child = thread::spawn(move || ControlPlane::start(listener, config(1, &lossy), Arc::new(())));
    thread::sleep(Duration::from_millis(2500));
    let root = ControlPlane::start(listeners.remove(0), config(0, &peers), Arc::new(()));
    barrier(&[child.join().unwrap().unwrap(), root.unwrap()]);
}

/// Runs `visit` while rank 0 still waits for rank 1, then checks that the job forms and works.
fn undisturbed_by(visit: impl FnOnce(&[Peer])) {
    let (mut listeners, peers) = bind(&[0, 0]);
    let log = Arc::new(Log::default());
    let (listener, root_config, observer) = (listeners.remove(0), config(0, &peers), log.clone());
    let root = thread::spawn(move || ControlPlane::start(listener, root_config, observer).unwrap());
    visit(&peers);
    let child = ControlPlane::start(listeners.remove(0), config(1, &peers), log.clone()).unwrap();
    let job = [root.join().unwrap(), child];
    barrier(&job);
    assert!(log.lines.lock().is_empty());
}

#[test]
fn another_secret_or_layout_is_refused() {
    undisturbed_by(|peers| {
        let other_hosts = [peers[0], Peer { host: 1, ..peers[1] }];
        for (config, why) in [
            (Config { secret: [2; 32], ..config(1, peers) }, "certificate"),
            (config(1, &other_hosts), "hosts"),
        ] {
            let error = ControlPlane::start(listen(), config, Arc::new(())).err();
            assert!(
                matches!(&error, Some(Error::Refused { reason, .. }) if reason.contains(why)),
                "{error:?}"
            );
        }
    });
}

#[test]
fn stray_datagrams_change_nothing() {
    undisturbed_by(|peers| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        for byte in (0..=255).step_by(8) {
            socket.send_to(&[byte; 1200], peers[0].addr).unwrap();
        }
    });
}

#[test]
fn a_client_without_the_jobs_certificate_fails_in_tls() {
    // These accept any server, so that only the server's check of the client is left.
    let anonymous = tpu_dist_tls::anonymous().unwrap().client;
    let mut of_another_job = anonymous.clone();
    of_another_job.client_auth_cert_resolver =
        tpu_dist_tls::mutual("another job", &[0; 32]).unwrap().client.client_auth_cert_resolver;
    let clients = [anonymous, of_another_job];
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    undisturbed_by(|peers| {
        for client in clients {
            let client = quinn::ClientConfig::new(Arc::new(
                quinn::crypto::rustls::QuicClientConfig::try_from(client).unwrap(),
            ));
            let error = runtime.block_on(async {
                let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
                match endpoint.connect_with(client, peers[0].addr, "tpu-dist").unwrap().await {
                    Ok(connection) => connection.closed().await,
                    Err(error) => error,
                }
            });
            assert!(error.to_string().contains("cryptographic handshake failed"), "{error}");
        }
    });
}
