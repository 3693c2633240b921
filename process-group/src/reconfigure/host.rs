//! Rank 0's part of a meeting: a store that begins empty, and goes when the meeting ends.

use std::io;
use std::net::TcpListener;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tpu_dist_fabric::TICK;
use tpu_dist_store::{Client, Server};

use super::handle::{FAILURE_KEY, Meeting};
use crate::error::{Error, Failure, Result};

/// How long the guests get to read the last keys and go.
pub(super) const LINGER: Duration = Duration::from_secs(2);
/// The limit on each request to a store in this very process.
const OWN_REQUEST: Duration = Duration::from_secs(30);
/// How many callers are served beyond the members. Later ones wait in the kernel's queue.
const SPARE_CALLERS: usize = 64;

pub(super) struct Host {
    // Dropped first, so that the server does not wait for it.
    store: Client,
    _server: Serving,
}

struct Serving(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Drop for Serving {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn serve(
    listener: tokio::net::TcpListener,
    greeting: [u8; 32],
    most: usize,
    stop: oneshot::Receiver<()>,
) {
    let (server, mut callers) = (Server::default(), JoinSet::new());
    let accept = async {
        loop {
            while callers.try_join_next().is_some() {}
            let accepted = if callers.len() < most { listener.accept().await.ok() } else { None };
            let Some((mut stream, _)) = accepted else {
                tokio::time::sleep(TICK).await;
                continue;
            };
            let server = server.clone();
            callers.spawn(async move {
                stream.write_all(&greeting).await?;
                server.serve(stream).await
            });
        }
    };
    tokio::select! {
        () = accept => {}
        _ = stop => {}
    }
    let _ = tokio::time::timeout(LINGER, async { while callers.join_next().await.is_some() {} }).await;
}

impl Host {
    pub fn open(listener: &TcpListener, meeting: &Meeting) -> Result<Self> {
        let open = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let listener = {
                let _context = runtime.enter();
                tokio::net::TcpListener::from_std(listener.try_clone()?)?
            };
            let (stop, stopped) = oneshot::channel();
            let serving = serve(listener, meeting.greeting(), meeting.size as usize + SPARE_CALLERS, stopped);
            let thread = std::thread::Builder::new().name("tpu-dist-meet".into());
            let server = Serving(Some((stop, thread.spawn(move || runtime.block_on(serving))?)));
            let mut stream = std::net::TcpStream::connect_timeout(&meeting.place, OWN_REQUEST)?;
            stream.set_read_timeout(Some(OWN_REQUEST))?;
            io::Read::read_exact(&mut stream, &mut [0; 32])?;
            io::Result::Ok(Self { store: Client::over(stream, OWN_REQUEST)?, _server: server })
        };
        open().map_err(|error| {
            Error::Backend(format!("reconfigure: cannot serve at {}: {error}", meeting.place))
        })
    }

    pub fn store(&mut self) -> &mut Client {
        &mut self.store
    }

    /// Tells the guests, who would otherwise only see the store go.
    pub fn give_up(&mut self, failure: &Failure) {
        if let Ok(bytes) = postcard::to_stdvec(failure) {
            let _ = self.store.set(FAILURE_KEY, &bytes);
        }
    }
}
