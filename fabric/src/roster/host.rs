//! The ranks of one host: a leader follows the store, and tells its leaves over a Unix socket.
//!
//! The leader only saves the store work: a leaf that loses its leader elects another, and one that gets no word
//! from it reads the store itself.

use std::net::TcpListener;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tpu_dist_collectives::WorldRank;

use super::election::{Role, elect, has_closed, is_same_user};
use super::keys::{Attempt, Entry, Key, Keys, MAX_ROSTER_BYTES, News, Roster};
use super::signing::{Identity, JobKey, PairKey, SignedRoster};
use super::stream::{self, Broadcast};
use super::wait::Wait;
use super::{PeerInfo, relay};
use crate::Error;
use crate::transport::Transport;

/// From a leader to its leaves, behind its length as a `u32`.
#[derive(Serialize, Deserialize)]
enum Message {
    /// As [`News::Arrived`], with its number.
    Arrived(u32, Vec<Range<u32>>),
    /// A roster of this many bytes follows.
    Roster(usize),
    Replaced,
    KeepAlive,
}

/// What a leaf got from its leader.
enum Heard {
    Roster(SignedRoster),
    Replaced,
    /// The leader has gone, or fallen silent.
    Nothing,
}

/// A rank other than 0, in one attempt.
pub(super) struct Member<'a> {
    rank: WorldRank,
    info: &'a PeerInfo,
    attempt: &'a Attempt,
    public_key: [u8; 32],
    key: PairKey,
}

impl<'a> Member<'a> {
    pub fn new(rank: WorldRank, info: &'a PeerInfo, identity: &Identity, attempt: &'a Attempt) -> Self {
        let key = identity.pair_key(attempt, rank.0, attempt.public_key);
        Self { rank, info, attempt, public_key: identity.public_key(), key }
    }

    pub fn entry(&self, relay_port: Option<u16>) -> Result<Entry, Error> {
        Entry::new(self.info, relay_port, self.public_key, &self.key)
    }

    fn open(&self, roster: &SignedRoster) -> Result<(Roster, JobKey), Error> {
        roster.open(self.attempt, self.rank.0, &self.key)
    }

    /// Leaves this rank's peer info, and waits for the roster. `None` means that a new attempt has begun.
    pub fn take_part(&self, keys: &mut Keys, wait: &mut Wait) -> Result<Option<(Roster, JobKey)>, Error> {
        // Before the peer info is written, so that a leader has all its leaves by the time there is a roster.
        let mut role = self.elect(wait)?;
        let may_have_parent =
            matches!(role, Role::Leader(_)) && self.attempt.size as usize > relay::FAN_OUT + 1;
        let listen = || {
            let listener = TcpListener::bind((self.info.tcp.ip(), 0)).ok()?;
            listener.set_nonblocking(true).ok()?;
            Some((listener.local_addr().ok()?.port(), listener))
        };
        let (relay_port, relay) = may_have_parent.then(listen).flatten().unzip();
        keys.set(Key::PeerInfo(self.attempt, self.rank.0), &self.entry(relay_port)?)?;
        keys.sign_in(self.attempt, self.rank.0)?;
        loop {
            let mut leader = match role {
                Role::Leader(listener) => return self.lead(keys, Leaves::new(listener, wait), relay, wait),
                Role::Leaf(leader) => Transport::plain(self.rank, leader),
            };
            role = match self.follow(&mut leader, wait)? {
                Heard::Roster(roster) => return self.open(&roster).map(Some),
                Heard::Replaced => return Ok(None),
                Heard::Nothing if has_closed(leader.fd()) => self.elect(wait)?,
                Heard::Nothing => Role::Leader(None),
            };
            wait.check()?;
        }
    }

    fn elect(&self, wait: &mut Wait) -> Result<Role, Error> {
        elect(&self.attempt.name("leader"), self.info, wait)
    }

    fn follow(&self, leader: &mut Transport, wait: &mut Wait) -> Result<Heard, Error> {
        let mut receive = |length: usize, wait: &mut Wait| match length {
            ..=MAX_ROSTER_BYTES => stream::receive(leader, length, wait, &mut || {}),
            _ => Ok(None),
        };
        while let Some(&[a, b, c, d]) = receive(4, wait)?.as_deref() {
            let body = receive(u32::from_le_bytes([a, b, c, d]) as usize, wait)?;
            match body.and_then(|body| postcard::from_bytes(&body).ok()) {
                Some(Message::Arrived(number, ranks)) => self.note_arrivals(number, &ranks, wait),
                Some(Message::Roster(length)) => {
                    return Ok(receive(length, wait)?
                        .map(SignedRoster)
                        .map_or(Heard::Nothing, Heard::Roster));
                }
                Some(Message::Replaced) => return Ok(Heard::Replaced),
                Some(Message::KeepAlive) => {}
                None => break,
            }
        }
        Ok(Heard::Nothing)
    }

    fn note_arrivals(&self, number: u32, ranks: &[Range<u32>], wait: &mut Wait) {
        // A new leader starts again from the first news, which must not bring back ranks that have come.
        let is_first = number == 0 && wait.missing.is_empty();
        wait.note_arrivals(ranks, self.rank, self.info.size.min(self.attempt.size), is_first);
    }

    fn lead(
        &self,
        keys: &mut Keys,
        mut leaves: Leaves,
        relay: Option<TcpListener>,
        wait: &mut Wait,
    ) -> Result<Option<(Roster, JobKey)>, Error> {
        let mut number = 0;
        let summary = loop {
            match keys.await_step(&[Key::News(self.attempt, number)], wait)?.and_then(|mut news| news.pop()) {
                Some(News::Arrived(ranks)) => {
                    self.note_arrivals(number, &ranks, wait);
                    leaves.tell(&Message::Arrived(number, ranks));
                    number += 1;
                }
                Some(News::Ready(summary)) => break summary,
                Some(News::Replaced) => {
                    leaves.tell(&Message::Replaced);
                    return Broadcast::finish(vec![leaves.close()], wait).map(|()| None);
                }
                None => {
                    leaves.serve();
                    wait.check()?;
                }
            }
        };
        wait.missing.clear();
        let relayed = match relay.filter(|_| self.rank.0 >= summary.first_relayed) {
            Some(listener) => relay::receive(&listener, &summary, wait, &mut || leaves.serve())?,
            None => None,
        };
        let roster = relayed.map_or_else(|| keys.read_roster(self.attempt, &summary), Ok)?;
        // The leaves judge it for themselves, but no address in it is called unless it is genuine.
        let opened = self.open(&roster);
        let children = match &opened {
            Ok((genuine, _)) => relay::pass_on(&roster, &genuine.head()?, self.rank)?,
            Err(_) => Broadcast::default(),
        };
        leaves.tell(&Message::Roster(roster.0.len()));
        leaves.broadcast.bytes.extend(&roster.0);
        Broadcast::finish(vec![children, leaves.close()], wait)?;
        opened.map(Some)
    }
}

/// A leader's connections to the other ranks of its host. One that comes late is sent all earlier messages.
struct Leaves {
    listener: Option<UnixListener>,
    broadcast: Broadcast,
    keep_alive: Duration,
    told: Instant,
}

impl Leaves {
    fn new(listener: Option<UnixListener>, wait: &Wait) -> Self {
        let keep_alive = wait.peer_timeout / 4;
        Self { listener, broadcast: Broadcast::default(), keep_alive, told: Instant::now() }
    }

    fn tell(&mut self, message: &Message) {
        let body = postcard::to_stdvec(message).unwrap_or_default();
        self.broadcast.bytes.extend((body.len() as u32).to_le_bytes().into_iter().chain(body));
        self.told = Instant::now();
    }

    fn serve(&mut self) {
        while let Some(Ok((leaf, _))) = self.listener.as_ref().map(UnixListener::accept) {
            let leaf = OwnedFd::from(leaf);
            if is_same_user(&leaf) {
                // No error about a leaf is shown, so its rank does not matter.
                self.broadcast.add_peer(Transport::plain(WorldRank(0), leaf));
            }
        }
        if self.told.elapsed() > self.keep_alive {
            self.tell(&Message::KeepAlive);
        }
        self.broadcast.advance();
    }

    /// Takes in the last leaves, and gives what is still to be sent.
    fn close(mut self) -> Broadcast {
        self.told = Instant::now();
        self.serve();
        self.broadcast
    }
}
