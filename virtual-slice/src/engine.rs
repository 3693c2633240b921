//! Loads OpenXLA's CPU plugin, and calls into it.

use std::sync::LazyLock;

use tpu_dist_pjrt::{Plugin, sys};
use tpu_dist_settings::{Env, vars};

use crate::error::{Error, Result, code};
use crate::job::required;
use crate::{ffi, quiet};

/// A library is loaded once for the process, and never unloaded.
pub(crate) fn engine() -> Result<Plugin> {
    fn load() -> Result<Plugin> {
        let env = Env::of_process();
        let path = required(&env, vars::TPU_DIST_VIRTUAL_ENGINE)?;
        let engine = Plugin::load(&path)?;
        if !env.value(vars::TPU_DIST_VIRTUAL_VERBOSE)? {
            // An engine that cannot be quietened still works.
            let _ = quiet::silence(path.as_ref());
        }
        ffi::register(engine)?;
        Ok(engine)
    }
    static ENGINE: LazyLock<Result<Plugin>> = LazyLock::new(load);
    ENGINE.clone()
}

/// Calls one of the engine's entries. A failure keeps the engine's code.
///
/// # Safety
/// `args` must be valid for `function`.
pub(crate) unsafe fn invoke<Args>(
    name: &'static str,
    function: Option<unsafe extern "C" fn(*mut Args) -> *mut sys::PJRT_Error>,
    args: *mut Args,
) -> Result<()> {
    let function =
        function.ok_or_else(|| Error::new(code::UNIMPLEMENTED, format!("the engine lacks {name}")))?;
    // SAFETY: the caller's promise. The code is read before `check` destroys the error.
    unsafe {
        let error = function(args);
        if error.is_null() {
            return Ok(());
        }
        let engine = engine()?;
        let asked =
            tpu_dist_pjrt::call!(engine, PJRT_Error_GetCode, PJRT_Error_GetCode_Args { error: error });
        let code = asked.map_or(code::INTERNAL, |asked| asked.code);
        engine.check(name, error).map_err(|error| Error::new(code, error.to_string()))
    }
}

/// Calls the engine's own version of an entry with the caller's arguments. It needs an `unsafe` block.
macro_rules! forward {
    ($function:ident, $args:expr) => {
        $crate::engine::invoke(stringify!($function), $crate::engine::engine()?.api().$function, $args)
    };
}
pub(crate) use forward;

/// Calls an entry of the engine with the named arguments, and gives them back. It needs an `unsafe` block.
macro_rules! ask {
    ($function:ident, $args:ident { $($field:ident : $value:expr),* $(,)? }) => {{
        let mut args = tpu_dist_pjrt::sys::$args::new();
        $(args.$field = $value;)*
        $crate::engine::engine()
            .and_then(|engine| $crate::engine::invoke(stringify!($function), engine.api().$function, &mut args))
            .map(|()| args)
    }};
}
pub(crate) use ask;

/// A pointer to one of the engine's objects.
#[repr(transparent)]
pub(crate) struct Handle<T>(pub *mut T);

// SAFETY: PJRT's objects may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

pub(crate) type Buffer = Handle<sys::PJRT_Buffer>;

/// An event of the engine that is ours to destroy.
pub(crate) struct Event(Handle<sys::PJRT_Event>);

impl Event {
    /// Fires when the buffer is computed, or its launch has failed.
    ///
    /// # Safety
    /// `buffer` must be live.
    pub unsafe fn of(buffer: Buffer) -> Result<Self> {
        // SAFETY: the caller's promise.
        let ready =
            unsafe { ask!(PJRT_Buffer_ReadyEvent, PJRT_Buffer_ReadyEvent_Args { buffer: buffer.0 }) }?;
        Ok(Self(Handle(ready.event)))
    }

    /// # Safety
    /// `event` must be live, and be destroyed in no other way.
    pub unsafe fn from_raw(event: *mut sys::PJRT_Event) -> Self {
        Self(Handle(event))
    }

    pub fn has_fired(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        Ok(unsafe { ask!(PJRT_Event_IsReady, PJRT_Event_IsReady_Args { event: self.0.0 }) }?.is_ready)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        unsafe { ask!(PJRT_Event_Await, PJRT_Event_Await_Args { event: self.0.0 }) }.map(drop)
    }

    pub fn into_raw(self) -> *mut sys::PJRT_Event {
        std::mem::ManuallyDrop::new(self).0.0
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        let _ = unsafe { ask!(PJRT_Event_Destroy, PJRT_Event_Destroy_Args { event: self.0.0 }) };
    }
}

/// # Safety
/// Nothing may use `buffer` afterwards.
pub(crate) unsafe fn destroy_buffer(buffer: Buffer) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { ask!(PJRT_Buffer_Destroy, PJRT_Buffer_Destroy_Args { buffer: buffer.0 }) }.map(drop)
}

/// # Safety
/// `buffer` must be live.
pub(crate) unsafe fn size_of_buffer(Handle(buffer): Buffer) -> Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { ask!(PJRT_Buffer_OnDeviceSizeInBytes, PJRT_Buffer_OnDeviceSizeInBytes_Args { buffer: buffer }) }
        .map(|answer| answer.on_device_size_in_bytes)
}
