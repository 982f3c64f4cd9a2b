//! `podherd doctor`.

mod checks;

use serde_json::json;
use tonic::Code;

use self::checks::{Check, Outcome};
use super::{
    ExitWith,
    connection::Connection,
    output::{self, Output, printable},
    redact,
};
use crate::api::{DiagnoseRequest, DiagnoseResponse, GetServerInfoRequest};

#[derive(clap::Args)]
#[command(after_help = "Exit status:
  0  no check failed, though some may warn
  1  a check failed, or with --strict one warned
  2  the command line is wrong")]
pub struct Args {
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
    connection: Connection,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut checks = Vec::new();
    let diagnosis = examine(&args, &mut checks).await.unwrap_or_else(|(name, error)| {
        checks.push(Check::new(name, Outcome::Fail, redact::passwords(&super::describe(&error))));
        None
    });
    let is_bad = |check: &Check| check.status == Outcome::Fail || args.strict && check.status == Outcome::Warn;
    let is_ok = !checks.iter().any(is_bad);
    let printed = if args.output.is_json() {
        let diagnosis = diagnosis.as_ref().map(output::to_json).transpose()?;
        output::print_json(&json!({"ok": is_ok, "checks": checks, "diagnosis": diagnosis}))
    } else {
        output::print(&checks.iter().map(lines).collect::<String>())
    };
    // A closed pipe would count as a success.
    if is_ok { printed } else { Err(ExitWith(1).into()) }
}

/// Adds each check as it is made. An error names the check that the rest depend on.
async fn examine(
    args: &Args,
    checks: &mut Vec<Check>,
) -> Result<Option<DiagnoseResponse>, (&'static str, anyhow::Error)> {
    let connection = &args.connection;
    let namespace = connection.namespace(args.namespace.clone(), args.all_namespaces);
    let namespace = namespace.map_err(|error| ("connection", error))?.unwrap_or_default();
    let (mut client, description) = connection.open_and_describe().await.map_err(|error| ("connection", error))?;
    checks.push(Check::new("connection", Outcome::Ok, description));

    let cluster = connection.cluster.clone();
    let info = client.get_server_info(GetServerInfoRequest { cluster: cluster.clone() }).await;
    let name = |status: &tonic::Status| if status.code() == Code::Unauthenticated { "identity" } else { "server" };
    checks.push(checks::server(&info.map_err(|status| (name(&status), status.into()))?.into_inner()));

    match client.diagnose(DiagnoseRequest { cluster, namespace }).await {
        Ok(diagnosis) => {
            checks.extend(checks::of_diagnosis(diagnosis.get_ref()));
            Ok(Some(diagnosis.into_inner()))
        }
        Err(status) if status.code() == Code::Unimplemented => {
            let message = "this podherd is too old to check its permissions, its store and sidecars; upgrade it";
            checks.push(Check::new("diagnosis", Outcome::Warn, message));
            Ok(None)
        }
        Err(status) => Err(("diagnosis", status.into())),
    }
}

fn lines(check: &Check) -> String {
    let status = match check.status {
        Outcome::Ok => "ok",
        Outcome::Skip => "skip",
        Outcome::Warn => "WARN",
        Outcome::Fail => "FAIL",
    };
    let details: String = check.details.iter().map(|detail| format!("{:8}{}\n", "", printable(detail))).collect();
    format!("{status:<6}{}: {}\n{details}", check.name, printable(&check.message))
}
