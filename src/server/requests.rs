//! Checking requests, and turning them into filters and queries.

use std::{collections::BTreeSet, time::Duration};

use super::Limits;
use crate::{
    error::{Error, Result},
    feed::{Filter, Query},
    model::{Selector, Text, check_dns_label, check_dns_subdomain},
    runner::View,
    work::Kind,
};

const MAX_REASON_BYTES: usize = 1024;

/// The filters that `WatchTaskStates` and `ListTasks` share.
pub struct FilterFields<'a> {
    pub namespaces: &'a [String],
    pub label_selector: &'a str,
    pub profiles: &'a [String],
    pub keys: &'a [String],
}

pub fn filter(fields: &FilterFields<'_>, view: &View, limits: &Limits) -> Result<Filter> {
    let namespaces = set("namespaces", fields.namespaces, limits)?;
    for namespace in &namespaces {
        check_namespace("namespaces", namespace, view)?;
    }
    let profiles = set("profiles", fields.profiles, limits)?;
    for profile in &profiles {
        check_profile("profiles", profile, view)?;
    }
    let keys = set("keys", fields.keys, limits)?;
    let selector = selector("label_selector", fields.label_selector, limits)?.into();
    Ok(Filter { namespaces, profiles, keys, selector, ..Filter::default() })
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

pub fn query(kind: Kind, query: Query, view: &View) -> Result<Query> {
    if query.uid.is_empty() && query.key.is_empty() && query.name.is_empty() {
        return Err(match kind {
            Kind::Task => Error::invalid("uid", "name the task by uid, key or pod_name"),
            Kind::Job => Error::invalid("name", "name the Job by name or uid"),
        });
    }
    if !query.name.is_empty() {
        let field = if kind == Kind::Job { "name" } else { "pod_name" };
        check_dns_subdomain(&query.name).map_err(|problem| Error::invalid(field, problem))?;
    }
    if !query.namespace.is_empty() {
        check_namespace("namespace", &query.namespace, view)?;
    }
    if !query.profile.is_empty() {
        check_profile("profile", &query.profile, view)?;
    }
    Ok(query)
}

/// Refuses a name that could mean another team's pod or Job. A key is the scheduler's own.
pub fn query_to_kill(kind: Kind, target: Query, view: &View) -> Result<Query> {
    let target = query(kind, target, view)?;
    if target.namespace.is_empty() && target.uid.is_empty() && target.key.is_empty() {
        return Err(Error::invalid(
            "namespace",
            "a kill by name needs it, since other namespaces can have that name too",
        ));
    }
    Ok(target)
}

pub fn kill_reason(reason: String) -> Result<String> {
    if reason.len() > MAX_REASON_BYTES {
        return Err(Error::invalid("reason", format!("it is longer than {MAX_REASON_BYTES} bytes")));
    }
    Ok(reason)
}

pub fn check_namespace(field: &'static str, namespace: &str, view: &View) -> Result<()> {
    check_dns_label(namespace).map_err(|problem| Error::invalid(field, problem))?;
    view.require_namespace(namespace)
}

pub fn check_profile(field: &'static str, name: &str, view: &View) -> Result<()> {
    if view.rules().profile_named(name).is_some() {
        return Ok(());
    }
    let known: Vec<&str> = view.rules().profiles.iter().map(|profile| &*profile.name).collect();
    Err(Error::invalid(field, format!("there is no profile {name:?}; there are {}", known.join(", "))))
}

/// Reads a request's duration field.
pub fn from_duration(field: &'static str, duration: Option<prost_types::Duration>) -> Result<Option<Duration>> {
    // Protobuf's own range, which also keeps every sum with the present from overflowing.
    const MAX_SECONDS: u64 = 315_576_000_000;
    let Some(duration) = duration else { return Ok(None) };
    match (u64::try_from(duration.seconds), u32::try_from(duration.nanos)) {
        (Ok(seconds @ ..=MAX_SECONDS), Ok(nanos @ ..1_000_000_000)) => Ok(Some(Duration::new(seconds, nanos))),
        _ => Err(Error::invalid(field, "a duration must be between zero and 10,000 years")),
    }
}
