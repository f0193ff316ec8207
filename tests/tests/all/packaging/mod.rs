//! What is in `packaging`.

mod needs_guest;
mod needs_tools;

use std::fs;
use std::process::Command;

use downstack_tests::{Daemon, Ran, SECRETS, binary, connect, scratch_dir};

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

#[test]
fn the_volume_has_all_that_its_driver_needs_to_be_admitted() {
    let read = |name: &str| {
        fs::read_to_string(in_workspace(&format!("packaging/kubernetes/{name}"))).unwrap()
    };
    let manifest = read("volume.yaml");
    let attribute = |name: &str| {
        let value =
            manifest.lines().find_map(|line| line.trim().strip_prefix(&format!("{name}: ")));
        value.unwrap_or_else(|| panic!("the volume has no {name}")).trim_matches('"')
    };
    let address = format!("{}:{}", attribute("targetTrAddr"), attribute("targetTrPort"));
    let configuration = read("volume-target.toml");
    assert!(attribute("targetTrType") == "tcp" && configuration.contains(&address));
    let configuration = configuration.replace(&address, "127.0.0.1:0").replace("100GiB", "1MiB");
    let folder = scratch_dir();
    fs::write(folder.path().join("t.toml"), configuration.replace("/var/lib/downstack/disks/", ""))
        .unwrap();
    let target = Daemon::start(&mut Daemon::command(&folder, "--config t.toml"));

    let url = format!("nvme+tcp://{}/{}", target.address(), attribute("nqn"));
    let disk =
        connect(&url, |options| options.host_nqn = attribute("hostNqn").parse().ok()).unwrap();
    // The driver waits for /dev/disk/by-id/nvme-uuid.*, which only a namespace with a UUID has.
    assert!(disk.as_async().uuid().is_some());
    for name in ["deviceUUID", "hostId"] {
        assert!(attribute(name).split('-').map(str::len).eq([8, 4, 4, 4, 12]), "{name}");
    }
    assert!(connect(&url, |_| ()).is_err());
}
