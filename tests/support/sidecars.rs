//! Calling ShutdownSidecar, and reading what it said.

use podherd::api::{ShutdownSidecarRequest, ShutdownSidecarResponse, SidecarStep};
use serde_json::Value;
use tonic::{Code, Status, Streaming};
use tonic_types::StatusExt;

use super::{Cluster, Podherd, eventually, name, within};

pub fn shutdown_of(pod: &Value) -> ShutdownSidecarRequest {
    let namespace = pod["metadata"]["namespace"].as_str().unwrap().into();
    ShutdownSidecarRequest { namespace, pod_name: name(pod).into(), ..Default::default() }
}

/// One call, and the steps read so far.
pub struct Shutdown {
    stream: Result<Streaming<ShutdownSidecarResponse>, Status>,
    pub steps: Vec<ShutdownSidecarResponse>,
}

impl Shutdown {
    pub async fn begin(server: &Podherd, request: ShutdownSidecarRequest) -> Self {
        let stream = server.client().await.shutdown_sidecar(request).await.map(tonic::Response::into_inner);
        Self { stream, steps: Vec::new() }
    }

    /// A call that has ended, well or not.
    pub async fn run(server: &Podherd, request: ShutdownSidecarRequest) -> Self {
        Self::begin(server, request).await.finish().await
    }

    pub async fn until(&mut self, wanted: SidecarStep) {
        while self.read().await.unwrap_or_else(|| panic!("no {wanted:?} in {self}")) != wanted {}
    }

    pub async fn finish(mut self) -> Self {
        while self.read().await.is_some() {}
        self
    }

    async fn read(&mut self) -> Option<SidecarStep> {
        match within("a step", self.stream.as_mut().ok()?.message()).await {
            Ok(step) => Some(self.steps.push_mut(step?).step()),
            Err(status) => {
                self.stream = Err(status);
                None
            }
        }
    }

    pub fn having(&self, kind: SidecarStep) -> Vec<&ShutdownSidecarResponse> {
        self.steps.iter().filter(|step| step.step() == kind).collect()
    }

    /// Asserts that the call ended with OK, having seen these sidecars exit with these codes, in this order.
    #[track_caller]
    pub fn assert_stopped(&self, exits: &[(&str, i32)]) {
        assert!(self.stream.is_ok() && self.steps.last().unwrap().step() == SidecarStep::Done, "{self}");
        let stopped = self.having(SidecarStep::Stopped);
        let seen: Vec<_> = stopped.iter().map(|step| (&*step.container, step.exit_code.unwrap())).collect();
        assert_eq!(seen, exits, "{self}");
    }

    #[track_caller]
    pub fn assert_failed(&self, code: Code, reason: &str, text: &str) {
        let Err(status) = &self.stream else { panic!("wanted {reason}, got {self}") };
        let found = status.get_details_error_info().unwrap().reason;
        let fits = (status.code(), &*found) == (code, reason) && status.message().contains(text);
        assert!(fits, "wanted {code:?} {reason} with {text:?}, got {found} in {self}");
    }
}

impl std::fmt::Display for Shutdown {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.steps.iter().try_for_each(|it| write!(f, "\n{:?} {}: {}", it.step(), it.container, it.message))?;
        self.stream.as_ref().err().map_or(Ok(()), |status| write!(f, "\n{:?}: {}", status.code(), status.message()))
    }
}

/// The message of automatic mode's warning about `pod`.
pub async fn shutdown_warning(cluster: &Cluster, pod: &Value) -> String {
    let ShutdownSidecarRequest { namespace, pod_name, .. } = shutdown_of(pod);
    let fields = format!("involvedObject.name={pod_name},reason=SidecarShutdownFailed,type=Warning");
    let events = format!("/api/v1/namespaces/{namespace}/events?fieldSelector={fields}");
    eventually("an Event", async || Some(cluster.get(&events).await?["items"][0]["message"].as_str()?.into())).await
}
