//! What the configuration switches on, for `Diagnose` to check.

use super::Config;
use crate::{
    cluster::Api,
    runner::View,
    server::{Doctor, Setup},
};

pub(super) fn doctor(config: &Config, view: &View, api: Api) -> Doctor {
    let setup = Setup {
        namespaces: view.namespaces().into(),
        lease_namespace: config.leases.namespace.as_ref().map_or(api.default_namespace(), |it| &it.0).into(),
        auth: config.auth.enabled,
        read_only: config.read_only,
        features: config.features,
        cleanup: view.rules().deletes_pods(),
        auto_sidecars: config.sidecars.is_auto(),
    };
    Doctor { api, setup }
}
