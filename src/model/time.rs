//! Time arithmetic that saturates, since pods and callers choose the operands.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

pub fn after(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}

pub fn before(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_sub(duration).unwrap_or(Timestamp::MIN)
}

pub fn shifted(time: Timestamp, by: SignedDuration) -> Timestamp {
    if by.is_negative() { before(time, by.unsigned_abs()) } else { after(time, by.unsigned_abs()) }
}

/// Zero if `to` has passed.
pub fn between(from: Timestamp, to: Timestamp) -> Duration {
    to.duration_since(from).try_into().unwrap_or_default()
}

/// Such as `1h 30m`.
pub fn friendly(duration: Duration) -> String {
    format!("{:#}", SignedDuration::try_from(duration).unwrap_or(SignedDuration::MAX))
}

/// Reads `500ms`, `90s`, `1h30m`, `30d` and the like.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let with_days = |_| text.parse::<Span>()?.to_duration(SpanRelativeTo::days_are_24_hours());
    let signed = text.parse::<SignedDuration>().or_else(with_days).ok();
    signed
        .and_then(|signed| signed.try_into().ok())
        .ok_or_else(|| format!("{text:?} is not a duration such as 500ms, 30s, 5m or 24h"))
}

/// Reads what Go's `time.ParseDuration` does, which knows no days, spaces or words. `None` for a negative duration.
pub fn parse_go_duration(text: &str) -> Option<Duration> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    let mut seconds = 0.0;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        let unit_seconds = match unit {
            "h" => 3600.0,
            "m" => 60.0,
            "s" => 1.0,
            "ms" => 1e-3,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
            "ns" => 1e-9,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * unit_seconds;
        if after.is_empty() {
            return Duration::try_from_secs_f64(seconds).ok();
        }
        rest = after;
    }
}

/// A duration as the configuration file writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Period(pub Duration);

impl Period {
    pub const fn secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl From<Duration> for Period {
    fn from(duration: Duration) -> Self {
        // Timers add these to the present, which must not overflow.
        const MAX: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        Self(duration.min(MAX))
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        friendly(period.0).replace(' ', "")
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_duration(&text).map(Self::from)
    }
}

/// The period of something that repeats, which therefore can't be zero.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(try_from = "Period")]
pub struct Interval(pub Duration);

impl TryFrom<Period> for Interval {
    type Error = &'static str;

    fn try_from(Period(period): Period) -> Result<Self, Self::Error> {
        if period < Duration::from_millis(10) { Err("this duration must be at least 10ms") } else { Ok(Self(period)) }
    }
}
