//! What the command line reads of an installed podherd, with its user's own rights. Names must have been validated.

use k8s_openapi::api::{
    authorization::v1::SelfSubjectAccessReview,
    core::v1::{ConfigMap, Pod, Secret, Service},
    rbac::v1::ClusterRoleBinding,
};
use kube::api::{Api, ListParams};
use serde::de::DeserializeOwned;
use tokio::io::DuplexStream;

use super::{ContextError, KubeContext, Right, review::own_access_review};

impl KubeContext {
    pub async fn service(&self, namespace: &str, name: &str) -> Result<Service, ContextError> {
        self.get(namespace, name).await
    }

    pub async fn config_map(&self, namespace: &str, name: &str) -> Result<ConfigMap, ContextError> {
        self.get(namespace, name).await
    }

    pub async fn secret(&self, namespace: &str, name: &str) -> Result<Secret, ContextError> {
        self.get(namespace, name).await
    }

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

    async fn get<K>(&self, namespace: &str, name: &str) -> Result<K, ContextError>
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
        K: Clone + DeserializeOwned + std::fmt::Debug,
    {
        self.ask(|client| async move { Api::namespaced(client, namespace).get(name).await }).await
    }
}
