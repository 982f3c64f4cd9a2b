//! `podherd serve`: flags over the configuration file, and logging.

use std::{io::IsTerminal, net::SocketAddr, path::PathBuf};

use anyhow::{Context, ensure};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{
    config::{ClusterConfig, ClusterName, Config, LogFormat, Namespace},
    log, server,
};

/// kube's own lines can quote whole response bodies, env values included.
const SILENCED: [&str; 2] = ["kube_client", "kube"];

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve gRPC [default: 127.0.0.1:50051]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Where to serve /live, /ready and /metrics [default: 127.0.0.1:50052, or a free port]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin_listen: Option<SocketAddr>,
    /// A YAML configuration file; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Keep verdicts here, so that they survive a restart
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Stop the sidecars of finished tasks without being asked
    #[arg(long)]
    auto_shutdown_sidecars: bool,
    /// The kubeconfig [default: as kubectl finds it, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Watch only this namespace; repeat it, or separate several with commas
    #[arg(short, long = "namespace", value_name = "NAME", value_delimiter = ',', value_parser = |name: &str| Namespace::try_from(name.to_owned()))]
    namespaces: Vec<Namespace>,
    /// Refuse every call that would change a cluster
    #[arg(long)]
    read_only: bool,
    /// Allow listening beyond loopback without authentication or TLS
    #[arg(long)]
    insecure: bool,
    /// How to log [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// What to log, such as "debug" or "info,audit=off"
    #[arg(long, value_name = "FILTER", env = "PODHERD_LOG", default_value = "info")]
    log_level: Targets,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let levels = args.log_level.clone();
    let config = args.into_config()?;
    start_logging(config.log_format, levels)?;
    server::serve(config).await
}

impl Args {
    fn into_config(self) -> anyhow::Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.listen = self.listen.or(config.listen);
        config.admin_listen = self.admin_listen.or(config.admin_listen);
        config.data_dir = self.data_dir.or(config.data_dir);
        config.log_format = self.log_format.unwrap_or(config.log_format);
        config.insecure |= self.insecure;
        config.read_only |= self.read_only;
        if self.auto_shutdown_sidecars {
            config.sidecars.enable_auto();
        }
        if config.clusters.is_empty() {
            config.clusters.push(ClusterConfig {
                name: ClusterName("default".into()),
                kubeconfig: None,
                context: self.context,
                namespaces: None,
            });
        } else {
            ensure!(
                self.context.is_none(),
                "--context can't be used with `clusters` in the config file; give each its `context`"
            );
        }
        for cluster in &mut config.clusters {
            cluster.kubeconfig = cluster.kubeconfig.take().or_else(|| self.kubeconfig.clone());
            cluster.namespaces =
                Some(self.namespaces.clone()).filter(|flags| !flags.is_empty()).or(cluster.namespaces.take());
        }
        Ok(config)
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let literal = text.strip_prefix("localhost:").map_or(text.into(), |port| format!("127.0.0.1:{port}"));
    literal.parse().map_err(|_| "expected an IP address and a port, such as 127.0.0.1:50051".into())
}

fn start_logging(format: LogFormat, levels: Targets) -> anyhow::Result<()> {
    let levels = levels.with_targets(SILENCED.map(|target| (target, tracing::level_filters::LevelFilter::OFF)));
    let lines = tracing_subscriber::fmt::layer().with_writer(|| log::Writer).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(levels).try_init().context("cannot set up logging")
}
