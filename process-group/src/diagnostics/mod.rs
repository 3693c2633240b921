//! Asks the other ranks what they are doing, and says what went wrong.

pub mod chain;
pub mod credentials;
pub mod device_failure;
pub mod explain;
pub mod observer;
pub mod report;
pub mod stacks;
pub mod status;
pub mod stragglers;
pub mod supervision;
pub mod survey;
pub mod table;
pub mod timeouts;
