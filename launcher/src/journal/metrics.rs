//! The HTTP server behind `--metrics-port`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::tally::Tally;
use crate::output::say;
use crate::text::io_error;

/// One more pushes the oldest out, so idle clients cannot keep a scraper waiting.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

pub fn serve(address: SocketAddr, tally: Arc<Mutex<Tally>>) -> Result<()> {
    let listen = || {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    };
    let listener = listen()
        .map_err(|error| anyhow!("--metrics-port: cannot listen on {address}: {}", io_error(&error)))?;
    if address.port() == 0 {
        say(format!("metrics are at http://{}/metrics", listener.local_addr()?));
    }
    tokio::spawn(async move {
        let mut open = Vec::<AbortHandle>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            open.retain(|task| !task.is_finished());
            if open.len() >= MAX_CONNECTIONS {
                open.remove(0).abort();
            }
            open.push(tokio::spawn(converse(stream, tally.clone())).abort_handle());
        }
    });
    Ok(())
}

async fn converse(stream: TcpStream, tally: Arc<Mutex<Tally>>) {
    let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(&request, &tally))));
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
    let _ = timeout(CONNECTION_TIMEOUT, server.serve_connection(TokioIo::new(stream), service)).await;
}

fn answer<Body>(request: &Request<Body>, tally: &Mutex<Tally>) -> Response<String> {
    let (status, text) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics" | "/") => (StatusCode::OK, tally.lock().metrics()),
        _ => (StatusCode::NOT_FOUND, "tpurun serves only GET /metrics\n".to_owned()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    let kind = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}
