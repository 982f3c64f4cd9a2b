//! Telling a connection that broke from the server's own refusal.

use tonic::Status;

pub fn is_from_transport(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
}

/// The server's words, where it ended the stream itself. HTTP/2's would only mislead.
pub fn cause_of_break(status: &Status) -> &str {
    if is_from_transport(status) { "the connection broke" } else { status.message() }
}
