//! Reaching a running server.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use tonic::{
    Request, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use crate::input;

pub type Client = crate::api::Client<InterceptedService<Channel, BearerToken>>;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server's address; https://HOST:PORT uses TLS with the system's CAs
    #[arg(long, value_name = "ADDR", env = "PODHERD_SERVER", default_value = "127.0.0.1:50051")]
    server: String,
    /// One of the server's clusters [default: its first]
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub cluster: String,
    /// A file with a Kubernetes token, read for each call
    #[arg(long, value_name = "FILE", env = "PODHERD_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust this CA
    #[arg(long, value_name = "FILE", env = "PODHERD_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// Use TLS, and present this client certificate
    #[arg(long, value_name = "FILE", env = "PODHERD_CERT_FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", env = "PODHERD_KEY_FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// The name in the server's certificate, if not the address's, as through a port-forward
    #[arg(long, value_name = "NAME", env = "PODHERD_TLS_SERVER_NAME")]
    tls_server_name: Option<String>,
    /// Allow sending the token beyond loopback without TLS
    #[arg(long)]
    insecure: bool,
}

impl Connection {
    pub async fn open(&self) -> anyhow::Result<Client> {
        let server = &self.server;
        let address = server.split_once("://").map_or(&**server, |(_, address)| address);
        let uses_tls = server.starts_with("https://")
            || self.ca_file.is_some()
            || self.cert_file.is_some()
            || self.tls_server_name.is_some();
        let url = format!("{}://{address}", if uses_tls { "https" } else { "http" });
        let mut endpoint = Endpoint::from_shared(url).with_context(|| format!("{server:?} is not an address"))?;
        if uses_tls {
            endpoint = endpoint.tls_config(self.tls()?).context("cannot use these TLS files")?;
        } else if self.token_file.is_some() && !self.insecure {
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
            let is_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
            ensure!(
                is_loopback,
                "refusing to send a token to {server} without TLS; use --ca-file or https://, or pass --insecure"
            );
        }
        let token = BearerToken::new(self.token_file.as_deref())?;
        let channel = endpoint
            .connect_timeout(Duration::from_secs(5))
            .http2_keep_alive_interval(Duration::from_secs(30))
            .connect()
            .await;
        let channel =
            channel.map_err(|error| anyhow!("cannot reach podherd at {server}: {}", anyhow!(error).root_cause()))?;
        Ok(crate::api::Client::with_interceptor(channel, token))
    }

    fn tls(&self) -> anyhow::Result<ClientTlsConfig> {
        let mut tls = match &self.ca_file {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = self.cert_file.as_ref().zip(self.key_file.as_ref()) {
            tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        Ok(self.tls_server_name.iter().fold(tls, ClientTlsConfig::domain_name))
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    input::read_text(path, 1).with_context(|| path.display().to_string())
}

/// Follows a token file as it rotates. Where it can't be read again, as with a pipe, the last token stays.
#[derive(Clone)]
pub struct BearerToken(Option<(PathBuf, String)>);

impl BearerToken {
    fn new(path: Option<&Path>) -> anyhow::Result<Self> {
        path.map(|path| Ok((path.into(), read(path)?))).transpose().map(Self)
    }
}

impl Interceptor for BearerToken {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some((path, token)) = &mut self.0 {
            if let Some(newer) = path.is_file().then(|| read(path).ok()).flatten().filter(|newer| !newer.is_empty()) {
                *token = newer;
            }
            let header = format!("Bearer {}", token.trim()).parse();
            let header =
                header.map_err(|_| Status::unauthenticated(format!("{} does not hold a token", path.display())))?;
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}
