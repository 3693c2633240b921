//! Accepts clients and moves bytes between their sockets and the table.

mod request;
mod table;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::wire::{self, command};
use request::Request;
use table::{Outcome, Table};

/// A client that has not identified itself by now is dropped.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

/// A TCPStore server. Clones share one store.
///
/// A client that exceeds a limit is disconnected: 8 KiB for a key, 8 MiB for a value, 131,072 keys or
/// 64 MiB for one request, and 2 GiB for the whole store.
#[derive(Clone, Default)]
pub struct Server {
    table: watch::Sender<Arc<Mutex<Table>>>,
}

impl Server {
    /// Serves `listener` until the future is dropped, which also disconnects its clients.
    ///
    /// Another protocol can share the port. `divert` gets each connection with the first byte that is waiting on it,
    /// and gives back those that are for the store. A store's client begins with a zero.
    pub async fn serve(
        self,
        listener: TcpListener,
        divert: impl Fn(TcpStream, u8) -> Option<TcpStream> + Clone + Send + 'static,
    ) {
        let mut clients = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(clients.spawn(self.clone().serve_client(stream, divert.clone()))),
                // Out of descriptors, most likely. The backlog holds the client meanwhile.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
            while clients.try_join_next().is_some() {}
        }
    }

    /// Serves one accepted connection until it closes or the store is reset.
    async fn serve_client(self, stream: TcpStream, divert: impl Fn(TcpStream, u8) -> Option<TcpStream>) {
        let mut first = [0];
        let Ok(Ok(1)) = tokio::time::timeout(HELLO_TIMEOUT, stream.peek(&mut first)).await else { return };
        let Some(stream) = divert(stream, first[0]) else { return };
        let mut resets = self.table.subscribe();
        let table = resets.borrow_and_update().clone();
        let peer = stream.peer_addr().ok();
        let outcome = tokio::select! {
            outcome = converse(stream, &table) => outcome,
            _ = resets.changed() => Ok(()),
        };
        if let Some(error) = outcome.err().filter(|error| error.kind() == io::ErrorKind::InvalidData) {
            tracing::warn!(?peer, "the store dropped a client: {error}");
        }
    }

    /// Forgets every key and disconnects every client.
    pub fn reset(&self) {
        self.table.send_replace(Arc::default());
    }
}

fn lock(table: &Mutex<Table>) -> MutexGuard<'_, Table> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

/// Takes a waiting client off the table's lists, however its wait ends.
struct Waiting<'a> {
    table: &'a Mutex<Table>,
    wait: table::Wait,
    waker: Arc<Notify>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(self.table).forget(&self.wait, &self.waker);
    }
}

async fn converse(stream: TcpStream, table: &Mutex<Table>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::with_capacity(1024, stream);
    let mut hello = [0; 5];
    tokio::time::timeout(HELLO_TIMEOUT, stream.read_exact(&mut hello)).await??;
    if hello[0] != command::VALIDATE || hello[1..] != wire::MAGIC.to_le_bytes() {
        return Err(invalid("it does not speak the TCPStore protocol"));
    }
    loop {
        let request = Request::read(&mut stream).await?;
        let outcome = lock(table).apply(request)?;
        match outcome {
            Outcome::Answer(answer) => stream.write_all(&answer).await?,
            Outcome::Wait(wait) => {
                let mut waiting = Waiting { table, wait, waker: Arc::default() };
                // The deadline is the client's: it ends a wait by sending CANCEL_WAIT, or by leaving.
                let ready = loop {
                    if lock(table).poll(&mut waiting.wait, &waiting.waker) {
                        break true;
                    }
                    tokio::select! {
                        () = waiting.waker.notified() => {}
                        _ = stream.fill_buf() => break false,
                    }
                };
                if ready {
                    stream.write_all(&[wire::READY]).await?;
                }
            }
        }
    }
}
