use std::io::Write;

use anyhow::Result;
use clap_complete::Shell;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn run(options: &Options, mut command: clap::Command) -> Result<()> {
    // The generator panics if its output is closed.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "kvsidecar", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
