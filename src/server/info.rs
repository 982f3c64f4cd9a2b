//! `GetServerInfo`.

use super::ServerOptions;
use crate::{
    api::{self, ClusterInfo, GetServerInfoResponse, ProfileInfo},
    runner::View,
    task::Profile,
    work::Kind,
};

/// Describes the server with `views`, each given with whether it is the default one.
pub fn describe(views: &[(&View, bool)], config: &ServerOptions) -> GetServerInfoResponse {
    let profiles = views.first().into_iter().flat_map(|(view, _)| &view.rules().profiles);
    GetServerInfoResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        clusters: views.iter().map(|(view, is_default)| describe_cluster(view, *is_default)).collect(),
        profiles: profiles.map(describe_profile).collect(),
        limits: serde_json::to_value(&config.limits).and_then(serde_json::from_value).unwrap_or_default(),
        read_only: config.read_only,
    }
}

fn describe_cluster(view: &View, is_default: bool) -> ClusterInfo {
    let health = view.health().borrow().clone();
    ClusterInfo {
        name: view.name().into(),
        is_default,
        namespaces: view.namespaces().into(),
        synced: health.is_synced(),
        live: health.out_of_date_since().is_none(),
        stale_since: health.out_of_date_since().map(api::timestamp),
        problems: health.problems().collect(),
        gaps: view.gaps(Kind::Task, &Default::default(), Some(i64::MIN..i64::MAX)).iter().map(Into::into).collect(),
        kubernetes_version: view.kubernetes_version().into(),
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
