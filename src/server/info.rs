//! `GetServerInfo`.

use crate::{
    api::{self, ClusterInfo, GetServerInfoResponse, ProfileInfo},
    config::Config,
    herd::Herd,
    task::Profile,
};

/// Describes the server with `herds`, each given with whether it is the default one.
pub fn describe(herds: &[(&Herd, bool)], config: &Config) -> GetServerInfoResponse {
    let profiles = herds.first().into_iter().flat_map(|(herd, _)| &herd.rules.profiles);
    GetServerInfoResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        clusters: herds.iter().map(|(herd, is_default)| describe_cluster(herd, *is_default)).collect(),
        profiles: profiles.map(describe_profile).collect(),
        limits: serde_json::to_value(&config.limits).and_then(serde_json::from_value).unwrap_or_default(),
        read_only: config.read_only,
    }
}

fn describe_cluster(herd: &Herd, is_default: bool) -> ClusterInfo {
    let health = herd.health().borrow().clone();
    ClusterInfo {
        name: herd.name().into(),
        is_default,
        namespaces: herd.options.namespaces.clone(),
        synced: health.is_synced(),
        live: health.is_live(),
        stale_since: health.stale_since().map(api::timestamp),
        problems: health.problems().collect(),
        kubernetes_version: health.kubernetes_version,
    }
}

fn describe_profile(profile: &Profile) -> ProfileInfo {
    ProfileInfo {
        name: profile.name.clone(),
        selectors: profile.selectors.iter().map(ToString::to_string).collect(),
        key_formats: profile.keys.iter().map(ToString::to_string).collect(),
        main_containers: profile.main_containers.iter().map(|name| name.0.clone()).collect(),
    }
}
