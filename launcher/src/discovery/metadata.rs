//! A TPU VM's metadata server.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tpu_dist_settings::{Env, vars};

use super::sysfs::{sysfs_attribute, sysroot};
use crate::endpoint::Endpoint;
use crate::text::{count, seconds};

/// The server's fixed link-local address, which spares a DNS lookup.
const SERVER: &str = "169.254.169.254";
/// The server is on the hypervisor, and answers in milliseconds.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// As many as JAX makes.
const MAX_ATTEMPTS: u32 = 6;
/// Doubles after each failed attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// An attribute is not asked for again after this long.
const RETRY_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_ANSWER_BYTES: usize = 1 << 20;
const MAX_HEADERS: usize = 64;

/// Why one request failed.
enum Failure {
    /// The server is busy or restarting, so another attempt may succeed.
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Transient(match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                anyhow!("no answer within {}", seconds(REQUEST_TIMEOUT))
            }
            _ => error.into(),
        })
    }
}

/// This VM's TPU attributes, under the names that GKE gives the same facts.
pub fn ask(env: &Env) -> Result<Env> {
    let redirected = env.text(vars::GCE_METADATA_IP).or(env.text(vars::GCE_METADATA_HOST));
    // Chips under another root are not this machine's, so neither is its metadata.
    let is_elsewhere = redirected.is_none() && env.is_set(vars::TPU_DIST_SYSROOT);
    if env.value(vars::TPU_SKIP_MDS_QUERY)? || is_elsewhere || is_outside_google_cloud(&sysroot(env)) {
        return Ok(Env::default());
    }
    let server = Endpoint::parse(redirected.unwrap_or(SERVER), 80)?;
    let get = |name| attribute(&server, name).with_context(|| format!("asking {server} for {name}"));

    let mut facts = Vec::new();
    for line in get("tpu-env")?.unwrap_or_default().lines() {
        let Some((key, value)) = line.split_once(':') else { continue };
        let name = match key.trim() {
            key @ ("TOPOLOGY" | "ACCELERATOR_TYPE" | "WORKER_ID") => format!("TPU_{key}"),
            key if key.starts_with("MEGASCALE_") => key.to_owned(),
            _ => continue,
        };
        facts.push((name, value.trim().trim_matches(['\'', '"']).to_owned()));
    }
    facts.extend(get("accelerator-type")?.map(|kind| (vars::TPU_ACCELERATOR_TYPE.to_string(), kind)));
    facts.extend(get("agent-worker-number")?.map(|number| (vars::TPU_WORKER_ID.to_string(), number)));
    if let Some(endpoints) = get("worker-network-endpoints")? {
        let addresses = endpoints.split(',').filter_map(|entry| entry.splitn(3, ':').last());
        facts.push((vars::TPU_WORKER_HOSTNAMES.to_string(), addresses.collect::<Vec<_>>().join(",")));
    }
    Ok(facts.into_iter().collect())
}

/// Whether the firmware names another maker. A sandbox may show no firmware at all, which proves nothing.
fn is_outside_google_cloud(root: &Path) -> bool {
    let firmware = root.join("sys/class/dmi/id");
    let names: Vec<_> = ["product_name", "sys_vendor"]
        .into_iter()
        .filter_map(|name| sysfs_attribute(&firmware, name).filter(|value| !value.is_empty()))
        .collect();
    !names.is_empty() && !names.iter().any(|name| name.contains("Google"))
}

/// The attribute's value, or `None` if this VM has no such attribute.
fn attribute(server: &Endpoint, name: &str) -> Result<Option<String>> {
    let (started, mut pause, mut attempts) = (Instant::now(), FIRST_PAUSE, 0);
    loop {
        attempts += 1;
        match request(server, name).and_then(|answer| parse(&answer)) {
            Ok(value) => return Ok(value),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient(error)) => {
                if attempts == MAX_ATTEMPTS || started.elapsed() + pause > RETRY_TIMEOUT {
                    bail!("{error}, after {}", count(attempts, "attempt"));
                }
            }
        }
        std::thread::sleep(pause);
        pause *= 2;
    }
}

fn request(server: &Endpoint, name: &str) -> Result<Vec<u8>, Failure> {
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let left = || {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(io::Error::from(io::ErrorKind::TimedOut)) } else { Ok(left) }
    };
    let address = (server.host.as_str(), server.port).to_socket_addrs()?.next();
    let address = address.ok_or_else(|| io::Error::other("it has no address"))?;
    let mut stream = TcpStream::connect_timeout(&address, left()?)?;
    // HTTP/1.0, so that the answer is not chunked and ends with the connection.
    let path = format!("/computeMetadata/v1/instance/attributes/{name}");
    let request = format!("GET {path} HTTP/1.0\r\nHost: {}\r\nMetadata-Flavor: Google\r\n\r\n", server.host);
    stream.write_all(request.as_bytes())?;

    let (mut answer, mut chunk) = (Vec::new(), [0; 8192]);
    while answer.len() <= MAX_ANSWER_BYTES {
        stream.set_read_timeout(Some(left()?))?;
        match stream.read(&mut chunk)? {
            0 => return Ok(answer),
            length => answer.extend(&chunk[..length]),
        }
    }
    Err(Failure::Permanent(anyhow!("the answer is larger than {MAX_ANSWER_BYTES} bytes")))
}

fn parse(answer: &[u8]) -> Result<Option<String>, Failure> {
    // Half of a list of hosts would read as a smaller slice.
    let cut_short = || Failure::Transient(anyhow!("the connection closed before the answer ended"));
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let body = match response.parse(answer) {
        Ok(httparse::Status::Complete(head)) => &answer[head..],
        Ok(httparse::Status::Partial) => return Err(cut_short()),
        Err(error) => return Err(Failure::Permanent(anyhow!("the answer is not HTTP: {error}"))),
    };
    let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = length.and_then(|header| str::from_utf8(header.value).ok()?.trim().parse::<usize>().ok());
    match response.code.unwrap_or_default() {
        200 if length.is_some_and(|length| body.len() < length) => Err(cut_short()),
        200 => Ok(Some(String::from_utf8_lossy(body).trim().to_owned())),
        404 => Ok(None),
        status @ (408 | 429 | 500..=599) => {
            Err(Failure::Transient(anyhow!("the answer has status {status}")))
        }
        status => Err(Failure::Permanent(anyhow!("the answer has status {status}"))),
    }
}
