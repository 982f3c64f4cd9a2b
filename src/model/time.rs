//! Time arithmetic that saturates, since pods and callers choose the operands.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

pub fn after(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}

pub fn before(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_sub(duration).unwrap_or(Timestamp::MIN)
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
