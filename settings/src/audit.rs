//! Finds the mistakes among the `TPU_DIST_` variables before any is used.

use crate::env::Env;
use crate::setting::{Error, Row};
use crate::vars::{self, TABLE};

const PREFIX: &str = "TPU_DIST_";
/// By Jaro-Winkler, the measure of clap's suggestions, and without the prefix that all names share.
const LEAST_SIMILARITY: f64 = 0.8;

fn ours() -> impl Iterator<Item = &'static dyn Row> {
    TABLE.iter().copied().filter(|row| row.name().starts_with(PREFIX))
}

/// Fails if one of our own variables has a bad value.
pub fn check(env: &Env) -> Result<(), Error> {
    ours().try_for_each(|row| row.read(env.given(row.name())).map(drop))
}

/// The `TPU_DIST_` variables that the table does not have, but for those that tpurun has already reported.
pub fn unknown_names(env: &Env) -> Vec<&str> {
    let reported = env.list(vars::TPU_DIST_REPORTED_NAMES);
    let is_unknown = |name: &&str| {
        name.starts_with(PREFIX)
            && ours().all(|row| row.name() != *name)
            && !env.given(name).as_encoded_bytes().trim_ascii().is_empty()
            && reported.iter().all(|other| other != name)
            && !is_of_a_service(name, env)
    };
    env.names().filter(is_unknown).collect()
}

/// What to tell the user about one of [`unknown_names`].
pub fn describe_unknown(name: &str) -> String {
    match nearest(name) {
        Some(nearest) => format!("{name} is not a setting, and has no effect. Did you mean {nearest}?"),
        None => format!("{name} is not a setting, and has no effect. docs/settings.md lists them"),
    }
}

/// Kubernetes gives every pod variables for each Service of its namespace, which may be called `tpu-dist`.
fn is_of_a_service(name: &str, env: &Env) -> bool {
    let services = env.names().filter_map(|other| other.strip_suffix("_SERVICE_HOST"));
    let mut endings = services.filter_map(|service| name.strip_prefix(service));
    endings.any(|ending| ending.starts_with("_SERVICE_") || ending.starts_with("_PORT"))
}

fn nearest(name: &str) -> Option<&'static str> {
    let typed = name.strip_prefix(PREFIX)?.to_uppercase();
    let scored = ours().map(|row| (strsim::jaro_winkler(&typed, &row.name()[PREFIX.len()..]), row.name()));
    let (similarity, nearest) = scored.max_by(|one, other| one.0.total_cmp(&other.0))?;
    (similarity >= LEAST_SIMILARITY).then_some(nearest)
}
