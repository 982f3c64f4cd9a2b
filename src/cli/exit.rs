//! How a command fails: its exit status and its last line.
//!
//! Errors quote whatever was given in the wrong place, so passwords are taken out of them.

use clap::error::{ContextKind, ContextValue};

use super::output;

/// A failure whose line the command has written itself, and its exit status.
#[derive(Debug, thiserror::Error)]
#[error("the command failed")]
pub struct ExitWith(pub u8);

pub fn failure_line(error: &anyhow::Error) -> String {
    format!("podherd: {}", output::printable(&describe(error)))
}

/// The error in words, with no password in them.
pub fn describe(error: &anyhow::Error) -> String {
    let text = match error.downcast_ref::<tonic::Status>() {
        Some(status) if status.code() == tonic::Code::Unimplemented && status.message().is_empty() => {
            "the server lacks this call; is it an older podherd, or no podherd at all? (Unimplemented)".into()
        }
        Some(status) if status.code() == tonic::Code::Unauthenticated => {
            format!(
                "{} (Unauthenticated); a token from --token-file or PODHERD_TOKEN_FILE wins over a context's",
                status.message()
            )
        }
        Some(status) => format!("{} ({:?})", status.message(), status.code()),
        None => format!("{error:#}"),
    };
    text.split_inclusive(char::is_whitespace).map(hide_password).collect()
}

pub fn hide_passwords_in_usage(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        if let Some(ContextValue::String(quoted)) = error.get(kind) {
            error.insert(kind, ContextValue::String(hide_password(quoted)));
        }
    }
    error
}

/// Hides the password of a URL, whether it stands before the host or in the query.
fn hide_password(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.into() };
    // A password that was not escaped can hold any character, so it reaches to the last `@`.
    let mut rest = match rest.rsplit_once('@') {
        Some((credentials, host)) if let Some((user, _)) = credentials.split_once(':') => format!("{user}:***@{host}"),
        _ => rest.into(),
    };
    if let Some((before, after)) = rest.split_once("password=") {
        rest = format!("{before}password=***{}", &after[after.trim_end().len()..]);
    }
    format!("{scheme}://{rest}")
}
