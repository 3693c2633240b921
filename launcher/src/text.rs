//! Small pieces of text handling that several modules share.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;

/// How many items a message names before it only counts the rest.
const MAX_LISTED: usize = 8;

/// "a, b, c and 5 more".
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let named = items.by_ref().take(MAX_LISTED).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// "rank 2", "ranks 2, 3".
pub fn name_ranks(ranks: impl ExactSizeIterator<Item = u32>) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, list(ranks))
}

/// "1 host", "2 hosts".
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// "1.5 s".
pub fn seconds(duration: Duration) -> String {
    format!("{} s", (duration.as_secs_f64() * 10.0).round() / 10.0)
}

/// An I/O error as part of a sentence.
pub fn io_error(error: &io::Error) -> String {
    match (error.kind(), error.raw_os_error()) {
        (io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset, _) => {
            "the connection was closed".into()
        }
        (io::ErrorKind::TimedOut, _) => "no answer".into(),
        (_, Some(number)) => Errno::from_raw(number).desc().to_lowercase(),
        (_, None) => error.to_string(),
    }
}

/// At most the first `limit` bytes of `text`, cut between characters.
pub fn head(text: &str, limit: usize) -> &str {
    let end = (0..=limit.min(text.len())).rfind(|&at| text.is_char_boundary(at));
    &text[..end.unwrap_or(0)]
}

/// At most the last `limit` bytes of `text`, cut between characters.
pub fn tail(text: &str, limit: usize) -> &str {
    let start = (text.len().saturating_sub(limit)..=text.len()).find(|&at| text.is_char_boundary(at));
    &text[start.unwrap_or(0)..]
}

/// The bytes of a file that must not be larger than `limit`.
pub fn read_bounded(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is larger than {limit} bytes")));
    }
    Ok(bytes)
}

/// Python's `Template.safe_substitute`: `$name` and `${name}` are replaced, `$$` is a dollar sign, and
/// anything else stays as it is.
pub fn substitute(template: &str, values: &[(&str, &str)]) -> String {
    let mut result = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('$') {
        result.push_str(before);
        let (name, following) = match after.strip_prefix('{').and_then(|inner| inner.split_once('}')) {
            Some(braced) => braced,
            None => after.split_at(
                after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len()),
            ),
        };
        let (value, following) = match values.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => (*value, following),
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        result.push_str(value);
        rest = following;
    }
    result + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_follow_python() {
        let filled = substitute("$rank ${rank}x $ranks $$rank ${other} ${rank $é $", &[("rank", "3")]);
        assert_eq!(filled, "3 3x $ranks $rank ${other} ${rank $é $");
    }

    #[test]
    fn long_text_is_shortened() {
        assert_eq!(list(0..10), "0, 1, 2, 3, 4, 5, 6, 7 and 2 more");
        assert_eq!(tail("aéé", 3), "é");
    }
}
