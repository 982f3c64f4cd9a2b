//! The command line.

mod connection;
mod doctor;
mod drain;
mod exit;
mod explain;
mod filters;
mod get;
mod info;
mod kill;
mod logs;
mod output;
mod report;
mod serve;
mod shell;
mod sidecar;
mod target;
mod views;
mod wait;
mod watch;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tokio::runtime::{self, Runtime};

use self::exit::{ExitWith, describe, failure_line};

/// Pod-lifecycle handling for batch schedulers on Kubernetes, behind gRPC.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the server
    Serve(Box<serve::ServeArgs>),
    /// Say what happened to the pods in files, with no cluster or server
    Explain(explain::ExplainArgs),
    /// Follow task states
    Watch(watch::WatchArgs),
    /// Show one task or Job, or list them
    Get(Box<get::GetArgs>),
    /// Wait for the verdict of a task or a Job, and exit 0 only on success
    Wait(wait::WaitArgs),
    /// Print a task's log, also after its pod is gone
    Logs(logs::LogsArgs),
    /// Count failures, by reason, node, label and more
    Report(Box<report::ReportArgs>),
    /// Cancel a task or a Job
    Kill(kill::KillArgs),
    /// Stop the sidecars that keep a finished pod alive
    ShutdownSidecar(sidecar::SidecarArgs),
    /// Cordon a node and empty it, or join its drain
    Drain(drain::DrainArgs),
    /// List drains, and what holds each
    Drains(drain::DrainsArgs),
    /// Lift podherd's cordons, and wait for the nodes to be healthy
    Resume(drain::ResumeArgs),
    /// Describe a server
    Info(info::InfoArgs),
    /// Check the connection, permissions, the store and running tasks' sidecars
    Doctor(doctor::DoctorArgs),
    /// Print a shell's completion script
    Completion(shell::CompletionArgs),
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
            Self::Completion(args) => shell::print_completion(&args, Self::command()),
        }
    }

    fn from_arguments() -> Result<Self, clap::Error> {
        let mut command = if shell::is_plugin() { shell::rename_as_plugin(Self::command()) } else { Self::command() };
        let mut matches = command.try_get_matches_from_mut(std::env::args_os())?;
        Self::from_arg_matches_mut(&mut matches).map_err(|error| error.format(&mut command))
    }
}

pub fn main() -> ExitCode {
    let command = Command::from_arguments().unwrap_or_else(|error| exit::hide_passwords_in_usage(error).exit());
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
