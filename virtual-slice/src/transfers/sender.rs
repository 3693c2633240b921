//! This device's sends: one queue, and a thread that empties it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};
use tpu_dist_fabric::Traffic;
use tpu_dist_pjrt::{raw_slice, sys};

use super::Descriptor;
use super::connection::{Address, Caller, Connection};
use crate::engine::{Buffer, Event, Handle, ask};
use crate::error::{Error, Result, code};
use crate::job::Job;
use crate::layouts::element_size;

static TCP_BYTES: AtomicU64 = AtomicU64::new(0);
static DCN_BYTES: AtomicU64 = AtomicU64::new(0);

type Done = Box<dyn FnOnce(Result<()>) + Send>;

struct Transfer {
    to: Descriptor,
    /// The engine writes them until `copied` has fired.
    bytes: Vec<u8>,
    len: usize,
    copied: Event,
    done: Done,
}

/// Whether sends are held up on purpose.
#[derive(Default)]
struct Stall(Mutex<bool>, Condvar);

#[derive(Default)]
pub(crate) struct Sender {
    thread: Mutex<Option<(mpsc::Sender<Transfer>, JoinHandle<()>)>>,
    stall: Arc<Stall>,
}

impl Sender {
    /// What this process's transfers have sent between hosts, added to `traffic`.
    pub fn add_traffic(mut traffic: Traffic) -> Traffic {
        traffic.tcp_bytes += TCP_BYTES.load(Ordering::Relaxed);
        traffic.dcn_bytes += DCN_BYTES.load(Ordering::Relaxed);
        traffic
    }

    /// # Safety
    /// `buffer` must be live.
    pub(super) unsafe fn queue(
        &self,
        job: &Job,
        Handle(buffer): Buffer,
        to: Descriptor,
        done: Done,
    ) -> Result<()> {
        // SAFETY: the caller's promise; the buffer owns its dimensions.
        let (element, dims) = unsafe {
            let dims = ask!(PJRT_Buffer_Dimensions, PJRT_Buffer_Dimensions_Args { buffer: buffer })?;
            let element =
                ask!(PJRT_Buffer_ElementType, PJRT_Buffer_ElementType_Args { buffer: buffer })?.type_;
            (element, raw_slice(dims.dims, dims.num_dims))
        };
        if (element, dims) != (to.element, &to.dims) {
            return Err(Error::new(
                code::INVALID_ARGUMENT,
                format!(
                    "a buffer of {dims:?} and element type {element} is sent to one of {:?} and element type {}, \
                     which would corrupt a TPU's memory",
                    to.dims, to.element
                ),
            ));
        }
        let mut thread = self.thread.lock();
        let (queue, _) = match &mut *thread {
            Some(thread) => thread,
            none => none.insert(self.start(job)?),
        };
        let len = dims.iter().product::<i64>() as usize * element_size(element)?;
        let mut bytes = Vec::<u8>::with_capacity(len);
        // As on a TPU, the bytes go in the buffer's own layout.
        let mut args = sys::PJRT_Buffer_ToHostBuffer_Args::new();
        (args.src, args.dst, args.dst_size) = (buffer, bytes.as_mut_ptr().cast(), len);
        // SAFETY: the caller's promise, and the queue's thread keeps the bytes until the event has fired.
        let copied = unsafe {
            crate::layouts::to_host(&mut args)?;
            Event::from_raw(args.event)
        };
        // The thread outlives the queue.
        let _ = queue.send(Transfer { to, bytes, len, copied, done });
        Ok(())
    }

    fn start(&self, job: &Job) -> Result<(mpsc::Sender<Transfer>, JoinHandle<()>)> {
        let ((queue, transfers), stall) = (mpsc::channel::<Transfer>(), self.stall.clone());
        let mut links =
            Links { streams: HashMap::new(), caller: Caller::new(job)?, slice: job.own_device().slice };
        let run = move || {
            for Transfer { to, mut bytes, len, copied, done } in transfers {
                // SAFETY: the engine has written that many.
                let contents = copied.wait().inspect(|()| unsafe { bytes.set_len(len) });
                stall.1.wait_while(&mut stall.0.lock(), |is_stalled| *is_stalled);
                let sent = links.send(&to, contents.is_ok().then_some(&bytes));
                done(contents.and(sent));
            }
        };
        Ok((queue, thread::Builder::new().name("virtual-send".into()).spawn(run)?))
    }

    pub fn set_stalled(&self, is_stalled: bool) {
        *self.stall.0.lock() = is_stalled;
        self.stall.1.notify_all();
    }

    /// Sends what is queued, and ends the thread.
    pub fn finish(&self) {
        self.set_stalled(false);
        let thread = self.thread.lock().take().map(|(_, thread)| thread);
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }
}

struct Links {
    streams: HashMap<Address, Connection>,
    caller: Caller,
    slice: u32,
}

impl Links {
    fn write(&mut self, to: &Descriptor, contents: Option<&[u8]>) -> std::io::Result<()> {
        let Connection { stream, is_other_host } = match self.streams.entry(to.address) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.caller.call(&to.address)?),
        };
        stream.write_all(&[&to.token[..], &[contents.is_some().into()]].concat())?;
        let contents = contents.unwrap_or_default();
        let is_other_slice = to.slice != self.slice;
        let is_other_host = is_other_slice || *is_other_host;
        TCP_BYTES.fetch_add(contents.len() as u64 * u64::from(is_other_host), Ordering::Relaxed);
        DCN_BYTES.fetch_add(contents.len() as u64 * u64::from(is_other_slice), Ordering::Relaxed);
        stream.write_all(contents)?;
        stream.flush()
    }

    fn send(&mut self, to: &Descriptor, contents: Option<&[u8]>) -> Result<()> {
        self.write(to, contents).map_err(|error| {
            self.streams.remove(&to.address);
            Error::new(code::UNAVAILABLE, format!("a transfer cannot reach its device: {error}"))
        })
    }
}
