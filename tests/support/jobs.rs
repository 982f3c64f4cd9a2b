//! Job manifests, and a subscriber to Jobs.

use podherd::api::{
    Fault, Job, TaskState, WatchJobStatesRequest, WatchJobStatesResponse, watch_job_states_response::Event,
};
use serde_json::{Value, json};
use tonic::Streaming;

use super::{Cluster, PATIENCE, Podherd, eventually, name, pods::*};

/// A Job whose pods run `script`, with `spec` laid over its own.
pub fn job(namespace: &str, name: &str, script: &str, spec: Value) -> Value {
    let template = json!({"spec": task(namespace, name, script)["spec"]});
    json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"namespace": namespace, "name": name},
        "spec": merged(json!({"template": template}), spec),
    })
}

/// The part of a Job's `spec` that adds to its pods' spec.
pub fn pod_spec(spec: Value) -> Value {
    json!({"template": {"spec": spec}})
}

impl Cluster {
    /// Waits for the Job to have `count` pods that have not ended and are not being deleted.
    pub async fn active_pods(&self, job: &Value, count: usize) -> Vec<Value> {
        let namespace = job["metadata"]["namespace"].as_str().unwrap();
        let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector=job-name%3D{}", name(job));
        eventually("the Job's pods", async || {
            let pods = self.get(&path).await?["items"].as_array()?.clone();
            let is_active = |pod: &Value| {
                pod["metadata"]["deletionTimestamp"].is_null()
                    && matches!(pod["status"]["phase"].as_str(), Some("Pending" | "Running"))
            };
            let active = pods.into_iter().filter(is_active);
            let pods = Vec::from_iter(active.map(|pod| merged(pod, json!({"apiVersion": "v1", "kind": "Pod"}))));
            (pods.len() == count).then_some(pods)
        })
        .await
    }

    /// A CronJob that runs `job` every minute, and for the first time now.
    pub async fn start_cron_job(&self, job: &Value, spec: Value) -> Value {
        let own = json!({"schedule": "* * * * *", "suspend": true, "jobTemplate": {"spec": job["spec"]}});
        let manifest = json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": job["metadata"], "spec": merged(own, spec)});
        let cron_job = self.create(&manifest).await;
        // A run that it has missed is made up for at once.
        let earlier = jiff::Timestamp::now() - std::time::Duration::from_secs(120);
        self.set_status(&cron_job, json!({"lastScheduleTime": format!("{earlier:.0}")})).await;
        self.patch(&cron_job, json!({"spec": {"suspend": false}})).await
    }
}

pub struct JobWatcher {
    pub stream: Streaming<WatchJobStatesResponse>,
    pub jobs: Vec<Job>,
    pub token: String,
}

impl JobWatcher {
    /// One that has read its snapshot.
    pub async fn synced(server: &Podherd, namespace: &str) -> Self {
        Self::with(server, WatchJobStatesRequest { namespaces: vec![namespace.into()], ..Default::default() }).await
    }

    pub async fn with(server: &Podherd, request: WatchJobStatesRequest) -> Self {
        let stream = server.client().await.watch_job_states(request).await.unwrap().into_inner();
        let mut watcher = Self { stream, jobs: Vec::new(), token: String::new() };
        super::within("synced", async { while !matches!(watcher.next().await, Event::Synced(_)) {} }).await;
        watcher
    }

    /// Checks the watch's promises on the way: no Job goes backward, and no verdict changes.
    pub async fn next(&mut self) -> Event {
        let message = self.stream.message().await.unwrap().expect("a watch never ends with OK");
        self.token = message.resume_token;
        let event = message.event.unwrap();
        if let Event::Job(job) = &event {
            if let Some(earlier) = self.jobs.iter().rfind(|earlier| earlier.uid == job.uid) {
                assert!(!job.state().comes_before(earlier.state()), "{earlier:?} went back to {job:?}");
                assert!(
                    !earlier.state().is_terminal() || verdict(earlier) == verdict(job),
                    "{earlier:?} became {job:?}"
                );
            }
            self.jobs.push(job.clone());
        }
        event
    }

    /// The first version of a Job that `is_it` accepts, whether already read or not.
    pub async fn until(&mut self, is_it: impl Fn(&Job) -> bool) -> Job {
        let reading = async {
            while !self.jobs.iter().any(&is_it) {
                self.next().await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, reading).await;
        let seen = || Vec::from_iter(self.jobs.iter().map(|job| (&job.name, job.state(), &job.reason, &job.message)));
        self.jobs.iter().find(|job| is_it(job)).cloned().unwrap_or_else(|| panic!("gave up waiting; saw {:#?}", seen()))
    }

    pub async fn ended(&mut self, name: &str) -> Job {
        self.until(|job| job.name == name && job.state().is_terminal()).await
    }
}

/// What most assertions are about.
pub fn verdict(job: &Job) -> (TaskState, &str, Fault, Option<i32>) {
    assert_eq!(job.retryable, job.fault() == Fault::Infrastructure);
    (job.state(), &job.reason, job.fault(), job.exit_code)
}
