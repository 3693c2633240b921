//! Changes the arguments of one class that is written in C. Python lets nobody set such a class's `__new__`, and a
//! subclass in its place would not be the type of the objects that C code makes.

use std::ptr::null_mut;
use std::sync::OnceLock;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};

/// Where `tp_new` is among the words of a type object. It is checked before use.
const NEW_WORD: usize = 39;

/// The class's own `tp_new`, and the function that changes its arguments.
static ADAPTED: OnceLock<(ffi::newfunc, Py<PyAny>)> = OnceLock::new();

unsafe extern "C" fn new(
    class: *mut ffi::PyTypeObject,
    args: *mut ffi::PyObject,
    kwargs: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    let (own, adapt) = ADAPTED.get().expect("it is set before this function is installed");
    Python::attach(|py| {
        // SAFETY: Python lends a tuple, and a dictionary or null.
        let given =
            unsafe { (Bound::from_borrowed_ptr(py, args), Bound::from_borrowed_ptr_or_opt(py, kwargs)) };
        let adapted: PyResult<(Bound<PyTuple>, Bound<PyDict>)> =
            adapt.bind(py).call1(given).and_then(|pair| pair.extract());
        match adapted {
            // SAFETY: these are the arguments that a `tp_new` takes.
            Ok((args, kwargs)) => unsafe { own(class, args.as_ptr(), kwargs.as_ptr()) },
            Err(error) => {
                error.restore(py);
                null_mut()
            }
        }
    })
}

/// `adapt` gets a call's positional arguments, and its keywords or `None`. It gives both back.
#[pyfunction]
pub fn adapt_constructor(class: &Bound<PyType>, adapt: Py<PyAny>) -> PyResult<()> {
    let object = class.as_type_ptr();
    // SAFETY: a type object has more than `NEW_WORD` words, and the GIL keeps other threads from it. The word is
    // written only if Python agrees that it holds `tp_new`.
    unsafe {
        let word = object.cast::<Option<ffi::newfunc>>().add(NEW_WORD);
        let own = (*word)
            .filter(|&own| own as *mut std::ffi::c_void == ffi::PyType_GetSlot(object, ffi::Py_tp_new));
        let own = own.ok_or_else(|| PyTypeError::new_err("this Python lays its types out in another way"))?;
        ADAPTED.set((own, adapt)).map_err(|_| PyTypeError::new_err("only one class can be adapted"))?;
        *word = Some(new);
    }
    Ok(())
}
