//! Turning other errors into an `ApiError`.

use std::error::Error;

use kube::client::AuthError;

use super::{ApiError, wire::DecodeError};
use crate::model::shorten;

impl From<DecodeError> for ApiError {
    fn from(error: DecodeError) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// The innermost error, such as "Connection refused", without the layers that passed it up.
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let chain = || std::iter::successors(Some(error), |error| (*error).source());
    // kube quotes a plug-in's output, which can hold credentials.
    match chain().find_map(|error| error.downcast_ref()) {
        Some(AuthError::AuthExecRun { cmd, out }) => {
            let complaint = String::from_utf8_lossy(&out.stderr);
            format!("the plug-in {cmd} failed with {}: {}", out.status, shorten(complaint.trim(), 300))
        }
        Some(AuthError::AuthExecParse(_)) => "the plug-in did not print an ExecCredential".into(),
        _ => chain().last().unwrap_or(error).to_string(),
    }
}
