//! `podherd info`.

use super::{
    connection::ConnectionArgs,
    output::{Output, printable, table, time},
};
use crate::api::{ClusterInfo, GetServerInfoRequest, GetServerInfoResponse};

#[derive(clap::Args)]
pub struct InfoArgs {
    /// Also list the server's limits, which JSON always has
    #[arg(long)]
    limits: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: InfoArgs) -> anyhow::Result<()> {
    let request = GetServerInfoRequest { cluster: args.connection.cluster.clone() };
    let info = args.connection.open().await?.get_server_info(request).await?.into_inner();
    args.output.print(&info, || {
        if args.limits { format!("{}\n{}", describe(&info), limits_table(&info)) } else { describe(&info) }
    })
}

fn describe(info: &GetServerInfoResponse) -> String {
    let header = ["CLUSTER", "KUBERNETES", "NAMESPACES", "WATCH"].map(String::from);
    let clusters = table("", [header].into_iter().chain(info.clusters.iter().map(cluster_row)));
    let problems = info
        .clusters
        .iter()
        .flat_map(|cluster| cluster.problems.iter().map(|problem| format!("{}: {problem}", cluster.name)));
    let profiles = info.profiles.iter().map(|profile| [profile.name.clone(), profile.selectors.join(" or ")]);
    format!(
        "podherd {}{}\n\n{clusters}{}\n{}",
        printable(&info.version),
        if info.read_only { ", read-only" } else { "" },
        table("  ", problems.map(|problem| [problem])),
        table("", [["PROFILE", "SELECTOR"].map(String::from)].into_iter().chain(profiles)),
    )
}

fn limits_table(info: &GetServerInfoResponse) -> String {
    let limits = info.limits.iter().map(|(name, value)| [name.clone(), value.to_string()]);
    table("", [["LIMIT", "VALUE"].map(String::from)].into_iter().chain(limits))
}

fn cluster_row(cluster: &ClusterInfo) -> [String; 4] {
    let name = format!("{}{}", cluster.name, if cluster.is_default { " (default)" } else { "" });
    let namespaces = if cluster.namespaces.is_empty() { "all".into() } else { cluster.namespaces.join(",") };
    let watch = match (cluster.synced, cluster.live) {
        (false, _) => "not synced".into(),
        (true, false) => format!("stale since {}", time(cluster.stale_since)),
        (true, true) => "live".into(),
    };
    [name, cluster.kubernetes_version.clone(), namespaces, watch]
}
