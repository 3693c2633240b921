//! Remarks that anyone on the network can cause.

use std::collections::HashSet;

use super::console::say;

const MAX_REMARKS: usize = 64;

/// Says each once, and only so many.
#[derive(Default)]
pub struct Remarks(HashSet<String>);

impl Remarks {
    pub fn say(&mut self, text: String) {
        if self.0.len() < MAX_REMARKS && self.0.insert(text.clone()) {
            say(text);
        }
    }
}
