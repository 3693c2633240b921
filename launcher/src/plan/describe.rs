//! The job as it would run if every host came, for `--dry-run` and for early checks.

use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::Result;
use tpu_dist_settings::vars;

use super::{AttemptPaths, Backend, Plan, cpus};
use crate::rendezvous::{Assignment, Position};
use crate::text::{count, list, seconds};

/// Known only once the job runs.
const UNSETTLED: [&str; 7] = [
    vars::TPU_DIST_SUPERVISOR.name,
    vars::TPU_DIST_ATTEMPT_ID.name,
    vars::TPU_DIST_JOB_SECRET.name,
    vars::TPU_DIST_FLIGHT_DIR.name,
    vars::TPU_DIST_ADDR.name,
    vars::TORCHELASTIC_ERROR_FILE.name,
    vars::TORCH_TPU_XPROF_SESSION_ID.name,
];

impl Plan {
    /// The plan, with the variables that workers get if every host comes and has as many workers.
    pub fn describe(&self) -> Result<String> {
        let meeting = &self.meeting;
        let at = self.expected_assignment();
        let command = self.program.command(0);
        let words =
            [command.get_program()].into_iter().chain(command.get_args()).map(|word| word.to_string_lossy());
        let rendezvous = match &meeting.backend {
            Backend::BuiltIn { endpoint, .. } if endpoint.port == 0 => {
                format!("built in, on a free port of {}", endpoint.host)
            }
            Backend::BuiltIn { endpoint, .. } => format!("built in, at {endpoint}"),
            Backend::Etcd(access) => access.to_string(),
        };
        let place = match &meeting.position {
            Position::Fixed { slice: (_, name), .. } if name.is_empty() => {
                format!("this is node rank {}", at.group_rank)
            }
            _ if meeting.size.max == 1 => "this is node rank 0".to_owned(),
            _ => "ranks are given out when the hosts meet".to_owned(),
        };
        let source = meeting.platform.map(|platform| format!(" (from {platform})")).unwrap_or_default();
        let shortage = cpus::shortage(self.devices.workers, self.devices.is_virtual);
        let shortage = shortage.map(|warning| format!("; {warning}")).unwrap_or_default();
        let mut text = String::new();
        for (name, value) in [
            ("command", words.collect::<Vec<_>>().join(" ")),
            ("hosts", format!("{}{source}; {place}", meeting.size)),
            ("workers", format!("{} on this host{shortage}", self.devices.workers)),
            ("devices", self.devices.summary()),
            (
                "rendezvous",
                format!("{rendezvous}; {}", if meeting.key.from_token { "with a token" } else { "no token" }),
            ),
            ("lifetime", self.describe_lifetime()),
        ] {
            writeln!(text, "{name:<11} {value}")?;
        }

        let paths = AttemptPaths::default();
        let mut workers = Vec::new();
        for local_rank in 0..self.devices.workers {
            let changes = self.worker_env(&at, &paths, local_rank)?.into_iter();
            let settled = changes.filter(|(name, _)| !UNSETTLED.contains(name));
            let line = |(name, value): (_, Option<std::ffi::OsString>)| match value?.to_string_lossy() {
                port if name == vars::MASTER_PORT.name && port == "0" => Some(format!("{name}=<free port>")),
                value => Some(format!("{name}={value}")),
            };
            workers.push(settled.filter_map(line).collect::<Vec<_>>());
        }
        let shared: Vec<_> =
            workers[0].iter().filter(|line| workers.iter().all(|other| other.contains(line))).collect();
        writeln!(text, "\nevery worker")?;
        shared.iter().try_for_each(|line| writeln!(text, "  {line}"))?;
        for (local_rank, lines) in workers.iter().enumerate() {
            writeln!(text, "local rank {local_rank}")?;
            lines
                .iter()
                .filter(|line| !shared.contains(line))
                .try_for_each(|line| writeln!(text, "  {line}"))?;
            if let Some(cpus) = self.cpus.get(local_rank) {
                writeln!(
                    text,
                    "  on CPUs {}",
                    cpus.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
                )?;
            }
        }
        Ok(text)
    }

    fn describe_lifetime(&self) -> String {
        let mut parts = vec![count(self.max_restarts, "restart"), format!("grace {}", seconds(self.grace))];
        if !self.final_codes.is_empty() {
            parts.push(format!("no restart on code {}", list(&self.final_codes)));
        }
        parts.extend(self.hang.timeout.map(|timeout| format!("hang timeout {}", seconds(timeout))));
        parts.extend(self.metrics.map(|address| format!("metrics at {address}")));
        parts.join("; ")
    }

    /// The job's size and this host's part in it, for programs.
    pub fn describe_as_json(&self) -> String {
        let (devices, at) = (&self.devices, self.expected_assignment());
        let files: Vec<_> = devices.chips.iter().map(|chip| chip.file.to_string_lossy()).collect();
        let plan = serde_json::json!({
            "platform": self.meeting.platform,
            "hosts": at.hosts,
            "node_rank": at.group_rank,
            "workers": devices.workers,
            "world_size": at.world_size,
            "slice": devices.slice.map(|slice| slice.to_string()),
            "hosts_per_slice": devices.slice_hosts(),
            "virtual": devices.is_virtual,
            "device_files": files,
            "device_holders": devices.holders,
            "notes": self.notes,
        });
        format!("{plan}\n")
    }

    /// Finds now what would otherwise fail every attempt, such as a base port that is too high.
    pub fn check_worker_env(&self) -> Result<()> {
        let paths = AttemptPaths::default();
        self.worker_env(&self.expected_assignment(), &paths, self.devices.workers - 1).map(drop)
    }

    fn expected_assignment(&self) -> Assignment {
        let (hosts, workers, per_slice) =
            (self.meeting.size.max, self.devices.workers, self.devices.slice_hosts());
        let group_rank = match &self.meeting.position {
            Position::Fixed { slice: (slice, _), index } => {
                slice.saturating_mul(per_slice).saturating_add(*index)
            }
            Position::Free { hint } => hint.unwrap_or(0),
        };
        let group_rank = group_rank.min(hosts - 1);
        let listed = &self.meeting.slice_names;
        let is_listed = listed.len() == per_slice as usize && !listed.iter().any(|name| name.contains(':'));
        let name = |node: u32| match self.meeting.names.get(node as usize) {
            _ if hosts == 1 => Ipv4Addr::LOCALHOST.to_string(),
            Some(name) if !name.contains(':') => name.clone(),
            _ if node / per_slice == group_rank / per_slice && is_listed => {
                listed[(node % per_slice) as usize].clone()
            }
            _ => format!("<host {node}>"),
        };
        let (master_addr, master_port) = match &self.meeting.backend {
            Backend::BuiltIn { endpoint, .. } => (endpoint.host.clone(), endpoint.port),
            Backend::Etcd(_) => (name(0), 0),
        };
        let first_in_slice = group_rank - group_rank % per_slice;
        Assignment {
            job: 0,
            attempt: 0,
            restarts: 0,
            last_chance: false,
            nonce: [0; 32],
            group_rank,
            hosts,
            first_rank: group_rank * workers,
            world_size: hosts * workers,
            first_role_rank: group_rank * workers,
            role_world_size: hosts * workers,
            addr: Ipv4Addr::LOCALHOST.into(),
            store_clients: Vec::new(),
            first_host: if master_addr.contains(':') { name(0) } else { master_addr.clone() },
            slice_hosts: (first_in_slice..first_in_slice + per_slice).map(name).collect(),
            master_addr,
            master_port,
        }
    }
}
