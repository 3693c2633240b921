//! Moves large parts with one copy, straight from a peer's memory, where the kernel allows that.
//!
//! Yama and some containers forbid it. The first refusal sends the group back to its slots for good.

use std::sync::atomic::{Ordering, fence};

use crate::local::{Local, offsets};
use crate::{Call, Error, Region};

/// For shorter parts, the extra step and the system call cost more than the second copy.
const LEAST_BYTES: usize = 64 << 10;
/// The ranks meet after each piece, so that a long call is seen to make progress.
const PIECE_BYTES: usize = 32 << 20;
const WORD: usize = size_of::<usize>();

/// Fills `target` from `address` in the process `pid`, and says whether that worked.
fn read(pid: usize, address: usize, target: Region) -> bool {
    let own = libc::iovec { iov_base: target.as_ptr().cast(), iov_len: target.len() };
    let theirs = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len: target.len() };
    // SAFETY: `target` is writable, and the kernel checks the other address.
    target.is_empty()
        || unsafe { libc::process_vm_readv(pid as libc::pid_t, &own, 1, &theirs, 1, 0) }
            == target.len() as isize
}

impl Local {
    fn tell(&self, index: usize, word: usize) {
        self.segment.outbox().part(index * WORD, WORD).copy_from(Region::from(&mut word.to_ne_bytes()[..]));
    }

    fn told(&self, peer: usize, index: usize) -> usize {
        let mut word = [0; WORD];
        Region::from(&mut word[..]).copy_from(self.segment.inbox(peer).part(index * WORD, WORD));
        usize::from_ne_bytes(word)
    }

    /// Warns the peers off this rank's input. After a mismatch none reads it, and the ranks have more to say.
    fn give_up(&self, error: &Error) {
        if !matches!(error, Error::Mismatch(_)) {
            self.segment.close();
        }
    }

    /// Fills `outputs[peer]` from that peer's `input(me)`. No part is longer than `len`, which is the same on
    /// every rank. False, on every rank, means that the call must be made through the slots.
    pub fn fetch<'a>(
        &mut self,
        call: &mut Call,
        input: impl Fn(usize) -> Region<'a>,
        outputs: &[Region],
        len: usize,
    ) -> Result<bool, Error> {
        if !self.reads_peers || len < LEAST_BYTES {
            return Ok(false);
        }
        let (me, size) = (self.me, self.ranks.len());
        self.tell(size, std::process::id() as usize);
        self.peers().for_each(|peer| self.tell(peer, input(peer).as_ptr().addr()));
        self.step(call, 1.0).inspect_err(|error| self.give_up(error))?;
        let sources: Vec<_> =
            self.peers().map(|peer| (peer, self.told(peer, size), self.told(peer, me))).collect();
        for at in offsets(len, PIECE_BYTES) {
            let fetched = sources.iter().all(|&(peer, pid, address)| {
                read(pid, address.wrapping_add(at), outputs[peer].part(at, PIECE_BYTES))
            });
            fence(Ordering::SeqCst);
            // A rank that has given the call up may have reused its input.
            if let Some(peer) = self.peers().find(|&peer| self.segment.has_closed(peer)) {
                return Err(Error::Left(self.ranks[peer]));
            }
            outputs[me].part(at, PIECE_BYTES).copy_from(input(me).part(at, PIECE_BYTES));
            self.tell(0, fetched.into());
            self.step(call, 1.0).inspect_err(|error| self.give_up(error))?;
            self.reads_peers = fetched && self.peers().all(|peer| self.told(peer, 0) == 1);
            if !self.reads_peers {
                break;
            }
        }
        Ok(self.reads_peers)
    }
}
