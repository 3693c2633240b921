//! Counts what a thread asks of the store and of the C library.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::*;

/// What one rank has used. Sockets are all that it opened, so it never held more.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub requests: usize,
    /// Of keys and values, both ways.
    pub bytes: usize,
    pub sockets: usize,
    pub threads: usize,
}

thread_local! {
    static SOCKETS: Cell<usize> = const { Cell::new(0) };
    static THREADS: Cell<usize> = const { Cell::new(0) };
}

fn count_socket(result: libc::c_long) -> c_int {
    SOCKETS.set(SOCKETS.get() + usize::from(result >= 0));
    result as c_int
}

// The linker prefers these three to the C library's, for all code in the test program.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: the caller's arguments are passed on as they are.
    count_socket(unsafe { libc::syscall(libc::SYS_socket, family, kind, protocol) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(socket: c_int, peer: *mut c_void, length: *mut c_void, flags: c_int) -> c_int {
    // SAFETY: as above.
    count_socket(unsafe { libc::syscall(libc::SYS_accept4, socket, peer, length, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(a: *mut c_void, b: *mut c_void, c: *mut c_void, d: *mut c_void) -> c_int {
    type Create = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void, *mut c_void) -> c_int;
    THREADS.set(THREADS.get() + 1);
    // SAFETY: the C library's function takes four pointers, which are the caller's.
    unsafe {
        let create = libc::dlsym(libc::RTLD_NEXT, c"pthread_create".as_ptr());
        std::mem::transmute::<*mut c_void, Create>(create)(a, b, c, d)
    }
}

#[derive(Default)]
struct Slot {
    value: Mutex<Option<Vec<u8>>>,
    written: Condvar,
}

/// The keys that all ranks share. A write wakes only those that wait for it, as a TCPStore's does.
#[derive(Default)]
pub struct Table(Mutex<HashMap<String, Arc<Slot>>>);

impl Table {
    fn slot(&self, key: &str) -> Arc<Slot> {
        self.0.lock().entry(key.to_owned()).or_default().clone()
    }

    /// How many ranks have signed in.
    pub fn present(&self) -> usize {
        let slots = self.0.lock();
        let lists = slots.iter().filter(|(key, _)| key.ends_with("/present"));
        lists.map(|(_, slot)| slot.value.lock().as_ref().map_or(0, Vec::len) / size_of::<u32>()).sum()
    }

    /// How many of the keys with `part` in their names have been written.
    pub fn written(&self, part: &str) -> usize {
        self.0.lock().iter().filter(|(key, slot)| key.contains(part) && slot.value.lock().is_some()).count()
    }
}

/// One rank's connection. Like the TCPStore client's, a wait that is taken up again is no new request.
pub struct CountingStore<'a> {
    table: &'a Table,
    cost: Cost,
    waiting: Vec<String>,
    /// A wait lasts at least this long, which hides from a rank how slowly thousands of threads start.
    pub shortest_wait: Duration,
}

impl<'a> CountingStore<'a> {
    pub fn new(table: &'a Table) -> Self {
        Self { table, cost: Cost::default(), waiting: Vec::new(), shortest_wait: Duration::ZERO }
    }

    /// The cost so far. The calling thread must be the rank.
    pub fn cost(&self) -> Cost {
        Cost { sockets: SOCKETS.get(), threads: THREADS.get(), ..self.cost }
    }

    fn request(&mut self, keys: &[impl AsRef<str>]) {
        self.waiting.clear();
        self.cost.requests += 1;
        self.cost.bytes += keys.iter().map(|key| key.as_ref().len()).sum::<usize>();
    }

    fn read(&mut self, key: &str) -> Option<Vec<u8>> {
        self.table.slot(key).value.lock().clone().inspect(|value| self.cost.bytes += value.len())
    }
}

impl Store for CountingStore<'_> {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        assert!(value.len() <= tpu_dist_store::MAX_VALUE_BYTES, "{key} is too large for a TCPStore");
        self.request(&[key]);
        self.cost.bytes += value.len();
        let slot = self.table.slot(key);
        *slot.value.lock() = Some(value.to_owned());
        slot.written.notify_all();
        Ok(())
    }

    fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.request(&[key]);
        Ok(self.read(key))
    }

    fn append(&mut self, key: &str, tail: &[u8]) -> io::Result<bool> {
        self.request(&[key]);
        self.cost.bytes += tail.len();
        self.table.slot(key).value.lock().get_or_insert_default().extend(tail);
        Ok(true)
    }

    fn wait(&mut self, keys: &[String], timeout: Duration) -> io::Result<bool> {
        if self.waiting != keys {
            self.request(keys);
        }
        let deadline = std::time::Instant::now() + timeout.max(self.shortest_wait);
        let is_ready = keys.iter().map(|key| self.table.slot(key)).all(|slot| {
            let mut value = slot.value.lock();
            slot.written.wait_while_until(&mut value, |value| value.is_none(), deadline);
            value.is_some()
        });
        self.waiting = if is_ready { Vec::new() } else { keys.to_vec() };
        Ok(is_ready)
    }

    fn multi_get(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        self.request(keys);
        Ok(keys.iter().map(|key| self.read(key).unwrap()).collect())
    }
}

#[test]
fn sockets_and_threads_are_counted() {
    let table = Table::default();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let _near = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let _far = listener.accept().unwrap();
    std::thread::spawn(|| {}).join().unwrap();
    let cost = CountingStore::new(&table).cost();
    assert_eq!((cost.sockets, cost.threads), (3, 1));
}
