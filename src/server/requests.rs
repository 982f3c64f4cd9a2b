//! Checking requests, and turning them into filters and queries.

use std::collections::BTreeSet;

use super::Limits;
use crate::{
    error::{Error, Result},
    feed::{Filter, Query},
    herd::Herd,
    model::{Selector, Text, check_dns_label, check_dns_subdomain},
};

/// The filters that `WatchTaskStates` and `ListTasks` share.
pub struct FilterFields<'a> {
    pub namespaces: &'a [String],
    pub label_selector: &'a str,
    pub profiles: &'a [String],
    pub keys: &'a [String],
}

pub fn filter(fields: &FilterFields<'_>, herd: &Herd, limits: &Limits) -> Result<Filter> {
    let namespaces = set("namespaces", fields.namespaces, limits)?;
    for namespace in &namespaces {
        check_namespace("namespaces", namespace, herd)?;
    }
    let profiles = set("profiles", fields.profiles, limits)?;
    for profile in &profiles {
        check_profile("profiles", profile, herd)?;
    }
    let keys = set("keys", fields.keys, limits)?;
    Ok(Filter { namespaces, profiles, keys, selector: selector("label_selector", fields.label_selector, limits)? })
}

pub fn selector(field: &'static str, text: &str, limits: &Limits) -> Result<Selector> {
    if text.len() > limits.selector_bytes.get() {
        return Err(Error::invalid(
            field,
            format!("it is longer than {} bytes (limits.selector_bytes)", limits.selector_bytes),
        ));
    }
    text.parse().map_err(|problem| Error::invalid(field, problem))
}

pub fn set(field: &'static str, items: &[String], limits: &Limits) -> Result<BTreeSet<Text>> {
    if items.len() > limits.list_items.get() {
        return Err(Error::invalid(field, format!("it has more than {} items (limits.list_items)", limits.list_items)));
    }
    if items.iter().any(String::is_empty) {
        return Err(Error::invalid(field, "an item is empty"));
    }
    Ok(items.iter().map(Text::new).collect())
}

pub fn checked_query(query: Query, herd: &Herd) -> Result<Query> {
    if query.uid.is_empty() && query.key.is_empty() && query.pod_name.is_empty() {
        return Err(Error::invalid("uid", "name the task by uid, key or pod_name"));
    }
    if !query.pod_name.is_empty() {
        check_dns_subdomain(&query.pod_name).map_err(|problem| Error::invalid("pod_name", problem))?;
    }
    if !query.namespace.is_empty() {
        check_namespace("namespace", &query.namespace, herd)?;
    }
    if !query.profile.is_empty() {
        check_profile("profile", &query.profile, herd)?;
    }
    Ok(query)
}

fn check_namespace(field: &'static str, namespace: &str, herd: &Herd) -> Result<()> {
    check_dns_label(namespace).map_err(|problem| Error::invalid(field, problem))?;
    herd.require_namespace(namespace)
}

fn check_profile(field: &'static str, name: &str, herd: &Herd) -> Result<()> {
    if herd.rules.profile_named(name).is_some() {
        return Ok(());
    }
    let known: Vec<&str> = herd.rules.profiles.iter().map(|profile| &*profile.name).collect();
    Err(Error::invalid(field, format!("there is no profile {name:?}; there are {}", known.join(", "))))
}
