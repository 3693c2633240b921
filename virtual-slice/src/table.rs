//! The function table: the engine's own, with a few entries replaced.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use tpu_dist_pjrt::{Plugin, call, raw_slice, sys};

use crate::job::{Job, required};
use crate::{Result, callbacks, compile, devices, execute, ffi, host_memory, serialized};

/// OpenXLA's CPU plugin.
pub(crate) fn engine() -> Result<Plugin> {
    fn load() -> Result<Plugin> {
        let path = required("TPU_DIST_VIRTUAL_ENGINE")?;
        let engine = Plugin::load(&path)?;
        if std::env::var_os("TPU_DIST_VIRTUAL_VERBOSE").is_none() {
            // An engine that cannot be quietened still works.
            let _ = crate::quiet::silence(path.as_ref());
        }
        ffi::register(engine)?;
        Ok(engine)
    }
    static ENGINE: LazyLock<Result<Plugin>> = LazyLock::new(load);
    ENGINE.as_ref().copied().map_err(|error| error.to_string().into())
}

/// Calls the engine's own version of an entry with the caller's arguments. It needs an `unsafe` block.
macro_rules! forward {
    ($function:ident, $args:expr) => {{
        let engine = $crate::table::engine()?;
        let function = engine.api().$function.ok_or(concat!("the engine lacks ", stringify!($function)))?;
        engine.check(stringify!($function), function($args))
    }};
}
pub(crate) use forward;

// Our errors are boxed strings. The lowest bit of the address tells them from the engine's.
fn our_error(error: *const sys::PJRT_Error) -> Option<*mut String> {
    (error.addr() & 1 == 1).then(|| error.map_addr(|address| address - 1).cast_mut().cast())
}

/// Runs `body`, and gives the reason if it fails or panics: neither may cross into C.
pub(crate) fn attempt(body: impl FnOnce() -> Result<()>) -> Option<String> {
    let outcome = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err("a bug in the plugin; see stderr".into()));
    outcome.err().map(|error| format!("virtual slice: {error}"))
}

/// A C entry point for `unsafe fn(&mut Args) -> Result<()>`.
macro_rules! entry {
    ($body:path, $args:ty) => {{
        unsafe extern "C" fn entry(args: *mut $args) -> *mut sys::PJRT_Error {
            // SAFETY: PJRT's contract makes `args`, and what it points to, valid for the call.
            let failure = attempt(|| unsafe { $body(&mut *args) });
            failure.map_or(std::ptr::null_mut(), |text| {
                Box::into_raw(Box::new(text)).map_addr(|address| address + 1).cast()
            })
        }
        Some(entry as unsafe extern "C" fn(*mut $args) -> *mut sys::PJRT_Error)
    }};
}

unsafe extern "C" fn destroy_error(args: *mut sys::PJRT_Error_Destroy_Args) {
    // SAFETY: the error came from `entry!` or from the engine, and is destroyed once.
    unsafe {
        match our_error((*args).error) {
            Some(text) => drop(Box::from_raw(text)),
            None => _ = engine().map(|engine| engine.api().PJRT_Error_Destroy.map(|function| function(args))),
        }
    }
}

unsafe extern "C" fn error_message(args: *mut sys::PJRT_Error_Message_Args) {
    // SAFETY: the error is live, and owns the message.
    unsafe {
        match our_error((*args).error).map(|text| &*text) {
            Some(text) => ((*args).message, (*args).message_size) = (text.as_ptr().cast(), text.len()),
            None => _ = engine().map(|engine| engine.api().PJRT_Error_Message.map(|function| function(args))),
        }
    }
}

unsafe fn error_code(args: &mut sys::PJRT_Error_GetCode_Args) -> Result<()> {
    match our_error(args.error) {
        Some(_) => args.code = sys::PJRT_Error_Code_PJRT_Error_Code_FAILED_PRECONDITION,
        // SAFETY: the caller's arguments.
        None => unsafe { forward!(PJRT_Error_GetCode, args) }?,
    }
    Ok(())
}

unsafe fn initialize(_: &mut sys::PJRT_Plugin_Initialize_Args) -> Result<()> {
    Job::get().and_then(|_| engine()).map(drop)
}

/// The TpuTopology extension, of which a custom kernel needs `chip_count`.
#[repr(C)]
struct TopologyExtension {
    base: sys::PJRT_Extension_Base,
    functions: [Option<unsafe extern "C" fn(*mut CountArgs) -> *mut sys::PJRT_Error>; 64],
}

#[repr(C)]
struct CountArgs {
    struct_size: usize,
    topology: *const c_void,
    count: i32,
}

unsafe fn chip_count(args: &mut CountArgs) -> Result<()> {
    args.count = Job::get()?.topology.slice().chips() as i32;
    Ok(())
}

unsafe fn unknown_query(_: &mut CountArgs) -> Result<()> {
    Err("this question about the TPU's topology has no answer here".into())
}

fn topology_extension(next: *mut sys::PJRT_Extension_Base) -> *mut sys::PJRT_Extension_Base {
    const TPU_TOPOLOGY: u32 = 16;
    const CHIP_COUNT: usize = 10;
    let base =
        sys::PJRT_Extension_Base { struct_size: size_of::<TopologyExtension>(), type_: TPU_TOPOLOGY, next };
    let mut functions = [entry!(unknown_query, CountArgs); 64];
    functions[CHIP_COUNT] = entry!(chip_count, CountArgs);
    Box::into_raw(Box::new(TopologyExtension { base, functions })).cast()
}

/// A copy of the engine's whole table, which is longer than the one that `pjrt-sys` knows. With no engine, an
/// empty table, whose `PJRT_Plugin_Initialize` says why.
fn copy_of_engine() -> &'static mut sys::PJRT_Api {
    let mut words = vec![0usize; 512];
    let api = words.as_mut_ptr().cast::<sys::PJRT_Api>();
    // SAFETY: the engine's table has `struct_size` bytes, and `words` is longer than `PJRT_Api`.
    unsafe {
        match engine() {
            Ok(engine) => {
                let known = (engine.api().struct_size / size_of::<usize>()).min(words.len());
                std::ptr::copy_nonoverlapping(
                    std::ptr::from_ref(engine.api()).cast(),
                    api.cast::<usize>(),
                    known,
                );
            }
            Err(_) => {
                (*api).struct_size = size_of::<sys::PJRT_Api>();
                (*api).pjrt_api_version = sys::PJRT_Api_Version {
                    minor_version: sys::PJRT_API_MINOR as i32,
                    ..sys::PJRT_Api_Version::new()
                };
            }
        }
        std::mem::forget(words);
        &mut *api
    }
}

fn build() -> usize {
    use sys::*;
    let api = copy_of_engine();
    let allocate = entry!(host_memory::allocate, host_memory::AllocateArgs);
    api.extension_start = host_memory::extension(allocate, topology_extension(api.extension_start));
    api.PJRT_Error_Destroy = Some(destroy_error);
    api.PJRT_Error_Message = Some(error_message);
    api.PJRT_Error_GetCode = entry!(error_code, PJRT_Error_GetCode_Args);
    api.PJRT_Plugin_Initialize = entry!(initialize, PJRT_Plugin_Initialize_Args);

    api.PJRT_Client_Create = entry!(devices::create_client, PJRT_Client_Create_Args);
    api.PJRT_Client_PlatformVersion = entry!(devices::platform_version, PJRT_Client_PlatformVersion_Args);
    api.PJRT_Client_ProcessIndex = entry!(devices::own_process, PJRT_Client_ProcessIndex_Args);
    api.PJRT_Client_AddressableDevices = entry!(devices::addressable, PJRT_Client_AddressableDevices_Args);
    api.PJRT_Client_LookupDevice = entry!(devices::lookup, PJRT_Client_LookupDevice_Args);
    api.PJRT_Client_DefaultDeviceAssignment =
        entry!(devices::assignment, PJRT_Client_DefaultDeviceAssignment_Args);
    api.PJRT_Device_IsAddressable = entry!(devices::is_addressable, PJRT_Device_IsAddressable_Args);
    api.PJRT_DeviceDescription_Id = entry!(devices::id, PJRT_DeviceDescription_Id_Args);
    api.PJRT_DeviceDescription_ProcessIndex =
        entry!(devices::process, PJRT_DeviceDescription_ProcessIndex_Args);
    api.PJRT_DeviceDescription_Kind = entry!(devices::kind, PJRT_DeviceDescription_Kind_Args);
    api.PJRT_DeviceDescription_Attributes =
        entry!(devices::attributes, PJRT_DeviceDescription_Attributes_Args);

    api.PJRT_Client_Compile = entry!(compile::compile, PJRT_Client_Compile_Args);
    api.PJRT_Executable_DeserializeAndLoad =
        entry!(execute::deserialize, PJRT_Executable_DeserializeAndLoad_Args);
    api.PJRT_Executable_Serialize = entry!(serialized::serialize, PJRT_Executable_Serialize_Args);
    api.PJRT_Executable_Destroy = entry!(serialized::destroy, PJRT_Executable_Destroy_Args);
    api.PJRT_LoadedExecutable_GetExecutable =
        entry!(serialized::get_executable, PJRT_LoadedExecutable_GetExecutable_Args);
    api.PJRT_Executable_OutputMemoryKinds =
        entry!(execute::memory_kinds, PJRT_Executable_OutputMemoryKinds_Args);
    api.PJRT_LoadedExecutable_AddressableDevices =
        entry!(execute::devices, PJRT_LoadedExecutable_AddressableDevices_Args);
    api.PJRT_LoadedExecutable_Execute = entry!(execute::execute, PJRT_LoadedExecutable_Execute_Args);
    api.PJRT_LoadedExecutable_Destroy = entry!(execute::destroy, PJRT_LoadedExecutable_Destroy_Args);
    api.PJRT_Event_OnReady = entry!(callbacks::on_ready, PJRT_Event_OnReady_Args);
    api.PJRT_Buffer_Destroy = entry!(callbacks::destroy_buffer, PJRT_Buffer_Destroy_Args);
    std::ptr::from_mut(api).expose_provenance()
}

pub(crate) fn get() -> *const sys::PJRT_Api {
    static TABLE: LazyLock<usize> = LazyLock::new(build);
    std::ptr::with_exposed_provenance(*TABLE)
}

/// The name of a loaded executable's module.
///
/// # Safety
/// `loaded` must be a live executable of the engine.
pub(crate) unsafe fn module_name(loaded: *mut sys::PJRT_LoadedExecutable) -> Result<Vec<u8>> {
    let engine = engine()?;
    // SAFETY: the caller's promise; the name is copied before its owner is destroyed.
    unsafe {
        let plain = call!(
            engine,
            PJRT_LoadedExecutable_GetExecutable,
            PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable: loaded }
        )?
        .executable;
        let name = call!(engine, PJRT_Executable_Name, PJRT_Executable_Name_Args { executable: plain });
        let name =
            name.map(|name| raw_slice(name.executable_name.cast(), name.executable_name_size).to_vec());
        call!(engine, PJRT_Executable_Destroy, PJRT_Executable_Destroy_Args { executable: plain })?;
        Ok(name?)
    }
}
