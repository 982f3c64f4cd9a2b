//! Shutdowns under way. Each belongs to its pod, and any number of calls follow it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    api::ShutdownSidecarResponse as Step,
    error::{Error, Result, Steps},
    lifecycle::Lifecycle,
    model::Uid,
};

#[derive(Default)]
struct Progress {
    steps: Vec<Step>,
    outcome: Option<Result<()>>,
}

pub struct Reporter(watch::Sender<Progress>);

impl Reporter {
    pub fn report(&self, step: Step) {
        self.0.send_modify(|progress| progress.steps.push(step));
    }
}

/// Which sidecars a call wants stopped, none meaning all, and by what means.
pub type Order = (BTreeSet<String>, super::Exec);

struct Run {
    order: Order,
    progress: watch::Receiver<Progress>,
}

/// Each pod's runs, oldest first. Only the first is acting.
#[derive(Clone, Default)]
pub struct Runs(Arc<Mutex<HashMap<Uid, Vec<Run>>>>);

impl Runs {
    /// Follows the pod's run for this order from its first step. If there is none, `work` becomes it.
    pub fn join<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        lifecycle: &Lifecycle,
        uid: Uid,
        order: Order,
        work: impl FnOnce(Reporter) -> F,
    ) -> Steps<Step> {
        let mut all = self.0.lock();
        let runs = all.entry(uid.clone()).or_default();
        if let Some(run) = runs.iter().find(|run| run.order == order) {
            return follow(run.progress.clone());
        }
        let previous = runs.last().map(|run| run.progress.clone());
        let (sender, progress) = watch::channel(Progress::default());
        runs.push(Run { order, progress: progress.clone() });
        let (this, work) = (self.clone(), work(Reporter(sender.clone())));
        lifecycle.spawn(async move {
            if let Some(mut previous) = previous {
                // It fails only at shutdown, which ends this task too.
                let _ = previous.wait_for(|progress| progress.outcome.is_some()).await;
            }
            let outcome = work.await;
            this.retire_first(&uid);
            sender.send_modify(|progress| progress.outcome = Some(outcome));
        });
        follow(progress)
    }

    fn retire_first(&self, uid: &Uid) {
        let mut all = self.0.lock();
        match all.get_mut(uid) {
            Some(runs) if runs.len() > 1 => drop(runs.remove(0)),
            _ => drop(all.remove(uid)),
        }
    }
}

fn follow(mut progress: watch::Receiver<Progress>) -> Steps<Step> {
    let steps = async_stream::try_stream! {
        for index in 0.. {
            let Some(step) = step_at(&mut progress, index).await? else { break };
            yield step;
        }
    };
    steps.boxed()
}

/// `None` past the last step of a run that succeeded.
async fn step_at(progress: &mut watch::Receiver<Progress>, index: usize) -> Result<Option<Step>> {
    let known = progress.wait_for(|it| it.steps.len() > index || it.outcome.is_some()).await;
    let known = known.map_err(|_| Error::shutting_down())?;
    match (known.steps.get(index), &known.outcome) {
        (None, Some(Err(error))) => Err(error.clone()),
        (step, _) => Ok(step.cloned()),
    }
}
