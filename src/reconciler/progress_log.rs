//! The progress of long work, such as a drain, which any number of callers follow.

use std::collections::VecDeque;

use futures::{StreamExt, stream::BoxStream};
use tokio::sync::watch;

use crate::error::Error;

/// How many steps are kept for readers that are behind.
const DEFAULT_CAPACITY: usize = 2048;

/// A bounded log of steps `T`, which ends once: with success, or with an error `E`.
///
/// The writer never waits for a reader. A reader that has missed steps gets the summary in their place or,
/// where the writer gives none, goes on from the oldest step that is kept. Clones share one log.
pub struct ProgressLog<T, E = Error>(watch::Sender<LogState<T, E>>);

struct LogState<T, E> {
    capacity: usize,
    /// The latest steps.
    steps: VecDeque<T>,
    /// How many steps there have been, including those no longer kept.
    total: usize,
    summary: Option<Vec<T>>,
    ending: Option<Result<(), E>>,
    /// How often `fail_readers` was called, and its latest error.
    failures: u64,
    last_failure: Option<E>,
}

/// One caller's position in a log.
pub struct ProgressReader<T, E = Error> {
    /// Keeps the channel open, so that a stream ends only with the log's own ending.
    _log: ProgressLog<T, E>,
    state: watch::Receiver<LogState<T, E>>,
    unsent: Vec<T>,
    /// The number of the next step to read.
    position: usize,
    failures_before: u64,
}

impl<T, E> Clone for ProgressLog<T, E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T, E> Default for ProgressLog<T, E> {
    fn default() -> Self {
        Self::with_capacity(DEFAULT_CAPACITY)
    }
}

impl<T, E> ProgressLog<T, E> {
    pub fn with_capacity(capacity: usize) -> Self {
        Self(watch::Sender::new(LogState {
            capacity,
            steps: VecDeque::new(),
            total: 0,
            summary: None,
            ending: None,
            failures: 0,
            last_failure: None,
        }))
    }

    pub fn push(&self, step: T) {
        self.write(|state| state.push(step));
    }

    /// Appends `steps`, and replaces the summary: the steps that say how things stand after them.
    pub fn publish(&self, steps: Vec<T>, summary: Vec<T>) {
        self.write(|state| {
            for step in steps {
                state.push(step);
            }
            state.summary = Some(summary);
        });
    }

    /// Ends the log for present and future readers. Later writes are ignored.
    pub fn end(&self, ending: Result<(), E>) {
        self.write(|state| state.ending = Some(ending));
    }

    /// Ends the present readers' streams with `error`. The log goes on, and later readers never see the error.
    pub fn fail_readers(&self, error: E) {
        self.write(|state| {
            state.failures += 1;
            state.last_failure = Some(error);
        });
    }

    pub fn has_readers(&self) -> bool {
        self.0.receiver_count() > 0
    }

    /// Waits until the log has ended.
    pub async fn ended(&self) {
        // This can't fail, since `self` keeps the channel open.
        let _ = self.0.subscribe().wait_for(|state| state.ending.is_some()).await;
    }

    fn write(&self, change: impl FnOnce(&mut LogState<T, E>)) {
        self.0.send_if_modified(|state| {
            if state.ending.is_some() {
                return false;
            }
            change(state);
            true
        });
    }
}

impl<T: Clone, E> ProgressLog<T, E> {
    /// The latest summary. Empty where there is none yet.
    pub fn summary(&self) -> Vec<T> {
        self.0.borrow().summary.clone().unwrap_or_default()
    }

    /// A reader that gets every step from the first.
    pub fn read_from_start(&self) -> ProgressReader<T, E> {
        ProgressReader { unsent: Vec::new(), position: 0, ..self.read_from_now() }
    }

    /// A reader that gets the present summary, and then every later step.
    pub fn read_from_now(&self) -> ProgressReader<T, E> {
        let receiver = self.0.subscribe();
        let state = self.0.borrow();
        ProgressReader {
            _log: self.clone(),
            state: receiver,
            unsent: state.summary.clone().unwrap_or_default(),
            position: state.total,
            failures_before: state.failures,
        }
    }
}

impl<T, E> LogState<T, E> {
    fn push(&mut self, step: T) {
        self.steps.push_back(step);
        self.total += 1;
        if self.steps.len() > self.capacity {
            self.steps.pop_front();
        }
    }
}

impl<T: Clone + Send + Sync + 'static, E: Clone + Send + Sync + 'static> ProgressReader<T, E> {
    /// The latest summary, once there is one. It is empty if the log ended without any.
    pub async fn summary(mut self) -> Vec<T> {
        let state = self.state.wait_for(|state| state.summary.is_some() || state.ending.is_some()).await;
        state.ok().and_then(|state| state.summary.clone()).unwrap_or_default()
    }

    /// As `into_stream`, after a step that only this reader gets.
    pub fn into_stream_after(self, opening: T) -> BoxStream<'static, Result<T, E>> {
        futures::stream::iter([Ok(opening)]).chain(self.into_stream()).boxed()
    }

    /// The steps, and then the error if the log ends with one.
    pub fn into_stream(mut self) -> BoxStream<'static, Result<T, E>> {
        let steps = async_stream::stream! {
            loop {
                let ending = self.catch_up();
                for step in std::mem::take(&mut self.unsent) {
                    yield Ok(step);
                }
                if let Some(ending) = ending {
                    if let Err(error) = ending {
                        yield Err(error);
                    }
                    break;
                }
                // This can't fail, since `_log` keeps the channel open.
                let _ = self.state.changed().await;
            }
        };
        steps.boxed()
    }

    /// Copies the new steps into `unsent`. Returns how this reader's stream ends, if it does after them.
    fn catch_up(&mut self) -> Option<Result<(), E>> {
        let state = self.state.borrow_and_update();
        let new_steps = state.total - self.position;
        self.position = state.total;
        match (state.steps.len().checked_sub(new_steps), &state.summary) {
            (Some(first_new), _) => self.unsent.extend(state.steps.range(first_new..).cloned()),
            (None, Some(summary)) => self.unsent.clone_from(summary),
            (None, None) => self.unsent.extend(state.steps.iter().cloned()),
        }
        if state.ending.is_none() && state.failures > self.failures_before {
            return state.last_failure.clone().map(Err);
        }
        state.ending.clone()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    type NumberLog = ProgressLog<u32, &'static str>;
    type Read = Result<u32, &'static str>;

    /// What the stream has ready, and whether it has ended.
    fn read(stream: &mut BoxStream<'static, Read>) -> (Vec<Read>, bool) {
        let mut items = Vec::new();
        loop {
            match stream.next().now_or_never() {
                Some(Some(item)) => items.push(item),
                Some(None) => return (items, true),
                None => return (items, false),
            }
        }
    }

    #[test]
    fn a_reader_begins_at_the_first_step_or_with_the_summary() {
        let log = NumberLog::default();
        log.publish(vec![1, 2], vec![20]);
        let mut from_start = log.read_from_start().into_stream();
        let mut from_now = log.read_from_now().into_stream();
        log.push(3);
        assert_eq!(read(&mut from_start), (vec![Ok(1), Ok(2), Ok(3)], false));
        log.end(Ok(()));
        assert_eq!(read(&mut from_start), (vec![], true));
        assert_eq!(read(&mut from_now), (vec![Ok(20), Ok(3)], true));
    }

    #[test]
    fn a_reader_that_missed_steps_gets_the_summary_or_else_what_is_kept() {
        let log = NumberLog::with_capacity(2);
        let mut without_summary = log.read_from_start().into_stream();
        let mut with_summary = log.read_from_start().into_stream();
        for step in 1..=3 {
            log.push(step);
        }
        assert_eq!(read(&mut without_summary), (vec![Ok(2), Ok(3)], false));
        log.publish(vec![4], vec![40]);
        assert_eq!(read(&mut with_summary), (vec![Ok(40)], false));
        assert_eq!(read(&mut without_summary), (vec![Ok(4)], false));
    }

    #[test]
    fn the_first_ending_is_final() {
        let log = NumberLog::default();
        log.push(1);
        log.end(Err("first"));
        log.push(2);
        log.end(Ok(()));
        assert_eq!(read(&mut log.read_from_start().into_stream()), (vec![Ok(1), Err("first")], true));
    }

    #[test]
    fn failing_the_readers_leaves_the_log_open_for_later_ones() {
        let log = NumberLog::default();
        let mut present = log.read_from_now().into_stream();
        log.publish(vec![1], vec![10]);
        log.fail_readers("late");
        let mut later = log.read_from_now().into_stream();
        assert_eq!(read(&mut present), (vec![Ok(1), Err("late")], true));
        log.push(2);
        log.end(Ok(()));
        assert_eq!(read(&mut later), (vec![Ok(10), Ok(2)], true));
    }

    #[test]
    fn a_writer_that_vanishes_does_not_pass_for_a_success() {
        let log = NumberLog::default();
        let mut stream = log.read_from_start().into_stream();
        assert!(log.has_readers());
        drop(log);
        assert_eq!(read(&mut stream), (vec![], false));
    }
}
