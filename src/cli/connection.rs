//! Reaching a running server.

use std::time::Duration;

use anyhow::{Context, anyhow};
use tonic::transport::{Channel, Endpoint};

pub type Client = crate::api::Client<Channel>;

#[derive(clap::Args)]
pub struct Connection {
    /// The server's address
    #[arg(long, value_name = "ADDR", env = "PODHERD_SERVER", default_value = "127.0.0.1:50051")]
    server: String,
    /// One of the server's clusters [default: its first]
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub cluster: String,
}

impl Connection {
    pub async fn open(&self) -> anyhow::Result<Client> {
        let server = &self.server;
        let url = if server.contains("://") { server.clone() } else { format!("http://{server}") };
        let endpoint = Endpoint::from_shared(url).with_context(|| format!("{server:?} is not an address"))?;
        let channel = endpoint
            .connect_timeout(Duration::from_secs(5))
            .http2_keep_alive_interval(Duration::from_secs(30))
            .connect()
            .await;
        let channel =
            channel.map_err(|error| anyhow!("cannot reach podherd at {server}: {}", anyhow!(error).root_cause()))?;
        Ok(Client::new(channel))
    }
}
