//! A survey from outside the job, by a process that holds its secret.
//!
//! The visitor connects to a rank as any other would, and that rank asks the rest. Ranks that lie behind a silent one
//! are then visited themselves.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use quinn::Endpoint;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Sender;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tpu_dist_collectives::WorldRank;

use super::link::{Hello, Input, Link, Reason};
use super::tls;
use crate::proto::{MAX_MESSAGE_BYTES, after};
use crate::{Config, Survey};

/// What a visitor gives as its rank.
pub const VISITOR: WorldRank = WorldRank(u32::MAX);
/// The longest that a rank gives to one visit.
const MAX_VISIT: Duration = Duration::from_secs(60);
/// An inspection takes at most this many times the wait of one visit.
const MAX_WAITS: u32 = 10;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub ranks: Vec<WorldRank>,
    pub question: Vec<u8>,
    pub wait: Duration,
}

/// What [`inspect`] has found. Each rank is in one of the survey's lists, or has gone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inspection {
    /// The answers. Equal ones may be listed more than once.
    pub survey: Survey,
    /// The ranks that have gone, and whether each said goodbye.
    pub gone: Vec<(WorldRank, bool)>,
}

/// Puts `question` to [`Observer::answer`](crate::Observer::answer) on every rank of a running job, from a process
/// that is not one of them. It begins at `config.rank`, gives each rank `wait`, and disturbs nothing.
pub fn inspect(config: &Config, question: &[u8], wait: Duration) -> io::Result<Inspection> {
    let first = config.peers.get(config.rank.index()).ok_or_else(|| io::Error::other("no such rank"))?;
    let any: IpAddr =
        if first.addr.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut endpoint = Endpoint::client((any, 0).into())?;
        endpoint.set_default_client_config(tls::configs(&config.secret).map_err(io::Error::other)?.1);
        let found = visit_all(&endpoint, config, question, wait).await;
        endpoint.close(0u8.into(), b"");
        timeout(Duration::from_millis(20), endpoint.wait_idle()).await.ok();
        found
    })
}

async fn visit_all(
    endpoint: &Endpoint,
    config: &Config,
    question: &[u8],
    wait: Duration,
) -> io::Result<Inspection> {
    let deadline = after(Instant::now(), wait.saturating_mul(MAX_WAITS));
    let mut rest: BTreeSet<_> = (0..config.peers.len() as u32).map(WorldRank).collect();
    let (mut found, mut next) = (Inspection::default(), Some(config.rank));
    while let Some(rank) = next.filter(|_| Instant::now() < deadline) {
        let request =
            Request { ranks: rest.iter().copied().collect(), question: question.into(), wait: wait / 2 };
        match timeout(wait, visit(endpoint, config, rank, &request)).await {
            Ok(Ok(Inspection { survey, gone })) => {
                found.gone.extend(gone.into_iter().filter(|(rank, _)| rest.remove(rank)));
                found.survey.silent.extend(survey.silent.into_iter().filter(|rank| rest.remove(rank)));
                survey.answers.iter().flat_map(|(ranks, _)| ranks).for_each(|rank| _ = rest.remove(rank));
                found.survey.answers.extend(survey.answers);
            }
            Ok(Err(error)) if rank == config.rank => return Err(io::Error::other(error)),
            _ => {}
        }
        if rest.remove(&rank) {
            found.survey.silent.push(rank);
        }
        next = rest.first().copied();
    }
    found.survey.silent.retain(|rank| found.gone.iter().all(|(gone, _)| gone != rank));
    found.survey.silent.sort();
    found.survey.unreachable = rest.into_iter().collect();
    Ok(found)
}

async fn visit(
    endpoint: &Endpoint,
    config: &Config,
    rank: WorldRank,
    request: &Request,
) -> Result<Inspection, Reason> {
    let hello = Hello::new(VISITOR, &config.peers);
    let mut link = Link::dial(endpoint, config.peers[rank.index()].addr, hello, rank).await?;
    link.send.write_all(&postcard::to_stdvec(request)?).await?;
    link.send.finish()?;
    Ok(postcard::from_bytes(&link.recv.read_to_end(MAX_MESSAGE_BYTES).await?)?)
}

/// A rank's side of a visit.
pub async fn receive(mut link: Link, hello: Hello, inputs: Sender<Input>) {
    let serve = async {
        hello.write(&mut link.send).await?;
        let mut request: Request = postcard::from_bytes(&link.recv.read_to_end(MAX_MESSAGE_BYTES).await?)?;
        request.wait = request.wait.min(MAX_VISIT / 2);
        let (reply, found) = oneshot::channel();
        inputs.send(Input::Visited(request, reply)).await.ok();
        link.send.write_all(&postcard::to_stdvec(&found.await?)?).await?;
        link.send.finish()?;
        link.send.stopped().await?;
        Ok::<(), Reason>(())
    };
    if let Ok(Err(error)) = timeout(MAX_VISIT, serve).await {
        tracing::debug!(%error, "a visit has failed");
    }
}
