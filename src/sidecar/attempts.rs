//! What to try next on a sidecar that still runs, and what to say when nothing is left.

use std::time::Duration;

use tonic::Code;

use super::{Config, plan::Target, reason::*, ways::Way};
use crate::{
    cluster::{ApiError, Reply},
    error::Error,
    model::time::friendly,
};

/// One try goes through each of a sidecar's ways that can still work.
pub struct Attempts<'a> {
    config: &'a Config,
    pub target: Box<Target>,
    /// Each way's latest, should the sidecar not exit.
    failures: Vec<Option<Failure>>,
    next: Option<usize>,
    tries_made: u32,
    /// A request may have arrived though no answer did.
    may_be_quitting: bool,
    is_free_try: bool,
}

#[derive(Clone)]
struct Failure {
    error: Error,
    /// Asking again this way would change nothing.
    is_final: bool,
}

impl<'a> Attempts<'a> {
    pub fn new(config: &'a Config, target: Box<Target>) -> Self {
        let failures = vec![None; target.ways.len()];
        Self { config, target, failures, next: Some(0), tries_made: 0, may_be_quitting: false, is_free_try: false }
    }

    /// The way to try now, or else the error to end with.
    pub fn next_way(&self) -> Result<&Way, Error> {
        self.next.and_then(|index| self.target.ways.get(index)).ok_or_else(|| self.error())
    }

    /// Notes the reply to `next_way`. While a sidecar `is_starting`, a try that finds its port closed is free.
    /// Returns how long to wait for the exit, and what went wrong if there is none by then.
    pub fn note(&mut self, reply: Result<Reply, ApiError>, is_starting: bool) -> (Duration, String) {
        let current = self.next.unwrap_or_default();
        let (request_timeout, exit_timeout) = (self.config.request_timeout.0, self.exit_timeout());
        // A command is killed when its container ends.
        let was_cut_off = matches!(reply, Ok(Reply::Dropped | Reply::Exited(137)));
        self.may_be_quitting |= was_cut_off;
        self.is_free_try |= is_starting && reply == Ok(Reply::NothingListens);
        let failure = self.failure(&self.target.ways[current], reply);
        let patience = match failure.error.reason {
            SIDECAR_STILL_RUNNING => exit_timeout,
            _ if was_cut_off => request_timeout,
            _ => Duration::ZERO,
        };
        let problem = failure.error.message.clone();
        self.failures[current] = Some(failure);

        let can_work = |index: &usize| self.failures[*index].as_ref().is_none_or(|failure| !failure.is_final);
        self.next = (current + 1..self.failures.len()).find(can_work);
        if self.next.is_some() {
            return (patience, problem);
        }
        self.tries_made += u32::from(!std::mem::take(&mut self.is_free_try));
        let first = (0..self.failures.len()).find(can_work);
        self.next = first.filter(|_| self.tries_made < self.config.tries.get());
        let pause = match (self.next, first) {
            (Some(_), _) => self.config.retry_delay.0,
            _ if self.may_be_quitting => exit_timeout,
            // A sidecar that has just exited is as silent as one that is deaf, and the status lags.
            (None, Some(_)) => request_timeout,
            (None, None) => Duration::ZERO,
        };
        (patience.max(pause), problem)
    }

    fn exit_timeout(&self) -> Duration {
        self.target.exit_timeout.unwrap_or(self.config.exit_timeout.0)
    }

    fn failure(&self, way: &Way, reply: Result<Reply, ApiError>) -> Failure {
        let (subresource, hints) = match way {
            Way::Post { hints, .. } => ("portforward", hints.iter().map(|hint| format!("; {hint}")).collect()),
            Way::Exec { .. } => ("exec", String::new()),
        };
        let off = |what: String| Error::precondition(QUIT_ENDPOINT_OFF, what + &hints);
        let failed = |what: String| Error::unavailable(QUIT_FAILED, what);
        let stays = || {
            let waited = friendly(self.exit_timeout());
            let what = format!("it said yes, but still runs after {waited}; see its log, or raise its exit_timeout");
            Error::new(Code::DeadlineExceeded, SIDECAR_STILL_RUNNING, what)
        };
        let (mut error, is_final) = match reply {
            Ok(Reply::Exited(0)) => (stays(), true),
            Ok(Reply::Http(status)) if status.is_success() => (stays(), true),
            Ok(Reply::Http(status)) if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                (failed(format!("it answered {status}")), false)
            }
            Ok(Reply::Http(status)) => (off(format!("it answered {status}")), true),
            Ok(Reply::NothingListens) => (off("nothing listens there".into()), false),
            Ok(Reply::Exited(code)) => (failed(format!("the command exited with code {code}")), false),
            Ok(Reply::NoSuchCommand) => (Error::precondition(NO_WAY_TO_STOP, "the image has no such program"), true),
            Ok(Reply::Dropped) => (failed("the connection ended with no answer".into()), false),
            Ok(Reply::TimedOut) => {
                let what =
                    format!("no answer in {} (sidecars.request_timeout)", friendly(self.config.request_timeout.0));
                (Error::new(Code::DeadlineExceeded, QUIT_TIMED_OUT, what), false)
            }
            Err(error) if error.code() == Some(403) => {
                let mut error = Error::from(error);
                error.message = format!("podherd needs `get` and `create` on pods/{subresource} ({error})");
                (error, true)
            }
            // Not by its code: a kubelet's 404 does not mean that the pod is gone.
            Err(error) => (failed(error.to_string()), false),
        };
        error.message = format!("{way}: {error}");
        Failure { error, is_final }
    }

    /// Tells of every way, under the code of the one that got furthest or else came first.
    fn error(&self) -> Error {
        let errors = || self.failures.iter().flatten().map(|failure| &failure.error);
        let telling = errors().min_by_key(|error| error.reason != SIDECAR_STILL_RUNNING);
        let (code, reason) = telling.map_or((Code::Internal, QUIT_FAILED), |error| (error.code, error.reason));
        let story: Vec<&str> = errors().map(|error| &*error.message).collect();
        Error::new(code, reason, format!("{} did not stop. {}", self.target.container.name, story.join(". Then ")))
    }
}
