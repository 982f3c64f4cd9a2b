//! The RPCs: each finds its cluster, passes the checks that all share, and hands over.

use std::{fmt::Debug, pin::pin, sync::Arc};

use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status};

use super::{info, requests, tasks, watch::Watch};
use crate::{
    api::*,
    config::Config,
    drain::Drains,
    error::{Error, Result, Steps},
    feed::Frame,
    herd::Herd,
    lifecycle::Lifecycle,
    sidecar::Sidecars,
};

pub struct Cluster {
    pub herd: Arc<Herd>,
    pub sidecars: Arc<Sidecars>,
    pub drains: Arc<Drains>,
}

pub struct Service {
    /// The first is the default one.
    pub clusters: Vec<Cluster>,
    pub config: Config,
    pub lifecycle: Lifecycle,
}

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

impl Service {
    fn cluster(&self, name: &str) -> Result<&Cluster> {
        self.clusters.iter().find(|cluster| name.is_empty() || cluster.herd.name() == name).ok_or_else(|| {
            let known: Vec<&str> = self.clusters.iter().map(|cluster| cluster.herd.name()).collect();
            // Not NOT_FOUND, which clients read as "the task is gone".
            Error::invalid("cluster", format!("there is no cluster {name:?}; there are {}", known.join(", ")))
        })
    }

    /// Audits a call that would change a cluster, and refuses it in read-only mode.
    fn admit_mutation<T: Debug>(&self, call: &str, request: &Request<T>, dry_run: bool) -> Result<()> {
        let peer = request.remote_addr().map(|address| address.to_string());
        tracing::info!(target: "audit", call, peer, request = ?request.get_ref(), "call");
        if self.config.read_only && !dry_run {
            return Err(Error::precondition("READ_ONLY", format!("this podherd is read-only and refuses {call}")));
        }
        Ok(())
    }

    /// Ends the stream with UNAVAILABLE at shutdown, which tells clients to call again.
    fn stream<T: Send + 'static>(&self, mut steps: Steps<T>) -> Reply<Stream<T>> {
        let stopping = self.lifecycle.stopping();
        let stream = async_stream::try_stream! {
            let mut stopping = pin!(stopping);
            while let Some(step) = tokio::select! {
                biased;
                () = &mut stopping => Some(Err(Error::shutting_down())),
                step = steps.next() => step,
            } {
                yield step?;
            }
        };
        Ok(Response::new(stream.boxed()))
    }
}

#[tonic::async_trait]
impl PodLifecycleService for Service {
    type WatchTaskStatesStream = Stream<Frame>;
    type ShutdownSidecarStream = Stream<ShutdownSidecarResponse>;
    type DrainNodeStream = Stream<DrainNodeResponse>;
    type ResumeNodesStream = Stream<ResumeNodesResponse>;

    async fn watch_task_states(&self, request: Request<WatchTaskStatesRequest>) -> Reply<Stream<Frame>> {
        let herd = self.cluster(&request.get_ref().cluster)?.herd.clone();
        self.stream(Watch::new(herd, request.get_ref(), &self.config.watch, &self.config.limits)?.into_stream())
    }

    async fn get_task(&self, request: Request<GetTaskRequest>) -> Reply<GetTaskResponse> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        Ok(tasks::get(&cluster.herd, request.into_inner()).await?.into())
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Reply<ListTasksResponse> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        Ok(tasks::list(&cluster.herd, request.get_ref(), &self.config.limits)?.into())
    }

    async fn kill_task(&self, request: Request<KillTaskRequest>) -> Reply<KillTaskResponse> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        self.admit_mutation("KillTask", &request, false)?;
        Ok(tasks::kill(cluster.herd.clone(), request.into_inner()).await?.into())
    }

    async fn shutdown_sidecar(
        &self,
        request: Request<ShutdownSidecarRequest>,
    ) -> Reply<Stream<ShutdownSidecarResponse>> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        self.admit_mutation("ShutdownSidecar", &request, request.get_ref().dry_run)?;
        self.stream(cluster.sidecars.shutdown(request.into_inner()).await?)
    }

    async fn drain_node(&self, request: Request<DrainNodeRequest>) -> Reply<Stream<DrainNodeResponse>> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        self.admit_mutation("DrainNode", &request, request.get_ref().dry_run)?;
        self.stream(cluster.drains.drain(request.into_inner()).await?)
    }

    async fn list_drains(&self, request: Request<ListDrainsRequest>) -> Reply<ListDrainsResponse> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        Ok(cluster.drains.list(request.into_inner()).await?.into())
    }

    async fn cancel_drain(&self, request: Request<CancelDrainRequest>) -> Reply<CancelDrainResponse> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        self.admit_mutation("CancelDrain", &request, false)?;
        Ok(cluster.drains.cancel(request.into_inner()).await?.into())
    }

    async fn resume_nodes(&self, request: Request<ResumeNodesRequest>) -> Reply<Stream<ResumeNodesResponse>> {
        let cluster = self.cluster(&request.get_ref().cluster)?;
        self.admit_mutation("ResumeNodes", &request, request.get_ref().dry_run)?;
        requests::set("nodes", &request.get_ref().nodes, &self.config.limits)?;
        requests::selector("label_selector", &request.get_ref().label_selector, &self.config.limits)?;
        self.stream(cluster.drains.resume(request.into_inner()).await?)
    }

    async fn get_server_info(&self, request: Request<GetServerInfoRequest>) -> Reply<GetServerInfoResponse> {
        let name = &request.get_ref().cluster;
        self.cluster(name)?;
        let herds = self.clusters.iter().enumerate().map(|(index, cluster)| (&*cluster.herd, index == 0));
        let herds: Vec<_> = herds.filter(|(herd, _)| name.is_empty() || herd.name() == name).collect();
        Ok(info::describe(&herds, &self.config).into())
    }
}
