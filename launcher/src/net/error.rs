//! Why a host has no connection to the coordinator.

pub enum ConnectError {
    /// Worth another try. The text reads on from "waiting for".
    Transient(String),
    Fatal(String),
}
