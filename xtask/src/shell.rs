//! Running other programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The top of the workspace.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

/// Cargo's output folder.
pub(crate) fn target_dir() -> PathBuf {
    let chosen = env::var_os("CARGO_TARGET_DIR").and_then(|dir| std::path::absolute(dir).ok());
    chosen.unwrap_or_else(|| root().join("target"))
}

/// Cargo with these words, at the top of the workspace.
pub(crate) fn cargo(words: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(words.split_whitespace()).current_dir(root());
    command.env("CARGO_TARGET_DIR", target_dir());
    command
}

/// Builds these programs with optimisation, and returns their folder.
pub(crate) fn build_release(programs: &[&str]) -> Result<PathBuf> {
    release_build().args(programs.iter().flat_map(|program| ["--bin", program])).run()?;
    Ok(target_dir().join("release"))
}

/// The packages are always the same, so that what they depend on has the same features and is
/// built once.
pub(crate) fn release_build() -> Command {
    let packages =
        "-p downstack -p downstack-agent -p downstack-benches -p downstack-c -p downstack-target";
    cargo(&format!("build --release --locked {packages}"))
}

/// Whether `program` is on the PATH.
pub(crate) fn has_program(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// Makes an environment at `prefix` from conda-forge. Says whether that worked.
pub(crate) fn conda_package(prefix: &Path, words: &[&str]) -> bool {
    ["micromamba", "conda"].into_iter().any(|program| {
        let mut create = Command::new(program);
        create.args([
            "create",
            "--yes",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ]);
        has_program(program) && create.arg(prefix).args(words).works()
    })
}

/// Ways to run a command that treat its failure as an error.
pub(crate) trait Run {
    /// Runs it with our own output.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output.
    fn read(&mut self) -> Result<String>;
    /// Runs it silently and says whether it worked.
    fn works(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words = [self.get_program()].into_iter().chain(self.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run `{line}`"))?;
        ensure!(output.status.success(), "`{line}` ended with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
    }

    fn works(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}
