//! The packages, on Debian with systemd as process 1.

use std::fs::{self, File};
use std::process::Command;

use downstack_tests::guest::Guest;
use downstack_tests::{Ran, binary, tool, xtask};

#[test]
#[ignore = "needs root, QEMU, Debian's kernel package and promtool: cargo xtask test"]
fn they_are_installed_run_upgraded_and_removed() {
    let guest = Guest::prepare();
    let path = |name: &str| guest.share.path().join(name);
    for version in ["1", "2"] {
        let mut package = xtask();
        package.args(["package", "--version", version, "--built"]).arg(binary(""));
        Ran::of(package.arg("--output").arg(path(version)), b"").success();
    }
    File::create(path("disk")).unwrap().set_len(256 << 20).unwrap();
    guest.run(
        "packages.sh",
        &["--systemd", "--mem", "1536", "--disk", &path("disk").to_string_lossy()],
        |_| {},
    );
    for daemon in ["target", "agent"] {
        let page = fs::read(path(&format!("{daemon}.metrics"))).unwrap();
        Ran::of(Command::new(tool("promtool")).args(["check", "metrics"]), &page).success();
    }
}
