//! `GetTaskLogs`: from the kubelet while it has the log, and else what was kept.

use std::{cmp::Reverse, time::Duration};

use bytes::Bytes;
use futures::StreamExt;

use super::{keeper::PendingTails, last_lines::last_lines};
use crate::{
    api::{Container, ContainerRole, ContainerState, LogSource, Task},
    cluster::{Api, ApiError, LogOptions, LogStream},
    error::{Error, Result, Steps},
    model::Pod,
    runner::View,
    store::LogTail,
    work::Snapshot,
};

/// How long a call waits for a tail that is still being read.
const PENDING_WAIT: Duration = Duration::from_secs(5);

pub struct LogRequest {
    /// Empty for the one that decided.
    pub container: String,
    /// `None` for all.
    pub tail_lines: Option<usize>,
    pub follow: bool,
}

pub struct LogPiece {
    pub data: Bytes,
    pub source: LogSource,
    pub container: String,
    pub note: String,
}

pub struct LogReader {
    view: View,
    api: Api,
    pending: PendingTails,
}

/// What the kubelet had.
enum Live {
    /// With its first bytes, where the log is known to have any.
    Open(Box<LogStream>, Bytes),
    Empty,
    /// There is no such log, for this reason.
    Absent(String),
    Failed(ApiError),
}

impl LogReader {
    pub fn new(view: View, api: Api, pending: PendingTails) -> Self {
        Self { view, api, pending }
    }

    pub async fn open(&self, snapshot: &Snapshot, request: LogRequest) -> Result<Steps<LogPiece>> {
        let task = snapshot.task_without_labels();
        let container = choose_container(&task, &request.container)?;
        let live = self.open_live(&task, container, &request).await.unwrap_or_else(Live::Failed);
        if let Live::Open(log, first) = live {
            let mains = task.containers.iter().filter(|it| it.role() == ContainerRole::Main).count();
            let is_obvious = !request.container.is_empty() || mains == 1 && container.role() == ContainerRole::Main;
            let note =
                if is_obvious { String::new() } else { format!("this is the log of container {}", container.name) };
            return Ok(stream(*log, LogPiece { note, ..live_piece(first, &container.name) }));
        }

        let _ = tokio::time::timeout(PENDING_WAIT, self.pending.until_none_for(&snapshot.uid)).await;
        let kept = match self.view.kept_tail(&snapshot.uid).await {
            Err(_) if matches!(live, Live::Empty) => None,
            kept => kept?,
        };
        let is_wanted = |tail: &LogTail| request.container.is_empty() || tail.container == request.container;
        let piece = match (live, kept) {
            (_, Some(tail)) if is_wanted(&tail) && (!tail.data.is_empty() || tail.note.is_empty()) => {
                let data = Bytes::copy_from_slice(last_lines(&tail.data, request.tail_lines.unwrap_or(usize::MAX)));
                LogPiece { data, source: LogSource::Kept, container: tail.container, note: tail.note }
            }
            (Live::Failed(error), _) => return Err(error.into()),
            (Live::Absent(why), kept) => {
                let message =
                    format!("there is no log of pod {}: {why}{}", task.pod_name, self.why_not_kept(&task, kept));
                return Err(Error::not_found("NO_LOG", message));
            }
            (Live::Empty | Live::Open(..), _) => live_piece(Bytes::new(), &container.name),
        };
        Ok(futures::stream::iter([Ok(piece)]).boxed())
    }

    async fn open_live(&self, task: &Task, container: &Container, request: &LogRequest) -> Result<Live, ApiError> {
        if !has_run(container) {
            let has_not = if task.state().is_terminal() { "never ran" } else { "has not started" };
            return Ok(Live::Absent(format!("its container {} {has_not}", container.name)));
        }
        // Logs go by the pod's name, which another may have taken.
        let pod = if task.pod_deleted { None } else { self.api.get::<Pod>(&task.namespace, &task.pod_name).await? };
        if pod.is_none_or(|pod| *pod.meta.uid != task.uid) {
            return Ok(Live::Absent("the pod is gone".into()));
        }
        let tail_lines = request.tail_lines.map(|lines| lines as i64);
        let options = LogOptions { container: &container.name, tail_lines, follow: request.follow, previous: false };
        let opening = async {
            let mut log = self.api.open_log(&task.namespace, &task.pod_name, &options).await?;
            if container.state() == ContainerState::Running && request.follow {
                return Ok(Live::Open(log.into(), Bytes::new()));
            }
            Ok(log.next().await?.map_or(Live::Empty, |first| Live::Open(log.into(), first)))
        };
        match opening.await {
            Err(ApiError::Refused(refusal)) if refusal.means_no_log() => Ok(Live::Absent(refusal.message.into())),
            other => other,
        }
    }

    fn why_not_kept(&self, task: &Task, kept: Option<LogTail>) -> String {
        let why = match kept {
            Some(tail) if tail.data.is_empty() && !tail.note.is_empty() => {
                format!("podherd could keep none: {}", tail.note)
            }
            Some(tail) => format!("podherd kept only that of container {}", tail.container),
            None if !task.state().is_terminal() || !task.containers.iter().any(has_run) => return String::new(),
            None if self.view.rules().wait_for_tail.is_none() => {
                "podherd keeps none, since logs.keep_tail is off".into()
            }
            None if !task.state().is_failure(task.fault()) => "podherd keeps only those of tasks that failed".into(),
            None => "podherd has none: the container could not be started, podherd saw the end too late, \
                 or the tail is past logs.max_age or logs.max_bytes"
                .into(),
        };
        format!(", and {why}")
    }
}

fn has_run(container: &Container) -> bool {
    container.start_time.is_some() || container.restart_count > 0 || container.state() == ContainerState::Terminated
}

/// The named container. Or else the one that decided, a main one, or the last init container, of those that ran.
fn choose_container<'a>(task: &'a Task, name: &str) -> Result<&'a Container> {
    let named = |name: &str| task.containers.iter().find(|container| container.name == name);
    let having = |role| task.containers.iter().filter(move |container| container.role() == role);
    let found = if name.is_empty() {
        let decided = named(&task.reason_container).filter(|_| task.state().is_terminal());
        // Of several, not one that had already finished its work.
        let rank = |main: &&Container| (main.exit_code != Some(0), main.finish_time.map(|time| time.seconds));
        let main = having(ContainerRole::Main).filter(|it| has_run(it)).min_by_key(|main| Reverse(rank(main)));
        let mut candidates = decided.into_iter().chain(main).chain(having(ContainerRole::Init).rev());
        candidates.find(|it| has_run(it)).or_else(|| having(ContainerRole::Main).chain(&task.containers).next())
    } else {
        named(name)
    };
    found.ok_or_else(|| {
        let names = Vec::from_iter(task.containers.iter().map(|container| container.name.as_str())).join(", ");
        Error::invalid("container", format!("pod {} has no container {name:?}; it has {names}", task.pod_name))
    })
}

fn stream(mut log: LogStream, first: LogPiece) -> Steps<LogPiece> {
    let container = first.container.clone();
    let pieces = async_stream::try_stream! {
        yield first;
        while let Some(data) = log.next().await? {
            yield live_piece(data, &container);
        }
    };
    pieces.boxed()
}

fn live_piece(data: Bytes, container: &str) -> LogPiece {
    LogPiece { data, source: LogSource::Live, container: container.into(), note: String::new() }
}
