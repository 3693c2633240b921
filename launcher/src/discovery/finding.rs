//! The outcome of looking for something.

/// Not to have found a thing is different from having failed to look. Whoever needs it decides whether that is fatal.
#[derive(Default)]
pub enum Finding<T> {
    Found(T),
    /// It is not there, or was not looked for.
    #[default]
    Absent,
    /// It may well be there, but cannot be had, for this reason.
    Failed(String),
}

impl<T> Finding<T> {
    pub fn found(&self) -> Option<&T> {
        if let Self::Found(value) = self { Some(value) } else { None }
    }

    pub fn failure(&self) -> Option<&str> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }
}
