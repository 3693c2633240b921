//! What each request does to the keys, and who is waiting for which.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use tokio::sync::Notify;

use super::request::{Bytes, Request};
use crate::wire::{self, MAX_STORE_BYTES, READY, WAIT_CANCELED};

/// What an entry costs beyond its bytes, so that a flood of empty ones also meets the limit.
const ENTRY_OVERHEAD: usize = 64;
/// The answer to a `CHECK` that fails.
const NOT_READY: u8 = 1;

/// It sleeps on one key at a time, with the count that the key must reach if it is a barrier's.
type Waiter = (Arc<Notify>, Option<i64>);

#[derive(Default)]
pub(super) struct Table {
    values: HashMap<Bytes, Bytes>,
    /// No queue in here is empty.
    queues: HashMap<Bytes, VecDeque<Bytes>>,
    waiters: HashMap<Bytes, Vec<Waiter>>,
    bytes: usize,
}

pub(super) enum Outcome {
    Answer(Bytes),
    Wait(Wait),
}

/// The keys that a client still waits for.
pub(super) struct Wait {
    keys: Vec<Bytes>,
    count: Option<i64>,
}

impl Table {
    pub(super) fn apply(&mut self, request: Request) -> io::Result<Outcome> {
        let mut answer = Vec::new();
        match request {
            Request::Ping(nonce) => answer.extend(nonce.to_le_bytes()),
            Request::Set(pairs) => pairs.into_iter().try_for_each(|(key, value)| self.set(key, value))?,
            Request::CompareSet { key, expected, desired } => match self.values.get(&key) {
                Some(current) if *current != expected => wire::put_bytes(&mut answer, current),
                // torch answers with the expected value when the key is missing.
                None if !expected.is_empty() => wire::put_bytes(&mut answer, &expected),
                _ => {
                    wire::put_bytes(&mut answer, &desired);
                    self.set(key, desired)?;
                }
            },
            Request::Append(key, tail) if self.values.contains_key(&key) => {
                self.charge(tail.len(), 0)?;
                self.values.entry(key).or_default().extend(tail);
            }
            Request::Append(key, value) => self.set(key, value)?,
            Request::Add(key, delta) => answer.extend(self.add(key, delta)?.to_le_bytes()),
            Request::Get(keys) => {
                for key in keys {
                    let value = self.value(&key);
                    wire::within("an answer", (answer.len() + value.len()) as u64, MAX_STORE_BYTES)?;
                    wire::put_bytes(&mut answer, value);
                }
            }
            Request::Check(keys) => {
                answer.push(if keys.iter().all(|key| self.holds(key, None)) { READY } else { NOT_READY });
            }
            Request::Wait(keys) => return Ok(Outcome::Wait(Wait { keys, count: None })),
            Request::Barrier(key, count) => {
                self.add(key.clone(), 1)?;
                return Ok(Outcome::Wait(Wait { keys: vec![key], count: Some(count) }));
            }
            Request::CancelWait => answer.push(WAIT_CANCELED),
            Request::Delete(key) => {
                let removed = self.values.remove(&key);
                self.bytes -= removed.as_ref().map_or(0, |value| cost(&key, value));
                answer.extend(i64::from(removed.is_some()).to_le_bytes());
            }
            Request::NumKeys => answer.extend(length(self.values.len())),
            Request::ListKeys => {
                answer.extend(length(self.values.len()));
                self.values.keys().for_each(|key| wire::put_bytes(&mut answer, key));
            }
            Request::QueuePush(key, value) => {
                self.charge(cost(&key, &value), 0)?;
                self.queues.entry(key.clone()).or_default().push_back(value);
                self.wake(&key);
            }
            Request::QueuePop(key) => {
                let mut queue = self.queues.remove(&key).unwrap_or_default();
                answer.extend(length(queue.len()));
                if let Some(value) = queue.pop_front() {
                    self.bytes -= cost(&key, &value);
                    wire::put_bytes(&mut answer, &value);
                }
                if !queue.is_empty() {
                    self.queues.insert(key, queue);
                }
            }
            Request::QueueLen(key) => answer.extend(length(self.queues.get(&key).map_or(0, VecDeque::len))),
        }
        Ok(Outcome::Answer(answer))
    }

    /// Whether the wait is over. If not, `waker` is notified when it is worth asking again.
    pub(super) fn poll(&mut self, wait: &mut Wait, waker: &Arc<Notify>) -> bool {
        while let Some(key) = wait.keys.last() {
            if !self.holds(key, wait.count) {
                self.waiters.entry(key.clone()).or_default().push((waker.clone(), wait.count));
                return false;
            }
            wait.keys.pop();
        }
        true
    }

    pub(super) fn forget(&mut self, wait: &Wait, waker: &Arc<Notify>) {
        let Some(key) = wait.keys.last() else { return };
        let Some(waiters) = self.waiters.get_mut(key) else { return };
        waiters.retain(|(other, _)| !Arc::ptr_eq(other, waker));
        if waiters.is_empty() {
            self.waiters.remove(key);
        }
    }

    fn wake(&mut self, key: &Bytes) {
        let Some(mut waiters) = self.waiters.remove(key) else { return };
        let counter = self.counter(key).unwrap_or(0);
        let due = waiters.extract_if(.., |(_, count)| count.is_none_or(|count| counter >= count));
        due.for_each(|(waker, _)| waker.notify_one());
        if !waiters.is_empty() {
            self.waiters.insert(key.clone(), waiters);
        }
    }

    fn holds(&self, key: &Bytes, count: Option<i64>) -> bool {
        match count {
            Some(count) => self.counter(key).is_some_and(|counter| counter >= count),
            None => self.values.contains_key(key) || self.queues.contains_key(key),
        }
    }

    fn value(&self, key: &Bytes) -> &[u8] {
        self.values.get(key).map_or(&[], Vec::as_slice)
    }

    /// The number under `key`: zero if it is missing, and `None` if it is something else.
    fn counter(&self, key: &Bytes) -> Option<i64> {
        let Some(value) = self.values.get(key).map(|value| value.trim_ascii_start()) else { return Some(0) };
        // Like torch, read the number that the value starts with.
        let sign = usize::from(matches!(value.first(), Some(b'-' | b'+')));
        let digits = value[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        str::from_utf8(&value[..sign + digits]).ok()?.parse().ok()
    }

    fn add(&mut self, key: Bytes, delta: i64) -> io::Result<i64> {
        let Some(sum) = self.counter(&key).map(|counter| counter.wrapping_add(delta)) else {
            let key = String::from_utf8_lossy(&key);
            return Err(super::invalid(format!("it added to {key:?}, which does not hold a number")));
        };
        self.set(key, sum.to_string().into_bytes()).map(|()| sum)
    }

    fn set(&mut self, key: Bytes, value: Bytes) -> io::Result<()> {
        self.charge(cost(&key, &value), self.values.get(&key).map_or(0, |old| cost(&key, old)))?;
        self.values.insert(key.clone(), value);
        self.wake(&key);
        Ok(())
    }

    fn charge(&mut self, added: usize, freed: usize) -> io::Result<()> {
        self.bytes = wire::within("a total", (self.bytes + added - freed) as u64, MAX_STORE_BYTES)?;
        Ok(())
    }
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD
}

fn length(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}
