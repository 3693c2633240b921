//! The forms that a value can have. Each is given text with no white space around it.

use std::net::IpAddr;
use std::time::Duration;

/// How text becomes a value.
pub trait Form: Copy + Sync {
    /// The value's type.
    type Output;

    /// The value, if `text` has this form.
    fn parse(self, text: &str) -> Option<Self::Output>;

    /// The words that follow "must be".
    fn expected(self) -> String;

    /// The value for a caller that has no static types.
    fn erase(self, value: Self::Output) -> Value;

    /// Whether `text` is one more way to leave the variable unset.
    fn means_unset(self, _text: &str) -> bool {
        false
    }
}

/// A value of any form.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs)]
pub enum Value {
    Switch(bool),
    Number(u64),
    Seconds(f64),
    Text(String),
    List(Vec<String>),
}

/// Text that its reader takes apart, or passes on.
#[derive(Clone, Copy)]
pub struct Text;

impl Form for Text {
    type Output = String;

    fn parse(self, text: &str) -> Option<String> {
        Some(text.to_owned())
    }

    fn expected(self) -> String {
        "text".into()
    }

    fn erase(self, value: String) -> Value {
        Value::Text(value)
    }
}

/// Text that turns a feature on. `0` and the other words for off are the same as unset.
#[derive(Clone, Copy)]
pub struct TextOrOff;

impl Form for TextOrOff {
    type Output = String;

    fn parse(self, text: &str) -> Option<String> {
        Text.parse(text)
    }

    fn expected(self) -> String {
        "text, or off".into()
    }

    fn erase(self, value: String) -> Value {
        Value::Text(value)
    }

    fn means_unset(self, text: &str) -> bool {
        is_off(text)
    }
}

/// A filter of `tracing`. The words for on mean `debug`, and those for off are the same as unset.
#[derive(Clone, Copy)]
pub struct LogFilter;

impl Form for LogFilter {
    type Output = String;

    fn parse(self, text: &str) -> Option<String> {
        if Switch.parse(text) == Some(true) {
            return Some("debug".into());
        }
        let levels = ["off", "error", "warn", "info", "debug", "trace"];
        let is_directive = |directive: &str| {
            let level = directive.rsplit('=').next().unwrap_or_default().trim();
            // A bare word is a target, and one that is not ours is far more likely a mistyped level.
            levels.iter().any(|known| known.eq_ignore_ascii_case(level)) || level.starts_with("tpu_dist")
        };
        text.split_terminator(',').all(is_directive).then(|| text.to_owned())
    }

    fn expected(self) -> String {
        "a level such as debug, a list of target=level, or off".into()
    }

    fn erase(self, value: String) -> Value {
        Value::Text(value)
    }

    fn means_unset(self, text: &str) -> bool {
        is_off(text)
    }
}

/// The seed of a shuffle, or `None` for the word `rank`.
#[derive(Clone, Copy)]
pub struct Order;

impl Form for Order {
    type Output = Option<u64>;

    fn parse(self, text: &str) -> Option<Option<u64>> {
        if text == "rank" { Some(None) } else { text.parse().ok().map(Some) }
    }

    fn expected(self) -> String {
        "`rank` or a whole number".into()
    }

    fn erase(self, seed: Option<u64>) -> Value {
        seed.map_or(Value::Text("rank".into()), Value::Number)
    }
}

/// Items between commas. Empty ones are dropped.
#[derive(Clone, Copy)]
pub struct List;

impl Form for List {
    type Output = Vec<String>;

    fn parse(self, text: &str) -> Option<Vec<String>> {
        Some(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect())
    }

    fn expected(self) -> String {
        "a list with commas".into()
    }

    fn erase(self, value: Vec<String>) -> Value {
        Value::List(value)
    }
}

/// On or off.
#[derive(Clone, Copy)]
pub struct Switch;

impl Form for Switch {
    type Output = bool;

    fn parse(self, text: &str) -> Option<bool> {
        let is_any = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        let is_on = is_any(["1", "on", "true", "t", "yes", "y"]);
        (is_on || is_any(["0", "off", "false", "f", "no", "n"])).then_some(is_on)
    }

    fn expected(self) -> String {
        "0 or 1".into()
    }

    fn erase(self, value: bool) -> Value {
        Value::Switch(value)
    }
}

fn is_off(text: &str) -> bool {
    Switch.parse(text) == Some(false) || text.parse() == Ok(0.0)
}

/// A whole number.
#[derive(Clone, Copy)]
pub struct Number;

impl Form for Number {
    type Output = u32;

    fn parse(self, text: &str) -> Option<u32> {
        text.parse().ok()
    }

    fn expected(self) -> String {
        "a whole number".into()
    }

    fn erase(self, value: u32) -> Value {
        Value::Number(value.into())
    }
}

/// A rank, or a number of ranks. Programs that are not distributed say -1, which is the same as unset.
#[derive(Clone, Copy)]
pub struct Rank;

impl Form for Rank {
    type Output = u32;

    fn parse(self, text: &str) -> Option<u32> {
        Number.parse(text)
    }

    fn expected(self) -> String {
        Number.expected()
    }

    fn erase(self, value: u32) -> Value {
        Number.erase(value)
    }

    fn means_unset(self, text: &str) -> bool {
        text == "-1"
    }
}

/// A TCP port.
#[derive(Clone, Copy)]
pub struct Port;

impl Form for Port {
    type Output = u16;

    fn parse(self, text: &str) -> Option<u16> {
        text.parse().ok()
    }

    fn expected(self) -> String {
        "a port, from 0 to 65535".into()
    }

    fn erase(self, value: u16) -> Value {
        Value::Number(value.into())
    }
}

/// A numeric IP address.
#[derive(Clone, Copy)]
pub struct Address;

impl Form for Address {
    type Output = IpAddr;

    fn parse(self, text: &str) -> Option<IpAddr> {
        text.parse().ok()
    }

    fn expected(self) -> String {
        "an IPv4 or IPv6 address".into()
    }

    fn erase(self, value: IpAddr) -> Value {
        Value::Text(value.to_string())
    }
}

/// A number of seconds, from the first field to the second.
#[derive(Clone, Copy)]
pub struct Seconds(pub f64, pub f64);

impl Form for Seconds {
    type Output = Duration;

    fn parse(self, text: &str) -> Option<Duration> {
        text.parse().ok().filter(|seconds| (self.0..=self.1).contains(seconds)).map(Duration::from_secs_f64)
    }

    fn expected(self) -> String {
        format!("seconds, from {} to {}", self.0, self.1)
    }

    fn erase(self, value: Duration) -> Value {
        Value::Seconds(value.as_secs_f64())
    }
}

/// A value of another form, or `None` for `0` and the other words for off.
#[derive(Clone, Copy)]
pub struct OrOff<F>(pub F);

impl<F: Form> Form for OrOff<F> {
    type Output = Option<F::Output>;

    fn parse(self, text: &str) -> Option<Self::Output> {
        if is_off(text) { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn expected(self) -> String {
        format!("{}, or off", self.0.expected())
    }

    fn erase(self, value: Self::Output) -> Value {
        value.map_or(Value::Switch(false), |value| self.0.erase(value))
    }
}

/// One of a few words, in either case.
#[derive(Clone, Copy)]
pub struct Choice<T: 'static> {
    /// Each word, and its value.
    pub words: &'static [(&'static str, T)],
    /// What `0` and the other words for off choose.
    pub off: Option<T>,
}

impl<T: Copy + PartialEq + Sync> Form for Choice<T> {
    type Output = T;

    fn parse(self, text: &str) -> Option<T> {
        let named = self.words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        named.map(|&(_, value)| value).or(self.off.filter(|_| is_off(text)))
    }

    fn expected(self) -> String {
        format!("one of {}", self.words.iter().map(|&(word, _)| word).collect::<Vec<_>>().join(", "))
    }

    fn erase(self, value: T) -> Value {
        let named = self.words.iter().find(|(_, other)| *other == value);
        named.map_or(Value::Switch(false), |&(word, _)| Value::Text(word.to_owned()))
    }
}
