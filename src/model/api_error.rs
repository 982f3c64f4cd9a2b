//! How a request to the API server failed.

use std::time::Duration;

use super::{SwitchedOff, Text};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    /// The request may or may not have taken effect.
    #[error("cannot reach the API server at {server}: {cause}")]
    Unreachable { server: String, cause: String },
    #[error("{0}")]
    Refused(Box<Refusal>),
    #[error("the API server sent {0}")]
    Malformed(String),
    /// The request was not sent.
    #[error(
        "podherd is at its limit of {per_second} API server requests a second (limits.api_requests_per_second, of which one caller gets half)"
    )]
    RateLimited { per_second: u32 },
    /// The request was not sent, and counts as forbidden.
    #[error(transparent)]
    SwitchedOff(SwitchedOff),
}

/// An answer other than 2xx.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Refusal {
    pub code: u16,
    pub reason: Text,
    pub message: Text,
    /// Each cause's reason and message.
    pub causes: Vec<(Text, Text)>,
    pub retry_after: Option<Duration>,
}

impl ApiError {
    /// The HTTP status, where the API server answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(refusal) => Some(refusal.code),
            Self::SwitchedOff(_) => Some(403),
            _ => None,
        }
    }

    /// How long the API server asked podherd to wait before it tries again.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused(refusal) => refusal.retry_after,
            _ => None,
        }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.code {
            401 => write!(f, "the API server does not accept podherd's credentials: {}", self.message),
            403 => write!(f, "the API server forbade podherd's request: {}", self.message),
            code => write!(f, "the API server answered {code}: {}", self.message),
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(Box::new(refusal))
    }
}
