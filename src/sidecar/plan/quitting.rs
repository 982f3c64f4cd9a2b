//! Which way to ask a sidecar to quit next, and what its status says about the last attempt.

use std::time::Duration;

use super::{ShutdownFailure, ShutdownReason, SidecarTarget, methods::Method};
use crate::{
    model::{ApiError, Container, Reply, State, time::friendly},
    sidecar::config::SidecarConfig,
};

/// The attempts to stop one sidecar. One try goes through each of its methods that can still work.
pub struct QuitAttempts<'a> {
    config: &'a SidecarConfig,
    pub target: Box<SidecarTarget>,
    /// For each method, what its latest use comes to if the sidecar does not exit.
    outcomes: Vec<Option<AttemptResult>>,
    /// The index of the method to use now. `None` once the attempts are used up.
    next: Option<usize>,
    tries_made: u32,
    /// A request may have arrived though no answer did.
    may_be_quitting: bool,
    /// The current try does not count, since it met a sidecar that is still starting.
    is_free_try: bool,
}

#[derive(Clone)]
struct AttemptResult {
    failure: ShutdownFailure,
    /// Using this method again would change nothing.
    is_final: bool,
}

impl<'a> QuitAttempts<'a> {
    pub fn new(config: &'a SidecarConfig, target: Box<SidecarTarget>) -> Self {
        let outcomes = vec![None; target.methods.len()];
        Self { config, target, outcomes, next: Some(0), tries_made: 0, may_be_quitting: false, is_free_try: false }
    }

    /// The method to use now, or else the failure to end with.
    pub fn next_method(&self) -> Result<&Method, ShutdownFailure> {
        self.next.and_then(|index| self.target.methods.get(index)).ok_or_else(|| self.final_failure())
    }

    /// Notes the reply to `next_method`. While a sidecar `is_starting`, a try that finds its port closed is free.
    /// Returns how long to wait for the exit, and what went wrong if there is none by then.
    pub fn note(&mut self, reply: Result<Reply, ApiError>, is_starting: bool) -> (Duration, String) {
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
        let wait = if outcome.failure.reason == ShutdownReason::SidecarStillRunning {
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

    fn outcome(&self, method: &Method, reply: Result<Reply, ApiError>) -> AttemptResult {
        let failure = |reason, what: String| ShutdownFailure::new(reason, format!("{method}: {what}"));
        let retryable = |reason, what| AttemptResult { failure: failure(reason, what), is_final: false };
        let settled = |reason, what| AttemptResult { failure: failure(reason, what), is_final: true };
        let accepted = || {
            let waited = friendly(self.exit_timeout());
            let what = format!("it said yes, but still runs after {waited}; see its log, or raise its exit_timeout");
            settled(ShutdownReason::SidecarStillRunning, what)
        };
        let hints: String = method.hints().iter().map(|hint| format!("; {hint}")).collect();
        match reply {
            Ok(Reply::Exited(0)) => accepted(),
            Ok(Reply::Http(status)) if status.is_success() => accepted(),
            Ok(Reply::Http(status)) if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                retryable(ShutdownReason::QuitFailed, format!("it answered {status}"))
            }
            Ok(Reply::Http(status)) => settled(ShutdownReason::QuitEndpointOff, format!("it answered {status}{hints}")),
            Ok(Reply::NothingListens) => {
                retryable(ShutdownReason::QuitEndpointOff, format!("nothing listens there{hints}"))
            }
            Ok(Reply::Exited(code)) => {
                retryable(ShutdownReason::QuitFailed, format!("the command exited with code {code}"))
            }
            Ok(Reply::NoSuchCommand) => settled(ShutdownReason::NoWayToStop, "the image has no such program".into()),
            Ok(Reply::Dropped) => retryable(ShutdownReason::QuitFailed, "the connection ended with no answer".into()),
            Ok(Reply::TimedOut) => {
                let waited = friendly(self.config.request_timeout.0);
                retryable(ShutdownReason::QuitTimedOut, format!("no answer in {waited} (sidecars.request_timeout)"))
            }
            // Only a 403 is told apart. A kubelet's 404, for one, does not mean that the pod is gone.
            Err(error) if error.is_forbidden() => {
                let what = format!("podherd needs `get` and `create` on pods/{} ({error})", method.subresource());
                settled(ShutdownReason::ApiServerForbade, what)
            }
            Err(error) => retryable(ShutdownReason::QuitFailed, error.to_string()),
        }
    }

    /// Tells of every method, under the reason of one that the sidecar accepted, or else of the first.
    fn final_failure(&self) -> ShutdownFailure {
        let failures: Vec<&ShutdownFailure> = self.outcomes.iter().flatten().map(|outcome| &outcome.failure).collect();
        let accepted = failures.iter().find(|failure| failure.reason == ShutdownReason::SidecarStillRunning);
        let reason = accepted.or(failures.first()).map_or(ShutdownReason::QuitFailed, |failure| failure.reason);
        let messages: Vec<&str> = failures.iter().map(|failure| failure.message.as_str()).collect();
        ShutdownFailure::new(
            reason,
            format!("{} did not stop. {}", self.target.container.name, messages.join(". Then ")),
        )
    }
}

/// Whether the run that was `asked` to quit has ended by `now`.
///
/// A cache that is behind can show the time before that run, so a difference alone proves nothing.
pub fn has_run_ended(asked: &Container, now: &Container) -> bool {
    if now.restart_count != asked.restart_count {
        return now.restart_count > asked.restart_count;
    }
    let awaits_restart = !now.is_running() && now.last_exit != asked.last_exit;
    now.exit().is_some() || awaits_restart
}

pub fn came_back(sidecar: &Container) -> ShutdownFailure {
    let exit = sidecar.exit().or(sidecar.last_exit.as_deref());
    let code = exit.map(|exit| format!(" with code {}", exit.code)).unwrap_or_default();
    let message = format!(
        "{} exited{code}, and the kubelet restarts it; make it exit 0, or use restartPolicy Never",
        sidecar.name
    );
    ShutdownFailure::new(ShutdownReason::SidecarRestarts, message)
}

pub fn never_started(sidecar: &Container, waited: Duration) -> ShutdownFailure {
    let message =
        format!("{} {} after {} (sidecars.start_timeout)", sidecar.name, not_started(sidecar), friendly(waited));
    ShutdownFailure::new(ShutdownReason::SidecarNotStarted, message)
}

/// Such as `has not started (ImagePullBackOff)`.
pub fn not_started(sidecar: &Container) -> String {
    match &sidecar.state {
        State::Waiting { reason, .. } if !reason.is_empty() => format!("has not started ({reason})"),
        _ => "has not started".into(),
    }
}
