//! Reaching a running server: at an address, or through the API server as kubectl would.
//!
//! This file decides which. `install` finds the replicas of a podherd that can be trusted, `dial` connects to one with
//! `client_tls`, and `transport` carries each call with the user's `credentials`.

mod client_tls;
mod credentials;
mod dial;
mod install;
mod transport;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::Context;
use tokio::sync::OnceCell;

pub use self::dial::{cause_of_break, is_from_transport};
use self::{
    client_tls::TlsFlags,
    credentials::UserCredentials,
    dial::ServerAddress,
    install::{Install, ServiceName},
    transport::{Server, Session, Transport},
};
use crate::cluster::KubeContext;

const DEFAULT_SERVER: &str = "127.0.0.1:50051";

pub type Client = crate::api::Client<Transport>;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionArgs {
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

    // These two are read once, so that a later `open` reaches the same cluster and needs no pipe a second time.
    #[arg(skip)]
    kube_context: OnceLock<Arc<KubeContext>>,
    #[arg(skip)]
    session: OnceCell<Arc<Session>>,
}

impl ConnectionArgs {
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

    /// The namespace of a command that destroys, which never looks in all. A context that names none means `default`,
    /// as it does to kubectl.
    pub fn namespace_to_change(&self, named: Option<String>, is_all: bool) -> anyhow::Result<String> {
        let of_context = self.kube_context()?.filter(|_| !is_all);
        let of_context = of_context.map(|context| context.namespace.clone().unwrap_or_else(|| "default".into()));
        named.filter(|name| !name.is_empty()).or(of_context).ok_or_else(|| {
            eprintln!("podherd: name the namespace with --namespace");
            super::ExitWith(2).into()
        })
    }

    fn route(&self) -> ServerChoice {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        choose_route(Given {
            server: self.server.clone(),
            service: self.service.clone(),
            names_context: self.context.is_some() || self.kubeconfig.is_some(),
            server_variable: variable("PODHERD_SERVER"),
            service_variable: variable("PODHERD_SERVICE"),
            is_plugin: super::is_plugin(),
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
            UserCredentials::choose(self.token_file.as_deref(), tls.has_certificate(), context, self.insecure).await?;
        let server = match self.route().destination {
            Destination::Address(text) => {
                let address = ServerAddress::parse(&text, tls.is_asked_for())?;
                credentials.check_address(&address)?;
                Server::At(address)
            }
            Destination::Service(name) => {
                let context = context.context("a Service needs a kubeconfig")?;
                let name = name.or(context.named_service()?).map(|name| ServiceName::parse(&name)).transpose()?;
                Server::Installed(Install::find(context.clone(), name).await?)
            }
        };
        Ok(Session { server, tls, credentials }.into())
    }
}

/// What the flags and the environment say about the server.
#[derive(Default)]
struct Given {
    server: Option<String>,
    service: Option<String>,
    /// `--context` or `--kubeconfig`.
    names_context: bool,
    server_variable: Option<String>,
    service_variable: Option<String>,
    is_plugin: bool,
}

#[derive(Debug, PartialEq)]
struct ServerChoice {
    destination: Destination,
    /// The kubeconfig gives the credentials and the default namespace.
    uses_context: bool,
}

#[derive(Debug, PartialEq)]
enum Destination {
    Address(String),
    /// In the context's cluster, with the name that the user gave it here.
    Service(Option<String>),
}

/// Flags win over variables. So a context's token never goes to a `PODHERD_SERVER` that was set for another cluster.
fn choose_route(given: Given) -> ServerChoice {
    let address = |address, uses_context| ServerChoice { destination: Destination::Address(address), uses_context };
    if let Some(server) = given.server {
        return address(server, given.names_context);
    }
    let has_flag = given.names_context || given.service.is_some();
    let service = given.service.or(given.service_variable);
    match given.server_variable {
        Some(server) if !has_flag => address(server, false),
        _ if has_flag || service.is_some() || given.is_plugin => {
            ServerChoice { destination: Destination::Service(service), uses_context: true }
        }
        _ => address(DEFAULT_SERVER.into(), false),
    }
}

#[cfg(test)]
mod tests {
    use super::{Destination::*, *};

    #[test]
    fn flags_win_over_variables_and_only_a_flag_sends_a_contexts_token_to_an_address() {
        let some = |text: &str| Some(text.to_owned());
        let variables = || Given { server_variable: some("a:1"), service_variable: some("ops"), ..Given::default() };
        for (given, destination, uses_context) in [
            (Given::default(), Address(DEFAULT_SERVER.into()), false),
            (Given { is_plugin: true, ..Given::default() }, Service(None), true),
            (Given { names_context: true, ..Given::default() }, Service(None), true),
            (Given { service_variable: some("ops"), ..Given::default() }, Service(some("ops")), true),
            (variables(), Address("a:1".into()), false),
            (Given { is_plugin: true, ..variables() }, Address("a:1".into()), false),
            (Given { names_context: true, ..variables() }, Service(some("ops")), true),
            (Given { service: some("own"), ..variables() }, Service(some("own")), true),
            (Given { server: some("b:2"), is_plugin: true, ..variables() }, Address("b:2".into()), false),
            (Given { server: some("b:2"), names_context: true, ..variables() }, Address("b:2".into()), true),
        ] {
            assert_eq!(choose_route(given), ServerChoice { destination, uses_context });
        }
    }
}
