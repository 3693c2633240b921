//! PyTorch's TCPStore protocol: a small blocking [`Client`] and, with the feature `server`, the server
//! that `tpurun` runs. Either works with torch's own other half.
//!
//! The protocol has no authentication, so nothing secret belongs in a store.
//!
//! ```
//! # use std::time::Duration;
//! # let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
//! # let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
//! # let port = listener.local_addr()?.port();
//! # let serving = async move { tpu_dist_store::Server::default().serve(listener.accept().await?.0).await };
//! # std::thread::spawn(move || runtime.block_on(serving));
//! let mut store = tpu_dist_store::Client::connect("127.0.0.1", port, Duration::from_secs(10))?;
//! assert_eq!(store.try_get("greeting")?, None);
//! store.set("greeting", b"hello")?;
//! assert_eq!(store.try_get("greeting")?.as_deref(), Some(&b"hello"[..]));
//! assert_eq!(store.add("visitors", 2)?, 2);
//! # Ok::<(), std::io::Error>(())
//! ```

mod client;
#[cfg(feature = "server")]
mod server;
mod wire;

pub use client::Client;
#[cfg(feature = "server")]
pub use server::Server;
pub use wire::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
