//! The command line.

mod completion;
mod connection;
mod doctor;
mod drain;
mod explain;
mod filters;
mod get;
mod info;
mod job_view;
mod kill;
mod logs;
mod outliers;
mod output;
mod plugin;
mod redact;
mod report;
mod serve;
mod sidecar;
mod target;
mod task_view;
mod wait;
mod watch;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tokio::runtime::{self, Runtime};
use tonic_types::StatusExt;

/// Pod-lifecycle handling for batch schedulers on Kubernetes, behind gRPC.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the server
    Serve(Box<serve::Args>),
    /// Say what happened to the pods in files, with no cluster or server
    Explain(explain::Args),
    /// Follow task states
    Watch(watch::Args),
    /// Show one task or Job, or list them
    Get(Box<get::Args>),
    /// Wait for the verdict of a task or a Job, and exit 0 only on success
    Wait(wait::Args),
    /// Print a task's log, also after its pod is gone
    Logs(logs::Args),
    /// Count failures, by reason, node, label and more
    Report(Box<report::Args>),
    /// Cancel a task or a Job
    Kill(kill::Args),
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
    /// Check the connection, permissions, the store and running tasks' sidecars
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completion(completion::Args),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => serve::run(*args).await,
            Self::Explain(args) => explain::run(&args),
            Self::Watch(args) => watch::run(args).await,
            Self::Get(args) => get::run(*args).await,
            Self::Wait(args) => wait::run(args).await,
            Self::Logs(args) => logs::run(args).await,
            Self::Report(args) => report::run(*args).await,
            Self::Kill(args) => kill::run(args).await,
            Self::ShutdownSidecar(args) => sidecar::run(args).await,
            Self::Drain(args) => drain::drain(args).await,
            Self::Drains(args) => drain::drains(args).await,
            Self::Resume(args) => drain::resume(args).await,
            Self::Info(args) => info::run(args).await,
            Self::Doctor(args) => doctor::run(args).await,
            Self::Completion(args) => completion::run(&args, Self::command()),
        }
    }

    fn from_arguments() -> Result<Self, clap::Error> {
        let mut command = if plugin::is_plugin() { plugin::rename(Self::command()) } else { Self::command() };
        let mut matches = command.try_get_matches_from_mut(std::env::args_os())?;
        Self::from_arg_matches_mut(&mut matches).map_err(|error| error.format(&mut command))
    }
}

pub fn main() -> ExitCode {
    let command = Command::from_arguments().unwrap_or_else(|error| redact::in_usage_error(error).exit());
    let runtime = match command {
        Command::Serve(_) => {
            // One caller can keep one thread busy, so there are at least two. Each takes memory of its own.
            let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
            runtime::Builder::new_multi_thread()
                .worker_threads(threads)
                .thread_name("serving")
                .thread_stack_size(crate::lifecycle::STACK_BYTES)
                .enable_all()
                .build()
        }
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
        Err(error) => {
            if let Some(ExitWith(status)) = error.downcast_ref() {
                return ExitCode::from(*status);
            }
            eprintln!("{}", failure_line(&error));
            ExitCode::FAILURE
        }
    }
}

/// A failure whose line the command has written itself, and its exit status.
#[derive(Debug, thiserror::Error)]
#[error("the command failed")]
struct ExitWith(u8);

fn failure_line(error: &anyhow::Error) -> String {
    format!("podherd: {}", output::printable(&redact::passwords(&describe(error))))
}

fn describe(error: &anyhow::Error) -> String {
    match error.downcast_ref::<tonic::Status>() {
        Some(status) if status.code() == tonic::Code::Unimplemented && status.message().is_empty() => {
            "the server lacks this call; is it an older podherd, or no podherd at all? (Unimplemented)".into()
        }
        Some(status) if status.code() == tonic::Code::Unauthenticated => {
            format!(
                "{} (Unauthenticated); a token from --token-file or PODHERD_TOKEN_FILE wins over a context's",
                status.message()
            )
        }
        Some(status) => format!("{} ({:?})", status.message(), status.code()),
        None => format!("{error:#}"),
    }
}

/// The stable reason of the server's error.
fn error_reason(status: &tonic::Status) -> String {
    status.get_details_error_info().map(|info| info.reason).unwrap_or_default()
}
