//! Asks the ranks for their pace, and says who is steadily late.

use std::time::Duration;

use tpu_dist_collectives::{WorldRank, name_ranks};

use crate::diagnostics::survey::{Question, ask};
use crate::policy::pace::{History, Paces, Slow, Straggler};
use crate::state::world::WorldCore;

/// How many are described one by one.
const MOST_DESCRIBED: usize = 8;

pub(crate) fn paces(answers: impl IntoIterator<Item = (Vec<WorldRank>, Vec<History>)>) -> Paces {
    let mut paces = Paces::default();
    for (ranks, histories) in answers {
        ranks.into_iter().for_each(|rank| paces.add(rank, &histories));
    }
    paces
}

/// `None` unless every rank answers within `wait`.
pub(crate) fn find(world: &WorldCore, wait: Duration) -> Option<Vec<Straggler>> {
    let ranks: Vec<_> =
        world.ranks().into_iter().filter(|&rank| !world.health.lock().has_gone(rank)).collect();
    let (answers, _) = ask::<Vec<History>>(world, &ranks, &Question::Pace, wait);
    let answered: usize = answers.iter().map(|(ranks, _)| ranks.len()).sum();
    (answered == ranks.len()).then(|| paces(answers).stragglers())
}

pub(crate) fn part(slow: Slow) -> &'static str {
    match slow {
        Slow::Host => "host",
        Slow::Device => "device",
    }
}

/// A line for each.
pub(crate) fn describe(stragglers: &[Straggler]) -> Vec<String> {
    let (described, rest) = stragglers.split_at(stragglers.len().min(MOST_DESCRIBED));
    let line = |Straggler { rank, slow, cost, calls }: &Straggler| {
        let (part, percent) = (part(*slow), cost * 100.0);
        format!(
            "rank {rank} is steadily late: its {part} is slow, which has cost {percent:.0}% of the job's time over the last {calls} calls"
        )
    };
    let mut rest: Vec<_> = rest.iter().map(|straggler| straggler.rank).collect();
    rest.sort_unstable();
    let more = (!rest.is_empty()).then(|| format!("also late, by less: {}", name_ranks(rest)));
    described.iter().map(line).chain(more).collect()
}

/// What `status` and `report` say, unless the job is too young to tell.
pub(crate) fn verdict(paces: &Paces) -> Vec<String> {
    let mut lines = match paces.stragglers() {
        _ if !paces.can_tell() => return Vec::new(),
        none if none.is_empty() => vec!["No rank is steadily late.".into()],
        found => describe(&found).iter().map(|line| format!("Straggler: {line}.")).collect(),
    };
    let alone = paces.incomparable();
    if !alone.is_empty() {
        lines.push(format!("Compared with no other, as none makes the same calls: {}.", name_ranks(alone)));
    }
    lines
}
