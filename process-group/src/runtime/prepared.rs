//! A call that has passed its checks, and can be made again and again.

use std::sync::{Arc, OnceLock};

use crate::call::packing::Packing;
use crate::call::{Call, Checked};
use crate::error::{Error, Result};
use crate::state::communicator::Communicator;

/// A call that suits its group. It keeps what is worked out for it, so a caller that keeps it pays for that once.
#[derive(Clone)]
pub struct Prepared {
    pub(crate) checked: Arc<Checked>,
    packing: OnceLock<Packing>,
    /// The key of its communicator.
    key: u128,
}

impl Prepared {
    pub(crate) fn new(group: &Communicator, call: Call, on_device: bool) -> Result<Self> {
        let checked = Arc::new(Checked::new(call, group.me, group.size(), on_device)?);
        Ok(Self { checked, packing: OnceLock::new(), key: group.identity.key })
    }

    /// The call.
    pub fn call(&self) -> &Call {
        &self.checked.call
    }

    /// How many parts it gives and takes. Its memory grows with them.
    pub fn parts(&self) -> usize {
        self.checked.parts()
    }

    /// For a call that needs no other member's sizes, on a group of `size`.
    pub(crate) fn packing(&self, size: usize) -> Packing {
        self.packing.get_or_init(|| Packing::new(&self.checked, size, None)).clone()
    }

    pub(crate) fn on(&self, group: &Communicator) -> Result<Arc<Checked>> {
        match self.key == group.identity.key {
            true => Ok(self.checked.clone()),
            false => Err(Error::Invalid("the call was prepared for another group or kind of memory".into())),
        }
    }
}
