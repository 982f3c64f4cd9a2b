//! `podherd explain`.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};

use super::{
    output::{Output, printable},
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
    // A Job that can't create a pod has none, and is explained only in text.
    let has_job = items.iter().any(|item| matches!(item.object, InputObject::Job(_))) && !args.output.is_json();
    ensure!(
        has_job || items.iter().any(|item| matches!(item.object, InputObject::Pod(_))),
        "the input has no pod that can be read; try: kubectl get pod NAME -o yaml | podherd explain -"
    );

    let explanation = explain::explain(rules, items);
    for (index, explained) in explanation.tasks.iter().enumerate() {
        if let Some(task) = &explained.task {
            let gap = if index == 0 { "" } else { "\n" };
            args.output.print(task, || format!("{gap}{}", views::task_details(task, &explained.events)))?;
        }
    }
    // Scripts read each line of JSON as a task.
    for job in explanation.jobs.iter().filter(|_| !args.output.is_json()) {
        args.output.print(job, || format!("\n{}", views::job_details(job, &[])))?;
    }
    for pod in &explanation.other_pods {
        let name = format!("{}/{}", pod.meta.namespace, pod.meta.name);
        eprintln!("{} is not a task: its restartPolicy is Always, and no profile matches it", printable(&name));
    }
    if !explanation.other_events.is_empty() {
        let names =
            explanation.other_events.iter().map(|event| format!("{}/{}", event.meta.namespace, event.meta.name));
        let names = Vec::from_iter(names).join(", ");
        eprintln!(
            "skipped these Events, which are about no pod of the input and of their own namespace: {}",
            printable(&names)
        );
    }
    Ok(())
}
