//! Finds the user's source line behind a call, cheaply enough to do it for every call.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

/// Past this many functions the cache starts again, since a program can make code objects for ever.
const MAX_FUNCTIONS: usize = 4096;

static LIBRARIES: OnceLock<Vec<String>> = OnceLock::new();

thread_local! {
    static ASSUMED: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
}

struct Function {
    /// Held so that its address is not reused.
    _code: Py<PyAny>,
    file: String,
    is_users: bool,
    sites: HashMap<i32, Arc<str>>,
}

/// Sets the folders whose code is not the user's.
#[pyfunction]
pub fn skip_frames_under(folders: Vec<String>) {
    let _ = LIBRARIES.set(folders);
}

fn describe(code: Bound<PyAny>) -> Function {
    let path = code.getattr("co_filename").map(|path| path.to_string()).unwrap_or_default();
    let is_library =
        LIBRARIES.get().is_some_and(|folders| folders.iter().any(|folder| path.starts_with(folder)));
    let file = Path::new(&path).file_name().map_or(path.clone(), |name| name.to_string_lossy().into_owned());
    Function { _code: code.unbind(), file, is_users: !is_library, sites: HashMap::new() }
}

#[pyfunction]
pub fn call_site(py: Python) -> String {
    current(py).to_string()
}

/// Gives this thread the line of the call that it is about to make for another.
#[pyfunction]
pub fn assume_site(site: &str) {
    ASSUMED.set(Some(site.into()));
}

/// The innermost line outside the libraries, such as `train.py:88`. The autograd thread has none, so there it is
/// the line at which the main thread waits.
pub fn current(py: Python) -> Arc<str> {
    // SAFETY: the thread is attached, and the frame is borrowed or null.
    let own = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let main = || py.import("tpu_dist._threads").and_then(|threads| threads.call_method0("main_frame")).ok();
    users_line(py, own)
        .or_else(|| ASSUMED.with_borrow(Clone::clone))
        .or_else(|| users_line(py, main().filter(|frame| !frame.is_none())))
        .unwrap_or_else(|| "(unknown line)".into())
}

/// `next` is a frame.
fn users_line<'py>(py: Python<'py>, mut next: Option<Bound<'py, PyAny>>) -> Option<Arc<str>> {
    static FUNCTIONS: LazyLock<Mutex<HashMap<usize, Function>>> = LazyLock::new(Mutex::default);
    while let Some(frame) = next {
        // SAFETY: `frame` is a frame, and the result is a new reference.
        let code = unsafe { Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast()) };
        let key = code.as_ptr().addr();
        // No Python code may run under the lock: it could let in another thread that wants it.
        let known = FUNCTIONS.lock().get(&key).map(|function| function.is_users);
        let is_users = known.unwrap_or_else(|| {
            let (function, mut functions) = (describe(code), FUNCTIONS.lock());
            let old = (functions.len() >= MAX_FUNCTIONS).then(|| std::mem::take(&mut *functions));
            let is_users = functions.entry(key).or_insert(function).is_users;
            drop((functions, old));
            is_users
        });
        if is_users && let Some(Function { file, sites, .. }) = FUNCTIONS.lock().get_mut(&key) {
            // SAFETY: `frame` is a frame.
            let line = unsafe { ffi::PyFrame_GetLineNumber(frame.as_ptr().cast()) };
            return Some(sites.entry(line).or_insert_with(|| format!("{file}:{line}").into()).clone());
        }
        next = frame.getattr(intern!(py, "f_back")).ok().filter(|back| !back.is_none());
    }
    None
}
