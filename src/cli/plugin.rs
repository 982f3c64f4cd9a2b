//! Running as `kubectl podherd`, through a link named `kubectl-podherd`.

use std::path::Path;

/// Whether the program was started under the plug-in's name.
pub fn is_plugin() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_stem().is_some_and(|name| name == "kubectl-podherd")
}

/// Makes the usage lines and the examples say what the user typed.
pub fn rename(command: clap::Command) -> clap::Command {
    command.bin_name("kubectl podherd").mut_subcommands(|subcommand| match subcommand.get_after_help() {
        // The script of `completion` is for the plain command.
        Some(help) if subcommand.get_name() != "completion" => {
            let help = help.to_string().replace("\n  podherd ", "\n  kubectl podherd ");
            subcommand.after_help(help)
        }
        _ => subcommand,
    })
}
