//! A C application that does what a test tells it to, for the kinds of handle that only it can open.

use downstack_tests::{Ran, scratch_dir};
use tempfile::TempDir;

use super::Site;
use super::examples::flags;
use crate::c_api::build;

/// tests/fixtures/rocksdb_steps.c, whose current folder is the site's filesystem.
pub(super) struct Application {
    pub(super) site: Site,
    prefix: TempDir,
}

impl Application {
    pub(super) fn new() -> Self {
        let prefix = scratch_dir();
        build(prefix.path(), "cc", "tests/fixtures/rocksdb_steps.c", &flags("-lrocksdb"));
        Self { site: Site::new(), prefix }
    }

    /// Steps are parted by commas. `read FOLDER KEY` is given the URL, and no block is cached.
    /// Returns a line for each read.
    #[track_caller]
    pub(super) fn run(&self, steps: &str) -> Vec<String> {
        let mut command = self.site.mounted.enter();
        command.arg(self.prefix.path().join("program"));
        for step in steps.split(", ") {
            let words: Vec<&str> = step.split(' ').collect();
            match words[..] {
                ["sh", ..] => command.args(step.splitn(2, ' ')),
                ["read", folder, key] => {
                    command.args(["read", folder, &self.site.mounted.served.url(), key])
                }
                ["open", ..] => command
                    .args(["options", "block_based_table_factory={block_cache=1}"])
                    .args(words),
                _ => command.args(words),
            };
        }
        Ran::of(&mut command, b"").success().lines().map(String::from).collect()
    }
}
