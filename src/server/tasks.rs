//! `GetTask`, `ListTasks` and `KillTask`.

use super::{
    Cluster, Limits,
    requests::{self, FilterFields},
};
use crate::{
    api::*,
    error::{Error, Result},
    feed::Query,
    herd::View,
};

const DEFAULT_PAGE_SIZE: usize = 500;
const MAX_PAGE_SIZE: usize = 1000;
/// Well under the 4 MiB that gRPC clients accept by default.
const MAX_PAGE_BYTES: usize = 2 << 20;
const PAGE_TOKEN_PREFIX: &str = "after:";
const MAX_REASON_BYTES: usize = 1024;
const MAX_EVENTS: usize = 200;

pub async fn get(cluster: &Cluster, request: GetTaskRequest) -> Result<GetTaskResponse> {
    let GetTaskRequest { namespace, profile, uid, key, pod_name, .. } = request;
    let query = requests::checked_query(Query { namespace, profile, uid, key, pod_name }, &cluster.view)?;
    let task = cluster.lookup.find(&query).await?.pop();
    let events = match &task {
        Some(task) => cluster.view.cache().warnings_of(&task.namespace, &task.uid),
        None => Vec::new(),
    };
    let events = events[events.len().saturating_sub(MAX_EVENTS)..].iter().map(|event| event.as_ref().into());
    Ok(GetTaskResponse { task: task.map(|task| task.task()), events: events.collect() })
}

pub fn list(view: &View, request: &ListTasksRequest, limits: &Limits) -> Result<ListTasksResponse> {
    let ListTasksRequest { namespaces, label_selector, profiles, keys, page_size, page_token, .. } = request;
    let filter = requests::filter(&FilterFields { namespaces, label_selector, profiles, keys }, view, limits)?;
    let page_size =
        match usize::try_from(*page_size).map_err(|_| Error::invalid("page_size", "it can't be negative"))? {
            0 => DEFAULT_PAGE_SIZE,
            size => size.min(MAX_PAGE_SIZE),
        };
    let after = if page_token.is_empty() { Some("") } else { page_token.strip_prefix(PAGE_TOKEN_PREFIX) };
    let after = after.ok_or_else(|| Error::invalid("page_token", "this is not a token that podherd issued"))?;
    view.health().borrow().require_synced()?;

    let found = view.page_of_tasks(&filter, after, page_size + 1);
    let mut bytes = 0;
    let fits = found.iter().take(page_size).take_while(|task| {
        let has_room = bytes < MAX_PAGE_BYTES;
        bytes += task.encoded_len();
        has_room
    });
    let tasks: Vec<Task> = fits.map(|task| task.task()).collect();
    let next_page_token = match tasks.last() {
        Some(last) if tasks.len() < found.len() => format!("{PAGE_TOKEN_PREFIX}{}", last.uid),
        _ => String::new(),
    };
    Ok(ListTasksResponse { tasks, next_page_token })
}

pub async fn kill(cluster: &Cluster, request: KillTaskRequest) -> Result<KillTaskResponse> {
    let KillTaskRequest { namespace, profile, uid, key, pod_name, grace_period, reason, .. } = request;
    let query = requests::checked_query(Query { namespace, profile, uid, key, pod_name }, &cluster.view)?;
    if reason.len() > MAX_REASON_BYTES {
        return Err(Error::invalid("reason", format!("it is longer than {MAX_REASON_BYTES} bytes")));
    }
    let task = cluster.killer.kill(query, requests::from_duration("grace_period", grace_period)?, reason).await?;
    Ok(KillTaskResponse { task: Some(task.task()) })
}
