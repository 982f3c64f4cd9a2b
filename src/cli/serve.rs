//! `podherd serve`: flags over the configuration file.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::ensure;
use tracing_subscriber::filter::Targets;

use super::{ExitWith, failure_line};
use crate::{
    app::{
        self,
        config::{ClusterConfig, Config, LogFormat},
        logging,
    },
    model::Namespace,
};

#[derive(clap::Args)]
pub struct ServeArgs {
    /// Where to serve gRPC [default: 127.0.0.1:50051]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Where to serve /live, /ready and /metrics [default: 127.0.0.1:50052, or a free port]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin_listen: Option<SocketAddr>,
    /// A YAML configuration file; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Keep verdicts and history here [default: $XDG_STATE_HOME/podherd, with a folder for each cluster]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Keep verdicts in this PostgreSQL, so that all replicas agree; with --data-dir too, that is imported once
    // Parsed later, since clap would quote a bad one, password and all.
    #[arg(long, value_name = "URL", env = "PODHERD_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Keep nothing on disk, so that a restart forgets every task whose pod is gone
    #[arg(long, conflicts_with = "data_dir")]
    no_store: bool,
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
    /// What to log, such as "debug", or "info,audit=debug" for a line on each change of a pod
    #[arg(long, value_name = "FILTER", env = "PODHERD_LOG", default_value = "info")]
    log_level: Targets,
}

pub async fn run(args: ServeArgs) -> anyhow::Result<()> {
    let levels = args.log_level.clone();
    let config = args.into_config()?;
    let log = logging::start(config.log_format, levels)?;
    if let Err(error) = app::serve(config).await {
        // Through the log, so that it is the last line and an unread standard error can't hold up the exit.
        log.write_line(&failure_line(&error));
        return Err(ExitWith(1).into());
    }
    Ok(())
}

impl ServeArgs {
    fn into_config(self) -> anyhow::Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.listen = self.listen.or(config.listen);
        config.admin_listen = self.admin_listen.or(config.admin_listen);
        let has_named_store = self.data_dir.is_some() || self.store.as_ref().is_some_and(|url| !url.is_empty());
        if self.no_store {
            config.data_dir = None;
            config.store = Default::default();
        }
        config.data_dir = self.data_dir.or(config.data_dir);
        if let Some(url) = self.store.filter(|url| !url.is_empty()) {
            config.store.url = Some(url.try_into().map_err(anyhow::Error::msg)?);
            config.store.url_file = None;
        }
        config.log_format = self.log_format.unwrap_or(config.log_format);
        config.no_store = self.no_store || config.no_store && !has_named_store;
        config.insecure |= self.insecure;
        config.read_only |= self.read_only;
        if self.auto_shutdown_sidecars {
            config.sidecars.enable_auto();
        }
        if config.clusters.is_empty() {
            config.clusters.push(ClusterConfig { context: self.context, ..ClusterConfig::default() });
        } else {
            ensure!(
                self.context.is_none(),
                "--context can't be used with `clusters` in the config file; give each its `context`"
            );
        }
        for cluster in &mut config.clusters {
            if cluster.kubeconfig.is_none() {
                cluster.kubeconfig = self.kubeconfig.clone();
            }
            if !self.namespaces.is_empty() {
                cluster.namespaces = Some(self.namespaces.clone());
            }
        }
        config.use_default_store()?;
        Ok(config)
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let literal = text.strip_prefix("localhost:").map_or(text.into(), |port| format!("127.0.0.1:{port}"));
    literal.parse().map_err(|_| "expected an IP address and a port, such as 127.0.0.1:50051".into())
}
