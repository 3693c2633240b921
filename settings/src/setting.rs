//! One row of the table.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use crate::form::{Form, Value};

/// Why a variable has no value. Each names the variable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs)]
pub enum Error {
    #[error("{name} must be {expected}, not {text:?}")]
    Malformed { name: &'static str, expected: String, text: String },
    /// The bytes are not shown, since they may be a secret.
    #[error("{name} must be UTF-8 text")]
    NotText { name: &'static str },
    #[error("{name} is not set")]
    Unset { name: &'static str },
}

/// A variable whose values have the form `F`. It displays as its name.
#[derive(Clone, Copy)]
pub struct Setting<F> {
    /// Its name in the environment.
    pub name: &'static str,
    pub(crate) form: F,
    /// What holds while it is unset, as a user would write it.
    pub(crate) default: Option<&'static str>,
}

/// How much of a bad value an error shows.
const SHOWN_CHARACTERS: usize = 200;

impl<F: Form> Setting<F> {
    /// `given` without the white space around it, unless that leaves the variable unset.
    pub(crate) fn trim(self, given: &OsStr) -> Option<&OsStr> {
        let trimmed = match given.to_str() {
            Some(text) if self.form.means_unset(text.trim()) => return None,
            Some(text) => OsStr::new(text.trim()),
            None => OsStr::from_bytes(given.as_bytes().trim_ascii()),
        };
        Some(trimmed).filter(|trimmed| !trimmed.is_empty())
    }

    /// The value of `given`, or `None` if it leaves the variable unset.
    pub fn parse(self, given: &OsStr) -> Result<Option<F::Output>, Error> {
        let (name, Some(trimmed)) = (self.name, self.trim(given)) else { return Ok(None) };
        let text = trimmed.to_str().ok_or(Error::NotText { name })?;
        self.form.parse(text).map(Some).ok_or_else(|| Error::Malformed {
            name,
            expected: self.form.expected(),
            text: text.chars().take(SHOWN_CHARACTERS).collect(),
        })
    }

    /// What holds while it is unset. It is an error if nothing does.
    pub fn default_value(self) -> Result<F::Output, Error> {
        self.parse(self.default.unwrap_or_default().as_ref())?.ok_or(Error::Unset { name: self.name })
    }
}

impl<F> fmt::Display for Setting<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// A [`Setting`] of any form.
pub trait Row: Sync {
    /// Its name in the environment.
    fn name(&self) -> &'static str;
    /// The values that it takes, in words.
    fn expected(&self) -> String;
    /// What holds while it is unset, as a user would write it.
    fn default(&self) -> Option<&'static str>;
    /// As [`Setting::parse`].
    fn read(&self, given: &OsStr) -> Result<Option<Value>, Error>;
}

impl<F: Form> Row for Setting<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn expected(&self) -> String {
        self.form.expected()
    }

    fn default(&self) -> Option<&'static str> {
        self.default
    }

    fn read(&self, given: &OsStr) -> Result<Option<Value>, Error> {
        Ok(self.parse(given)?.map(|value| self.form.erase(value)))
    }
}
