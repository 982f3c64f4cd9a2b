//! `podherd explain`.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};

use super::{
    output::{self, Output, printable},
    views,
};
use crate::{
    app::config::{self, Config},
    explain::{self, InputObject},
    input,
};

const MAX_FILE_MIB: u64 = 256;

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// Pods, lists or recorded watches, with their Events and Jobs, as JSON or YAML; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print the Jobs in place of the tasks
    #[arg(long)]
    jobs: bool,
    /// A server's configuration, for its profiles and sidecars
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &ExplainArgs) -> anyhow::Result<()> {
    let rules = Arc::new(Config::load(args.config.as_deref())?.rules()?);
    let decoder = config::decoder(&rules);
    let mut items = Vec::new();
    for path in &args.files {
        let name = if path.as_os_str() == "-" { "standard input".into() } else { path.display().to_string() };
        let text = input::read_text(path, MAX_FILE_MIB).with_context(|| name.clone())?;
        for item in explain::parse(&text, &decoder).with_context(|| name.clone())? {
            match &item.object {
                InputObject::Skipped(note) => eprintln!("{}", printable(&format!("skipped in {name}, {note}"))),
                _ => items.push(item),
            }
        }
    }
    // Text has both kinds. Scripts read each line of JSON as the same kind.
    let prints_jobs = args.jobs || !args.output.is_json();
    let has_job = items.iter().any(|item| matches!(item.object, InputObject::Job(_)));
    let has_pod = items.iter().any(|item| matches!(item.object, InputObject::Pod(_)));
    ensure!(
        has_job || !args.jobs,
        "the input has no Job; try: kubectl get job,pod,events -o yaml | podherd explain --jobs -"
    );
    ensure!(
        has_job || has_pod,
        "the input has no pod that can be read; try: kubectl get pod NAME -o yaml | podherd explain -"
    );
    ensure!(has_pod || prints_jobs, "the input has no pod that can be read; for its Jobs, add --jobs");

    let explanation = explain::explain(rules, items);
    let tasks = explanation.tasks.iter().filter(|_| !args.jobs).filter_map(|explained| {
        let task = explained.task.as_ref()?;
        Some(args.output.render(task, || views::task_details(task, &explained.events)))
    });
    let jobs = explanation.jobs.iter().filter(|_| prints_jobs);
    let jobs = jobs.map(|job| args.output.render(job, || views::job_details(job, &[])));
    let gap = if args.output.is_json() { "" } else { "\n" };
    let gaps = std::iter::once("").chain(std::iter::repeat(gap));
    output::print_all(gaps.zip(tasks.chain(jobs)).map(|(gap, text)| Ok(format!("{gap}{}", text?))))?;
    for pod in &explanation.other_pods {
        let name = format!("{}/{}", pod.meta.namespace, pod.meta.name);
        eprintln!("{} is not a task: its restartPolicy is Always, and no profile matches it", printable(&name));
    }
    if !explanation.other_events.is_empty() {
        let names =
            explanation.other_events.iter().map(|event| format!("{}/{}", event.meta.namespace, event.meta.name));
        let names = Vec::from_iter(names).join(", ");
        eprintln!(
            "skipped these Events, which are about no pod or Job of the input and of their own namespace: {}",
            printable(&names)
        );
    }
    Ok(())
}
