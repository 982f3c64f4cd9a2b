//! A client that gets new credentials before the old ones expire, and after they are refused.
//!
//! kube renews tokens, but builds a client certificate into its connector. So the whole client is replaced. Requests
//! that are under way, such as watches, finish on the old one.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use jiff::Timestamp;
use kube::client::Body;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::{ConnectError, error::root_cause};

/// The least time between two attempts, since each may run a plug-in.
const PAUSE: Duration = Duration::from_secs(5);

/// Two clients with the same credentials, which share no connection.
#[derive(Clone)]
pub struct Clients {
    pub for_requests: kube::Client,
    pub for_informers: kube::Client,
}

/// One set of credentials.
pub(super) struct Login {
    pub clients: Clients,
    /// When its client certificate expires.
    pub expires: Option<Timestamp>,
}

/// Clients that begin with `first`, and call `log_in` for each successor.
pub(super) fn renewing_clients<F>(first: Login, log_in: impl Fn() -> F + Send + 'static) -> Clients
where
    F: Future<Output = Result<Login, ConnectError>> + Send + 'static,
{
    let namespace = first.clients.for_requests.default_namespace().to_owned();
    let (sender, current) = watch::channel(Current::new(first));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            () = renew(&sender, log_in) => {}
        }
    });
    let client = |choose: fn(&Clients) -> &kube::Client| {
        let current = current.clone();
        kube::Client::new(tower::service_fn(move |request| current.borrow().clone().send(choose, request)), &namespace)
    };
    Clients { for_requests: client(|it| &it.for_requests), for_informers: client(|it| &it.for_informers) }
}

struct Current {
    login: Login,
    /// Each login has its own, so that a late refusal of an old one renews nothing.
    refused: Notify,
}

impl Current {
    fn new(login: Login) -> Arc<Self> {
        Arc::new(Self { login, refused: Notify::new() })
    }

    async fn send(
        self: Arc<Self>,
        choose: fn(&Clients) -> &kube::Client,
        request: Request<Body>,
    ) -> kube::Result<Response<Body>> {
        let (is_refused, answer) = match choose(&self.login.clients).send(request).await {
            // Where a plug-in fails at the wrong moment, kube silently goes on without a certificate.
            Ok(response) if response.status() == StatusCode::FORBIDDEN => {
                let (head, body) = response.into_parts();
                let body = body.collect_bytes().await?;
                let is_anonymous = memchr::memmem::find(&body, b"system:anonymous").is_some();
                (is_anonymous, Ok(Response::from_parts(head, body.into())))
            }
            Ok(response) => (response.status() == StatusCode::UNAUTHORIZED, Ok(response)),
            // A proxy in front of the API server refuses a certificate in the TLS handshake.
            Err(error) => (root_cause(&error).contains("received fatal alert"), Err(error)),
        };
        if is_refused {
            self.refused.notify_one();
        }
        answer
    }

    /// Waits for a refusal, or for half of what is left of the certificate's life. A file that has not been rewritten
    /// yet is so read ever more often.
    async fn until_due(&self) {
        let left = self
            .login
            .expires
            .map_or(Duration::MAX, |expires| expires.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let _ = tokio::time::timeout(left / 2, self.refused.notified()).await;
    }
}

async fn renew<F>(sender: &watch::Sender<Arc<Current>>, log_in: impl Fn() -> F)
where
    F: Future<Output = Result<Login, ConnectError>>,
{
    loop {
        let current = sender.borrow().clone();
        current.until_due().await;
        match log_in().await {
            Ok(login) => {
                if login.expires > current.login.expires {
                    let expires = login.expires.map(|time| time.to_string());
                    tracing::info!(expires, "renewed the client certificate");
                }
                sender.send_replace(Current::new(login));
            }
            Err(error) => tracing::warn!(error = error.to_string(), "cannot renew the credentials; keeping the old"),
        }
        sleep(PAUSE).await;
    }
}
