//! A `torch.distributed.Store`, as start-up uses it.
//!
//! torch's own `wait` is of no use here. Ctrl-C does not end it, a `TCPStore` prints two warnings whenever it times
//! out, and a `FileStore` takes whole seconds. So a `TCPStore` is waited on through a connection of our own, and
//! the other stores, which have no server to spare, are polled.
//!
//! torch does not tell a `PrefixStore`'s prefix, so that connection cannot name the keys themselves. Each write
//! also sets an empty *marker* key outside all prefixes, and the wait is for the markers.

use std::io;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tpu_dist_fabric::Store;
use tpu_dist_store::Client;

/// The limit on each step of our own connection. After a failure, the store is polled.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a wait for markers also looks for its keys. A rank whose Python store hides the `TCPStore` sets none.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

pub struct TorchStore {
    store: Py<PyAny>,
    /// The `TCPStore` under all prefixes.
    root: Option<Py<PyAny>>,
    connection: Connection,
    /// The keys whose markers are awaited, and when they were last looked for.
    awaited: Option<(Vec<String>, Instant)>,
    /// Keys that are polled, because another prefix's writes have set their markers.
    polled: Vec<String>,
}

enum Connection {
    Unopened { host: String, port: u16 },
    Open(Client),
    Unavailable,
}

fn marker(key: &str) -> String {
    format!("tpu_dist/written/{key}")
}

impl TorchStore {
    pub fn new(store: Bound<PyAny>) -> PyResult<Self> {
        let torch = store.py().import("torch.distributed")?;
        let mut root = store.clone();
        while root.is_instance(&torch.getattr("PrefixStore")?)? {
            root = root.getattr("underlying_store")?;
        }
        let (root, connection) = if root.is_instance(&torch.getattr("TCPStore")?)? {
            let (host, port) = (root.getattr("host")?.extract()?, root.getattr("port")?.extract()?);
            (Some(root.unbind()), Connection::Unopened { host, port })
        } else {
            (None, Connection::Unavailable)
        };
        Ok(Self { store: store.unbind(), root, connection, awaited: None, polled: Vec::new() })
    }

    fn has(&self, keys: &[String]) -> io::Result<bool> {
        Python::attach(|py| self.store.call_method1(py, "check", (keys,))?.is_truthy(py))
            .map_err(io::Error::other)
    }

    /// Whether the markers of `keys` exist within `timeout`, if there is a way to wait for them.
    fn await_markers(&mut self, keys: &[String], timeout: Duration) -> Option<bool> {
        if let Connection::Unopened { host, port } = &self.connection {
            let client = Client::connect(host, *port, CONNECTION_TIMEOUT);
            self.connection = client.map_or(Connection::Unavailable, Connection::Open);
        }
        let Connection::Open(client) = &mut self.connection else { return None };
        let markers: Vec<String> = keys.iter().map(|key| marker(key)).collect();
        client.wait(&markers, timeout).inspect_err(|_| self.connection = Connection::Unavailable).ok()
    }
}

impl Store for TorchStore {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let write = |py: Python| {
            self.store.call_method1(py, "set", (key, PyBytes::new(py, value)))?;
            // On the same connection, so the server has the value before its marker.
            if let Some(root) = &self.root {
                root.call_method1(py, "set", (marker(key), ""))?;
            }
            Ok(())
        };
        Python::attach(write).map_err(io::Error::other::<PyErr>)
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let read = |py: Python| self.store.call_method1(py, "get", (key,))?.extract(py);
        self.has(&[key.to_owned()])?
            .then(|| Python::attach(read).map_err(io::Error::other::<PyErr>))
            .transpose()
    }

    fn append(&mut self, key: &str, tail: &[u8]) -> io::Result<bool> {
        // A store written in Python may lack it. One that is broken fails at its next use.
        Ok(Python::attach(|py| self.store.call_method1(py, "append", (key, PyBytes::new(py, tail))).is_ok()))
    }

    fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        let awaited = self.awaited.take();
        let looked = match awaited.filter(|(awaited, at)| awaited == keys && at.elapsed() < LOOK_INTERVAL) {
            Some((_, at)) => at,
            None if self.has(keys)? => return Ok(true),
            None => Instant::now(),
        };
        match (self.polled != keys).then(|| self.await_markers(keys, timeout)).flatten() {
            Some(true) if self.has(keys)? => return Ok(true),
            Some(true) => self.polled = keys.to_vec(),
            Some(false) => self.awaited = Some((keys.to_vec(), looked)),
            None => std::thread::sleep(timeout),
        }
        Ok(false)
    }

    fn multi_get(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        Python::attach(|py| self.store.call_method1(py, "multi_get", (keys,))?.extract(py))
            .map_err(io::Error::other::<PyErr>)
    }
}
