//! A kubeconfig's context: its API server, its user's login, and what the command line asks with that.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use k8s_openapi::api::{authorization::v1::SelfSubjectAccessReview, core::v1::Pod, rbac::v1::ClusterRoleBinding};
use kube::{
    api::{Api, ListParams},
    config::{AuthInfo, Config, Kubeconfig, KubeconfigError},
};
use serde::de::DeserializeOwned;
use tokio::{io::DuplexStream, sync::Mutex};
use tower::service_fn;

use super::{
    api_server::{REQUEST_TIMEOUT, root_cause},
    login::{ContextError, Login},
    review::{Right, own_access_review},
};
use crate::model::shorten;

/// A context's or a cluster's extension, whose `service` names the podherd to use.
const EXTENSION: &str = "podherd.dev";

/// It stays with the context and the API server that it began with, whatever becomes of the kubeconfig.
pub struct KubeContext {
    pub name: String,
    /// Unlike kubectl's, it is not `default` where the context has none.
    pub namespace: Option<String>,
    extension: Option<serde_json::Value>,
    path: Option<PathBuf>,
    pub(super) config: Config,
    login: Mutex<Option<Arc<Login>>>,
}

impl KubeContext {
    /// Reads `name`, or the current context. Runs no plug-in yet.
    pub fn read(path: Option<&Path>, name: Option<&str>) -> Result<Self, ContextError> {
        Self::in_file(read_kubeconfig(path)?, path, name)
    }

    pub(super) fn in_file(mut file: Kubeconfig, path: Option<&Path>, name: Option<&str>) -> Result<Self, ContextError> {
        let name = name.map(String::from).or(file.current_context.take()).filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| ContextError::new("the kubeconfig has no current context; pass --context"))?;
        let Some(context) = file.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.clone()) else {
            let hint = "`kubectl config get-contexts` lists them";
            return Err(ContextError::new(format!("the kubeconfig has no context {name:?}; {hint}")));
        };
        let cluster = file.clusters.iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster.as_ref());
        let cluster_extensions = cluster.and_then(|it| it.extensions.as_ref());
        let mut extensions = context.extensions.iter().chain(cluster_extensions).flatten();
        let extension = extensions.find(|it| it.name == EXTENSION).map(|it| it.extension.clone());
        let namespace = context.namespace.filter(|namespace| !namespace.is_empty());

        file.current_context = Some(name.clone());
        let config = Config::try_from(file)?;
        Ok(Self { name, namespace, extension, path: path.map(Path::to_owned), config, login: Mutex::default() })
    }

    /// The podherd that the kubeconfig names. A malformed extension is an error, since ignoring it would lead to another.
    pub fn named_service(&self) -> Result<Option<String>, ContextError> {
        let Some(extension) = &self.extension else { return Ok(None) };
        let service = extension["service"].as_str().ok_or_else(|| {
            ContextError::new(format!("the kubeconfig's extension {EXTENSION} needs `service: NAMESPACE[/NAME]`"))
        })?;
        Ok(Some(service.into()))
    }

    /// The present credentials. The first call reads the user's files, or runs its plug-in.
    pub async fn login(&self) -> Result<Arc<Login>, ContextError> {
        let mut current = self.login.lock().await;
        match &*current {
            Some(login) => Ok(login.clone()),
            None => Ok(current.insert(Login::new(self.config.clone()).await?).clone()),
        }
    }

    /// New credentials in place of `old`, unless another call has got some meanwhile.
    pub async fn renew(&self, old: &Arc<Login>) -> Result<Arc<Login>, ContextError> {
        let mut current = self.login.lock().await;
        if let Some(newer) = current.as_ref().filter(|login| !Arc::ptr_eq(login, old)) {
            return Ok(newer.clone());
        }
        let mut config = self.config.clone();
        config.auth_info = self.read_user_again().unwrap_or_else(|error| {
            tracing::warn!(error = error.message, "keeping the user that the kubeconfig had before");
            old.user.clone()
        });
        Ok(current.insert(Login::new(config).await?).clone())
    }

    /// Takes only the user. With another server or CA, podherd would mix two clusters' pods.
    fn read_user_again(&self) -> Result<AuthInfo, ContextError> {
        if self.path.as_ref().is_some_and(|path| !path.is_file()) {
            return Err(ContextError::new("the kubeconfig is gone, or is a pipe, which can't be read twice"));
        }
        let now = Self::read(self.path.as_deref(), Some(&self.name))?.config;
        // Credentials for another API server must not be sent to this one.
        if now.cluster_url != self.config.cluster_url {
            let message =
                format!("the kubeconfig's context is now for {}, not {}", now.cluster_url, self.config.cluster_url);
            return Err(ContextError::new(message));
        }
        Ok(now.auth_info)
    }

    /// Makes a request as the user, and once more with new credentials if theirs are refused.
    async fn ask<T, F>(&self, request: impl Fn(kube::Client) -> F) -> Result<T, ContextError>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let login = self.login().await?;
        match self.answer(request(self.client_of(login.clone()).await?)).await {
            Err(error) if error.is_unauthorized() => {
                let renewed = self.renew(&login).await?;
                self.answer(request(self.client_of(renewed).await?)).await
            }
            other => other,
        }
    }

    async fn client_of(&self, login: Arc<Login>) -> Result<kube::Client, ContextError> {
        // A plug-in may prompt for longer than a request may take, so it runs before the request begins.
        login.authorization().await?;
        let send = move |request| {
            let login = login.clone();
            async move { login.send(&login.clients.for_requests, request).await }
        };
        Ok(kube::Client::new(service_fn(send), &self.config.default_namespace))
    }

    async fn answer<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ContextError> {
        let unreachable = |cause: &str| {
            ContextError::new(format!("cannot reach the API server at {}: {cause}", self.config.cluster_url))
        };
        match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => {
                let message = match status.code {
                    401 => format!("the API server does not accept the credentials of the context {}", self.name),
                    _ => shorten(status.message.trim(), 400).into(),
                };
                Err(ContextError { code: Some(status.code), message })
            }
            Ok(Err(error)) => Err(unreachable(&root_cause(&error))),
            Err(_) => Err(unreachable("it did not answer in time")),
        }
    }
}

/// What the command line reads of an installed podherd, with its user's own rights. Names must have been validated.
impl KubeContext {
    pub async fn cluster_role_binding(&self, name: &str) -> Result<ClusterRoleBinding, ContextError> {
        self.ask(|client| async move { Api::all(client).get(name).await }).await
    }

    pub async fn pods(&self, namespace: &str, selector: &str) -> Result<Vec<Pod>, ContextError> {
        let params = &ListParams::default().labels(selector);
        Ok(self.ask(|client| async move { Api::<Pod>::namespaced(client, namespace).list(params).await }).await?.items)
    }

    /// Whether the user has this right.
    pub async fn may(&self, right: &Right) -> Result<bool, ContextError> {
        let review = |client: kube::Client| async move {
            let request = own_access_review(right).map_err(kube::Error::BuildRequest)?;
            client.request::<SelfSubjectAccessReview>(request).await
        };
        Ok(self.ask(review).await?.status.is_some_and(|status| status.allowed))
    }

    /// One connection to a pod's port, through the API server. No local port is opened, so nobody else can use it.
    pub async fn forward(&self, namespace: &str, pod: &str, port: u16) -> Result<DuplexStream, ContextError> {
        let forward = |client| async move { Api::<Pod>::namespaced(client, namespace).portforward(pod, &[port]).await };
        // kube carries the stream in the background, until either end closes it.
        self.ask(forward).await?.take_stream(port).ok_or_else(|| ContextError::new("the port-forward has no stream"))
    }

    pub async fn get<K>(&self, namespace: &str, name: &str) -> Result<K, ContextError>
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
        K: Clone + DeserializeOwned + std::fmt::Debug,
    {
        self.ask(|client| async move { Api::namespaced(client, namespace).get(name).await }).await
    }
}

pub(super) fn read_kubeconfig(path: Option<&Path>) -> Result<Kubeconfig, KubeconfigError> {
    path.map_or_else(Kubeconfig::read, Kubeconfig::read_from)
}

impl From<KubeconfigError> for ContextError {
    fn from(error: KubeconfigError) -> Self {
        // A parse error goes on to quote the file, credentials and all.
        let text = error.to_string();
        Self::new(format!("cannot use the kubeconfig: {}", text.lines().next().unwrap_or_default()))
    }
}
