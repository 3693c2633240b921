//! The driver with no server to install: the tpurun on the endpoint's host coordinates.

use std::io::ErrorKind;
use std::net::Ipv4Addr;

use super::link::{Connection, Obstacle, Site, plainly};
use crate::endpoint::Endpoint;
use crate::endpoint::is_local;

pub async fn connect(
    site: &mut Site,
    endpoint: &Endpoint,
    is_host: Option<bool>,
) -> Result<Connection, Obstacle> {
    if site.coordinator.is_some() {
        return Err(Obstacle::Fatal("this host's coordinator has ended".to_owned()));
    }
    let addrs = site.promptly(endpoint.resolve()).await;
    let local = addrs.iter().flatten().copied().find(|&addr| is_local(addr)).map(|addr| addr.ip());
    let named_here = || nix::unistd::gethostname().is_ok_and(|name| *name == *endpoint.host);
    // Once the listener is open on another port, this host has settled for being a member.
    if site.port.is_none() && is_host.unwrap_or_else(|| local.is_some() || named_here()) {
        // As under torchrun, the first of several hosts may call itself localhost and still be reached.
        let only = local.filter(|_| site.meeting.size.max == 1);
        match site.open_listener(only, endpoint.port) {
            Ok(_) => {
                // If this host cannot tell its address, the coordinator learns it from the others.
                let source = local.unwrap_or(Ipv4Addr::LOCALHOST.into());
                let mut contact =
                    site.contact(source, Ipv4Addr::LOCALHOST.into(), false).await.map_err(|obstacle| {
                        match obstacle {
                            Obstacle::Passing(what) => {
                                Obstacle::Fatal(format!("this host coordinates, and needs {what}"))
                            }
                            fatal => fatal,
                        }
                    })?;
                contact.addr = only.unwrap_or(contact.addr);
                let serving = site.become_coordinator(None, None)?;
                site.coordinator = Some(tokio::spawn(serving));
                return site.join_own(contact).await;
            }
            // Another tpurun on this machine was first.
            Err(error) if error.kind() == ErrorKind::AddrInUse && is_host.is_none() => {}
            Err(error) => {
                let advice = match error.kind() {
                    ErrorKind::AddrInUse => {
                        ". Another job, or another host with node rank 0, has it: choose another port"
                    }
                    _ => "",
                };
                return Err(Obstacle::Fatal(format!(
                    "cannot listen on {endpoint}: {}{advice}",
                    plainly(&error)
                )));
            }
        }
    }

    let dialed = match addrs {
        Ok(addrs) => site.dial(&addrs).await,
        Err(error) => Err(error),
    };
    let (stream, source, via) = dialed.map_err(|error| match error.kind() {
        // The job lived in that process, so there is nothing to come back to.
        ErrorKind::ConnectionRefused if site.has_met => {
            Obstacle::Fatal(format!("the tpurun at {endpoint}, which coordinated the job, is gone"))
        }
        _ => Obstacle::Passing(format!("the coordinator at {endpoint} ({})", plainly(&error))),
    })?;
    let contact = site.contact(source, via, endpoint.is_loopback()).await?;
    site.join(stream, contact, endpoint.to_string()).await
}
