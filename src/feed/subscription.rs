//! One subscriber's way through the snapshot and the log.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, LazyLock},
};

use prometheus_client::metrics::counter::Counter;
use tokio::sync::Notify;

use super::{Feed, FeedState, Filter, Frame, Token, contents::Relevance, routes::Unread, take_piece};
use crate::{
    api::{Removed, Reset, Synced, watch_task_states_response::Event},
    metrics,
    work::{Kind, Snapshot},
};

pub(super) static RESETS: LazyLock<Counter> = LazyLock::new(|| {
    metrics::register("watch_resets", "Watches that had to start again with a snapshot", Counter::default())
});

pub struct Subscription {
    feed: Arc<Feed>,
    id: u64,
    filter: Arc<Filter>,
    wake: Arc<Notify>,
    phase: StreamPhase,
    /// The latest changes of the entries that the snapshot has yet to send, last first, where they could be looked up.
    looked_up: Option<Vec<u64>>,
    /// Resumes after all that `read` has returned.
    token: Token,
}

#[derive(Clone, Copy)]
enum StreamPhase {
    Reset {
        reason: &'static str,
    },
    BeginSnapshot,
    /// Sending the entries whose latest change lies in this stretch.
    Snapshot {
        after: u64,
        through: u64,
    },
    /// Sending the log up to `through`, then `synced`.
    CatchUp {
        through: u64,
        is_resumable: bool,
    },
    Live,
}

impl Subscription {
    pub fn new(feed: Arc<Feed>, filter: Arc<Filter>, resume: Option<Token>) -> Self {
        let fingerprint = BuildHasherDefault::<DefaultHasher>::default().hash_one(&filter) as u32;
        let mut token = Token { epoch: feed.epoch, filter: fingerprint, position: None };
        let wake = Arc::new(Notify::new());
        let mut state = feed.state.lock();
        let head = state.log.head();
        let mut unread = None;
        let phase = match resume {
            None => StreamPhase::BeginSnapshot,
            Some(Token { position: None, .. }) => {
                StreamPhase::Reset { reason: "the token is from a stream that had not synced" }
            }
            Some(old) if old.epoch != token.epoch => {
                StreamPhase::Reset { reason: "the token is from another replica, or from before a restart" }
            }
            Some(old) if old.filter != token.filter => {
                StreamPhase::Reset { reason: "the token is from a watch with other filters" }
            }
            Some(Token { position: Some(after), .. }) if state.log.after(after).is_some() => {
                token.position = Some(after);
                unread = Some(Unread { after, through: head });
                StreamPhase::CatchUp { through: head, is_resumable: true }
            }
            Some(_) => StreamPhase::Reset { reason: "the token is too old" },
        };
        let id = state.subscribers.add(filter.clone(), wake.clone(), unread);
        drop(state);
        Self { feed, id, filter, wake, phase, looked_up: None, token }
    }

    pub fn token(&self) -> Token {
        self.token
    }

    pub fn is_synced(&self) -> bool {
        matches!(self.phase, StreamPhase::Live)
    }

    /// Completes when there may be more to read.
    pub async fn changed(&self) {
        self.wake.notified().await;
    }

    /// Appends the next frames. Returns whether there is more to read already.
    pub fn read(&mut self, frames: &mut Vec<Frame>) -> bool {
        let feed = self.feed.clone();
        let state = &mut *feed.state.lock();
        self.phase = match self.phase {
            StreamPhase::Reset { reason } => self.reset(reason, frames),
            StreamPhase::BeginSnapshot => self.begin_snapshot(state),
            StreamPhase::Snapshot { after, through } => self.read_snapshot(state, after, through, frames),
            StreamPhase::CatchUp { .. } | StreamPhase::Live => self.read_log(state, frames),
        };
        !self.is_synced() || state.subscribers.slot(self.id).is_some_and(|slot| slot.unread.is_some())
    }

    fn reset(&mut self, reason: &str, frames: &mut Vec<Frame>) -> StreamPhase {
        RESETS.inc();
        self.token.position = None;
        frames.push(Frame::event(self.token, Event::Reset(Reset { reason: reason.into() })));
        StreamPhase::BeginSnapshot
    }

    fn begin_snapshot(&mut self, state: &mut FeedState) -> StreamPhase {
        if let Some(slot) = state.subscribers.slot(self.id) {
            slot.unread = None;
        }
        self.looked_up = state.latest.look_up(&self.filter).map(|entries| {
            let mut changes = Vec::from_iter(entries.into_iter().map(|(change, _)| change));
            changes.sort_unstable_by(|a, b| b.cmp(a));
            changes
        });
        StreamPhase::Snapshot { after: 0, through: state.log.head() }
    }

    fn read_snapshot(&mut self, state: &FeedState, after: u64, through: u64, frames: &mut Vec<Frame>) -> StreamPhase {
        let cost = |(_, entry): &(u64, &Arc<Snapshot>)| self.filter.cost_of(entry);
        let piece = match &mut self.looked_up {
            Some(changes) => {
                let entries = std::iter::from_fn(|| changes.pop())
                    .filter_map(|change| Some((change, state.latest.at_change(change)?)));
                take_piece(entries, cost)
            }
            None => take_piece(state.latest.after_change(after).take_while(|(change, _)| *change <= through), cost),
        };
        let matching = piece.iter().filter(|(_, entry)| self.filter.matches(entry));
        frames.extend(matching.map(|(_, entry)| Frame::snapshot(self.token, Arc::clone(entry))));
        if let Some((after, _)) = piece.last() {
            return StreamPhase::Snapshot { after: *after, through };
        }
        self.looked_up = None;
        // Entries that changed since the snapshot began are missing from it, and wait in the log.
        StreamPhase::CatchUp { through: state.log.head(), is_resumable: false }
    }

    fn read_log(&mut self, state: &mut FeedState, frames: &mut Vec<Frame>) -> StreamPhase {
        let is_resumable = !matches!(self.phase, StreamPhase::CatchUp { is_resumable: false, .. });
        let FeedState { log, subscribers, .. } = state;
        let Some(slot) = subscribers.slot(self.id) else { return self.phase };
        if let Some(Unread { mut after, through }) = slot.unread {
            let Some(records) = log.after(after) else {
                return StreamPhase::Reset { reason: "the subscriber fell too far behind" };
            };
            let unread = records.take_while(|(change, _)| *change <= through);
            for (change, record) in take_piece(unread, |(_, record)| self.filter.cost_of(&record.snapshot)) {
                let token = Token { position: is_resumable.then_some(change), ..self.token };
                frames.extend(record.relevance(&self.filter).map(|relevance| match relevance {
                    Relevance::Matches => Frame::snapshot(token, record.snapshot.clone()),
                    Relevance::Left => Frame::event(token, removed(&record.snapshot)),
                }));
                after = change;
            }
            slot.unread = (after < through).then_some(Unread { after, through });
        }

        let position = slot.unread.map_or(log.head(), |unread| unread.after);
        let has_caught_up = matches!(self.phase, StreamPhase::CatchUp { through, .. } if position >= through);
        self.token.position = (is_resumable || has_caught_up).then_some(position);
        if !has_caught_up {
            return self.phase;
        }
        frames.push(Frame::event(self.token, Event::Synced(Synced {})));
        StreamPhase::Live
    }
}

fn removed(entry: &Snapshot) -> Event {
    Event::Removed(Removed {
        uid: entry.uid.to_string(),
        namespace: entry.namespace.to_string(),
        pod_name: entry.name.to_string(),
        // A `RemovedJob` has only the other three.
        key: if entry.kind == Kind::Task { entry.key.to_string() } else { String::new() },
    })
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.feed.state.lock().subscribers.remove(self.id);
    }
}
