use std::{error::Error, time::Duration};

use super::wire::DecodeError;
use crate::model::Text;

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
    #[error("podherd is at its limit of {per_second} API server requests a second (limits.api_requests_per_second)")]
    RateLimited { per_second: u32 },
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

impl From<DecodeError> for ApiError {
    fn from(error: DecodeError) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// The innermost error, such as "Connection refused", without the layers that passed it up.
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}
