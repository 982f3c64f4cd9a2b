//! The server's clients for one cluster, which is found as kubectl finds it.
//!
//! A kubeconfig's login is renewed in the background, before it expires and after it is refused.

use std::{error::Error, io, path::Path, sync::Arc, time::Duration};

use http::{Request, Response, StatusCode, Uri};
use kube::{
    client::Body,
    config::{Config, KubeconfigError},
};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tower::{BoxError, service_fn};

use super::{
    api_server::root_cause,
    context::{KubeContext, read_kubeconfig},
    login::{Clients, ContextError, Login, clients},
};

/// The least time between two renewals, since each may run a plug-in.
const RENEWAL_SPACING: Duration = Duration::from_secs(5);

/// Clients for `context` of `kubeconfig`, and their server. With neither named, a pod's service account will do.
pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<(Clients, Uri), ContextError> {
    let has_variable = std::env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty());
    let is_named = kubeconfig.is_some() || context.is_some() || has_variable;
    match read_kubeconfig(kubeconfig) {
        Err(error @ (KubeconfigError::ReadConfig(..) | KubeconfigError::FindPath)) if !is_named => in_cluster(&error),
        file => {
            let context = KubeContext::in_file(file?, kubeconfig, context)?;
            let server = context.config.cluster_url.clone();
            Ok((renewing_clients(context).await?, server))
        }
    }
}

/// kube reads a service account's token and CA again by itself.
fn in_cluster(no_kubeconfig: &KubeconfigError) -> Result<(Clients, Uri), ContextError> {
    let config = Config::incluster().map_err(|_| {
        let hint = "set KUBECONFIG or pass --kubeconfig";
        ContextError::new(format!("no kubeconfig and not in a cluster: {no_kubeconfig}; {hint}"))
    })?;
    let server = config.cluster_url.clone();
    let clients = clients(config)
        .map_err(|error| ContextError::new(format!("cannot use the service account: {}", root_cause(&error))))?;
    Ok((clients, server))
}

/// Clients that send each request with the newest login. No request waits for a renewal.
async fn renewing_clients(context: KubeContext) -> Result<Clients, ContextError> {
    let (sender, newest) = watch::channel(LoginInUse::new(context.login().await?));
    let client = |choose: fn(&Clients) -> &kube::Client| {
        let newest = newest.clone();
        let send = move |request| newest.borrow().clone().send(choose, request);
        kube::Client::new(service_fn(send), &context.config.default_namespace)
    };
    let clients =
        Clients { for_requests: client(|it| &it.for_requests), for_informers: client(|it| &it.for_informers) };
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            () = keep_renewing(&context, &sender) => {}
        }
    });
    Ok(clients)
}

async fn keep_renewing(context: &KubeContext, newest: &watch::Sender<Arc<LoginInUse>>) {
    loop {
        let old = newest.borrow().clone();
        let _ = timeout(old.login.renew_after(), old.refused.notified()).await;
        match context.renew(&old.login).await {
            Ok(login) => {
                if login.certificate_expiry() > old.login.certificate_expiry() {
                    let expires = login.certificate_expiry().map(|time| time.to_string());
                    tracing::info!(expires, "renewed the client certificate");
                }
                newest.send_replace(LoginInUse::new(login));
            }
            Err(error) => tracing::warn!(error = error.message, "cannot renew the credentials; keeping the old"),
        }
        sleep(RENEWAL_SPACING).await;
    }
}

struct LoginInUse {
    login: Arc<Login>,
    /// Each login has its own, so that a late refusal of an old one renews nothing.
    refused: Notify,
}

impl LoginInUse {
    fn new(login: Arc<Login>) -> Arc<Self> {
        Arc::new(Self { login, refused: Notify::new() })
    }

    async fn send(
        self: Arc<Self>,
        choose: fn(&Clients) -> &kube::Client,
        request: Request<Body>,
    ) -> Result<Response<Body>, BoxError> {
        let client = choose(&self.login.clients);
        let answer = self.login.send(client, request).await;
        let is_refused = match answer.as_ref().map(Response::status) {
            Ok(StatusCode::UNAUTHORIZED) => true,
            // Where a plug-in fails at the wrong moment, kube silently goes on without a certificate.
            Ok(StatusCode::FORBIDDEN) if self.login.has_certificate_plugin() => is_anonymous(client).await,
            Ok(_) => false,
            // A proxy in front of the API server refuses a certificate in the TLS handshake.
            Err(error) => is_tls_alert(&**error),
        };
        if is_refused {
            self.refused.notify_one();
        }
        answer
    }
}

/// Whoever has logged in may read the list of API versions.
async fn is_anonymous(client: &kube::Client) -> bool {
    matches!(client.list_core_api_versions().await, Err(kube::Error::Api(status)) if status.code == StatusCode::FORBIDDEN)
}

fn is_tls_alert(error: &(dyn Error + 'static)) -> bool {
    // The `source` of an I/O error skips the error that it wraps.
    let cause = match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|wrapped| wrapped as &dyn Error),
        None => error.source(),
    };
    matches!(error.downcast_ref(), Some(rustls::Error::AlertReceived(_))) || cause.is_some_and(is_tls_alert)
}
