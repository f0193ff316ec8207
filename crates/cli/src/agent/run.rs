//! `downstack run`, which `downstack-agent` carries out.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, anyhow};

use crate::Verdict;
use crate::output::Output;

const AGENT: &str = "downstack-agent";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// See `downstack run --help`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGUMENTS")]
    _words: Vec<OsString>,
}

/// The one beside this program, or else the one on the PATH.
pub(crate) fn agent() -> Command {
    let beside = env::current_exe().ok().map(|it| it.with_file_name(AGENT));
    Command::new(beside.filter(|it| it.is_file()).unwrap_or(AGENT.into()))
}

impl Args {
    /// Returns only if the agent cannot be run.
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        let mut agent = agent();
        // Parsing has dropped any `--`, so the words are taken as they were given.
        let words: Vec<_> = env::args_os().skip(1).collect();
        let at = words.iter().position(|word| word == "run").unwrap_or_default();
        agent.arg("run").args((output.json && at > 0).then_some("--json"));
        let error = agent.args(words.iter().skip(at + 1)).exec();
        Err(anyhow!("cannot run {AGENT}, which must be beside downstack or on PATH: {error}"))
    }
}
