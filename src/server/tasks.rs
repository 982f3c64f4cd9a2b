//! `GetTask`, `ListTasks` and `KillTask`.

use std::sync::Arc;

use super::{
    Limits,
    requests::{self, FilterFields},
};
use crate::{
    api::{self, *},
    error::{Error, Result},
    feed::Query,
    herd::Herd,
};

const DEFAULT_PAGE_SIZE: usize = 500;
const MAX_PAGE_SIZE: usize = 1000;
/// Well under the 4 MiB that gRPC clients accept by default.
const MAX_PAGE_BYTES: usize = 2 << 20;
const PAGE_TOKEN_PREFIX: &str = "after:";
const MAX_REASON_BYTES: usize = 1024;
const MAX_EVENTS: usize = 200;

pub async fn get(herd: &Herd, request: GetTaskRequest) -> Result<GetTaskResponse> {
    let GetTaskRequest { namespace, profile, uid, key, pod_name, .. } = request;
    let query = requests::checked_query(Query { namespace, profile, uid, key, pod_name }, herd)?;
    let task = herd.find(&query).await?.pop();
    let mut events: Vec<_> =
        task.iter().flat_map(|task| Vec::from_iter(herd.cache().events_of(&task.uid).cloned())).collect();
    events.sort_by_key(|event| (event.first_time, event.meta.name.clone()));
    let events = events[events.len().saturating_sub(MAX_EVENTS)..].iter().map(|event| event.as_ref().into());
    Ok(GetTaskResponse { task: task.map(|task| task.task()), events: events.collect() })
}

pub fn list(herd: &Herd, request: &ListTasksRequest, limits: &Limits) -> Result<ListTasksResponse> {
    let ListTasksRequest { namespaces, label_selector, profiles, keys, page_size, page_token, .. } = request;
    let filter = requests::filter(&FilterFields { namespaces, label_selector, profiles, keys }, herd, limits)?;
    let page_size =
        match usize::try_from(*page_size).map_err(|_| Error::invalid("page_size", "it can't be negative"))? {
            0 => DEFAULT_PAGE_SIZE,
            size => size.min(MAX_PAGE_SIZE),
        };
    let after = if page_token.is_empty() { Some("") } else { page_token.strip_prefix(PAGE_TOKEN_PREFIX) };
    let after = after.ok_or_else(|| Error::invalid("page_token", "this is not a token that podherd issued"))?;
    herd.health().borrow().require_synced()?;

    let found = herd.feed.page(&filter, after, page_size + 1);
    let mut bytes = 0;
    let fits = found.iter().take(page_size).take_while(|task| {
        let has_room = bytes < MAX_PAGE_BYTES;
        bytes += task.encoded_len();
        has_room
    });
    let tasks: Vec<Task> = fits.map(|task| task.task()).collect();
    let last = tasks.last().filter(|_| tasks.len() < found.len());
    Ok(ListTasksResponse {
        next_page_token: last.map(|task| format!("{PAGE_TOKEN_PREFIX}{}", task.uid)).unwrap_or_default(),
        tasks,
    })
}

pub async fn kill(herd: Arc<Herd>, request: KillTaskRequest) -> Result<KillTaskResponse> {
    let KillTaskRequest { namespace, profile, uid, key, pod_name, grace_period, reason, .. } = request;
    let query = requests::checked_query(Query { namespace, profile, uid, key, pod_name }, &herd)?;
    if reason.len() > MAX_REASON_BYTES {
        return Err(Error::invalid("reason", format!("it is longer than {MAX_REASON_BYTES} bytes")));
    }
    let task = herd.kill(query, api::from_duration("grace_period", grace_period)?, reason).await?;
    Ok(KillTaskResponse { task: Some(task.task()) })
}
