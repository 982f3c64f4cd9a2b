//! podherd's calls for tasks and those for Jobs, in one shape: that of the tasks.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, LocalBoxStream},
};
use jiff::Timestamp;
use podherd::{
    api::{watch_job_states_response::Event as JobEvent, watch_task_states_response::Event, *},
    work::Kind,
};
use prost::Message;
use tonic::{Code, Status};

use crate::support::{
    Client,
    record::{NamedGap, Report, Summary, Verdict, verdict_of},
};

/// Each name costs a call, so a subscriber to Jobs asks only for the newest few and the last one.
const NAMES_TO_ASK_FOR: usize = 2;

type Messages = LocalBoxStream<'static, Result<WatchTaskStatesResponse, Status>>;

/// A watch on Jobs has no expected keys, so a client looks those names up. One that is not found comes as `missing`,
/// with no resume token.
pub async fn watch(kind: Kind, mut client: Client, request: WatchTaskStatesRequest) -> Result<Messages, Status> {
    if kind == Kind::Task {
        return Ok(client.watch_task_states(request).await?.into_inner().boxed_local());
    }
    let WatchTaskStatesRequest { label_selector, resume_token, mut expected_keys, .. } = request;
    let request = WatchJobStatesRequest { label_selector, resume_token, ..Default::default() };
    let messages = client.watch_job_states(request).await?.into_inner().map_ok(|message| match &message.event {
        Some(JobEvent::Job(job)) => {
            WatchTaskStatesResponse { event: Some(Event::Task(as_task(job))), resume_token: message.resume_token }
        }
        _ => transcode(&message),
    });
    let last = expected_keys.pop();
    let names = expected_keys.into_iter().take(NAMES_TO_ASK_FOR).chain(last);
    let missing = stream::iter(names).filter_map(move |name| missing_job(client.clone(), name)).map(Ok);
    Ok(stream::select(messages, missing).boxed_local())
}

/// By UID, by name or by both.
pub async fn look_up(kind: Kind, client: &mut Client, uid: &str, name: &str) -> Result<Task, Status> {
    let (uid, name, namespace) = (uid.into(), name.into(), "default".into());
    match kind {
        Kind::Task => {
            let request = GetTaskRequest { uid, pod_name: name, namespace, ..Default::default() };
            Ok(client.get_task(request).await?.into_inner().task.unwrap())
        }
        Kind::Job => {
            let request = GetJobRequest { uid, name, namespace, ..Default::default() };
            Ok(as_task(&client.get_job(request).await?.into_inner().job.unwrap()))
        }
    }
}

/// The verdicts of a snapshot, by UID.
pub async fn verdicts(kind: Kind, client: Client) -> BTreeMap<String, Verdict> {
    let mut messages = watch(kind, client, WatchTaskStatesRequest::default()).await.unwrap();
    let mut verdicts = BTreeMap::new();
    loop {
        match messages.next().await.unwrap().unwrap().event.unwrap() {
            Event::Task(task) if task.state().is_terminal() => _ = verdicts.insert(task.uid.clone(), verdict_of(&task)),
            Event::Synced(_) => return verdicts,
            _ => {}
        }
    }
}

/// All pages of what ended in `span`.
pub async fn report(kind: Kind, mut client: Client, span: Range<Timestamp>) -> Report {
    let (ended_after, ended_before) = (Some(timestamp(span.start)), Some(timestamp(span.end)));
    let mut report = Report::default();
    let mut page_token = String::new();
    loop {
        let page = match kind {
            Kind::Task => {
                let request = ListTasksRequest { ended_after, ended_before, page_token, ..Default::default() };
                client.list_tasks(request).await.unwrap().into_inner()
            }
            Kind::Job => {
                let request = ListJobsRequest { ended_after, ended_before, page_token, ..Default::default() };
                let ListJobsResponse { jobs, next_page_token, gaps } =
                    client.list_jobs(request).await.unwrap().into_inner();
                ListTasksResponse {
                    tasks: jobs.iter().map(as_task).collect(),
                    next_page_token,
                    gaps,
                    ..Default::default()
                }
            }
        };
        report.verdicts.extend(page.tasks.iter().map(|task| (task.uid.clone(), verdict_of(task))));
        report.gaps = page.gaps.into_iter().map(NamedGap::from).collect();
        page_token = page.next_page_token;
        if page_token.is_empty() {
            break;
        }
    }
    if kind == Kind::Task {
        let request =
            SummarizeTasksRequest { ended_after, ended_before, group_by: vec!["state".into()], ..Default::default() };
        let summary = client.summarize_tasks(request).await.unwrap().into_inner();
        report.summary = Some(Summary {
            counts: summary.groups.iter().map(|group| (group.values[0].clone(), group.count as usize)).collect(),
            gaps: summary.gaps.into_iter().map(NamedGap::from).collect(),
        });
    }
    report
}

/// Asks until podherd can tell.
async fn missing_job(mut client: Client, name: String) -> Option<WatchTaskStatesResponse> {
    while look_up(Kind::Job, &mut client, "", &name).await.err()?.code() != Code::NotFound {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Some(WatchTaskStatesResponse { event: Some(Event::Missing(Missing { key: name })), ..Default::default() })
}

/// What only a Job has goes into an attribute, so that two versions of a Job stay two.
fn as_task(job: &Job) -> Task {
    let Job { pods, deciding_pod_name, condition_reason, .. } = job;
    let rest = format!("{pods:?}, decided by {deciding_pod_name:?}, for {condition_reason:?}");
    Task { attributes: [("job".into(), rest)].into(), ..transcode(job) }
}

/// Reads a message as one that has the same field numbers.
fn transcode<M: Message + Default>(message: &impl Message) -> M {
    M::decode(&*message.encode_to_vec()).unwrap()
}
