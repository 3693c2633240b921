//! Serialises an executable that was itself loaded from bytes.
//!
//! The engine leaves the machine code out when it does that. The core does it whenever `torch.compile` caches
//! an executable that came from the core's own cache, so the original bytes are kept and given back.
//!
//! Each `unsafe` function replaces the PJRT entry that takes its arguments, under that entry's safety contract.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tpu_dist_pjrt::sys;

use crate::Result;
use crate::table::forward;

/// By the address of a loaded executable, or of a plain handle on one.
static ORIGINALS: Mutex<BTreeMap<usize, Arc<Vec<u8>>>> = Mutex::new(BTreeMap::new());

pub(crate) fn keep(loaded: *mut sys::PJRT_LoadedExecutable, bytes: &[u8]) {
    ORIGINALS.lock().insert(loaded.addr(), Arc::new(bytes.to_vec()));
}

pub(crate) fn forget(address: usize) {
    ORIGINALS.lock().remove(&address);
}

pub(crate) unsafe fn get_executable(args: &mut sys::PJRT_LoadedExecutable_GetExecutable_Args) -> Result<()> {
    // SAFETY: the caller's arguments.
    unsafe { forward!(PJRT_LoadedExecutable_GetExecutable, args) }?;
    let mut originals = ORIGINALS.lock();
    if let Some(bytes) = originals.get(&args.loaded_executable.addr()).cloned() {
        originals.insert(args.executable.addr(), bytes);
    }
    Ok(())
}

pub(crate) unsafe fn destroy(args: &mut sys::PJRT_Executable_Destroy_Args) -> Result<()> {
    forget(args.executable.addr());
    // SAFETY: the caller's arguments.
    Ok(unsafe { forward!(PJRT_Executable_Destroy, args) }?)
}

pub(crate) unsafe fn serialize(args: &mut sys::PJRT_Executable_Serialize_Args) -> Result<()> {
    unsafe extern "C" fn release(bytes: *mut sys::PJRT_SerializedExecutable) {
        // SAFETY: it came from `into_raw` below, and is released once.
        drop(unsafe { Arc::from_raw(bytes.cast::<Vec<u8>>()) });
    }
    let Some(bytes) = ORIGINALS.lock().get(&args.executable.addr()).cloned() else {
        // SAFETY: the caller's arguments.
        return Ok(unsafe { forward!(PJRT_Executable_Serialize, args) }?);
    };
    (args.serialized_bytes, args.serialized_bytes_size) = (bytes.as_ptr().cast(), bytes.len());
    args.serialized_executable = Arc::into_raw(bytes).cast_mut().cast();
    args.serialized_executable_deleter = Some(release);
    Ok(())
}
