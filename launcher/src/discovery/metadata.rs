//! A TPU VM's metadata server.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tpu_dist_settings::{Env, vars};
use ureq::Agent;

use super::finding::Finding;
use super::sysfs::{sysfs_attribute, sysroot};
use crate::endpoint::Endpoint;
use crate::text::{count, seconds};

/// The server's fixed link-local address, which spares a DNS lookup.
const SERVER: &str = "169.254.169.254";
/// For each step of a request. The server is on the hypervisor, and answers in milliseconds.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// As many as JAX makes.
const MAX_ATTEMPTS: u32 = 6;
/// Doubles after each failed attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// An attribute is not asked for again after this long.
const RETRY_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// Why one request failed.
enum Failure {
    /// The server is busy or restarting, so another attempt may succeed.
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use ureq::Error::{BodyExceedsLimit, ConnectionFailed, HostNotFound, Io, Timeout};
        match error {
            Timeout(_) => Self::Transient(anyhow!("no answer within {}", seconds(STEP_TIMEOUT))),
            // An answer that is cut short is among these. Half of a list of hosts would read as a smaller slice.
            Io(error) => Self::Transient(error.into()),
            ConnectionFailed | HostNotFound => Self::Transient(error.into()),
            BodyExceedsLimit(_) => {
                Self::Permanent(anyhow!("the answer is larger than {MAX_ANSWER_BYTES} bytes"))
            }
            other => Self::Permanent(other.into()),
        }
    }
}

/// This VM's TPU attributes, under the names that GKE gives the same facts.
pub fn ask(env: &Env) -> Finding<Env> {
    match attributes(env) {
        Ok(attributes) if attributes.names().next().is_none() => Finding::Absent,
        Ok(attributes) => Finding::Found(attributes),
        Err(error) => Finding::Failed(format!("{error:#}")),
    }
}

fn attributes(env: &Env) -> Result<Env> {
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
        match request(server, name) {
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

fn request(server: &Endpoint, name: &str) -> Result<Option<String>, Failure> {
    // One limit for the whole request would look the name up in a thread, and tpurun has yet to fork.
    let config = Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_connect(Some(STEP_TIMEOUT))
        .timeout_send_request(Some(STEP_TIMEOUT))
        .timeout_recv_response(Some(STEP_TIMEOUT))
        .timeout_recv_body(Some(STEP_TIMEOUT));
    let url = format!("http://{server}/computeMetadata/v1/instance/attributes/{name}");
    let mut answer = config.build().new_agent().get(url).header("Metadata-Flavor", "Google").call()?;
    match answer.status().as_u16() {
        200 => {
            let body = answer.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?;
            Ok(Some(String::from_utf8_lossy(&body).trim().to_owned()))
        }
        404 => Ok(None),
        status @ (408 | 429 | 500..=599) => {
            Err(Failure::Transient(anyhow!("the answer has status {status}")))
        }
        status => Err(Failure::Permanent(anyhow!("the answer has status {status}"))),
    }
}
