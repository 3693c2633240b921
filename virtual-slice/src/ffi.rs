//! The custom call's handler, on version 0.1 of XLA's foreign function interface.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tpu_dist_collectives::DType;
use tpu_dist_fabric::Region;
use tpu_dist_pjrt::{Plugin, raw_slice, sys};

use crate::plan::{COMPLEX, Plan};
use crate::serve::{self, Array};
use crate::{Result, table};

pub(crate) const TARGET: &str = "tpu_dist_virtual_collective";

#[repr(C)]
struct Head {
    size: usize,
    extension: *mut MetadataExtension,
}

#[repr(C)]
struct Version {
    head: Head,
    major: i32,
    minor: i32,
}

#[repr(C)]
struct Metadata {
    size: usize,
    version: Version,
    traits: u32,
}

#[repr(C)]
struct MetadataExtension {
    size: usize,
    kind: u32,
    next: *mut c_void,
    metadata: *mut Metadata,
}

#[repr(C)]
struct ErrorArgs {
    head: Head,
    message: *const c_char,
    code: u32,
}

#[repr(C)]
struct Api {
    head: Head,
    version: Version,
    internal: *const c_void,
    create_error: unsafe extern "C" fn(*mut ErrorArgs) -> *mut c_void,
}

#[repr(C)]
struct Buffer {
    head: Head,
    element: u32,
    data: *mut u8,
    rank: usize,
    dims: *const usize,
}

#[repr(C)]
struct Buffers {
    head: Head,
    len: usize,
    kinds: *const u32,
    items: *const *const Buffer,
}

#[repr(C)]
struct Span {
    data: *const u8,
    len: usize,
}

#[repr(C)]
struct Attributes {
    head: Head,
    len: usize,
    kinds: *const u32,
    names: *const *const Span,
    values: *const *const Span,
}

#[repr(C)]
struct Frame {
    head: Head,
    api: *const Api,
    context: *mut c_void,
    stage: u32,
    arguments: Buffers,
    results: Buffers,
    attributes: Attributes,
}

#[repr(C)]
struct RegisterArgs {
    size: usize,
    name: Span,
    handler: unsafe extern "C" fn(*mut Frame) -> *mut c_void,
    platform: Span,
    traits: u32,
}

#[repr(C)]
struct FfiExtension {
    base: sys::PJRT_Extension_Base,
    other_functions: [*const c_void; 2],
    register: unsafe extern "C" fn(*mut RegisterArgs) -> *mut sys::PJRT_Error,
}

/// Tells the engine of the handler.
pub(crate) fn register(engine: Plugin) -> Result<()> {
    let span = |text: &'static str| Span { data: text.as_ptr(), len: text.len() };
    let size = std::mem::offset_of!(RegisterArgs, traits) + size_of::<u32>();
    let mut args = RegisterArgs { size, name: span(TARGET), handler, platform: span("Host"), traits: 0 };
    // SAFETY: the engine's list of extensions lives for ever, and each one's size is checked before it is read.
    unsafe {
        let mut extensions =
            std::iter::successors(engine.api().extension_start.as_ref(), |base| base.next.as_ref());
        let ffi = extensions.find(|base| {
            base.type_ == sys::PJRT_Extension_Type_PJRT_Extension_Type_FFI
                && base.struct_size >= size_of::<FfiExtension>()
        });
        let ffi =
            std::ptr::from_ref(ffi.ok_or("the engine takes no custom calls; it must be xla-cpu-pjrt 0.0.1")?)
                .cast::<FfiExtension>();
        Ok(engine.check("register_handler", ((*ffi).register)(&mut args))?)
    }
}

/// The custom call's `backend_config`: a dictionary in MLIR's syntax, whose one string is the plan.
pub(crate) fn config(plan: &Plan) -> Result<String> {
    let escaped: String = serde_json::to_vec(plan)?.iter().map(|byte| format!("\\{byte:02x}")).collect();
    Ok(format!("{{plan = \"{escaped}\"}}"))
}

fn parse_plan(text: &[u8]) -> Result<Arc<Plan>> {
    static PLANS: LazyLock<Mutex<HashMap<Vec<u8>, Arc<Plan>>>> = LazyLock::new(Mutex::default);
    let mut plans = PLANS.lock();
    if let Some(plan) = plans.get(text) {
        return Ok(plan.clone());
    }
    Ok(plans.entry(text.to_owned()).or_insert(Arc::new(serde_json::from_slice(text)?)).clone())
}

/// # Safety
/// `buffers` must be from a live call frame.
unsafe fn arrays<'a>(buffers: &Buffers) -> Result<Vec<Array<'a>>> {
    // SAFETY: the frame's buffers are dense, and stay valid until the handler returns.
    unsafe {
        let array = |&buffer: &*const Buffer| {
            let Buffer { element, data, rank, dims, .. } = *buffer;
            let real = DType::ALL.iter().find(|dtype| dtype.xla_code() == element).map(|&dtype| (dtype, 1));
            let complex = || COMPLEX.iter().find(|&&(code, _)| code == element).map(|&(_, dtype)| (dtype, 2));
            let (dtype, parts) = real
                .or_else(complex)
                .ok_or_else(|| format!("collectives on XLA's element type {element} are not supported"))?;
            let dims = raw_slice(dims, rank);
            Ok(Array {
                dtype,
                dims,
                data: Region::from_raw(data, dims.iter().product::<usize>() * dtype.size() * parts),
            })
        };
        raw_slice(buffers.items, buffers.len).iter().map(array).collect()
    }
}

/// # Safety
/// `frame` must be a live call frame.
unsafe fn run(frame: &Frame) -> Result<()> {
    const STRING: u32 = 4;
    // SAFETY: the caller's promise; the attribute's kind is checked before it is read.
    unsafe {
        if raw_slice(frame.attributes.kinds, frame.attributes.len) != [STRING] {
            return Err("the custom call has no plan".into());
        }
        let text = &**frame.attributes.values;
        let plan = parse_plan(raw_slice(text.data, text.len))?;
        let (arguments, results) = (arrays(&frame.arguments)?, arrays(&frame.results)?);
        // What follows the operands and the results only keeps the calls in order.
        serve::serve(&plan, &arguments[..plan.operands], &results[..results.len() - 1])
    }
}

unsafe extern "C" fn handler(frame: *mut Frame) -> *mut c_void {
    const METADATA: u32 = 1;
    const ABORTED: u32 = 10;
    // SAFETY: XLA passes a valid frame, and copies the error's message.
    unsafe {
        let frame = &*frame;
        if let Some(query) = frame.head.extension.as_ref().filter(|extension| extension.kind == METADATA) {
            let metadata = &mut *query.metadata;
            // The engine silently drops a handler that answers a later version.
            metadata.version = Version {
                head: Head { size: size_of::<Version>(), extension: std::ptr::null_mut() },
                major: 0,
                minor: 1,
            };
            metadata.traits = 0;
            return std::ptr::null_mut();
        }
        let Some(reason) = table::attempt(|| run(frame)) else { return std::ptr::null_mut() };
        let message = CString::new(reason.replace('\0', " ")).unwrap_or_default();
        let head = Head {
            size: std::mem::offset_of!(ErrorArgs, code) + size_of::<u32>(),
            extension: std::ptr::null_mut(),
        };
        ((*frame.api).create_error)(&mut ErrorArgs { head, message: message.as_ptr(), code: ABORTED })
    }
}
