//! The socket at which an attempt's processes say how far they have come, and are asked for their stacks.

use std::collections::BTreeMap;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::time::Duration;

use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedReadHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tpu_dist_supervision::{FromRank, MAX_LINE_BYTES, MAX_STACK_BYTES, Pulse, ToRank, decode, encode};

use super::tree;
use crate::rendezvous::Stragglers;
use crate::text::head;

/// A rank's wrappers and helpers may connect too. Later ones are turned away.
const MAX_CONNECTIONS_PER_WORKER: usize = 128;
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STRAGGLERS: usize = 32;
const MAX_SENTENCE_BYTES: usize = 2000;
const MAX_WORD_BYTES: usize = 16;

/// One connection.
pub struct Peer {
    pub pid: Pid,
    pub pulse: Pulse,
    local_rank: Option<u32>,
    orders: mpsc::Sender<ToRank>,
    owes_stack: bool,
}

/// What a message means for the attempt.
pub enum Heard {
    Nothing,
    Life,
    Training,
    Stragglers(Stragglers),
}

pub struct Ranks {
    listener: UnixListener,
    workers: u32,
    /// The oldest first.
    peers: BTreeMap<u64, Peer>,
    next_id: u64,
    tasks: JoinSet<()>,
    /// `None` is the end of a connection.
    sender: mpsc::Sender<(u64, Option<FromRank>)>,
    messages: mpsc::Receiver<(u64, Option<FromRank>)>,
    /// The latest of each local rank.
    pub stacks: BTreeMap<u32, String>,
    pub has_joined: bool,
    pub has_called: bool,
    pub stopped_at: Option<u64>,
}

impl Ranks {
    pub fn listen(name: &str, workers: u32) -> io::Result<Self> {
        let listener = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true)?;
        let (sender, messages) = mpsc::channel(64);
        Ok(Self {
            listener: UnixListener::from_std(listener)?,
            workers,
            peers: BTreeMap::new(),
            next_id: 0,
            tasks: JoinSet::new(),
            sender,
            messages,
            stacks: BTreeMap::new(),
            has_joined: false,
            has_called: false,
            stopped_at: None,
        })
    }

    /// Takes one connection or message. Cancelling it loses nothing.
    pub async fn hear(&mut self) -> Heard {
        tokio::select! {
            accepted = self.listener.accept() => match accepted {
                Ok((stream, _)) => self.admit(stream),
                // Out of descriptors, most likely. The backlog holds the client meanwhile.
                Err(_) => sleep(Duration::from_millis(50)).await,
            },
            Some((id, message)) = self.messages.recv() => match message {
                Some(message) => return self.note(id, message),
                None => _ = self.peers.remove(&id),
            },
        }
        Heard::Nothing
    }

    pub fn is_anyone_connected(&self) -> bool {
        !self.peers.is_empty()
    }

    /// Whether a process has ended whose last messages may still be on their way.
    pub fn has_unheard_dead(&self) -> bool {
        self.peers.values().any(|peer| tree::Process::read(peer.pid).is_none_or(|process| process.is_zombie))
    }

    /// The processes of a worker that have joined a group, or else the oldest. A forked child may keep a connection
    /// open, so only those count that still live.
    pub fn of_worker(&self, local_rank: u32) -> Vec<&Peer> {
        self.ids_of(local_rank).iter().map(|id| &self.peers[id]).collect()
    }

    fn ids_of(&self, local_rank: u32) -> Vec<u64> {
        let live = |is_joined| {
            let peers = self.peers.iter().filter(move |(_, peer)| {
                peer.local_rank == Some(local_rank)
                    && peer.pulse.is_joined == is_joined
                    && tree::Process::read(peer.pid).is_some_and(|process| !process.is_zombie)
            });
            peers.map(|(&id, _)| id)
        };
        let joined: Vec<_> = live(true).collect();
        if joined.is_empty() { live(false).take(1).collect() } else { joined }
    }

    pub fn takes_notice(&self) -> bool {
        self.peers.values().any(|peer| peer.pulse.takes_notice)
    }

    /// Asks every rank for its stack.
    pub fn ask(&mut self, order: ToRank) {
        self.peers.values_mut().for_each(|peer| peer.owes_stack = false);
        for id in (0..self.workers).flat_map(|local_rank| self.ids_of(local_rank)).collect::<Vec<_>>() {
            if let Some(peer) = self.peers.get_mut(&id) {
                peer.owes_stack = peer.orders.try_send(order).is_ok();
            }
        }
    }

    pub fn have_all_answered(&self) -> bool {
        !self.peers.values().any(|peer| peer.owes_stack && tree::Process::read(peer.pid).is_some())
    }

    fn admit(&mut self, stream: UnixStream) {
        while self.tasks.try_join_next().is_some() {}
        // SAFETY: geteuid has no preconditions.
        let user = unsafe { nix::libc::geteuid() };
        let Some(pid) = stream.peer_cred().ok().filter(|peer| peer.uid() == user).and_then(|peer| peer.pid())
        else {
            return;
        };
        if self.peers.len() >= MAX_CONNECTIONS_PER_WORKER * self.workers as usize {
            return;
        }
        let (id, sender, (orders, outbox)) = (self.next_id, self.sender.clone(), mpsc::channel(4));
        self.next_id += 1;
        let (pid, pulse) = (Pid::from_raw(pid), Pulse::default());
        self.peers.insert(id, Peer { pid, pulse, local_rank: None, orders, owes_stack: false });
        self.tasks.spawn(async move {
            converse(stream, outbox, id, &sender).await;
            let _ = sender.send((id, None)).await;
        });
    }

    fn note(&mut self, id: u64, message: FromRank) -> Heard {
        let Some(peer) = self.peers.get_mut(&id) else { return Heard::Nothing };
        let Some(local_rank) = peer.local_rank else {
            match message {
                FromRank::Hello { local_rank } if local_rank < self.workers => {
                    peer.local_rank = Some(local_rank)
                }
                _ => _ = self.peers.remove(&id),
            }
            return Heard::Nothing;
        };
        match message {
            FromRank::Hello { .. } => {}
            FromRank::Pulse(pulse) => {
                let before = std::mem::replace(&mut peer.pulse, pulse);
                let has_begun = pulse.calls > 0 || pulse.steps > 0;
                self.has_joined |= pulse.is_joined;
                self.has_called |= pulse.calls > 0;
                let has_moved =
                    (pulse.is_joined, pulse.is_in_group) != (before.is_joined, before.is_in_group);
                if pulse.progress != before.progress && has_begun {
                    return Heard::Training;
                } else if pulse.progress != before.progress || has_moved {
                    return Heard::Life;
                }
            }
            FromRank::Stopping { step } => self.stopped_at = self.stopped_at.max(Some(step)),
            FromRank::Stack { text } if peer.owes_stack => {
                peer.owes_stack = false;
                self.stacks.insert(local_rank, head(&text, MAX_STACK_BYTES).to_owned());
            }
            FromRank::Stack { .. } => {}
            FromRank::Stragglers { mut ranks, text } => {
                ranks.truncate(MAX_STRAGGLERS);
                ranks.iter_mut().for_each(|rank| rank.slow = head(&rank.slow, MAX_WORD_BYTES).to_owned());
                return Heard::Stragglers(Stragglers {
                    ranks,
                    text: head(&text, MAX_SENTENCE_BYTES).to_owned(),
                });
            }
        }
        Heard::Nothing
    }
}

/// Ends with the connection, at a line that is too long or no message, or once the peer is forgotten.
async fn converse(
    stream: UnixStream,
    mut outbox: mpsc::Receiver<ToRank>,
    id: u64,
    sender: &mpsc::Sender<(u64, Option<FromRank>)>,
) {
    let (reader, mut writer) = stream.into_split();
    let read = async {
        let mut reader = BufReader::new(reader);
        let mut next = timeout(HELLO_TIMEOUT, read_message(&mut reader)).await.ok().flatten();
        while next.is_some() && sender.send((id, next)).await.is_ok() {
            next = read_message(&mut reader).await;
        }
    };
    let write = async {
        while let Some(order) = outbox.recv().await {
            // What a process wrote before it went is still to be read.
            let _ = writer.write_all(&encode(&order)).await;
        }
    };
    tokio::select! { () = read => {}, () = write => {} }
}

async fn read_message(reader: &mut BufReader<OwnedReadHalf>) -> Option<FromRank> {
    let mut line = Vec::new();
    reader.take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).await.ok()?;
    decode(line.strip_suffix(b"\n")?).ok()
}
