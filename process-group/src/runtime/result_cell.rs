//! A result that one thread sets, and that others wait for or are told of.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

type Callback = Box<dyn FnOnce() + Send>;

/// Where the thread that runs a call leaves its result.
pub(crate) struct ResultCell<T> {
    state: Mutex<(Option<T>, Vec<Callback>)>,
    arrived: Condvar,
}

impl<T: Clone> ResultCell<T> {
    pub fn new() -> Self {
        Self { state: Mutex::new((None, Vec::new())), arrived: Condvar::new() }
    }

    /// The callbacks run before any wait ends.
    pub fn set(&self, result: T) {
        let mut state = self.state.lock();
        state.0 = Some(result);
        state.1.drain(..).for_each(|callback| callback());
        self.arrived.notify_all();
    }

    pub fn get(&self, wait: Duration) -> Option<T> {
        let mut state = self.state.lock();
        if !wait.is_zero() {
            self.arrived.wait_while_for(&mut state, |(result, _)| result.is_none(), wait);
        }
        state.0.clone()
    }

    pub fn notify(&self, callback: Callback) {
        let mut state = self.state.lock();
        if state.0.is_some() { callback() } else { state.1.push(callback) }
    }
}
