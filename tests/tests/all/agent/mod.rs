//! `downstack-agent`, and the commands that use it.

mod configuration;
mod needs_guest;
mod needs_root;

use std::path::{Path, PathBuf};
use std::process::Command;

use downstack_tests::lab::DISK_VARIABLE;
use downstack_tests::{Ran, binary};

const FAULTS: [&str; 4] = ["REFUSED", "STRANGER", "STUCK", "SILENT"];

/// The object of a policy with one of [`FAULTS`]. The guest uses what the host has built.
fn faulty(fault: &str) -> PathBuf {
    let object = binary(&format!("faulty-{fault}.o"));
    if std::env::var_os(DISK_VARIABLE).is_none() {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/faulty.c");
        let mut clang = Command::new("clang");
        clang.args(["--target=bpf", "-O2", "-c", "-D", fault]).arg(source).arg("-o").arg(&object);
        Ran::of(&mut clang, b"").success();
    }
    object
}
