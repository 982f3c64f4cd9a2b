//! `podherd completion`.

use clap_complete::Shell;

use super::output;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(podherd completion bash)
  podherd completion zsh >\"${fpath[1]}/_podherd\"
  podherd completion fish >~/.config/fish/completions/podherd.fish")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: &Args, mut command: clap::Command) -> anyhow::Result<()> {
    // clap_complete would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "podherd", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}
