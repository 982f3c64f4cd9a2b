//! Reaching a running server: at an address, or through the API server as kubectl would.
//!
//! `route` decides which. `install` finds the replicas of a podherd that `trust` allows, `dial` connects to one with
//! `tls`, and `transport` carries each call with the user's `credentials`.

pub mod breaks;
mod credentials;
mod dial;
mod install;
mod route;
mod tls;
mod transport;
mod trust;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::Context;
use tokio::sync::OnceCell;

use self::{
    credentials::Credentials,
    dial::Address,
    install::Install,
    route::{Destination, Given, Route},
    tls::TlsFlags,
    transport::{Server, Session, Transport},
    trust::ServiceName,
};
use crate::{cluster::KubeContext, input};

pub type Client = crate::api::Client<Transport>;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// Use the podherd in this context's cluster, as the context's user
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The same with this kubeconfig [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The Service of the podherd in that cluster [env: PODHERD_SERVICE] [default: podherd/podherd]
    #[arg(long, value_name = "NAMESPACE[/NAME]", conflicts_with = "server")]
    service: Option<String>,
    /// The server's address; https://HOST:PORT uses TLS with the system's CAs [env: PODHERD_SERVER] [default: 127.0.0.1:50051]
    // Both variables are read in `route`, since they give way to flags other than their own.
    #[arg(long, value_name = "ADDR")]
    server: Option<String>,
    /// One of the server's clusters [default: its first]
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub cluster: String,
    /// A file with a Kubernetes token, read for each call
    #[arg(long, value_name = "FILE", env = "PODHERD_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsFlags,
    /// Allow sending the token without TLS
    #[arg(long)]
    insecure: bool,

    // What is read once, so that a later `open` reaches the same cluster and needs no pipe a second time.
    #[arg(skip)]
    kube_context: OnceLock<Arc<KubeContext>>,
    #[arg(skip)]
    session: OnceCell<Arc<Session>>,
}

impl Connection {
    /// Connects. After a break, both the client and another call of this find a replica that is ready.
    pub async fn open(&self) -> anyhow::Result<Client> {
        Ok(self.open_and_describe().await?.0)
    }

    /// As `open`, and says where the connection leads and how it is secured.
    pub async fn open_and_describe(&self) -> anyhow::Result<(Client, String)> {
        let session = self.session.get_or_try_init(|| self.begin_session()).await?;
        let (transport, description) = transport::connect(session.clone()).await?;
        Ok((crate::api::Client::new(transport), description))
    }

    /// The namespace that `-n` and `-A` come to: with neither, the context's. `None` stands for all.
    pub fn namespace(&self, named: Option<String>, is_all: bool) -> anyhow::Result<Option<String>> {
        if named.is_some() || is_all {
            return Ok(named);
        }
        Ok(self.kube_context()?.and_then(|context| context.namespace.clone()))
    }

    fn route(&self) -> Route {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        route::choose(Given {
            server: self.server.clone(),
            service: self.service.clone(),
            names_context: self.context.is_some() || self.kubeconfig.is_some(),
            server_variable: variable("PODHERD_SERVER"),
            service_variable: variable("PODHERD_SERVICE"),
            is_plugin: super::plugin::is_plugin(),
        })
    }

    fn kube_context(&self) -> anyhow::Result<Option<&Arc<KubeContext>>> {
        if self.kube_context.get().is_none() && self.route().uses_context {
            let context = KubeContext::read(self.kubeconfig.as_deref(), self.context.as_deref())?;
            self.kube_context.get_or_init(|| context.into());
        }
        Ok(self.kube_context.get())
    }

    async fn begin_session(&self) -> anyhow::Result<Arc<Session>> {
        let (context, tls) = (self.kube_context()?, self.tls.read()?);
        let credentials =
            Credentials::choose(self.token_file.as_deref(), tls.has_certificate(), context, self.insecure).await?;
        let server = match self.route().destination {
            Destination::Address(text) => {
                let address = Address::parse(&text, tls.is_asked_for())?;
                credentials.check_address(&address)?;
                Server::At(address)
            }
            Destination::Service(name) => {
                let context = context.context("a Service needs a kubeconfig")?;
                let name = name.or(context.service.clone()).map(|name| ServiceName::parse(&name)).transpose()?;
                Server::Installed(Install::find(context.clone(), name).await?)
            }
        };
        Ok(Session { server, tls, credentials }.into())
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    input::read_text(path, 1).with_context(|| path.display().to_string())
}
