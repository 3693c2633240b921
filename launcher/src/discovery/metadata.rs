//! A TPU VM's metadata server.

use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::Env;
use crate::net::Endpoint;

/// The server's fixed link-local address, which spares a DNS lookup.
const SERVER: &str = "169.254.169.254";
/// For all requests together. The server is on the hypervisor, and answers in milliseconds.
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// This VM's TPU attributes, under the names that GKE gives the same facts.
pub fn ask(env: &Env) -> Result<Env> {
    let redirected = env.get("GCE_METADATA_IP").or(env.get("GCE_METADATA_HOST"));
    let skip = env.get("TPU_SKIP_MDS_QUERY").is_some_and(|value| !matches!(value, "0" | "false" | "False"));
    // Chips under another root are not this machine's, so neither is its metadata.
    if skip || (redirected.is_none() && env.get("TPU_DIST_SYSROOT").is_some()) {
        return Ok(Env::default());
    }
    let server = Endpoint::parse(redirected.unwrap_or(SERVER), 80)?;
    let deadline = Instant::now() + TIMEOUT;
    let get =
        |name| attribute(&server, name, deadline).with_context(|| format!("asking {server} for {name}"));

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
    facts.extend(get("accelerator-type")?.map(|kind| ("TPU_ACCELERATOR_TYPE".to_owned(), kind)));
    facts.extend(get("agent-worker-number")?.map(|number| ("TPU_WORKER_ID".to_owned(), number)));
    if let Some(endpoints) = get("worker-network-endpoints")? {
        let addresses = endpoints.split(',').filter_map(|entry| entry.splitn(3, ':').last());
        facts.push(("TPU_WORKER_HOSTNAMES".to_owned(), addresses.collect::<Vec<_>>().join(",")));
    }
    Ok(facts.into_iter().collect())
}

fn attribute(server: &Endpoint, name: &str, deadline: Instant) -> Result<Option<String>> {
    let late = || format!("no answer within {}", crate::text::seconds(TIMEOUT));
    let left = || deadline.checked_duration_since(Instant::now()).with_context(late);
    let address =
        (server.host.as_str(), server.port).to_socket_addrs()?.next().context("it has no address")?;
    let mut stream = TcpStream::connect_timeout(&address, left()?)?;
    // HTTP/1.0, so that the answer is not chunked and ends with the connection.
    let path = format!("/computeMetadata/v1/instance/attributes/{name}");
    let request = format!("GET {path} HTTP/1.0\r\nHost: {}\r\nMetadata-Flavor: Google\r\n\r\n", server.host);
    stream.write_all(request.as_bytes())?;

    let (mut answer, mut chunk) = (Vec::new(), [0; 8192]);
    loop {
        stream.set_read_timeout(Some(left()?))?;
        match stream.read(&mut chunk) {
            Ok(0) => break,
            Ok(length) => answer.extend(&chunk[..length]),
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => bail!(late()),
            Err(error) => return Err(error.into()),
        }
        ensure!(answer.len() <= MAX_ANSWER_BYTES, "the answer is larger than {MAX_ANSWER_BYTES} bytes");
    }
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer.split_once("\r\n\r\n").context("the answer is not HTTP")?;
    match head.split_whitespace().nth(1).and_then(|status| status.parse::<u16>().ok()) {
        Some(200) => Ok(Some(body.trim().to_owned())),
        Some(404) => Ok(None),
        Some(status) => bail!("the answer has status {status}"),
        None => bail!("the answer is not HTTP"),
    }
}
