//! Moves bytes between clients' sockets and the table.

mod request;
mod table;

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};

use crate::wire::{self, command};
use request::Request;
use table::{Outcome, Table};

/// A client that has not identified itself by now is dropped.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

/// A TCPStore server. Clones share one store.
///
/// A client that exceeds a limit is disconnected. Three are those of torch's server: 8 KiB for a key, 8 MiB for a
/// value as it is sent, and 131,072 keys for a request. The fourth is 2 GiB, for the store, a request or an answer.
#[derive(Clone, Default)]
pub struct Server {
    table: watch::Sender<Arc<Mutex<Table>>>,
}

impl Server {
    /// Serves one client until it leaves or the store is reset. The error says why the store dropped it.
    pub async fn serve(self, stream: TcpStream) -> io::Result<()> {
        let mut resets = self.table.subscribe();
        let table = resets.borrow_and_update().clone();
        tokio::select! {
            Err(error) = converse(stream, &table) => match error.kind() {
                io::ErrorKind::InvalidData => Err(error),
                _ => Ok(()),
            },
            _ = resets.changed() => Ok(()),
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

async fn converse(stream: TcpStream, table: &Mutex<Table>) -> io::Result<Infallible> {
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
