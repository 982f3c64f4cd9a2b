//! Keeping passwords out of error messages, which quote whatever was given in the wrong place.

use clap::error::{ContextKind, ContextValue};

/// `text` with the password of each URL hidden, whether it stands before the host or in the query.
pub fn passwords(text: &str) -> String {
    text.split_inclusive(char::is_whitespace).map(in_word).collect()
}

pub fn in_usage_error(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        if let Some(ContextValue::String(quoted)) = error.get(kind) {
            error.insert(kind, ContextValue::String(in_word(quoted)));
        }
    }
    error
}

fn in_word(word: &str) -> String {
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
