//! Loads a plugin and calls into it.

use std::path::Path;

use crate::{Error, sys};

/// Calls one function of a plugin with the named arguments, and gives the argument struct back.
///
/// It must stand in an `unsafe` block: every pointer has to be valid for that function.
#[macro_export]
macro_rules! call {
    ($plugin:expr, $function:ident, $args:ident { $($field:ident : $value:expr),* $(,)? }) => {{
        #[allow(unused_mut)]
        let mut args = $crate::sys::$args::new();
        $(args.$field = $value;)*
        let plugin: $crate::Plugin = $plugin;
        match plugin.api().$function {
            Some(function) => plugin.check(stringify!($function), function(&mut args)).map(|()| args),
            None => Err($crate::Error::Call {
                function: stringify!($function),
                message: "the plugin does not have this function".into(),
            }),
        }
    }};
}

/// A slice from C, where an empty one may have a null pointer.
///
/// # Safety
/// Unless `len` is zero, `data` must point to `len` values that outlive `'a`.
pub unsafe fn raw_slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

/// # Safety
/// As for [`raw_slice`].
pub(crate) unsafe fn text(data: *const std::ffi::c_char, len: usize) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { raw_slice(data.cast(), len) }).into_owned()
}

/// A loaded plugin. It is never unloaded, since plugins leave threads running.
#[derive(Clone, Copy)]
pub struct Plugin(&'static sys::PJRT_Api);

// SAFETY: the table never changes, and PJRT's functions may be called from any thread.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

impl Plugin {
    /// Loads and initialises the shared library at `path`, which runs its code.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let failed = |reason: String| Error::Load { path: path.to_owned(), reason };
        // SAFETY: a library that exports `GetPjrtApi` promises this signature, and a table that lives as
        // long as the library. Every version of the table starts with its size and its version.
        let (api, version) = unsafe {
            let library = libloading::Library::new(path).map_err(|error| failed(error.to_string()))?;
            let get = library.get::<unsafe extern "C" fn() -> *const sys::PJRT_Api>(b"GetPjrtApi");
            let api = get.map_err(|_| failed("it does not export GetPjrtApi".into()))?();
            std::mem::forget(library);
            if api.is_null() {
                return Err(failed("GetPjrtApi returned no function table".into()));
            }
            (api, (*api).pjrt_api_version)
        };
        let (major, minor) = (version.major_version, version.minor_version);
        if major != sys::PJRT_API_MAJOR as i32 || minor < sys::PJRT_API_MINOR as i32 {
            return Err(Error::Version { path: path.to_owned(), major, minor });
        }
        // SAFETY: a table of this version or a later one has every entry of ours.
        let plugin = Self(unsafe { &*api });
        // SAFETY: the call takes no pointer.
        unsafe { call!(plugin, PJRT_Plugin_Initialize, PJRT_Plugin_Initialize_Args {}) }?;
        Ok(plugin)
    }

    /// The plugin's function table.
    pub fn api(self) -> &'static sys::PJRT_Api {
        self.0
    }

    /// Turns what a PJRT function returned into a `Result`.
    ///
    /// # Safety
    /// `error` must be null, or an error of this plugin that nothing else will destroy.
    pub unsafe fn check(self, function: &'static str, error: *mut sys::PJRT_Error) -> Result<(), Error> {
        if error.is_null() {
            return Ok(());
        }
        let (mut read, mut destroy) =
            (sys::PJRT_Error_Message_Args::new(), sys::PJRT_Error_Destroy_Args::new());
        (read.error, destroy.error) = (error, error);
        // SAFETY: the message is copied before the error that owns it is destroyed.
        let message = unsafe {
            self.0.PJRT_Error_Message.inspect(|function| function(&mut read));
            let message = text(read.message, read.message_size);
            self.0.PJRT_Error_Destroy.inspect(|function| function(&mut destroy));
            message
        };
        Err(Error::Call { function, message })
    }

    /// Waits for `event` and destroys it.
    ///
    /// # Safety
    /// `event` must be an event of this plugin that nothing else will destroy.
    pub unsafe fn finish(self, event: *mut sys::PJRT_Event) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            let outcome = call!(self, PJRT_Event_Await, PJRT_Event_Await_Args { event: event });
            call!(self, PJRT_Event_Destroy, PJRT_Event_Destroy_Args { event: event })?;
            outcome.map(drop)
        }
    }
}
