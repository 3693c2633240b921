//! compile-handshake
