//! A subscriber that remembers what it was sent.

use podherd::api::{
    Task, TaskState, WatchTaskStatesRequest, WatchTaskStatesResponse, watch_task_states_response::Event,
};
use tonic::{Status, Streaming};

use super::{PATIENCE, Podherd};

pub struct Watcher {
    stream: Streaming<WatchTaskStatesResponse>,
    pub events: Vec<Event>,
    pub token: String,
}

pub fn in_namespace(namespace: &str) -> WatchTaskStatesRequest {
    WatchTaskStatesRequest { namespaces: vec![namespace.into()], ..Default::default() }
}

impl Watcher {
    pub async fn open(server: &Podherd, request: WatchTaskStatesRequest) -> Self {
        Self::of(server.client().await.watch_task_states(request).await.unwrap().into_inner())
    }

    pub fn of(stream: Streaming<WatchTaskStatesResponse>) -> Self {
        Self { stream, events: Vec::new(), token: String::new() }
    }

    /// One that has read its snapshot.
    pub async fn synced(server: &Podherd, request: WatchTaskStatesRequest) -> Self {
        let mut watcher = Self::open(server, request).await;
        watcher.until_synced().await;
        watcher
    }

    pub async fn next(&mut self) -> Result<Event, Status> {
        let message = self.stream.message().await?.expect("a watch never ends with OK");
        self.token = message.resume_token;
        Ok(self.events.push_mut(message.event.unwrap()).clone())
    }

    /// Reads on until the stream fails.
    pub async fn end(&mut self) -> Result<(), Status> {
        let reading = async {
            loop {
                self.next().await?;
            }
        };
        super::within("the stream to end", reading).await
    }

    /// Reads on until `pick` gives something.
    pub async fn until<T>(&mut self, what: &str, mut pick: impl FnMut(Event) -> Option<T>) -> T {
        let reading = async {
            loop {
                if let Some(found) = pick(self.next().await.unwrap()) {
                    return found;
                }
            }
        };
        let Ok(found) = tokio::time::timeout(PATIENCE, reading).await else {
            let seen: Vec<_> =
                self.tasks().map(|task| (&task.pod_name, task.state(), &task.reason, &task.message)).collect();
            panic!("gave up waiting for {what}; saw {seen:#?}");
        };
        found
    }

    pub async fn until_synced(&mut self) {
        self.until("synced", |event| matches!(event, Event::Synced(_)).then_some(())).await;
    }

    /// The first version of the pod's task that `is_it` accepts, whether already read or not.
    pub async fn task(&mut self, pod_name: &str, is_it: impl Fn(&Task) -> bool) -> Task {
        self.any_task(pod_name, |task| task.pod_name == pod_name && is_it(task)).await
    }

    /// The same, of any pod.
    pub async fn any_task(&mut self, what: &str, is_it: impl Fn(&Task) -> bool) -> Task {
        if let Some(task) = self.tasks().find(|task| is_it(task)) {
            return task.clone();
        }
        self.until(what, |event| match event {
            Event::Task(task) if is_it(&task) => Some(task),
            _ => None,
        })
        .await
    }

    pub async fn in_state(&mut self, pod_name: &str, state: TaskState) -> Task {
        self.task(pod_name, |task| task.state() == state).await
    }

    pub async fn verdict(&mut self, pod_name: &str) -> Task {
        self.task(pod_name, |task| task.state().is_terminal()).await
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.events.iter().filter_map(|event| match event {
            Event::Task(task) => Some(task),
            _ => None,
        })
    }
}

/// What most assertions are about.
pub fn outcome(task: &Task) -> (TaskState, &str) {
    (task.state(), &task.reason)
}
