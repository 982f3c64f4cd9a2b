//! What to try next on a sidecar that still runs, and what to say when nothing is left.

use std::time::Duration;

use super::{Failure, Reason, Target, methods::Method};
use crate::{
    model::{Reply, time::friendly},
    sidecar::Config,
};

/// The attempts to stop one sidecar. One try goes through each of its methods that can still work.
pub struct Attempts<'a> {
    config: &'a Config,
    pub target: Box<Target>,
    /// For each method, what its latest use comes to if the sidecar does not exit.
    outcomes: Vec<Option<Outcome>>,
    /// The index of the method to use now. `None` once the attempts are used up.
    next: Option<usize>,
    tries_made: u32,
    /// A request may have arrived though no answer did.
    may_be_quitting: bool,
    /// The current try does not count, since it met a sidecar that is still starting.
    is_free_try: bool,
}

/// Why a request did not get into the pod, with the API server's words.
#[derive(Clone, Debug, PartialEq)]
pub enum RequestError {
    Forbidden(String),
    Other(String),
}

#[derive(Clone)]
struct Outcome {
    failure: Failure,
    /// Using this method again would change nothing.
    is_final: bool,
}

impl<'a> Attempts<'a> {
    pub fn new(config: &'a Config, target: Box<Target>) -> Self {
        let outcomes = vec![None; target.methods.len()];
        Self { config, target, outcomes, next: Some(0), tries_made: 0, may_be_quitting: false, is_free_try: false }
    }

    /// The method to use now, or else the failure to end with.
    pub fn next_method(&self) -> Result<&Method, Failure> {
        self.next.and_then(|index| self.target.methods.get(index)).ok_or_else(|| self.final_failure())
    }

    /// Notes the reply to `next_method`. While a sidecar `is_starting`, a try that finds its port closed is free.
    /// Returns how long to wait for the exit, and what went wrong if there is none by then.
    pub fn note(&mut self, reply: Result<Reply, RequestError>, is_starting: bool) -> (Duration, String) {
        let current = self.next.unwrap_or_default();
        // Exit code 137 counts as cut off, since a command is killed when its container ends.
        let was_cut_off = matches!(reply, Ok(Reply::Dropped | Reply::Exited(137)));
        if was_cut_off {
            self.may_be_quitting = true;
        }
        if is_starting && reply == Ok(Reply::NothingListens) {
            self.is_free_try = true;
        }
        let outcome = self.outcome(&self.target.methods[current], reply);
        let wait = if outcome.failure.reason == Reason::SidecarStillRunning {
            self.exit_timeout()
        } else if was_cut_off {
            self.config.request_timeout.0
        } else {
            Duration::ZERO
        };
        let problem = outcome.failure.message.clone();
        self.outcomes[current] = Some(outcome);

        self.next = self.first_usable(current + 1);
        if self.next.is_some() {
            return (wait, problem);
        }
        (wait.max(self.finish_try()), problem)
    }

    /// Counts the try that has just ended, begins the next if any is left, and says how long to pause.
    fn finish_try(&mut self) -> Duration {
        if !self.is_free_try {
            self.tries_made += 1;
        }
        self.is_free_try = false;
        let first = self.first_usable(0);
        if first.is_some() && self.tries_made < self.config.tries.get() {
            self.next = first;
            self.config.retry_delay.0
        } else if self.may_be_quitting {
            self.exit_timeout()
        } else if first.is_some() {
            // Waits for the status to catch up: a sidecar that has just exited is as silent as a deaf one.
            self.config.request_timeout.0
        } else {
            Duration::ZERO
        }
    }

    /// The first method from index `from` on that can still work.
    fn first_usable(&self, from: usize) -> Option<usize> {
        (from..self.outcomes.len()).find(|index| self.outcomes[*index].as_ref().is_none_or(|it| !it.is_final))
    }

    fn exit_timeout(&self) -> Duration {
        self.target.exit_timeout.unwrap_or(self.config.exit_timeout.0)
    }

    fn outcome(&self, method: &Method, reply: Result<Reply, RequestError>) -> Outcome {
        let failure = |reason, what: String| Failure::new(reason, format!("{method}: {what}"));
        let retryable = |reason, what| Outcome { failure: failure(reason, what), is_final: false };
        let settled = |reason, what| Outcome { failure: failure(reason, what), is_final: true };
        let accepted = || {
            let waited = friendly(self.exit_timeout());
            let what = format!("it said yes, but still runs after {waited}; see its log, or raise its exit_timeout");
            settled(Reason::SidecarStillRunning, what)
        };
        let hints: String = method.hints().iter().map(|hint| format!("; {hint}")).collect();
        match reply {
            Ok(Reply::Exited(0)) => accepted(),
            Ok(Reply::Http(status)) if status.is_success() => accepted(),
            Ok(Reply::Http(status)) if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                retryable(Reason::QuitFailed, format!("it answered {status}"))
            }
            Ok(Reply::Http(status)) => settled(Reason::QuitEndpointOff, format!("it answered {status}{hints}")),
            Ok(Reply::NothingListens) => retryable(Reason::QuitEndpointOff, format!("nothing listens there{hints}")),
            Ok(Reply::Exited(code)) => retryable(Reason::QuitFailed, format!("the command exited with code {code}")),
            Ok(Reply::NoSuchCommand) => settled(Reason::NoWayToStop, "the image has no such program".into()),
            Ok(Reply::Dropped) => retryable(Reason::QuitFailed, "the connection ended with no answer".into()),
            Ok(Reply::TimedOut) => {
                let waited = friendly(self.config.request_timeout.0);
                retryable(Reason::QuitTimedOut, format!("no answer in {waited} (sidecars.request_timeout)"))
            }
            Err(RequestError::Forbidden(error)) => {
                let what = format!("podherd needs `get` and `create` on pods/{} ({error})", method.subresource());
                settled(Reason::ApiServerForbade, what)
            }
            Err(RequestError::Other(error)) => retryable(Reason::QuitFailed, error),
        }
    }

    /// Tells of every method, under the reason of one that the sidecar accepted, or else of the first.
    fn final_failure(&self) -> Failure {
        let failures: Vec<&Failure> = self.outcomes.iter().flatten().map(|outcome| &outcome.failure).collect();
        let accepted = failures.iter().find(|failure| failure.reason == Reason::SidecarStillRunning);
        let reason = accepted.or(failures.first()).map_or(Reason::QuitFailed, |failure| failure.reason);
        let messages: Vec<&str> = failures.iter().map(|failure| failure.message.as_str()).collect();
        Failure::new(reason, format!("{} did not stop. {}", self.target.container.name, messages.join(". Then ")))
    }
}
