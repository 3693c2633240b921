//! process-group
