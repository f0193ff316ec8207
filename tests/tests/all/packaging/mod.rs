//! What is in `packaging`.

mod needs_guest;
mod needs_tools;

use std::fs;
use std::process::Command;

use downstack_tests::{Ran, SECRETS, binary, scratch_dir};

use crate::c_api::in_workspace;

/// Checks a daemon's configuration, beside the files that the examples name.
fn check(daemon: &str, text: &str) {
    let folder = scratch_dir();
    fs::write(folder.path().join("c.toml"), text).unwrap();
    fs::write(folder.path().join("db1.key"), SECRETS[1]).unwrap();
    fs::write(folder.path().join("THE_DEVICE"), [0; 4096]).unwrap();
    let mut check = Command::new(binary(&format!("downstack-{daemon}")));
    Ran::of(check.current_dir(&folder).args(["--check", "--config", "c.toml"]), b"").success();
}

#[test]
fn the_example_configurations_are_valid_with_their_settings_off_and_on() {
    for daemon in ["target", "agent"] {
        let text = fs::read_to_string(in_workspace(&format!("packaging/{daemon}.toml"))).unwrap();
        check(daemon, &text);
        let on = text.split_once("\n\n").unwrap().1.replace("\n# ", "\n");
        let on = on.replace("/var/lib/downstack/disks/", "").replace("/dev/disk/by-id/", "");
        check(daemon, &on.replace("\"downstack\"", "\"nobody\""));
    }
}

#[test]
fn the_daemon_sets_configuration_is_valid() {
    let manifest = fs::read_to_string(in_workspace("packaging/kubernetes/agent.yaml")).unwrap();
    check("agent", manifest.split("agent.toml: |").nth(1).unwrap().split("---").next().unwrap());
}
