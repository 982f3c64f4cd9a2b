//! The one error that calls end with, and its gRPC form.

use std::{collections::HashMap, fmt::Display, sync::LazyLock};

use prometheus_client::metrics::{counter::Counter, family::Family};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{cluster::ApiError, metrics, model::SwitchedOff};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A streaming call's messages. An error ends the stream.
pub type Steps<T> = futures::stream::BoxStream<'static, Result<T>>;

/// Messages travel in a header, and clients refuse more than 8 KiB of those.
const MAX_MESSAGE_BYTES: usize = 1200;

static ERRORS: LazyLock<Family<[(&str, &str); 1], Counter>> =
    LazyLock::new(|| metrics::register("call_errors", "gRPC calls that ended with an error", Family::default()));

pub(crate) fn declare_metrics() {
    // Alerts read these, and `increase` sees nothing of the step with which a series appears.
    for reason in ["LIMIT_EXCEEDED", "API_SERVER_FORBADE"] {
        ERRORS.get_or_create(&[("reason", reason)]).inc_by(0);
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    /// `ErrorInfo.reason`: part of the contract, in upper snake case.
    pub reason: &'static str,
    pub message: String,
    field: Option<&'static str>,
}

impl Error {
    pub fn new(code: Code, reason: &'static str, message: impl Display) -> Self {
        Self { code, reason, message: message.to_string(), field: None }
    }

    pub fn invalid(field: &'static str, problem: impl Display) -> Self {
        let error = Self::new(Code::InvalidArgument, "INVALID_FIELD", format!("{field}: {problem}"));
        Self { field: Some(field), ..error }
    }

    pub fn not_found(reason: &'static str, message: impl Display) -> Self {
        Self::new(Code::NotFound, reason, message)
    }

    pub fn precondition(reason: &'static str, message: impl Display) -> Self {
        Self::new(Code::FailedPrecondition, reason, message)
    }

    pub fn unavailable(reason: &'static str, message: impl Display) -> Self {
        Self::new(Code::Unavailable, reason, message)
    }

    pub fn over_limit(message: impl Display) -> Self {
        Self::new(Code::ResourceExhausted, "LIMIT_EXCEEDED", message)
    }

    pub fn is_not_found(&self) -> bool {
        self.code == Code::NotFound
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("SHUTTING_DOWN", "podherd is shutting down; call again")
    }
}

impl From<SwitchedOff> for Error {
    fn from(off: SwitchedOff) -> Self {
        Self::precondition("FEATURE_OFF", format!("{off}; its config file or its chart's values can switch that on"))
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        match &error {
            ApiError::RateLimited { .. } => Self::over_limit(error),
            ApiError::SwitchedOff(off) => (*off).into(),
            _ if error.is_forbidden() => Self::new(Code::PermissionDenied, "API_SERVER_FORBADE", error),
            _ if error.is_not_found() => Self::not_found("OBJECT_NOT_FOUND", error),
            _ if error.is_conflict() => Self::new(Code::Aborted, "API_SERVER_CONFLICT", error),
            _ if error.is_invalid() => Self::precondition("API_SERVER_REFUSED", error),
            _ => Self::unavailable("API_SERVER_UNAVAILABLE", error),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        ERRORS.get_or_create(&[("reason", error.reason)]).inc();
        let message = crate::model::shorten(&error.message, MAX_MESSAGE_BYTES);
        let mut details = ErrorDetails::with_error_info(error.reason, "podherd.dev", HashMap::new());
        if let Some(field) = error.field {
            details.add_bad_request_violation(field, message.as_ref());
        }
        Self::with_error_details(error.code, message, details)
    }
}
