//! A Slurm step, with one tpurun on each node.

use anyhow::{Context, Result, ensure};
use tpu_dist_settings::{Env, vars};

use super::cluster::Cluster;
use crate::rendezvous::MAX_HOSTS;

const MAX_NAME_BYTES: usize = 255;
/// Ports below the kernel's ephemeral range, and below torchrun's defaults.
const PORTS: std::ops::Range<u64> = 20_000..29_000;

pub fn read(env: &Env) -> Result<Option<Cluster>> {
    // A batch script and a shell under salloc have a job but no step, and run on one node only.
    let Some(list) = env.text(vars::SLURM_STEP_NODELIST) else { return Ok(None) };
    let Some(job) = env.get(vars::SLURM_JOB_ID)? else { return Ok(None) };
    let names = expand(list).with_context(|| format!("cannot read SLURM_STEP_NODELIST={list:.200}"))?;
    let hosts = names.len() as u32;
    if hosts == 1 {
        return Ok(None);
    }
    let step = env.get(vars::SLURM_STEP_ID)?.unwrap_or(0);
    let tasks = env.get(vars::SLURM_STEP_NUM_TASKS)?.or(env.get(vars::SLURM_NTASKS)?).unwrap_or(hosts);
    let node_rank = env.get(vars::SLURM_NODEID)?.or(env.get(vars::SLURM_PROCID)?);
    let unusable = match node_rank {
        _ if tasks != hosts => Some(format!(
            "this Slurm step has {tasks} tasks on {hosts} nodes, but tpurun starts the workers itself: use srun --ntasks-per-node=1"
        )),
        None => Some("this Slurm step sets neither SLURM_NODEID nor SLURM_PROCID".to_owned()),
        Some(_) => None,
    };
    Ok(Some(Cluster {
        platform: "Slurm",
        hosts,
        node_rank: node_rank.unwrap_or(0),
        first_host: names.first().cloned(),
        port: Some(
            (PORTS.start + (u64::from(job) * 31 + u64::from(step)) % (PORTS.end - PORTS.start)) as u16,
        ),
        run_id: Some(format!("slurm-{job}.{step}")),
        names,
        unusable,
    }))
}

/// Every name in a list such as `tpu[01-03,7],rack[1-2]-n[1-2]`.
fn expand(list: &str) -> Result<Vec<String>> {
    let mut bracketed = false;
    let patterns = list.trim().split(|character| {
        bracketed = (bracketed || character == '[') && character != ']';
        character == ',' && !bracketed
    });
    let mut names = Vec::new();
    for pattern in patterns {
        names.extend(expand_pattern(pattern.trim())?);
        ensure!(names.len() <= MAX_HOSTS as usize, "it names more than {MAX_HOSTS} hosts");
    }
    Ok(names)
}

fn expand_pattern(mut pattern: &str) -> Result<Vec<String>> {
    ensure!(!pattern.is_empty(), "a name is empty");
    let mut names = vec![String::new()];
    while !pattern.is_empty() {
        let endings = match pattern.strip_prefix('[') {
            Some(inside) => {
                let (ranges, rest) = inside.split_once(']').context("a bracket is not closed")?;
                pattern = rest;
                numbers(ranges)?
            }
            None => {
                let (literal, rest) = pattern.split_at(pattern.find('[').unwrap_or(pattern.len()));
                ensure!(!literal.contains(']'), "a bracket is not opened");
                pattern = rest;
                vec![literal.to_owned()]
            }
        };
        ensure!(names.len() * endings.len() <= MAX_HOSTS as usize, "it names more than {MAX_HOSTS} hosts");
        ensure!(
            names[0].len() + endings[0].len() <= MAX_NAME_BYTES,
            "a name is longer than {MAX_NAME_BYTES} bytes"
        );
        names = names
            .iter()
            .flat_map(|name| endings.iter().map(move |ending| format!("{name}{ending}")))
            .collect();
    }
    Ok(names)
}

/// `08-10,3` is 08, 09, 10 and 3.
fn numbers(ranges: &str) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let bounds = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
        let bounds = bounds.filter(|(first, last)| first <= last && width <= MAX_NAME_BYTES);
        let (first, last) = bounds.with_context(|| format!("{range:.40} is not a range of numbers"))?;
        ensure!(
            numbers.len() + ((last - first) as usize) < MAX_HOSTS as usize,
            "it names more than {MAX_HOSTS} hosts"
        );
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn node_lists_expand() {
        for (list, names) in [
            ("login", "login"),
            ("a,b", "a b"),
            ("tpu[08-10,3]", "tpu08 tpu09 tpu10 tpu3"),
            ("n[9-10],m[1,2].ib,z", "n9 n10 m1.ib m2.ib z"),
            ("r[1-2]-n[01-02]", "r1-n01 r1-n02 r2-n01 r2-n02"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
    }

    #[test]
    fn bad_node_lists_say_why() {
        for (list, reason) in [
            ("n[1-2", "not closed"),
            ("n1]", "not opened"),
            ("n[3-1]", "not a range"),
            ("n[]", "not a range"),
            ("a,,b", "empty"),
            ("n[0-4000000000]", "more than"),
            ("n[0-999][0-999]", "more than"),
        ] {
            assert!(expand(list).unwrap_err().to_string().contains(reason), "{list}");
        }
    }
}
