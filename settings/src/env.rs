//! The values of the variables.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::form::{Form, List};
use crate::setting::{Error, Setting};

/// A copy of an environment. White space around a value is ignored, and an empty variable is unset.
///
/// It holds secrets, and so has no `Debug`.
#[derive(Clone, Default)]
pub struct Env(BTreeMap<String, OsString>);

impl Env {
    /// This process's variables, as they are now.
    pub fn of_process() -> Self {
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value))).collect()
    }

    /// The value that was given, if any.
    pub fn get<F: Form>(&self, setting: Setting<F>) -> Result<Option<F::Output>, Error> {
        setting.parse(self.given(setting.name))
    }

    /// The value that was given, or else the table's default. It is an error if there is neither.
    pub fn value<F: Form>(&self, setting: Setting<F>) -> Result<F::Output, Error> {
        self.get(setting)?.map_or_else(|| setting.default_value(), Ok)
    }

    /// Whether any value was given, good or bad.
    pub fn is_set<F: Form>(&self, setting: Setting<F>) -> bool {
        setting.trim(self.given(setting.name)).is_some()
    }

    /// The text that was given, if it is UTF-8.
    pub fn text<F: Form<Output = String>>(&self, setting: Setting<F>) -> Option<&str> {
        setting.trim(self.given(setting.name))?.to_str()
    }

    /// The path that was given.
    pub fn path<F: Form<Output = String>>(&self, setting: Setting<F>) -> Option<&Path> {
        setting.trim(self.given(setting.name)).map(Path::new)
    }

    /// The items that were given.
    pub fn list(&self, setting: Setting<List>) -> Vec<String> {
        List.parse(&self.given(setting.name).to_string_lossy()).unwrap_or_default()
    }

    /// The names of all variables, whether the table has them or not.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// A variable exactly as it was given, or nothing. This is for a family of names, such as `PET_*`, and for
    /// passing a variable on.
    pub fn given(&self, name: &str) -> &OsStr {
        self.0.get(name).map(OsString::as_os_str).unwrap_or_default()
    }

    /// Changes this copy only.
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.to_owned(), value.into());
    }

    /// Changes this copy only.
    pub fn unset(&mut self, name: &str) {
        self.0.remove(name);
    }
}

impl<K: Into<String>, V: Into<OsString>> FromIterator<(K, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
