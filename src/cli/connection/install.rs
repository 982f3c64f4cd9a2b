//! Finding an installed podherd: its Service, its ready replicas and its CA.
//!
//! A user who names no Service sends their credentials only to one that no tenant could have made. docs/security.md
//! gives the reasons.

use std::{fmt, sync::Arc};

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, Pod, Secret, Service, ServicePort},
        rbac::v1::ClusterRoleBinding,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use tokio::io::DuplexStream;

use super::client_tls::Authority;
use crate::{
    cluster::{ContextError, KubeContext, Right},
    model::check_dns_label,
};

/// The namespace and the name that the documented `helm install` gives.
const DEFAULT: &str = "podherd";
const CA_KEY: &str = "ca.crt";
/// The chart's names for the Service's port.
const TLS_PORT: &str = "tls";
const PLAIN_PORT: &str = "grpc";
const NEEDED_RIGHTS: &str =
    "in podherd's namespace you need to get its Service, list pods, and get and create pods/portforward";

pub struct Install {
    context: Arc<KubeContext>,
    pub name: ServiceName,
}

/// A Service as it is now.
pub struct Endpoints {
    /// At least one, always in the same order, since a resume token only works on the replica that issued it.
    pub replicas: Vec<Replica>,
    pub uses_tls: bool,
}

#[derive(Clone)]
pub struct Replica {
    pub context: Arc<KubeContext>,
    pub namespace: String,
    pub pod: String,
    pub port: u16,
    /// The Secret with its certificate.
    pub tls_secret: Option<String>,
}

impl Replica {
    pub async fn forward(&self) -> Result<DuplexStream, ContextError> {
        self.context.forward(&self.namespace, &self.pod, self.port).await.map_err(with_needed_rights)
    }
}

impl Install {
    /// The podherd that the user named, or else the first that is beyond `doubt`.
    pub async fn find(context: Arc<KubeContext>, named: Option<ServiceName>) -> anyhow::Result<Self> {
        if let Some(name) = named {
            return Ok(Self { context, name });
        }
        let mut problems = Vec::new();
        for name in candidates(context.namespace.as_deref()) {
            let problem = match context.get::<Service>(&name.namespace, &name.name).await {
                Ok(_) => match doubt(&name, binding(&context, &name).await?) {
                    None => return Ok(Self { context, name }),
                    Some(doubt) => format!("the Service {name} gets your credentials only if you name it, as {doubt}"),
                },
                Err(error) if error.is_not_found() => format!("there is no Service {name}"),
                Err(error) if error.is_forbidden() => {
                    format!("you may not get the Service {name} ({NEEDED_RIGHTS})")
                }
                Err(error) => return Err(error.into()),
            };
            problems.push(problem);
        }
        bail!(
            "found no podherd to use in the context {}: {}. Name the one that you trust with --service NAMESPACE[/NAME]",
            context.name,
            problems.join("; ")
        )
    }

    pub async fn endpoints(&self) -> anyhow::Result<Endpoints> {
        let Self { context, name } = self;
        let service = match context.get::<Service>(&name.namespace, &name.name).await {
            Err(error) if error.is_not_found() => bail!(
                "there is no Service {name}; `kubectl get services -n {}` lists those that --service can name",
                name.namespace
            ),
            other => other.map_err(with_needed_rights)?,
        };
        let (selector, port) = selector_and_port(&service).with_context(|| {
            format!("the Service {name} is not podherd's: it needs a selector, and a port {TLS_PORT} or {PLAIN_PORT}")
        })?;
        let pods = context.pods(&name.namespace, &selector).await.map_err(with_needed_rights)?;
        let replica = |pod: &Pod| {
            let (namespace, port) = (name.namespace.clone(), target_port(port, pod)?);
            let (pod, tls_secret) = (pod.metadata.name.clone()?, tls_secret(pod));
            Some(Replica { context: context.clone(), namespace, pod, port, tls_secret })
        };
        let mut replicas = Vec::from_iter(pods.iter().filter(|pod| is_ready(pod)).filter_map(replica));
        ensure!(
            !replicas.is_empty(),
            "the Service {name} has no ready pod; see `kubectl get pods -n {} -l {selector}`",
            name.namespace
        );
        replicas.sort_by(|a, b| a.pod.cmp(&b.pod));
        Ok(Endpoints { replicas, uses_tls: port.name.as_deref() == Some(TLS_PORT) })
    }

    /// The CA from the chart's ConfigMap, or else from the Secret with the replica's certificate.
    pub async fn authority(&self, replica: &Replica) -> anyhow::Result<Authority> {
        let ServiceName { namespace, name } = &self.name;
        let (map, secret) = (format!("{name}-ca"), replica.tls_secret.as_ref().unwrap_or(name));
        let found = readable(self.context.get::<ConfigMap>(namespace, &map).await)?;
        if let Some(pem) = found.and_then(|map| map.data?.remove(CA_KEY)).filter(|pem| !pem.is_empty()) {
            return Authority::from_pem(pem.as_bytes(), format!("the ConfigMap {namespace}/{map}"));
        }
        let found = readable(self.context.get::<Secret>(namespace, secret).await)?;
        if let Some(pem) = found.and_then(|secret| secret.data?.remove(CA_KEY)).filter(|pem| !pem.0.is_empty()) {
            return Authority::from_pem(&pem.0, format!("the Secret {namespace}/{secret}"));
        }
        let mut system = Authority::of_system();
        system.source += &format!(
            " (you can read no {CA_KEY} in the ConfigMap {namespace}/{map} or the Secret {namespace}/{secret})"
        );
        Ok(system)
    }

    /// The name that its certificate has to have.
    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.name.name, self.name.namespace)
    }
}

async fn binding(context: &KubeContext, service: &ServiceName) -> Result<Binding, ContextError> {
    match context.cluster_role_binding(&service.binding()).await {
        Ok(binding) if service.is_bound_by(&binding) => Ok(Binding::Present),
        Ok(_) => Ok(Binding::Absent),
        Err(error) if error.is_not_found() => Ok(Binding::Absent),
        Err(error) if error.is_forbidden() => {
            // OpenShift's users get their namespaces through a request.
            let rights = ["namespaces", "projectrequests.project.openshift.io"].map(|it| Right::to("create", it));
            let (directly, by_request) = tokio::try_join!(context.may(&rights[0]), context.may(&rights[1]))?;
            Ok(Binding::Hidden { user_may_create_namespaces: directly || by_request })
        }
        Err(error) => Err(error),
    }
}

/// `None` for an object that does not exist, or that the user may not read.
fn readable<T>(result: Result<T, ContextError>) -> Result<Option<T>, ContextError> {
    match result {
        Err(error) if error.is_forbidden() || error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

fn with_needed_rights(mut error: ContextError) -> ContextError {
    if error.is_forbidden() {
        error.message += &format!("; {NEEDED_RIGHTS}");
    }
    error
}

fn selector_and_port(service: &Service) -> Option<(String, &ServicePort)> {
    let spec = service.spec.as_ref()?;
    let labels = spec.selector.as_ref().filter(|labels| !labels.is_empty())?;
    let selector = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
    let port = spec.ports.iter().flatten().find(|port| matches!(port.name.as_deref(), Some(TLS_PORT | PLAIN_PORT)))?;
    Some((selector, port))
}

fn target_port(port: &ServicePort, pod: &Pod) -> Option<u16> {
    let number = match &port.target_port {
        None => port.port,
        Some(IntOrString::Int(number)) => *number,
        Some(IntOrString::String(name)) => {
            let mut ports = pod.spec.as_ref()?.containers.iter().flat_map(|it| it.ports.iter().flatten());
            ports.find(|port| port.name.as_ref() == Some(name))?.container_port
        }
    };
    number.try_into().ok()
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

/// The chart mounts it as the volume `tls`, also where it is cert-manager's.
fn tls_secret(pod: &Pod) -> Option<String> {
    let volume = pod.spec.as_ref()?.volumes.iter().flatten().find(|volume| volume.name == "tls")?;
    volume.secret.as_ref()?.secret_name.clone()
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceName {
    pub namespace: String,
    pub name: String,
}

impl ServiceName {
    /// From `NAMESPACE` or `NAMESPACE/NAME`.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let (namespace, name) = text.split_once('/').unwrap_or((text, DEFAULT));
        let checked = check_dns_label(namespace).and_then(|()| check_dns_label(name));
        checked.map_err(|problem| anyhow!("podherd's Service is named as NAMESPACE or NAMESPACE/NAME; {problem}"))?;
        Ok(Self { namespace: namespace.into(), name: name.into() })
    }

    /// The name of the chart's ClusterRoleBinding.
    fn binding(&self) -> String {
        format!("{}:{}", self.namespace, self.name)
    }

    fn is_bound_by(&self, binding: &ClusterRoleBinding) -> bool {
        let mut subjects = binding.subjects.iter().flatten();
        subjects.any(|it| it.kind == "ServiceAccount" && it.namespace.as_ref() == Some(&self.namespace))
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Where to look, in order. Labels play no part, since anyone can set them.
fn candidates(context_namespace: Option<&str>) -> Vec<ServiceName> {
    let own = context_namespace.filter(|namespace| *namespace != DEFAULT && check_dns_label(namespace).is_ok());
    let service = |namespace: &str| ServiceName { namespace: namespace.into(), name: DEFAULT.into() };
    [DEFAULT].into_iter().chain(own).map(service).collect()
}

/// What the user can see of the chart's ClusterRoleBinding, which no tenant can create.
#[derive(Clone, Copy, Debug)]
enum Binding {
    Present,
    Absent,
    Hidden { user_may_create_namespaces: bool },
}

/// Why a tenant could have made this Service. `None` if it may get the user's credentials.
fn doubt(service: &ServiceName, binding: Binding) -> Option<String> {
    match binding {
        Binding::Present => None,
        Binding::Absent => Some(format!("it lacks the chart's ClusterRoleBinding {}", service.binding())),
        Binding::Hidden { .. } if service.namespace != DEFAULT => {
            Some("anyone who works in that namespace could have made it".into())
        }
        Binding::Hidden { user_may_create_namespaces: true } => {
            Some("users of this cluster can create namespaces, so one of them could have made it".into())
        }
        Binding::Hidden { user_may_create_namespaces: false } => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_that_a_tenant_could_have_made_is_in_doubt() {
        let hidden = |user_may_create_namespaces| Binding::Hidden { user_may_create_namespaces };
        let bindings = [Binding::Present, Binding::Absent, hidden(false), hidden(true)];
        let trusted = |service: &ServiceName| bindings.map(|binding| doubt(service, binding).is_none());
        let found = Vec::from_iter(candidates(Some("etl")).iter().map(|it| (it.to_string(), trusted(it))));
        let default = ("podherd/podherd".to_owned(), [true, false, true, false]);
        assert_eq!(found, [default, ("etl/podherd".to_owned(), [true, false, false, false])]);
    }

    #[test]
    fn only_valid_names_reach_a_url() {
        assert_eq!(ServiceName::parse("ops").unwrap().to_string(), "ops/podherd");
        assert_eq!(ServiceName::parse("ops/batch-podherd").unwrap().name, "batch-podherd");
        for text in ["", "/", "ops/", "a/b/c", "../x", "Ops", "a?b"] {
            assert!(ServiceName::parse(text).is_err(), "{text}");
        }
        assert_eq!(candidates(Some("../x")), candidates(None));
    }
}
