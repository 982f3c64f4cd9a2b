//! Which podherd may get the credentials of a user who named none. docs/security.md gives the reasons.

use std::fmt;

use anyhow::anyhow;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;

use crate::model::check_dns_label;

/// The namespace and the name that the documented `helm install` gives.
const DEFAULT: &str = "podherd";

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
    pub fn binding(&self) -> String {
        format!("{}:{}", self.namespace, self.name)
    }

    pub fn is_bound_by(&self, binding: &ClusterRoleBinding) -> bool {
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
pub fn candidates(context_namespace: Option<&str>) -> Vec<ServiceName> {
    let own = context_namespace.filter(|namespace| *namespace != DEFAULT && check_dns_label(namespace).is_ok());
    let service = |namespace: &str| ServiceName { namespace: namespace.into(), name: DEFAULT.into() };
    [DEFAULT].into_iter().chain(own).map(service).collect()
}

/// What the user can see of the chart's ClusterRoleBinding, which no tenant can create.
#[derive(Clone, Copy, Debug)]
pub enum Binding {
    Present,
    Absent,
    Hidden { user_may_create_namespaces: bool },
}

/// Why a tenant could have made this Service. `None` if it may get the user's credentials.
pub fn doubt(service: &ServiceName, binding: Binding) -> Option<String> {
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
