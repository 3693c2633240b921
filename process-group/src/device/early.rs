//! Buffers that are made for a receive while it waits, before its message is announced.
//!
//! The sender learns a buffer's descriptor only after its announcement, as with any other. So an early buffer changes
//! nothing in matching, and nobody else can fill one that goes unused. A core cannot take a buffer back, so one is made
//! only for a type that its sender has transferred before, and never again for a sender once one has gone unused.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tpu_dist_collectives::{TensorType, WorldRank};

/// For a larger tensor, making the buffer is no part of the time, and an unused one would be much memory.
pub(crate) const MOST_EARLY_BYTES: usize = 16 << 20;
/// How many a process has at once, in all its worlds. An unused one counts until the process ends.
pub(crate) const MOST_EARLY: usize = 4;
/// How many of a sender's types are remembered.
const MOST_TYPES: usize = 16;

struct Spare<B> {
    ty: TensorType,
    buffer: B,
    /// Whether the receive that it was made for has ended.
    is_unwanted: Box<dyn Fn() -> bool + Send>,
}

/// What is known of one sender. It stays locked while a buffer is made, so that a transfer that comes then finds it.
pub(crate) struct Sender<B> {
    /// Of its last transfers, newest first.
    types: VecDeque<TensorType>,
    spare: Option<Spare<B>>,
}

impl<B> Default for Sender<B> {
    fn default() -> Self {
        Self { types: VecDeque::new(), spare: None }
    }
}

impl<B> Sender<B> {
    pub fn is_worth_a_buffer(&self, ty: &TensorType) -> bool {
        self.spare.is_none() && self.types.contains(ty)
    }

    pub fn keep(&mut self, ty: TensorType, buffer: B, is_unwanted: impl Fn() -> bool + Send + 'static) {
        self.spare = Some(Spare { ty, buffer, is_unwanted: Box::new(is_unwanted) });
    }

    /// Notes a transfer, and gives the buffer that waits for one of its type. An unwanted buffer may be of any age, and
    /// a runtime may have given up on it.
    pub fn handle_transfer(&mut self, ty: &TensorType) -> Option<B> {
        if !self.types.contains(ty) {
            self.types.truncate(MOST_TYPES - 1);
            self.types.push_front(ty.clone());
        }
        Some(self.spare.take_if(|spare| spare.ty == *ty && !(spare.is_unwanted)())?.buffer)
    }
}

pub(crate) struct Senders<B>(Mutex<HashMap<WorldRank, Arc<Mutex<Sender<B>>>>>);

impl<B> Default for Senders<B> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<B> Senders<B> {
    pub fn get(&self, rank: WorldRank) -> Arc<Mutex<Sender<B>>> {
        self.0.lock().entry(rank).or_default().clone()
    }
}
