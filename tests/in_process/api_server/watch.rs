//! Watches: the backlog, then each change, with bookmarks, until `timeoutSeconds`.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::Stream;
use serde_json::{Value, json};
use tokio::{
    sync::watch::Receiver,
    time::{Instant, sleep, sleep_until},
};

use super::{
    ApiServer, Kind,
    link::Conditions,
    request::Request,
    selector::Selection,
    state::{Change, State},
    status::Status,
};

/// Kubernetes sends a bookmark this often, and one `LAST_BOOKMARK` before a watch times out.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
const LAST_BOOKMARK: Duration = Duration::from_secs(2);

pub struct Watch {
    kind: Kind,
    selection: Selection,
    /// Every change up to this version has been sent.
    position: u64,
    closes_at: Instant,
    next_bookmark: Option<Instant>,
}

impl Watch {
    pub fn new(request: &Request) -> Result<Self, Status> {
        let Ok(position @ 1..) = request.parameter("resourceVersion").parse() else {
            return Err(Status::new(400, "BadRequest", "the scripted server watches only from a given version"));
        };
        let timeout = Duration::from_secs(request.parameter("timeoutSeconds").parse().unwrap_or(1800));
        let mut watch = Self {
            kind: request.key.kind,
            selection: Selection::of(request),
            position,
            closes_at: Instant::now() + timeout,
            next_bookmark: None,
        };
        // Events have no watch cache, which is what sends bookmarks.
        if request.parameter("allowWatchBookmarks") == "true" && watch.kind != Kind::Event {
            watch.schedule_bookmark();
        }
        Ok(watch)
    }

    pub fn stream(
        mut self,
        server: ApiServer,
        mut link: Receiver<Conditions>,
    ) -> impl Stream<Item = io::Result<Bytes>> {
        async_stream::stream! {
            let oldest = server.state.lock().oldest;
            if self.position < oldest {
                yield Ok(line("ERROR", &Status::expired(self.position, oldest).0).into());
                return;
            }
            let mut versions = server.state.lock().subscribe();
            let mut gap = link.borrow().backlog_gap;
            loop {
                let conditions = link.borrow_and_update().clone();
                if conditions.breaks_watch(self.kind) {
                    yield Err(io::ErrorKind::ConnectionReset.into());
                    return;
                }
                if conditions.silent.contains(&self.kind) {
                    link.changed().await.unwrap();
                    continue;
                }
                if Instant::now() >= self.closes_at || conditions.closed.contains(&self.kind) {
                    return;
                }
                let at_most = if gap.is_some() { 1 } else { usize::MAX };
                let chunk = self.next_chunk(&server.state.lock(), at_most);
                if !chunk.is_empty() {
                    yield Ok(chunk.into());
                    if let Some(gap) = gap {
                        sleep(gap).await;
                    }
                    continue;
                }
                // The backlog has been sent.
                gap = None;
                tokio::select! {
                    _ = versions.changed() => {}
                    _ = link.changed() => {}
                    () = sleep_until(self.next_bookmark.unwrap_or(self.closes_at)) => {}
                }
            }
        }
    }

    /// The next events, or else a bookmark if one is due.
    fn next_chunk(&mut self, state: &State, at_most: usize) -> String {
        let mut lines = Vec::new();
        for change in state.changes_after(self.position) {
            if lines.len() == at_most {
                break;
            }
            self.position = change.version;
            if change.kind == self.kind {
                lines.extend(self.event(change));
            }
        }
        if lines.is_empty() && self.next_bookmark.is_some_and(|due| due <= Instant::now()) {
            self.schedule_bookmark();
            let object = json!({"kind": self.kind.name(), "metadata": {"resourceVersion": self.position.to_string()}});
            return line("BOOKMARK", &object);
        }
        lines.concat()
    }

    /// An object that comes to match the selectors is added, and one that stops matching is deleted.
    fn event(&self, change: &Change) -> Option<String> {
        let before = change.before.as_ref().filter(|object| self.selection.matches(object));
        let after = change.after.as_ref().filter(|object| self.selection.matches(object));
        match (before, after) {
            (None, None) => None,
            (None, Some(after)) => Some(line("ADDED", after)),
            (Some(_), Some(after)) => Some(line("MODIFIED", after)),
            (Some(before), None) => {
                let mut last = before.clone();
                last["metadata"]["resourceVersion"] = change.version.to_string().into();
                Some(line("DELETED", &last))
            }
        }
    }

    fn schedule_bookmark(&mut self) {
        let now = Instant::now();
        let due = (now + BOOKMARK_INTERVAL).min(self.closes_at - LAST_BOOKMARK);
        self.next_bookmark = (now < due).then_some(due);
    }
}

fn line(event: &str, object: &Value) -> String {
    format!("{{\"type\":\"{event}\",\"object\":{object}}}\n")
}
