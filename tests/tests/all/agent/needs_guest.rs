//! The agent on Linux 6.12: cgroup v2, the multi-generational LRU, and systemd.

use std::fs::File;
use std::io::Write;

use downstack_tests::guest::Guest;

/// Runs a script that has a disk of its own.
fn run(script: &str, options: &[&str]) {
    let guest = Guest::prepare();
    let disk = guest.share.path().join("disk");
    File::create(&disk).unwrap().set_len(2 << 30).unwrap();
    std::os::unix::fs::symlink(std::env::current_exe().unwrap(), guest.share.path().join("tests"))
        .unwrap();
    guest.run(script, &[&["--disk", disk.to_str().unwrap()], options].concat(), |_| {});
}

#[test]
#[ignore = "needs root, QEMU and Debian's kernel package: cargo xtask test"]
fn the_agents_tests_pass_on_linux_6_12() {
    // The harness would hide what `eprintln!` says in a test that passes.
    for name in include_str!("../../../guest/agent-left-out.txt").lines() {
        writeln!(std::io::stderr(), "left out in the guest: agent::needs_root::{name}").unwrap();
    }
    run("agent.sh", &[]);
}

#[test]
#[ignore = "needs root, QEMU and Debian's kernel package: cargo xtask test"]
fn under_systemd_a_run_has_a_scope_and_a_unit_is_followed() {
    run("agent-systemd.sh", &["--systemd"]);
}
