//! Keeps the engine's threads from destroying buffers.
//!
//! The core drops buffers in its event callbacks, which run on the engine's few threads. Destroying a buffer
//! waits for the engine's other work on it, which needs those same threads. So such a buffer is put aside until
//! the next launch.

use std::cell::Cell;
use std::ffi::c_void;

use parking_lot::Mutex;
use tpu_dist_pjrt::{call, sys};

use crate::Result;
use crate::table::{engine, forward};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// The addresses of the buffers that are yet to be destroyed.
static PUT_ASIDE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

type Callback = (sys::PJRT_Event_OnReadyCallback, *mut c_void);

unsafe extern "C" fn run_callback(error: *mut sys::PJRT_Error, boxed: *mut c_void) {
    let nested = IN_CALLBACK.replace(true);
    // SAFETY: `on_ready` made the box, and the engine calls this once.
    unsafe {
        if let (Some(callback), argument) = *Box::from_raw(boxed.cast::<Callback>()) {
            callback(error, argument);
        }
    }
    IN_CALLBACK.set(nested);
}

/// Replaces `PJRT_Event_OnReady`, under its safety contract.
pub(crate) unsafe fn on_ready(args: &mut sys::PJRT_Event_OnReady_Args) -> Result<()> {
    let callers: Callback = (args.callback, args.user_arg);
    let user_arg = Box::into_raw(Box::new(callers)).cast();
    let mut own = sys::PJRT_Event_OnReady_Args { callback: Some(run_callback), user_arg, ..*args };
    // SAFETY: the caller's event.
    Ok(unsafe { forward!(PJRT_Event_OnReady, &mut own) }?)
}

/// Replaces `PJRT_Buffer_Destroy`, under its safety contract.
pub(crate) unsafe fn destroy_buffer(args: &mut sys::PJRT_Buffer_Destroy_Args) -> Result<()> {
    if IN_CALLBACK.get() {
        PUT_ASIDE.lock().push(args.buffer.expose_provenance());
        return Ok(());
    }
    // SAFETY: the caller's arguments.
    Ok(unsafe { forward!(PJRT_Buffer_Destroy, args) }?)
}

/// Destroys what has been put aside, unless this thread is in a callback too.
pub(crate) fn sweep() -> Result<()> {
    let addresses = if IN_CALLBACK.get() { Vec::new() } else { std::mem::take(&mut *PUT_ASIDE.lock()) };
    for buffer in addresses.into_iter().map(std::ptr::with_exposed_provenance_mut) {
        // SAFETY: its owner has given it up.
        unsafe { call!(engine()?, PJRT_Buffer_Destroy, PJRT_Buffer_Destroy_Args { buffer: buffer }) }?;
    }
    Ok(())
}
