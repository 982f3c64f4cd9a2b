//! Asking the API server who a caller is, and what they may do.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::api::{
    authentication::v1::TokenReview,
    authorization::v1::{SelfSubjectAccessReview, SubjectAccessReview},
};
use serde_json::json;

use super::{
    Api, ApiError,
    api_server::{Built, collection_of, create},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct User {
    pub name: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

/// A permission. An empty namespace or name means all.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Right {
    pub verb: &'static str,
    /// Such as `pods`, `pods/eviction` or `jobs.batch`.
    pub resource: &'static str,
    pub namespace: String,
    pub name: String,
}

impl Right {
    pub fn to(verb: &'static str, resource: &'static str) -> Self {
        Self { verb, resource, namespace: String::new(), name: String::new() }
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    fn attributes(&self) -> serde_json::Value {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((self.resource, ""));
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        json!({
            "verb": self.verb, "group": group, "version": "v1", "resource": resource, "subresource": subresource,
            "namespace": self.namespace, "name": self.name,
        })
    }

    fn has_namespace(&self) -> bool {
        let kind = self.resource.split(['/', '.']).next().unwrap_or_default();
        !matches!(kind, "nodes" | "namespaces" | "persistentvolumes" | "tokenreviews" | "subjectaccessreviews")
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        if !self.name.is_empty() {
            write!(f, " {:?}", self.name)?;
        }
        match self.namespace.as_str() {
            _ if !self.has_namespace() => Ok(()),
            "" => f.write_str(" in all namespaces"),
            namespace => write!(f, " in the namespace {namespace:?}"),
        }
    }
}

impl Api {
    /// The token's user, or `None` if it is not valid for any of `audiences`. With none, the API server's own apply.
    pub async fn review_token(&self, token: &str, audiences: &[String]) -> Result<Option<User>, ApiError> {
        let request = json!({"spec": {"token": token, "audiences": audiences}});
        let review: TokenReview = self.execute_json(create(&collection_of::<TokenReview>(None), &request)).await?;
        let status = review.status.unwrap_or_default();
        // An authenticator that knows nothing of audiences accepts the token and returns none.
        let is_for_us = audiences.is_empty() || status.audiences.iter().flatten().any(|it| audiences.contains(it));
        if status.authenticated != Some(true) || !is_for_us {
            return Ok(None);
        }
        Ok(status.user.map(|user| User {
            name: user.username.unwrap_or_default(),
            uid: user.uid.unwrap_or_default(),
            groups: user.groups.unwrap_or_default(),
            extra: user.extra.unwrap_or_default(),
        }))
    }

    pub async fn review_access(&self, user: &User, right: &Right) -> Result<bool, ApiError> {
        let request = json!({"spec": {
            "user": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra,
            "resourceAttributes": right.attributes(),
        }});
        let review: SubjectAccessReview =
            self.execute_json(create(&collection_of::<SubjectAccessReview>(None), &request)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }

    /// Whether podherd itself has this right. Anyone may ask that.
    pub async fn review_own_access(&self, right: &Right) -> Result<bool, ApiError> {
        let review: SelfSubjectAccessReview = self.execute_json(own_access_review(right)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

pub(super) fn own_access_review(right: &Right) -> Built {
    let request = json!({"spec": {"resourceAttributes": right.attributes()}});
    create(&collection_of::<SelfSubjectAccessReview>(None), &request)
}
