//! Runs Python's signal handlers during a call, so that the handlers' own calls come after it.
//!
//! A handler must run promptly, since it may raise or set a flag. But it runs on top of the call that is waiting,
//! which may hold its group's turn or be half way through the fabric, and so could not end before the handler does.
//! So during a call a handler is only noted. The call's next wait starts it as a greenlet, on the same thread. If it
//! then makes a call of its own, it is set aside, and goes on once the first call has ended.
//!
//! A handler is never started from the Python that a call runs, such as a compile: pybind11 and torch keep state for
//! each thread that must be unwound in order.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

type Object = Py<PyAny>;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    InCall,
    /// In a handler that has interrupted a call.
    InHandler,
}

/// A handler that has yet to end.
enum Due {
    /// With its arguments.
    Noted(Object, Py<PyTuple>),
    /// Its greenlet, and the guard that keeps torch's modes as the interrupted call had them.
    SetAside(Object, Object),
}

thread_local! {
    static PLACE: Cell<Place> = const { Cell::new(Place::Outside) };
    /// Saves a usual call the look at `DUE`.
    static ANY_DUE: Cell<bool> = const { Cell::new(false) };
    static DUE: RefCell<VecDeque<Due>> = const { RefCell::new(VecDeque::new()) };
}

fn add(due: Due) {
    DUE.with_borrow_mut(|all| all.push_back(due));
    ANY_DUE.set(true);
}

fn current_greenlet(py: Python) -> PyResult<Bound<PyAny>> {
    py.import("greenlet")?.call_method0("getcurrent")
}

/// pyo3 counts for each thread how often it is attached. This makes the count 1 on both sides of every switch.
fn switch(py: Python, greenlet: &Object, args: &Py<PyTuple>) -> PyResult<()> {
    py.detach(|| Python::attach(|py| greenlet.call_method1(py, "switch", args.bind(py)).map(drop)))
}

/// Runs a handler until it ends or makes a call.
fn start(py: Python, handler: Object, args: &Py<PyTuple>) -> PyResult<()> {
    let greenlet = py.import("greenlet")?.call_method1("greenlet", (handler,))?;
    greenlet.setattr("gr_context", current_greenlet(py)?.getattr("gr_context")?)?;
    let restore_modes = py.import("tpu_dist._signals")?.call_method0("modes_now")?;
    PLACE.set(Place::InHandler);
    let outcome = switch(py, greenlet.as_unbound(), args);
    PLACE.set(Place::InCall);
    if greenlet.is_truthy()? {
        add(Due::SetAside(greenlet.unbind(), restore_modes.call0()?.unbind()));
    }
    outcome
}

/// For each tick of a wait. It fails with what a handler raises.
#[pyfunction]
pub fn run_handlers(py: Python) -> PyResult<()> {
    py.check_signals()?;
    let next =
        |all: &mut VecDeque<Due>| all.remove(all.iter().position(|due| matches!(due, Due::Noted(..)))?);
    while PLACE.get() == Place::InCall
        && let Some(Due::Noted(handler, args)) = DUE.with_borrow_mut(next)
    {
        start(py, handler, &args)?;
    }
    Ok(())
}

/// Runs every handler to its end, after a call that ended in `outcome`. As anywhere, a handler's exception wins.
#[cold]
fn finish<T>(py: Python, mut outcome: PyResult<T>) -> PyResult<T> {
    ANY_DUE.set(false);
    for due in DUE.take() {
        let ended = match due {
            Due::Noted(handler, args) => handler.call1(py, args.bind(py)).map(drop),
            Due::SetAside(greenlet, modes) => modes
                .call_method0(py, "close")
                .and_then(|_| switch(py, &greenlet, &PyTuple::empty(py).unbind())),
        };
        // One whose call finds the group broken must not hide the Ctrl-C that broke it.
        let is_stopping = |error: &PyErr| !error.is_instance_of::<pyo3::exceptions::PyException>(py);
        if let Err(error) = ended
            && !outcome.as_ref().is_err_and(is_stopping)
        {
            outcome = Err(error);
        }
    }
    outcome
}

#[cold]
fn give_way(py: Python) -> PyResult<()> {
    switch(py, current_greenlet(py)?.getattr("parent")?.as_unbound(), &PyTuple::empty(py).unbind())
}

/// Puts [`PLACE`] back, after a panic too.
struct Restore(Place);

impl Drop for Restore {
    fn drop(&mut self) {
        PLACE.set(self.0);
    }
}

/// Makes `body` one call: no call of a handler comes in the middle of it.
#[inline]
pub fn one_call<T>(py: Python, body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    match PLACE.get() {
        Place::InCall => return body(),
        Place::InHandler => give_way(py)?,
        Place::Outside => {}
    }
    PLACE.set(Place::InCall);
    let restore = Restore(Place::Outside);
    let outcome = body();
    drop(restore);
    if ANY_DUE.get() { finish(py, outcome) } else { outcome }
}

/// For a part of a call that runs the program's own code, whose calls each stand alone. The handlers that are due
/// still wait for the end of the whole.
pub fn apart<T>(body: impl FnOnce() -> T) -> T {
    let _restore = Restore(PLACE.replace(Place::Outside));
    let due = ANY_DUE.replace(false).then(|| DUE.take());
    let outcome = body();
    due.into_iter().flatten().for_each(add);
    outcome
}

/// [`one_call`] for a function of Python's.
#[pyfunction]
fn as_one_call(
    function: &Bound<PyAny>,
    args: &Bound<PyTuple>,
    kwargs: Option<&Bound<PyDict>>,
) -> PyResult<Object> {
    one_call(function.py(), || function.call(args, kwargs).map(Bound::unbind))
}

/// [`apart`] for a function of Python's.
#[pyfunction]
fn call_apart(function: &Bound<PyAny>) -> PyResult<Object> {
    apart(|| function.call0().map(Bound::unbind))
}

/// What Python calls in place of the program's handler.
#[pyclass(frozen)]
struct Handler {
    #[pyo3(get)]
    own: Object,
}

#[pymethods]
impl Handler {
    #[new]
    fn new(own: Object) -> Self {
        Self { own }
    }

    #[pyo3(signature = (*args))]
    fn __call__(&self, args: Bound<PyTuple>) -> PyResult<()> {
        let py = args.py();
        if PLACE.get() == Place::InCall {
            add(Due::Noted(self.own.clone_ref(py), args.unbind()));
            return Ok(());
        }
        self.own.call1(py, args).map(drop)
    }
}

/// Calls `replace`, which gives Python another handler for `signal`, and keeps what the kernel has for it. A library
/// may have put its own before Python's.
#[pyfunction]
fn keeping_action(signal: i32, replace: &Bound<PyAny>) -> PyResult<()> {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::uninit();
    // SAFETY: it only writes `action`.
    if unsafe { libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()) } != 0 {
        return Err(std::io::Error::last_os_error().into());
    }
    let outcome = replace.call0().map(drop);
    // SAFETY: the kernel has just given this action for this signal.
    unsafe { libc::sigaction(signal, action.as_ptr(), std::ptr::null_mut()) };
    outcome
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(run_handlers, module)?)?;
    module.add_function(wrap_pyfunction!(as_one_call, module)?)?;
    module.add_function(wrap_pyfunction!(call_apart, module)?)?;
    module.add_function(wrap_pyfunction!(keeping_action, module)?)?;
    module.add_class::<Handler>()
}
