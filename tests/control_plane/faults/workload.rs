//! The pods and Jobs of a run, a few steps at a time.

use futures::{channel::mpsc::UnboundedSender, future::join_all};
use podherd::api::TaskState::Succeeded;
use serde_json::Value;

use super::{
    job_script::{self, JobScript},
    pod_script::{PodScript, Step, Variety, steps_of_any_kind},
    world::World,
};
use crate::support::unique;

pub const SELECTOR: &str = "team=a";
/// How many pods are under way at once, and how many of them take a step together.
const UNDER_WAY: usize = 12;
const TOGETHER: usize = 4;
/// That is about one Job for each ten pods.
const STEPS_PER_JOB: usize = 40;

pub struct Workload {
    rng: fastrand::Rng,
    scripts: Vec<PodScript>,
    steps_taken: usize,
    jobs_planned: usize,
    /// A Job goes at its controller's pace, so it runs on beside the faults.
    background: UnboundedSender<JobScript>,
}

impl Workload {
    pub fn new(mut rng: fastrand::Rng, pods: usize, background: UnboundedSender<JobScript>) -> Self {
        let (mut scripts, mut planned) = (Vec::new(), 0);
        while planned < pods {
            let steps = steps_of_any_kind(&mut rng);
            planned += steps.iter().filter(|step| matches!(step, Step::Create(..))).count();
            scripts.push(PodScript::new(&format!("pod-{}", scripts.len()), steps));
        }
        scripts.reverse();
        Self { rng, scripts, steps_taken: 0, jobs_planned: 0, background }
    }

    pub fn steps_left(&self) -> usize {
        self.scripts.iter().map(|script| script.steps.len()).sum()
    }

    pub async fn advance(&mut self, world: &World, mut steps: usize) {
        while steps > 0 && !self.scripts.is_empty() {
            let first = self.scripts.len().saturating_sub(UNDER_WAY);
            let under_way = &mut self.scripts[first..];
            self.rng.shuffle(under_way);
            let together = under_way.iter_mut().take(steps.min(TOGETHER));
            let taken = join_all(together.map(|script| script.step(world))).await.len();
            self.scripts.retain(|script| !script.steps.is_empty());
            steps -= taken;
            self.steps_taken += taken;
            if self.steps_taken % STEPS_PER_JOB < taken {
                let job = self.next_job();
                self.background.unbounded_send(job).unwrap();
            }
        }
    }

    /// Runs a Job of each shape that needs no retry, from its creation to its clean-up.
    pub async fn run_quick_jobs(&mut self, world: &World) {
        let jobs = Vec::from_iter(job_script::SHAPES.iter().map(|_| self.next_job()));
        let (retried, quick): (Vec<_>, Vec<_>) = jobs.into_iter().partition(JobScript::is_retried);
        retried.into_iter().for_each(|job| self.background.unbounded_send(job).unwrap());
        join_all(quick.into_iter().map(|job| job.play(world))).await;
    }

    fn next_job(&mut self) -> JobScript {
        self.jobs_planned += 1;
        JobScript::new(self.jobs_planned, self.rng.fork())
    }
}

/// Creates a pod and a Job that end at once. Whoever has their verdicts has everything that came before.
pub async fn markers(world: &World) -> [Value; 2] {
    let job = job_script::marker(world).await;
    let create = Step::Create((Succeeded, "Completed"), Variety::Plain);
    let mut script = PodScript::new(&unique("marker"), vec![create, Step::Report("Succeeded", Some(0), None)]);
    while !script.steps.is_empty() {
        script.step(world).await;
    }
    [script.pod, job]
}
