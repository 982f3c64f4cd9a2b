//! A caller of `DrainNode` that remembers what it was sent.

use std::time::Duration;

use podherd::api::{DrainNodeRequest, DrainNodeResponse, DrainStep};
use tonic::{Status, Streaming};

use super::{PATIENCE, Podherd};

pub struct Draining {
    stream: Streaming<DrainNodeResponse>,
    pub steps: Vec<DrainNodeResponse>,
}

pub fn drain_of(node: &str) -> DrainNodeRequest {
    DrainNodeRequest { node: node.into(), ..Default::default() }
}

pub fn seconds(seconds: u64) -> Option<prost_types::Duration> {
    Some(podherd::api::duration(Duration::from_secs(seconds)))
}

impl Draining {
    pub async fn call(server: &Podherd, request: DrainNodeRequest) -> Result<Self, Status> {
        Ok(Self { stream: server.client().await.drain_node(request).await?.into_inner(), steps: Vec::new() })
    }

    pub async fn start(server: &Podherd, request: DrainNodeRequest) -> Self {
        Self::call(server, request).await.unwrap()
    }

    async fn read(&mut self) -> Result<bool, Status> {
        let message = tokio::time::timeout(PATIENCE, self.stream.message()).await;
        let step = message.unwrap_or_else(|_| panic!("the drain has gone quiet after {:#?}", self.steps))?;
        Ok(step.map(|step| self.steps.push(step)).is_some())
    }

    /// The first step that `is_it` accepts, whether already read or not.
    pub async fn until(&mut self, is_it: impl Fn(&DrainNodeResponse) -> bool) -> DrainNodeResponse {
        loop {
            if let Some(step) = self.steps.iter().find(|step| is_it(step)) {
                return step.clone();
            }
            let read = self.read().await;
            assert!(matches!(read, Ok(true)), "the drain ended with {read:?} after {:#?}", self.steps);
        }
    }

    pub async fn step(&mut self, kind: DrainStep, pod: &str) -> DrainNodeResponse {
        self.until(|step| step.step() == kind && step.pod_name == pod).await
    }

    /// The message of a wait for `pod`, or for the node if that is empty.
    pub async fn waits(&mut self, pod: &str, reason: &str) -> String {
        self.until(|it| it.step() == DrainStep::Waiting && it.pod_name == pod && it.reason == reason).await.message
    }

    pub async fn ending(&mut self) -> Result<(), Status> {
        while self.read().await? {}
        Ok(())
    }

    pub async fn done(&mut self) {
        self.ending().await.unwrap();
        let last = self.steps.last().unwrap();
        assert_eq!((last.step(), last.remaining), (DrainStep::Done, 0));
    }

    /// The pods that have had this kind of step, in order.
    pub fn pods(&self, kind: DrainStep) -> Vec<&str> {
        self.steps.iter().filter(|step| step.step() == kind).map(|step| step.pod_name.as_str()).collect()
    }
}
