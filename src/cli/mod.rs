//! The command line.

mod connection;
mod drain;
mod explain;
mod info;
mod output;
mod serve;
mod sidecar;
mod task_view;
mod tasks;

use std::process::ExitCode;

use clap::{
    Parser,
    error::{ContextKind, ContextValue},
};
use tokio::runtime::{self, Runtime};

/// Pod-lifecycle handling for batch schedulers on Kubernetes, behind gRPC.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the server
    Serve(Box<serve::Args>),
    /// Say what happened to the pods in files, with no cluster or server
    Explain(explain::Args),
    /// Follow task states
    Watch(tasks::WatchArgs),
    /// Show one task and its Events, or list tasks
    Get(tasks::GetArgs),
    /// Cancel a task
    Kill(tasks::KillArgs),
    /// Stop the sidecars that keep a finished pod alive
    ShutdownSidecar(sidecar::Args),
    /// Cordon a node and empty it, or join its drain
    Drain(drain::DrainArgs),
    /// List drains, and what holds each
    Drains(drain::DrainsArgs),
    /// Lift podherd's cordons, and wait for the nodes to be healthy
    Resume(drain::ResumeArgs),
    /// Describe a server
    Info(info::Args),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => serve::run(*args).await,
            Self::Explain(args) => explain::run(&args),
            Self::Watch(args) => tasks::watch(args).await,
            Self::Get(args) => tasks::get(args).await,
            Self::Kill(args) => tasks::kill(args).await,
            Self::ShutdownSidecar(args) => sidecar::run(args).await,
            Self::Drain(args) => drain::drain(args).await,
            Self::Drains(args) => drain::drains(args).await,
            Self::Resume(args) => drain::resume(args).await,
            Self::Info(args) => info::run(args).await,
        }
    }
}

pub fn main() -> ExitCode {
    let command = Command::try_parse().unwrap_or_else(|error| hide_database_url(error).exit());
    let runtime = match command {
        // An update passes through four tasks, and waking another thread for each costs more than their work.
        Command::Serve(_) => runtime::Builder::new_current_thread().enable_all().build(),
        // A client's connection has to stay served while its output blocks.
        _ => Runtime::new(),
    };
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(command.run());
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has what it wanted, as with `| head`.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) if error.is::<Reported>() => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("{}", failure_line(&error));
            ExitCode::FAILURE
        }
    }
}

/// Keeps a usage error from quoting a misplaced database URL, which can hold a password.
fn hide_database_url(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        let quoted = error.get(kind).map(ToString::to_string).unwrap_or_default();
        if quoted.contains("postgres://") || quoted.contains("postgresql://") {
            error.insert(kind, ContextValue::String("<a database URL>".into()));
        }
    }
    error
}

/// A failure whose line the command has written itself.
#[derive(Debug, thiserror::Error)]
#[error("the command failed")]
struct Reported;

fn failure_line(error: &anyhow::Error) -> String {
    format!("podherd: {}", output::printable(&describe(error)))
}

fn describe(error: &anyhow::Error) -> String {
    match error.downcast_ref::<tonic::Status>() {
        Some(status) => format!("{} ({:?})", status.message(), status.code()),
        None => format!("{error:#}"),
    }
}
