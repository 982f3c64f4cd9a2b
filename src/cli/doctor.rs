//! `podherd doctor`: asks the server what it finds, and judges that.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use tonic::Code;

use super::{
    ExitWith,
    connection::ConnectionArgs,
    describe,
    output::{self, Output, printable, time},
    views::{failing_node_line, gap_line},
};
use crate::{api::*, model::counted};

#[derive(clap::Args)]
#[command(after_help = "Exit status:
  0  no check failed, though some may warn
  1  a check failed, or with --strict one warned
  2  the command line is wrong")]
pub struct DoctorArgs {
    /// Check your rights and the pods only in this namespace [default: the context's, or else all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// All namespaces, whatever the context's is
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Also exit 1 at a warning
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(args: DoctorArgs) -> anyhow::Result<()> {
    let mut checks = Vec::new();
    let diagnosis = examine(&args, &mut checks).await;
    if let Err((name, error)) = &diagnosis {
        checks.push(Check::new(name, Grade::Fail, describe(error)));
    }
    let is_bad = |check: &Check| check.status == Grade::Fail || args.strict && check.status == Grade::Warn;
    let is_ok = !checks.iter().any(is_bad);
    let printed = if args.output.is_json() {
        let diagnosis = diagnosis.as_ref().ok();
        output::print_json(&json!({"ok": is_ok, "checks": checks, "diagnosis": diagnosis}))
    } else {
        output::print(&checks.iter().map(lines).collect::<String>())
    };
    // A failed check has to win over an error in printing, since a closed pipe exits 0.
    if is_ok { printed } else { Err(ExitWith(1).into()) }
}

/// Adds each check as it is made. An error names the check that the rest depend on.
async fn examine(
    args: &DoctorArgs,
    checks: &mut Vec<Check>,
) -> Result<DiagnoseResponse, (&'static str, anyhow::Error)> {
    let connection = &args.connection;
    let namespace = connection.namespace(args.namespace.clone(), args.all_namespaces);
    let namespace = namespace.map_err(|error| ("connection", error))?.unwrap_or_default();
    let (mut client, description) = connection.open_and_describe().await.map_err(|error| ("connection", error))?;
    checks.push(Check::new("connection", Grade::Ok, description));

    let cluster = connection.cluster.clone();
    let info = client.get_server_info(GetServerInfoRequest { cluster: cluster.clone() }).await;
    let name = |status: &tonic::Status| if status.code() == Code::Unauthenticated { "identity" } else { "server" };
    let info = info.map_err(|status| (name(&status), status.into()))?.into_inner();
    checks.push(server(&info));
    checks.extend(info.clusters.first().filter(|cluster| cluster.synced).map(|it| gaps(&it.gaps, Timestamp::now())));

    let diagnosis = client.diagnose(DiagnoseRequest { cluster, namespace }).await;
    let found = diagnosis.map_err(|status| ("diagnosis", status.into()))?.into_inner();
    checks.extend([
        caller(&found),
        podherd(&found),
        store(&found),
        nodes(&found),
        sidecars(&found.sidecars.clone().unwrap_or_default()),
    ]);
    checks.extend(found.webhooks.iter().map(webhook));
    Ok(found)
}

fn lines(check: &Check) -> String {
    let status = match check.status {
        Grade::Ok => "ok",
        Grade::Skip => "skip",
        Grade::Warn => "WARN",
        Grade::Fail => "FAIL",
    };
    let details: String = check.details.iter().map(|detail| format!("{:8}{}\n", "", printable(detail))).collect();
    format!("{status:<6}{}: {}\n{details}", check.name, printable(&check.message))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grade {
    Ok,
    Skip,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Grade,
    message: String,
    details: Vec<String>,
}

impl Check {
    fn new(name: &'static str, status: Grade, message: impl Into<String>) -> Self {
        Self { name, status, message: message.into(), details: Vec::new() }
    }

    fn with(self, details: Vec<String>) -> Self {
        Self { details, ..self }
    }
}

/// Judges the cluster that was asked about, which is the first.
fn server(info: &GetServerInfoResponse) -> Check {
    let cluster = info.clusters.first().cloned().unwrap_or_default();
    let podherd = format!("podherd {}{}", info.version, if info.read_only { ", read-only," } else { "" });
    let failed = |what: String| Check::new("server", Grade::Fail, format!("{podherd} {what}"));
    match (cluster.synced, cluster.live) {
        (false, _) => failed("has not synced with the cluster".into()).with(cluster.problems),
        (true, false) => failed(format!("is out of date since {}", time(cluster.stale_since))).with(cluster.problems),
        (true, true) => {
            let namespaces =
                if cluster.namespaces.is_empty() { "all namespaces" } else { &cluster.namespaces.join(", ") };
            let message = format!("{podherd} watches {namespaces} on Kubernetes {}", cluster.kubernetes_version);
            Check::new("server", Grade::Ok, message)
        }
    }
}

/// Few callers need every call, so only one who can make none fails.
fn caller(found: &DiagnoseResponse) -> Check {
    let check = |status, message: String| Check::new("your permissions", status, message);
    let (caller, all) = (&found.caller, &found.caller_permissions);
    let lacking = lacking(all);
    if caller.is_empty() {
        return check(Grade::Skip, "authentication is off, so every caller may make every call".into());
    }
    let is_usable = |call: &str| all.iter().all(|it| it.allowed || it.needed_for != call);
    match (lacking.is_empty(), all.iter().any(|it| is_usable(&it.needed_for))) {
        (true, _) => check(Grade::Ok, format!("{caller} may make every call")),
        (false, true) => check(Grade::Warn, format!("{caller} may make only some calls")).with(lacking),
        (false, false) => {
            let message = format!("{caller} may make no call here; if your rights are in a namespace, name it with -n");
            check(Grade::Fail, message).with(lacking)
        }
    }
}

fn podherd(found: &DiagnoseResponse) -> Check {
    let all = &found.server_permissions;
    let (optional, required): (Vec<_>, Vec<_>) = all.iter().cloned().partition(|it| it.optional);
    let mut details = lacking(&required);
    let (status, message) = match (details.is_empty(), found.hidden_server_permissions) {
        (false, _) => (Grade::Fail, "podherd lacks some; grant them, or switch their feature off".into()),
        (true, 0) => (Grade::Ok, "podherd has all that its features need".into()),
        (true, _) if all.is_empty() => (Grade::Skip, "you may see none of them".into()),
        (true, _) => (Grade::Ok, "podherd has all that its features need, of those that you may see".to_owned()),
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

/// Every record begins somewhere, and old verdicts go. So only a gap in the last day warns.
fn gaps(gaps: &[Gap], now: Timestamp) -> Check {
    let a_day_ago = crate::model::time::before(now, Duration::from_secs(24 * 3600));
    let is_recent = |gap: &Gap| gap.cause != "BeforeStart" && gap.end.and_then(from_timestamp) > Some(a_day_ago);
    let (status, message) = if gaps.iter().any(is_recent) {
        (Grade::Warn, "podherd may lack endings of the last 24 hours")
    } else {
        (Grade::Ok, "podherd has missed nothing in the last 24 hours since its record began")
    };
    Check::new("gaps", status, message).with(gaps.iter().map(|gap| gap_line(gap, "tasks")).collect())
}

fn store(found: &DiagnoseResponse) -> Check {
    let (status, message) = match found.store() {
        _ if !found.store_problem.is_empty() => (Grade::Fail, &*found.store_problem),
        StoreKind::Memory => {
            (Grade::Warn, "there is none, so a restart forgets verdicts; start podherd without --no-store")
        }
        StoreKind::DataDirectory => (Grade::Ok, "this replica's data directory works"),
        StoreKind::Postgresql => (Grade::Ok, "PostgreSQL works"),
        StoreKind::Unspecified => (Grade::Ok, "it works"),
    };
    Check::new("store", status, message)
}

fn webhook(WebhookCheck { path, problem, skipped }: &WebhookCheck) -> Check {
    let (status, message) = match (problem.is_empty(), skipped) {
        (true, _) => (Grade::Ok, format!("the API server calls {path}")),
        (false, true) => (Grade::Warn, format!("{path} was not checked: {problem}")),
        (false, false) => (Grade::Fail, format!("the API server does not call {path}: {problem}")),
    };
    Check::new("protect", status, message)
}

fn nodes(found: &DiagnoseResponse) -> Check {
    let is_failing = |node: &&FailingNode| node.state() != FailingNodeState::Suspected;
    let (status, message) = match found.failing_nodes.iter().filter(is_failing).count() {
        _ if found.nodes_hidden => (Grade::Skip, "you may not list nodes".into()),
        0 => (Grade::Ok, "none is found to be failing".into()),
        count => {
            (Grade::Warn, format!("tasks fail on {count}; after a repair, `podherd resume NODE` clears its marks"))
        }
    };
    Check::new("nodes", status, message).with(found.failing_nodes.iter().map(failing_node_line).collect())
}

/// These are the pods' problems rather than podherd's, so they only warn.
fn sidecars(survey: &SidecarSurvey) -> Check {
    if !survey.skipped.is_empty() {
        return Check::new("sidecars", Grade::Skip, &survey.skipped);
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
    let checked = format!("checked {} with sidecars", counted(survey.pods, "running task"));
    let (status, message) = match (survey.pods, unstoppable) {
        (0, _) => (Grade::Ok, "no running task has any to stop".into()),
        (_, 0) => (Grade::Ok, format!("{checked}; podherd has a way to stop them all")),
        _ => (Grade::Warn, format!("{checked}; podherd could not stop them in {unstoppable}")),
    };
    Check::new("sidecars", status, message).with(details)
}
