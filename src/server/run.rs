//! `podherd serve`: starts everything, and stops it on a signal.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use futures::FutureExt;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tonic::transport::{Server, server::TcpIncoming};
use tonic_health::ServingStatus;

use super::{
    access::Guard,
    admin::{self, Readiness},
    quota::Quotas,
    service::{Cluster, Service},
    tls::Tls,
};
use crate::{
    api::{DESCRIPTORS, PodLifecycleServiceServer},
    cluster::{self, Api, Leases},
    config::{self, ClusterConfig, Config},
    drain::Drains,
    feed::Store,
    herd::{Herd, Options, Stats},
    lifecycle::Lifecycle,
    metrics,
    sidecar::{Catalog, Sidecars},
    task::Rules,
};

/// A client that does not read would otherwise hold up the exit for ever.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(3);
const KEEPALIVE: Duration = Duration::from_secs(30);
const DEFAULT_ADMIN_PORT: u16 = 50052;

pub async fn serve(config: Config) -> anyhow::Result<()> {
    ensure!(!config.clusters.is_empty(), "no cluster is configured");
    config.check_exposure()?;
    let tls = config.tls.as_ref().map(Tls::load).transpose()?;
    let lifecycle = Lifecycle::default();
    stop_on_signals(&lifecycle)?;
    let (grpc, admin) = (bind(config.listen()).await?, bind_admin(&config).await?);

    let (rules, catalog) = (Arc::new(config.rules()?), Arc::new(config.catalog()?));
    let mut clusters = Vec::new();
    for cluster in &config.clusters {
        let started = start_cluster(cluster, &config, &rules, &catalog, &lifecycle).await;
        clusters.push(if config.clusters.len() > 1 {
            started.with_context(|| format!("cluster {}", cluster.name.0))?
        } else {
            started?
        });
    }
    let readiness = Readiness {
        herds: clusters.iter().map(|cluster| cluster.herd.clone()).collect(),
        lifecycle: lifecycle.clone(),
    };
    metrics::register_collector(Stats(readiness.herds.clone()));

    tracing::info!(grpc = %grpc.local_addr()?, admin = %admin.local_addr()?, version = env!("CARGO_PKG_VERSION"), "listening");
    let admin = axum::serve(admin, admin::router(readiness.clone()));
    lifecycle.spawn(async move { drop(admin.await) });
    serve_grpc(
        grpc,
        tls,
        Service { clusters, quotas: Quotas::new(&config.limits), config, lifecycle: lifecycle.clone() },
        readiness,
    )
    .await?;

    lifecycle.stopping().await;
    let _ = tokio::time::timeout(SHUTDOWN_DEADLINE, lifecycle.finished()).await;
    lifecycle.failure().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
}

fn stop_on_signals(lifecycle: &Lifecycle) -> std::io::Result<()> {
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stopper) = (signal(kind)?, lifecycle.clone());
        lifecycle.spawn(async move {
            signals.recv().await;
            tracing::info!("shutting down");
            stopper.stop();
        });
    }
    Ok(())
}

async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// Unless one was asked for, any port will do where the default is taken, as by a second podherd.
async fn bind_admin(config: &Config) -> anyhow::Result<TcpListener> {
    match config.admin_listen {
        Some(address) => bind(address).await,
        None => match bind((Ipv4Addr::LOCALHOST, DEFAULT_ADMIN_PORT).into()).await {
            Ok(listener) => Ok(listener),
            Err(_) => bind((Ipv4Addr::LOCALHOST, 0).into()).await,
        },
    }
}

async fn start_cluster(
    cluster: &ClusterConfig,
    config: &Config,
    rules: &Arc<Rules>,
    catalog: &Arc<Catalog>,
    lifecycle: &Lifecycle,
) -> anyhow::Result<Cluster> {
    let name = cluster.name.0.clone();
    let namespaces = cluster.namespaces.as_ref().unwrap_or(&config.namespaces);
    let namespaces = Vec::from_iter(namespaces.iter().map(|namespace| namespace.0.clone()).collect::<BTreeSet<_>>());
    let data_file = config.data_dir.as_ref().map(|directory| {
        std::fs::create_dir_all(directory)
            .with_context(|| format!("cannot create the data directory {}", directory.display()))?;
        let file = directory.join(format!("{name}.redb"));
        Store::check(&file, None)?;
        anyhow::Ok(file)
    });
    let data_file = data_file.transpose()?;

    let (client, server) = cluster::connect(cluster.kubeconfig.as_deref(), cluster.context.as_deref()).await?;
    let api = Api::new(
        client,
        server,
        config.watch.wire_format,
        config::decoder(rules),
        config.limits.api_requests_per_second.get(),
    );
    let lease_namespace = config.leases.namespace.as_ref().map_or(api.default_namespace(), |namespace| &namespace.0);
    let leases = Leases::new(&api, lease_namespace, config.leases.duration.0);
    let options = Options {
        name,
        namespaces,
        data_file,
        upstream_timeout: config.watch.upstream_timeout.0,
        log_bytes: config.limits.log_bytes.get(),
        read_only: config.read_only,
    };
    let guard =
        config.auth.enabled.then(|| Guard::new(&api, &config.auth, config.limits.api_requests_per_second.get()));
    let herd = Herd::start(options, api, leases, rules.clone(), lifecycle.clone());
    let sidecars = Sidecars::start(herd.clone(), catalog.clone(), &config.sidecars);
    let drains = Drains::start(herd.clone(), sidecars.clone(), &config.drain);
    Ok(Cluster { herd, sidecars, drains, guard })
}

async fn serve_grpc(
    listener: TcpListener,
    tls: Option<Tls>,
    service: Service,
    readiness: Readiness,
) -> anyhow::Result<()> {
    let lifecycle = service.lifecycle.clone();
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async move |status| {
        for service in ["", <PodLifecycleServiceServer<Service> as tonic::server::NamedService>::NAME] {
            reporter.set_service_status(service, status).await;
        }
    };
    report(ServingStatus::NotServing).await;
    lifecycle.spawn_graceful(async move {
        if readiness.lifecycle.unless_stopping(readiness.until_ready()).await.is_some() {
            report(ServingStatus::Serving).await;
        }
        readiness.lifecycle.stopping().await;
        report(ServingStatus::NotServing).await;
    });

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that grpcurl can print error details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let request_bytes = service.config.limits.request_bytes.get();
    let server = Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(KEEPALIVE))
        // Past the limit on streams, a call should be refused with a reason, not queued by HTTP/2.
        .max_concurrent_streams(u32::try_from(service.config.limits.streams.get().saturating_add(1000)).ok())
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(PodLifecycleServiceServer::new(service).max_decoding_message_size(request_bytes));
    let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
    let server = match tls {
        Some(tls) => server.serve_with_incoming_shutdown(tls.secure(connections), lifecycle.stopping()).boxed(),
        None => server.serve_with_incoming_shutdown(connections, lifecycle.stopping()).boxed(),
    };
    lifecycle.clone().spawn_graceful(async move {
        if let Err(error) = server.await {
            lifecycle.fail(format!("the gRPC server failed: {error}"));
        }
    });
    Ok(())
}
