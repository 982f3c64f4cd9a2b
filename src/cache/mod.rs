//! The current objects of one cluster. No I/O: updates go in, and what really changed comes out.

mod events;
mod table;

use std::sync::Arc;

pub use self::{
    events::{Events, MAX_EVENTS},
    table::{Delta, Grouped, Table},
};
use crate::model::{Budget, CronJob, Event, Job, Node, Pod, ProtectedNamespace, SPARK_APP_LABEL, Service};

#[derive(Default)]
pub struct Cache {
    pub pods: Table<Pod>,
    pub nodes: Table<Node>,
    pub budgets: Table<Budget>,
    pub events: Events,
    pub services: Table<Service>,
    pub jobs: Table<Job>,
    pub cron_jobs: Table<CronJob>,
    pub protected_namespaces: Table<ProtectedNamespace>,
}

impl Cache {
    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.named("", name)
    }

    pub fn is_protected(&self, pod: &Pod) -> bool {
        self.protected_namespaces.named("", &pod.meta.namespace).is_some()
    }

    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.pods.group("", node)
    }

    /// The Events about a pod. Those of other namespaces never count: anyone can put any UID in an Event.
    pub fn events_of(&self, namespace: &str, pod_uid: &str) -> impl Iterator<Item = Event> + use<'_> {
        self.events.about(namespace, pod_uid).filter(|event| !event.pod_uid.is_empty())
    }

    /// The warning Events about a pod, oldest first.
    pub fn warnings_of(&self, namespace: &str, pod_uid: &str) -> Vec<Event> {
        let mut warnings = Vec::from_iter(self.events_of(namespace, pod_uid).filter(|it| it.is_warning));
        warnings.sort_by(|a, b| (a.first_time, &a.meta.name).cmp(&(b.first_time, &b.meta.name)));
        warnings
    }

    pub fn budgets_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Budget>> {
        self.budgets.in_namespace(&pod.meta.namespace).filter(|budget| budget.covers(pod))
    }

    /// The Events with this reason about something that owns pods.
    pub fn events_of_owner<'a>(
        &'a self,
        namespace: &str,
        owner_uid: &str,
        reason: &'a str,
    ) -> impl Iterator<Item = Event> + use<'a> {
        let events = self.events.about(namespace, owner_uid);
        events.filter(move |event| !event.owner_uid.is_empty() && event.reason == reason)
    }

    /// The latest report that a CronJob could not start a run.
    pub fn refusal_of(&self, cron_job: &CronJob) -> Option<Event> {
        let events = self.events.about(&cron_job.meta.namespace, &cron_job.meta.uid);
        events.max_by_key(|event| (event.last_time, event.meta.name.clone()))
    }

    /// The latest report that a Job could not create a pod.
    pub fn create_failure_of(&self, namespace: &str, job_uid: &str) -> Option<Event> {
        let failures = self.events_of_owner(namespace, job_uid, "FailedCreate");
        failures.max_by_key(|event| (event.last_time, event.meta.name.clone()))
    }

    /// The Jobs that a CronJob of this name controls, or any other controller with this UID.
    pub fn jobs_of(&self, namespace: &str, controller: &str) -> impl Iterator<Item = &Arc<Job>> + use<'_> {
        self.jobs.group(namespace, controller)
    }

    /// The Service in front of a Spark driver.
    pub fn service_of(&self, pod: &Pod) -> Option<&Arc<Service>> {
        let candidates = self.services.group(&pod.meta.namespace, pod.meta.labels.get(SPARK_APP_LABEL)?);
        candidates.filter(|service| service.selects(pod)).min_by_key(|service| &service.meta.name)
    }
}

impl Grouped for Pod {
    fn inherit(&mut self, earlier: &Self) {
        self.keep_device_health(earlier);
    }

    fn group(&self) -> (&str, &str) {
        ("", &self.node)
    }
}

impl Grouped for Service {
    fn group(&self) -> (&str, &str) {
        (&self.meta.namespace, self.meta.labels.get(SPARK_APP_LABEL).unwrap_or_default())
    }
}

impl Grouped for Job {
    fn group(&self) -> (&str, &str) {
        let controller = self.controller.as_deref().map(|it| if it.kind == "CronJob" { &it.name } else { &it.uid });
        (&self.meta.namespace, controller.map_or("", |key| key))
    }
}

impl Grouped for Node {}
impl Grouped for Budget {}
impl Grouped for CronJob {}
impl Grouped for ProtectedNamespace {}
