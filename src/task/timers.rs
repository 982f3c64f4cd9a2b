//! The deadlines of one task, and the watches that each depends on.
//!
//! A deadline stands for "nothing has happened by then". That is known only while the watch that would show it is
//! current.

use jiff::Timestamp;

/// Which watches have shown everything up to the present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CurrentWatches {
    pub pods: bool,
    pub events: bool,
    pub nodes: bool,
    pub jobs: JobWatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobWatch {
    Current,
    Behind,
    /// podherd may not watch Jobs, or has never been able to, so there is nothing to wait for.
    Absent,
}

impl CurrentWatches {
    pub const ALL: Self = Self { pods: true, events: true, nodes: true, jobs: JobWatch::Current };
    pub const NONE: Self = Self { pods: false, events: false, nodes: false, jobs: JobWatch::Behind };
}

/// What a deadline reads besides the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    OnlyPods,
    Events,
    Nodes,
    EventsAndNodes,
    Jobs,
}

/// When a task has to be looked at again, even if nothing about its pod changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WakeUp {
    pub at: Option<Timestamp>,
    /// A deadline has passed, but a watch that it reads is not current.
    pub when_watches_recover: bool,
}

/// Collects the deadlines that one look at a task comes across.
pub struct Timers {
    now: Timestamp,
    current: CurrentWatches,
    /// The recorded input has ended, so nothing more can arrive.
    input_has_ended: bool,
    wake_up: WakeUp,
}

impl Timers {
    pub fn new(now: Timestamp, current: CurrentWatches, input_has_ended: bool) -> Self {
        Self { now, current, input_has_ended, wake_up: WakeUp::default() }
    }

    /// Has the task looked at again at `deadline`, if that lies ahead.
    pub fn wake_at(&mut self, deadline: Timestamp) {
        if self.now < deadline {
            self.set_alarm(deadline);
        }
    }

    /// Waits for a deadline that would end the task or its pod. Returns whether the wait is over.
    #[must_use]
    pub fn wait_until(&mut self, deadline: Timestamp, reads: Reads) -> bool {
        if self.now < deadline || !self.current.pods {
            self.set_alarm(deadline);
            return false;
        }
        let is_current = match reads {
            Reads::OnlyPods => true,
            Reads::Events => self.current.events,
            Reads::Nodes => self.current.nodes,
            Reads::EventsAndNodes => self.current.events && self.current.nodes,
            Reads::Jobs => self.current.jobs != JobWatch::Behind,
        };
        if !is_current {
            self.wake_up.when_watches_recover = true;
        }
        is_current
    }

    /// As `wait_until`, for a wait whose only purpose is to let more input arrive.
    #[must_use]
    pub fn wait_for_input(&mut self, deadline: Timestamp, reads: Reads) -> bool {
        self.input_has_ended || self.wait_until(deadline, reads)
    }

    pub fn input_has_ended(&self) -> bool {
        self.input_has_ended
    }

    pub fn events_are_current(&self) -> bool {
        self.current.events
    }

    pub fn finish(self) -> WakeUp {
        self.wake_up
    }

    fn set_alarm(&mut self, deadline: Timestamp) {
        self.wake_up.at = Some(self.wake_up.at.map_or(deadline, |earlier| earlier.min(deadline)));
    }
}
