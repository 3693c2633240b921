//! torch-tpu 0.2.0 keeps a device buffer for each Python scalar that a thread has used, and has no call that
//! frees them. This finds that cache by its symbols, and empties it as the end of the thread would.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSymbol, ReadCache, SymbolKind};
use pyo3::exceptions::PyLookupError;
use pyo3::prelude::*;

const CACHE: &str =
    "_ZZN9torch_tpu12_GLOBAL__N_110MakeBufferERKN3c106ScalarESt8optionalINS1_10ScalarTypeEEE10scalar_map";
/// The name holds Abseil's release. In that one, a map whose bytes are all zero is empty.
const DESTRUCTOR: &CStr = c"_ZN4absl12lts_2026052618container_internal12raw_hash_setINS1_17FlatHashMapPolicy\
    IN9torch_tpu14HashableScalarENS4_15DeviceBufferRefEEEJEED2Ev";

#[pyclass(frozen)]
pub struct ScalarCache {
    /// A handle that is never closed.
    library: usize,
    /// Within the library's thread-local storage.
    offset: usize,
    bytes: usize,
    destructor: unsafe extern "C" fn(*mut u8),
}

fn missing(what: impl std::fmt::Display) -> PyErr {
    PyLookupError::new_err(format!("torch-tpu's cache of scalars cannot be found: {what}"))
}

fn loaded(path: &CStr) -> PyResult<*mut c_void> {
    // SAFETY: with RTLD_NOLOAD this runs no code of the library.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if handle.is_null() { Err(missing(format_args!("{path:?} is not loaded"))) } else { Ok(handle) }
}

/// The cache's offset and size. It is a local symbol, which the loader does not know.
fn place_in(library: &Path) -> PyResult<(usize, usize)> {
    let contents = ReadCache::new(File::open(library)?);
    let file = object::File::parse(&contents).map_err(missing)?;
    let symbol = file.symbol_by_name(CACHE).filter(|symbol| symbol.kind() == SymbolKind::Tls);
    let symbol = symbol.ok_or_else(|| missing("it has no symbol"))?;
    Ok((symbol.address() as usize, symbol.size() as usize))
}

#[pymethods]
impl ScalarCache {
    /// `extension` is any of torch-tpu's that is loaded.
    #[new]
    fn new(extension: PathBuf) -> PyResult<Self> {
        let extension = loaded(&CString::new(extension.as_os_str().as_bytes())?)?;
        // SAFETY: the handle is open, `dladdr` fills `info` if it succeeds, and the symbol's name gives its type.
        let (destructor, path) = unsafe {
            let destructor = libc::dlsym(extension, DESTRUCTOR.as_ptr());
            let mut info: libc::Dl_info = std::mem::zeroed();
            if destructor.is_null() || libc::dladdr(destructor, &mut info) == 0 {
                return Err(missing("it has no destructor"));
            }
            (
                std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut u8)>(destructor),
                CStr::from_ptr(info.dli_fname),
            )
        };
        let (offset, bytes) = place_in(Path::new(OsStr::from_bytes(path.to_bytes())))?;
        Ok(Self { library: loaded(path)? as usize, offset, bytes, destructor })
    }

    /// Empties the calling thread's. Operations that have not run yet hold their own references.
    fn clear(&self, py: Python) {
        py.detach(|| {
            let mut storage: *mut u8 = std::ptr::null_mut();
            // SAFETY: the storage is this thread's alone, and stays null until the thread has used the library.
            // A map that was never made is all zeros too.
            unsafe {
                libc::dlinfo(self.library as *mut c_void, libc::RTLD_DI_TLS_DATA, (&raw mut storage).cast());
                if !storage.is_null() {
                    let map = storage.add(self.offset);
                    (self.destructor)(map);
                    map.write_bytes(0, self.bytes);
                }
            }
        });
    }
}
