//! What workers write: cut into whole lines, labelled, and sent to the console and to files.

mod console;
mod folders;
mod lines;
mod pump;
mod tables;

pub use console::{flush, open, say};
pub use folders::Folders;
pub use pump::{Pump, Sinks, Tail};
pub use tables::{forget_tables, without_shown_tables};
