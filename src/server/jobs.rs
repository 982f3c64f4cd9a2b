//! `GetJob` and `KillJob`.

use super::{Cluster, Limits, requests};
use crate::{
    api::*,
    error::{Error, Result},
    feed::{Filter, Query},
    model::check_dns_subdomain,
    runner::View,
    work::Kind,
};

pub async fn get(cluster: &Cluster, request: GetJobRequest) -> Result<GetJobResponse> {
    let GetJobRequest { namespace, name, uid, .. } = request;
    let query = requests::query(Kind::Job, Query { namespace, name, uid, ..Query::default() }, &cluster.view)?;
    let job = cluster.lookup.newest(Kind::Job, &query).await?;
    Ok(GetJobResponse { job: Some(job.job()), gaps: cluster.lookup.gaps_after(&job, &query) })
}

pub async fn kill(cluster: &Cluster, request: KillJobRequest) -> Result<KillJobResponse> {
    let KillJobRequest { namespace, name, uid, reason, .. } = request;
    let query = requests::query_to_kill(Kind::Job, Query { namespace, name, uid, ..Query::default() }, &cluster.view)?;
    let job = cluster.killer.kill(Kind::Job, &query, None, requests::kill_reason(reason)?).await?;
    Ok(KillJobResponse { job: Some(job.job()) })
}

/// The filters that `WatchJobStates` and `ListJobs` share.
pub fn filter(namespaces: &[String], selector: &str, names: &[String], view: &View, limits: &Limits) -> Result<Filter> {
    let fields = requests::FilterFields { namespaces, label_selector: selector, profiles: &[], keys: &[] };
    let names = requests::set("names", names, limits)?;
    for name in &names {
        check_dns_subdomain(name).map_err(|problem| Error::invalid("names", problem))?;
    }
    Ok(Filter { keys: names, ..requests::filter(&fields, view, limits)? })
}
