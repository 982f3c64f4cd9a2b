//! Rolling through a pool of nodes.

use std::collections::BTreeMap;

use anyhow::bail;
use futures::{Stream, StreamExt, stream::FuturesUnordered};
use indicatif::ProgressBar;

use super::{
    exec::Exec,
    lines::{pod, spinner, step_line, step_name},
    reconnect::Reconnection,
};
use crate::{
    api::{CancelDrainRequest, DrainNodesRequest, DrainNodesResponse, DrainStep},
    cli::{
        connection::Client,
        describe,
        output::{Output, printable},
    },
};

/// How far the roll has come, by its steps so far.
#[derive(Default)]
struct Pool {
    roll_id: String,
    total: i32,
    drained: i32,
    nodes: BTreeMap<String, Stage>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Waiting,
    Draining,
    Drained,
    Resumed,
    Finished,
}

/// A node for which the command failed, or which could not be resumed after it.
struct Failure {
    node: String,
    error: anyhow::Error,
}

pub async fn roll(
    request: DrainNodesRequest,
    exec: Option<Exec>,
    reconnection: Reconnection<'_>,
    output: Output,
) -> anyhow::Result<()> {
    let mut client = reconnection.connection.open().await?;
    let (cluster, is_dry_run) = (request.cluster.clone(), request.dry_run);
    let exec = exec.as_ref().filter(|_| !is_dry_run);
    let mut steps = Box::pin(follow(request, client.clone(), reconnection.clone()));
    let progress = if is_dry_run { ProgressBar::hidden() } else { spinner(output) };
    let mut pool = Pool::default();
    let mut commands = FuturesUnordered::new();
    let mut failures = Vec::new();

    let mut ending = loop {
        tokio::select! {
            step = steps.next() => {
                let step = match step {
                    Some(Ok(step)) => step,
                    Some(Err(error)) => break Err(error),
                    None => break Ok(()),
                };
                let has_become_empty = pool.note(&step);
                progress.set_message(pool.describe());
                // A closed pipe must not end the command line while it has commands to run.
                let printed = progress.suspend(|| output.print(&step, || line(&step)));
                match exec {
                    Some(exec) if has_become_empty => {
                        commands.push(work_on(step.node, exec, client.clone(), reconnection.clone(), &progress));
                    }
                    Some(_) => {}
                    None => printed?,
                }
            }
            Some(result) = commands.next() => match result {
                Ok(node) => pool.advance(&node, Stage::Resumed),
                Err(failure) => {
                    failures.push(failure);
                    break Ok(());
                }
            },
        }
    };
    if !failures.is_empty() {
        // Stops the roll first, so that no more nodes are emptied for a command that does not work.
        let cancel = CancelDrainRequest { cluster, node: String::new(), roll_id: pool.roll_id.clone() };
        ending = client.cancel_drain(cancel).await.map(drop).map_err(Into::into);
    }
    // A command that has begun is never broken off, since that could leave its node half upgraded.
    progress.set_message("waiting for the commands that still run");
    while let Some(result) = commands.next().await {
        match result {
            Ok(node) => pool.advance(&node, Stage::Resumed),
            Err(failure) => failures.push(failure),
        }
    }
    progress.finish_and_clear();
    pool.conclude(ending, &failures)
}

/// The roll's steps, from one replica after another if need be. An error ends the stream.
fn follow(
    mut request: DrainNodesRequest,
    mut client: Client,
    mut reconnection: Reconnection<'_>,
) -> impl Stream<Item = anyhow::Result<DrainNodesResponse>> {
    async_stream::try_stream! {
        let mut roll_id = String::new();
        loop {
            let failure = match client.drain_nodes(request.clone()).await.map(tonic::Response::into_inner) {
                Err(status) => status,
                Ok(mut steps) => loop {
                    match steps.message().await {
                        Ok(Some(step)) => {
                            reconnection.note_progress();
                            roll_id.clone_from(&step.roll_id);
                            yield step;
                        }
                        Ok(None) => return,
                        Err(status) => break status,
                    }
                },
            };
            client = if roll_id.is_empty() { Err(failure)? } else { reconnection.after(failure, "the roll").await? };
            // Follows by the roll's id, since the first request would begin anew a roll that has ended meanwhile.
            request = DrainNodesRequest { cluster: request.cluster, roll_id: roll_id.clone(), ..DrainNodesRequest::default() };
        }
    }
}

async fn work_on(
    node: String,
    exec: &Exec,
    client: Client,
    reconnection: Reconnection<'_>,
    progress: &ProgressBar,
) -> Result<String, Failure> {
    let work = async {
        exec.run(&node, progress).await?;
        let resumed = exec.resume(&node, client, reconnection).await;
        resumed.map_err(|error| {
            anyhow::anyhow!("the command succeeded, but the node was not resumed: {}", describe(&error))
        })
    };
    match work.await {
        Ok(()) => Ok(node),
        Err(error) => Err(Failure { node, error }),
    }
}

fn line(step: &DrainNodesResponse) -> String {
    let subject = format!("{} {}", step.node, pod(&step.namespace, &step.pod_name));
    step_line(step.time, step_name(step.step()), subject.trim(), &step.message)
}

impl Pool {
    /// Returns whether the step is the first to say that its node is drained. A new call repeats such steps.
    fn note(&mut self, step: &DrainNodesResponse) -> bool {
        self.roll_id.clone_from(&step.roll_id);
        self.total = step.total_nodes;
        self.drained = step.drained_nodes;
        let stage = match step.step() {
            _ if step.node.is_empty() => return false,
            DrainStep::Queued => Stage::Waiting,
            DrainStep::Cordoned => Stage::Draining,
            DrainStep::Done => Stage::Drained,
            DrainStep::Resumed => Stage::Resumed,
            DrainStep::Finished => Stage::Finished,
            _ => return false,
        };
        let is_news = self.nodes.get(&step.node).is_none_or(|earlier| *earlier < stage);
        self.advance(&step.node, stage);
        is_news && stage == Stage::Drained
    }

    fn advance(&mut self, node: &str, stage: Stage) {
        let current = self.nodes.entry(node.into()).or_insert(stage);
        *current = stage.max(*current);
    }

    fn names(&self, test: impl Fn(Stage) -> bool) -> Vec<&str> {
        self.nodes.iter().filter(|(_, stage)| test(**stage)).map(|(name, _)| name.as_str()).collect()
    }

    /// Such as `[####------] 4 of 12 nodes drained; draining node-5; returning node-4`.
    fn describe(&self) -> String {
        let filled = usize::try_from(i64::from(self.drained) * 10 / i64::from(self.total.max(1))).unwrap_or_default();
        let bar = "#".repeat(filled.min(10));
        let mut text = format!("[{bar:-<10}] {} of {} nodes drained", self.drained, self.total);
        for (stage, word) in [(Stage::Draining, "draining"), (Stage::Drained, "empty"), (Stage::Resumed, "returning")] {
            let names = self.names(|other| other == stage);
            if !names.is_empty() {
                text += &format!("; {word}: {}", printable(&names.join(", ")));
            }
        }
        text
    }

    /// After a failure, `ending` is how the roll's cancellation went.
    fn conclude(&self, ending: anyhow::Result<()>, failures: &[Failure]) -> anyhow::Result<()> {
        if failures.is_empty() {
            return ending;
        }
        let causes = Vec::from_iter(failures.iter().map(|it| format!("{}: {:#}", it.node, it.error))).join("; ");
        if let Err(error) = ending {
            bail!("{causes}. As for the roll {}: {}", self.roll_id, describe(&error));
        }
        let left = self.names(|stage| stage < Stage::Resumed).join(" ");
        bail!("{causes}. The roll is cancelled, and cordoned nodes stay so. To go on, drain these by name: {left}")
    }
}
