//! What workers write: cut into whole lines, labelled, and sent to the console and to files.

mod console;
mod folders;
mod lines;
mod log_file;
mod pump;
mod remarks;
mod sinks;
mod tables;

pub use console::{Log, flush, has_lost_output, open, say, say_lost};
pub use folders::{Folders, temporary_folder};
pub use pump::{Pump, Tail};
pub use remarks::Remarks;
pub use sinks::Sinks;
pub use tables::{forget_tables, without_shown_tables};
