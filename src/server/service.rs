//! The RPCs: each is admitted, and then handed to the module that does its work.

use std::sync::Arc;

use futures::stream::BoxStream;
use tonic::{Request, Response, Status};

use super::{access::Guard, info, quota::Quotas, requests, tasks, watch::Watch};
use crate::{
    api::*,
    cluster::Right,
    config::Config,
    drain::Drains,
    error::{Error, Result},
    feed::Frame,
    herd::Herd,
    lifecycle::Lifecycle,
    sidecar::{Exec, Sidecars},
};

pub struct Cluster {
    pub herd: Arc<Herd>,
    pub sidecars: Arc<Sidecars>,
    pub drains: Arc<Drains>,
    /// Only with authentication.
    pub guard: Option<Guard>,
}

pub struct Service {
    /// At least one. The first is the default one.
    pub clusters: Vec<Cluster>,
    pub config: Config,
    pub quotas: Quotas,
    pub lifecycle: Lifecycle,
}

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

impl Service {
    pub(super) fn cluster(&self, name: &str) -> Result<&Cluster> {
        self.clusters.iter().find(|cluster| name.is_empty() || cluster.herd.name() == name).ok_or_else(|| {
            let known: Vec<&str> = self.clusters.iter().map(|cluster| cluster.herd.name()).collect();
            // Not NOT_FOUND, which clients read as "the task is gone".
            Error::invalid("cluster", format!("there is no cluster {name:?}; there are {}", known.join(", ")))
        })
    }
}

#[tonic::async_trait]
impl PodLifecycleService for Service {
    type WatchTaskStatesStream = Stream<Frame>;
    type ShutdownSidecarStream = Stream<ShutdownSidecarResponse>;
    type DrainNodeStream = Stream<DrainNodeResponse>;
    type ResumeNodesStream = Stream<ResumeNodesResponse>;

    async fn watch_task_states(&self, request: Request<WatchTaskStatesRequest>) -> Reply<Stream<Frame>> {
        let (pass, request) = self.admit(request).await?;
        let watch = Watch::new(pass.cluster.herd.clone(), &request, &self.config.watch, &self.config.limits)?;
        Ok(self.stream(pass, async { Ok(watch.into_stream()) }).await?.into())
    }

    async fn get_task(&self, request: Request<GetTaskRequest>) -> Reply<GetTaskResponse> {
        let (pass, request) = self.admit(request).await?;
        let mut found = tasks::get(&pass.cluster.herd, request).await?;
        if let Some(task) = found.task.as_ref().filter(|_| !found.events.is_empty())
            && !pass.allows(Right::to("list", "events").within(&task.namespace)).await?
        {
            found.events.clear();
        }
        Ok(found.into())
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Reply<ListTasksResponse> {
        let (pass, request) = self.admit(request).await?;
        Ok(tasks::list(&pass.cluster.herd, &request, &self.config.limits)?.into())
    }

    async fn kill_task(&self, request: Request<KillTaskRequest>) -> Reply<KillTaskResponse> {
        let (pass, request) = self.admit(request).await?;
        Ok(tasks::kill(pass.cluster.herd.clone(), request).await?.into())
    }

    async fn shutdown_sidecar(
        &self,
        request: Request<ShutdownSidecarRequest>,
    ) -> Reply<Stream<ShutdownSidecarResponse>> {
        let (pass, request) = self.admit(request).await?;
        requests::set("containers", &request.containers, &self.config.limits)?;
        let may_exec =
            pass.allows(Right::to("create", "pods/exec").within(&request.namespace).named(&request.pod_name)).await?;
        let shutdown =
            pass.cluster.sidecars.shutdown_with(request, if may_exec { Exec::Allowed } else { Exec::Forbidden });
        Ok(self.stream(pass, shutdown).await?.into())
    }

    async fn drain_node(&self, request: Request<DrainNodeRequest>) -> Reply<Stream<DrainNodeResponse>> {
        let (mut pass, request) = self.admit(request).await?;
        // A caller may follow a drain for hours, so only its start counts as a change.
        let (_starting, drain) = (pass.mutation.take(), pass.cluster.drains.drain(request));
        Ok(self.stream(pass, drain).await?.into())
    }

    async fn list_drains(&self, request: Request<ListDrainsRequest>) -> Reply<ListDrainsResponse> {
        let (pass, request) = self.admit(request).await?;
        Ok(pass.cluster.drains.list(request).await?.into())
    }

    async fn cancel_drain(&self, request: Request<CancelDrainRequest>) -> Reply<CancelDrainResponse> {
        let (pass, request) = self.admit(request).await?;
        Ok(pass.cluster.drains.cancel(request).await?.into())
    }

    async fn resume_nodes(&self, request: Request<ResumeNodesRequest>) -> Reply<Stream<ResumeNodesResponse>> {
        let (pass, request) = self.admit(request).await?;
        requests::set("nodes", &request.nodes, &self.config.limits)?;
        requests::selector("label_selector", &request.label_selector, &self.config.limits)?;
        let resume = pass.cluster.drains.resume(request);
        Ok(self.stream(pass, resume).await?.into())
    }

    async fn get_server_info(&self, request: Request<GetServerInfoRequest>) -> Reply<GetServerInfoResponse> {
        let (_, GetServerInfoRequest { cluster: name }) = self.admit(request).await?;
        let herds = self.clusters.iter().enumerate().map(|(index, cluster)| (&*cluster.herd, index == 0));
        let herds: Vec<_> = herds.filter(|(herd, _)| name.is_empty() || herd.name() == name).collect();
        Ok(info::describe(&herds, &self.config).into())
    }
}
