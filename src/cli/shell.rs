//! Fitting in with the user's shell: `podherd completion`, and running as `kubectl podherd` through a link named
//! `kubectl-podherd`.

use std::path::Path;

use clap_complete::Shell;

use super::output;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(podherd completion bash)
  podherd completion zsh >\"${fpath[1]}/_podherd\"
  podherd completion fish >~/.config/fish/completions/podherd.fish")]
pub struct CompletionArgs {
    /// The shell
    shell: Shell,
}

pub fn print_completion(args: &CompletionArgs, mut command: clap::Command) -> anyhow::Result<()> {
    // clap_complete would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "podherd", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}

/// Whether the program was started under the plug-in's name.
pub fn is_plugin() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_stem().is_some_and(|name| name == "kubectl-podherd")
}

/// Makes the usage lines and the examples say what the user typed.
pub fn rename_as_plugin(command: clap::Command) -> clap::Command {
    command.bin_name("kubectl podherd").mut_subcommands(|subcommand| match subcommand.get_after_help() {
        // The script of `completion` is for the plain command.
        Some(help) if subcommand.get_name() != "completion" => {
            let help = help.to_string().replace("\n  podherd ", "\n  kubectl podherd ");
            subcommand.after_help(help)
        }
        _ => subcommand,
    })
}
