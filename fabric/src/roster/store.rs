//! What start-up asks of a key-value store, and the two stores that come with the crate.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A key-value store that every rank can reach.
pub trait Store {
    /// Writes a value.
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()>;

    /// Reads a value, without waiting for it to appear.
    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Adds `tail` to a value, which starts empty, and says whether the store can do that. By default it cannot, and
    /// rank 0 then looks for missing ranks one by one.
    fn append(&mut self, _key: &str, _tail: &[u8]) -> io::Result<bool> {
        Ok(false)
    }

    /// Waits up to `timeout` for all of `keys` to exist, and says whether they do.
    ///
    /// A long wait is many calls with the same keys, each of a [`TICK`](crate::TICK) at most. The default looks
    /// once in each call, and then sleeps.
    fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        for key in keys {
            if self.try_get(key)?.is_none() {
                std::thread::sleep(timeout);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads the values of keys that exist. The default reads one at a time.
    fn multi_get(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        let gone = |key| io::Error::new(io::ErrorKind::NotFound, format!("the key {key:?} is gone"));
        keys.iter().map(|key| self.try_get(key)?.ok_or_else(|| gone(key))).collect()
    }
}

impl Store for tpu_dist_store::Client {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        Self::set(self, key, value)
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Self::try_get(self, key)
    }

    fn append(&mut self, key: &str, tail: &[u8]) -> io::Result<bool> {
        Self::append(self, key, tail).map(|()| true)
    }

    fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        Self::wait(self, keys, timeout)
    }

    fn multi_get(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        Self::multi_get(self, keys)
    }
}

/// A store for ranks that are threads of one process. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Memory>);

#[derive(Default)]
struct Memory {
    values: Mutex<HashMap<String, Vec<u8>>>,
    written: Condvar,
}

impl Store for MemoryStore {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.values.lock().insert(key.to_owned(), value.to_owned());
        self.0.written.notify_all();
        Ok(())
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.values.lock().get(key).cloned())
    }

    fn append(&mut self, key: &str, tail: &[u8]) -> io::Result<bool> {
        self.0.values.lock().entry(key.to_owned()).or_default().extend(tail);
        self.0.written.notify_all();
        Ok(true)
    }

    fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        let lacks = |values: &mut HashMap<_, _>| !keys.iter().all(|key| values.contains_key(key));
        let mut values = self.0.values.lock();
        self.0.written.wait_while_for(&mut values, lacks, timeout);
        Ok(!lacks(&mut values))
    }
}
