//! Runs executables on this process's device, those with collectives in the order of their launch.
//!
//! Each function replaces the PJRT entry that takes its arguments, under that entry's safety contract.

use std::collections::BTreeSet;
use std::ffi::c_char;

use parking_lot::Mutex;
use tpu_dist_pjrt::{call, raw_slice, sys};

use crate::rewrite::MODULE_PREFIX;
use crate::table::{engine, forward, module_name};
use crate::{Result, callbacks, devices, serialized};

/// The addresses of the loaded executables that hold collectives.
static COLLECTIVE: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Notes whether a newly loaded executable holds collectives. The mark is in its name, which is serialised.
///
/// # Safety
/// `loaded` must be a live executable of the engine.
pub(crate) unsafe fn adopt(loaded: *mut sys::PJRT_LoadedExecutable) -> Result<()> {
    // SAFETY: the caller's promise.
    if unsafe { module_name(loaded) }?.starts_with(MODULE_PREFIX.as_bytes()) {
        COLLECTIVE.lock().insert(loaded.addr());
    }
    Ok(())
}

pub(crate) unsafe fn deserialize(args: &mut sys::PJRT_Executable_DeserializeAndLoad_Args) -> Result<()> {
    // SAFETY: the caller's arguments, then the executable that they gave.
    unsafe {
        forward!(PJRT_Executable_DeserializeAndLoad, args)?;
        serialized::keep(
            args.loaded_executable,
            raw_slice(args.serialized_executable.cast(), args.serialized_executable_size),
        );
        adopt(args.loaded_executable)
    }
}

pub(crate) unsafe fn destroy(args: &mut sys::PJRT_LoadedExecutable_Destroy_Args) -> Result<()> {
    COLLECTIVE.lock().remove(&args.executable.addr());
    serialized::forget(args.executable.addr());
    // SAFETY: the caller's arguments.
    Ok(unsafe { forward!(PJRT_LoadedExecutable_Destroy, args) }?)
}

pub(crate) unsafe fn devices(args: &mut sys::PJRT_LoadedExecutable_AddressableDevices_Args) -> Result<()> {
    (args.addressable_devices, args.num_addressable_devices) = (devices::own_list(), 1);
    Ok(())
}

/// The engine refuses this question, and `torch.compile` needs its answer.
pub(crate) unsafe fn memory_kinds(args: &mut sys::PJRT_Executable_OutputMemoryKinds_Args) -> Result<()> {
    const KIND: &str = "device";
    /// Addresses and lengths. Callers keep pointers into them, so a list that is too short is left in place.
    static LISTS: Mutex<(&[usize], &[usize])> = Mutex::new((&[], &[]));
    // SAFETY: the caller's executable.
    let count = unsafe {
        call!(
            engine()?,
            PJRT_Executable_NumOutputs,
            PJRT_Executable_NumOutputs_Args { executable: args.executable }
        )
    }?
    .num_outputs;
    let mut lists = LISTS.lock();
    if lists.0.len() < count {
        *lists =
            (vec![KIND.as_ptr().expose_provenance(); 2 * count].leak(), vec![KIND.len(); 2 * count].leak());
    }
    (args.num_outputs, args.memory_kinds, args.memory_kind_sizes) =
        (count, lists.0.as_ptr().cast::<*const c_char>(), lists.1.as_ptr());
    Ok(())
}

pub(crate) unsafe fn execute(args: &mut sys::PJRT_LoadedExecutable_Execute_Args) -> Result<()> {
    /// The event of the last launch that held collectives.
    static LAST: Mutex<usize> = Mutex::new(0);
    if args.num_devices != 1 {
        return Err(format!(
            "a process drives one device, but the launch has arguments for {}",
            args.num_devices
        )
        .into());
    }
    callbacks::sweep()?;
    args.execute_device = devices::own();
    if !COLLECTIVE.lock().contains(&args.executable.addr()) {
        // SAFETY: the caller's arguments.
        return Ok(unsafe { forward!(PJRT_LoadedExecutable_Execute, args) }?);
    }
    // The engine starts a launch when its inputs are ready, which differs from rank to rank. A TPU keeps order.
    let (engine, mut last) = (engine()?, LAST.lock());
    // SAFETY: `LAST` owns its event. A module with collectives has a result, which `rewrite` sees to.
    unsafe {
        if *last != 0 {
            // That launch's failure belongs to whoever reads its results.
            let _ = engine.finish(std::ptr::with_exposed_provenance_mut(std::mem::take(&mut *last)));
        }
        forward!(PJRT_LoadedExecutable_Execute, args)?;
        let ready = call!(
            engine,
            PJRT_Buffer_ReadyEvent,
            PJRT_Buffer_ReadyEvent_Args { buffer: **args.output_lists }
        )?;
        *last = ready.event.expose_provenance();
    }
    Ok(())
}
