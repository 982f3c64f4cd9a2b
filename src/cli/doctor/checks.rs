//! Judging what the server found.

use serde::Serialize;

use crate::{api::*, cli::output::time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Skip,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Outcome,
    pub message: String,
    pub details: Vec<String>,
}

impl Check {
    pub fn new(name: &'static str, status: Outcome, message: impl Into<String>) -> Self {
        Self { name, status, message: message.into(), details: Vec::new() }
    }

    fn with(self, details: Vec<String>) -> Self {
        Self { details, ..self }
    }
}

/// Judges the cluster that was asked about, which is the first.
pub fn server(info: &GetServerInfoResponse) -> Check {
    let cluster = info.clusters.first().cloned().unwrap_or_default();
    let podherd = format!("podherd {}{}", info.version, if info.read_only { ", read-only," } else { "" });
    let failed = |what: String| Check::new("server", Outcome::Fail, format!("{podherd} {what}"));
    match (cluster.synced, cluster.live) {
        (false, _) => failed("has not synced with the cluster".into()).with(cluster.problems),
        (true, false) => failed(format!("is out of date since {}", time(cluster.stale_since))).with(cluster.problems),
        (true, true) => {
            let namespaces =
                if cluster.namespaces.is_empty() { "all namespaces" } else { &cluster.namespaces.join(", ") };
            let message = format!("{podherd} watches {namespaces} on Kubernetes {}", cluster.kubernetes_version);
            Check::new("server", Outcome::Ok, message)
        }
    }
}

pub fn of_diagnosis(found: &DiagnoseResponse) -> [Check; 4] {
    [caller(found), podherd(found), store(found), sidecars(&found.sidecars.clone().unwrap_or_default())]
}

/// Few callers need every call, so only one who can make none fails.
fn caller(found: &DiagnoseResponse) -> Check {
    let check = |status, message: String| Check::new("your permissions", status, message);
    let (caller, all) = (&found.caller, &found.caller_permissions);
    let lacking = lacking(all);
    if caller.is_empty() {
        return check(Outcome::Skip, "authentication is off, so every caller may make every call".into());
    }
    let is_usable = |call: &str| all.iter().all(|it| it.allowed || it.needed_for != call);
    match (lacking.is_empty(), all.iter().any(|it| is_usable(&it.needed_for))) {
        (true, _) => check(Outcome::Ok, format!("{caller} may make every call")),
        (false, true) => check(Outcome::Warn, format!("{caller} may make only some calls")).with(lacking),
        (false, false) => {
            let message = format!("{caller} may make no call here; if your rights are in a namespace, name it with -n");
            check(Outcome::Fail, message).with(lacking)
        }
    }
}

fn podherd(found: &DiagnoseResponse) -> Check {
    let all = &found.server_permissions;
    let (optional, required): (Vec<_>, Vec<_>) = all.iter().cloned().partition(|it| it.optional);
    let mut details = lacking(&required);
    let (status, message) = match (details.is_empty(), found.hidden_server_permissions) {
        (false, _) => (Outcome::Fail, "podherd lacks some; grant them, or switch their feature off".into()),
        (true, 0) => (Outcome::Ok, "podherd has all that its features need".into()),
        (true, _) if all.is_empty() => (Outcome::Skip, "you may see none of them".into()),
        (true, _) => (Outcome::Ok, "podherd has all that its features need, of those that you may see".to_owned()),
    };
    details.extend(lacking(&optional).iter().map(|line| format!("optional: {line}")));
    if found.hidden_server_permissions > 0 {
        let count = found.hidden_server_permissions;
        details
            .push(format!("{count} were not checked, since you lack them too and may not create subjectaccessreviews"));
    }
    Check::new("podherd's permissions", status, message).with(details)
}

/// A line for each permission that is not held, with all that needs it.
fn lacking(checks: &[PermissionCheck]) -> Vec<String> {
    let mut lacking: Vec<(&str, Vec<&str>)> = Vec::new();
    for check in checks.iter().filter(|check| !check.allowed) {
        match lacking.iter_mut().find(|(permission, _)| *permission == check.permission) {
            Some((_, purposes)) => purposes.push(&check.needed_for),
            None => lacking.push((&check.permission, vec![&check.needed_for])),
        }
    }
    lacking.iter().map(|(permission, purposes)| format!("may not {permission}, for {}", purposes.join(", "))).collect()
}

fn store(found: &DiagnoseResponse) -> Check {
    let (status, message) = match found.store() {
        _ if !found.store_problem.is_empty() => (Outcome::Fail, &*found.store_problem),
        StoreKind::Memory => {
            (Outcome::Warn, "there is none, so a restart forgets verdicts; give podherd --data-dir or --store")
        }
        StoreKind::DataDirectory => (Outcome::Ok, "this replica's data directory works"),
        StoreKind::Postgresql => (Outcome::Ok, "PostgreSQL works"),
        StoreKind::Unspecified => (Outcome::Ok, "it works"),
    };
    Check::new("store", status, message)
}

/// These are the pods' problems rather than podherd's, so they only warn.
fn sidecars(survey: &SidecarSurvey) -> Check {
    if !survey.skipped.is_empty() {
        return Check::new("sidecars", Outcome::Skip, &survey.skipped);
    }
    let line = |pod: &UnstoppablePod| {
        let held = if pod.work_done { " (its work is done)" } else { "" };
        format!("{}/{}{held}: {}", pod.namespace, pod.pod_name, pod.message)
    };
    let mut details = Vec::from_iter(survey.unstoppable.iter().map(line));
    let unstoppable = i64::from(survey.omitted) + details.len() as i64;
    details.extend((survey.omitted > 0).then(|| format!("and {} more", survey.omitted)));
    if survey.partly_checked > 0 {
        details.push(format!("{} were judged without their args and env; -n narrows the check", survey.partly_checked));
    }
    let checked =
        format!("checked {} running task{} with sidecars", survey.pods, if survey.pods == 1 { "" } else { "s" });
    let (status, message) = match (survey.pods, unstoppable) {
        (0, _) => (Outcome::Ok, "no running task has any to stop".into()),
        (_, 0) => (Outcome::Ok, format!("{checked}; podherd has a way to stop them all")),
        _ => (Outcome::Warn, format!("{checked}; podherd could not stop them in {unstoppable}")),
    };
    Check::new("sidecars", status, message).with(details)
}
