//! `cargo xtask test`: the lints, the tests that run anywhere, and then those that need more.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::bpf;
use crate::shell::{Run, cargo, has_program};

/// Tests in modules of one name. They are marked as ignored, and run only from here.
struct Group {
    module: &'static str,
    what: &'static str,
    needs_root: bool,
    /// Each program that they run, and the Debian package that has it.
    programs: &'static [(&'static str, &'static str)],
    variable: Option<&'static str>,
}

const GROUPS: [Group; 4] = [
    Group {
        module: "needs_corpus",
        what: "the eBPF conformance vectors and the public traces",
        needs_root: false,
        programs: &[],
        variable: Some("DOWNSTACK_CORPUS"),
    },
    Group {
        module: "needs_clang",
        what: "objects built by clang",
        needs_root: false,
        programs: &[("clang", "clang")],
        variable: None,
    },
    Group {
        module: "needs_root",
        what: "the comparisons with the kernel's eBPF, real disks that fill and stall, and the agent",
        needs_root: true,
        programs: &[
            ("clang", "clang"),
            ("mkfs.xfs", "xfsprogs"),
            ("mkfs.ext4", "e2fsprogs"),
            ("losetup", "mount"),
            ("fsfreeze", "util-linux"),
            ("ip", "iproute2"),
        ],
        variable: None,
    },
    Group {
        module: "needs_guest",
        what: "Linux's own NVMe host, target, verifier and cgroup v2, from Debian's kernel package, in QEMU",
        needs_root: true,
        programs: &[
            ("apt-get", "apt"),
            ("qemu-system-x86_64", "qemu-system-x86"),
            ("busybox", "busybox-static"),
            ("systemd-run", "systemd"),
            ("dbus-daemon", "dbus"),
            ("cpio", "cpio"),
            ("depmod", "kmod"),
            ("ip", "iproute2"),
            ("xz", "xz-utils"),
            ("zstd", "zstd"),
            ("nvme", "nvme-cli"),
            ("fio", "fio"),
            ("mkfs.ext4", "e2fsprogs"),
            ("mkfs.xfs", "xfsprogs"),
        ],
        variable: None,
    },
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Fail if anything but the corpus has to be left out
    #[arg(long)]
    strict: bool,
    /// Do not install missing Debian packages, as is otherwise done for root
    #[arg(long)]
    no_install: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let is_root = rustix::process::geteuid().is_root();
        if is_root && !self.no_install && has_program("apt-get") {
            install_packages();
        }
        let mut left_out = Vec::from_iter(lint()?);
        let mut failed = self.strict && !left_out.is_empty();

        cargo("build --locked --workspace --all-targets").run()?;
        let test = |words: &str| {
            cargo(&format!("test --locked --workspace --no-fail-fast {words}"))
                .env("DOWNSTACK_BINARIES_BUILT", "1")
                .run()
        };
        test("")?;
        let mut runnable = String::new();
        for group in &GROUPS {
            match group.lack(is_root) {
                None => runnable += &format!(" {}::", group.module),
                Some(lack) => {
                    failed |= self.strict && group.variable.is_none();
                    left_out.push(format!("{}: {lack}", group.what));
                }
            }
        }
        if !runnable.is_empty() {
            test(&format!("--test all --test sandbox -- --ignored{runnable}"))?;
        }

        println!("\nEverything that ran has passed.");
        left_out.iter().for_each(|what| println!("Left out: {what}."));
        ensure!(!failed, "--strict allows nothing to be left out but the corpus");
        Ok(())
    }
}

impl Group {
    fn missing(&self) -> impl Iterator<Item = &'static str> {
        self.programs
            .iter()
            .filter(|(program, _)| !has_program(program))
            .map(|(_, package)| *package)
    }

    /// Why it cannot run here.
    fn lack(&self, is_root: bool) -> Option<String> {
        let missing: Vec<_> = self.missing().collect();
        match self.variable {
            _ if self.needs_root && !is_root => Some("it needs root".into()),
            _ if !missing.is_empty() => Some(format!("it needs Debian's {}", missing.join(", "))),
            Some(name) if std::env::var_os(name).is_none() => {
                Some(format!("{name} does not name their folder"))
            }
            _ if self.module == "needs_guest" && !has_guest_kernel() => {
                Some("Debian's kernel package could not be fetched".into())
            }
            _ => None,
        }
    }
}

fn has_guest_kernel() -> bool {
    let fetch =
        || Command::new(crate::shell::root().join("tests/guest/guest-run")).arg("--fetch").works();
    fetch() || (apt("update") && fetch())
}

fn apt(words: &str) -> bool {
    let mut apt = Command::new("apt-get");
    apt.env("DEBIAN_FRONTEND", "noninteractive")
        .args(["--quiet", "--quiet", "--yes"])
        .args(words.split(' '))
        .run()
        .is_ok()
}

/// What cannot be installed is reported later, with the tests that it keeps out.
fn install_packages() {
    let missing: Vec<_> = GROUPS.iter().flat_map(Group::missing).collect();
    if !missing.is_empty() {
        eprintln!("installing {}", missing.join(", "));
        let _ =
            apt("update") && apt(&format!("install --no-install-recommends {}", missing.join(" ")));
    }
}

/// Returns what had to be left out.
fn lint() -> Result<Option<String>> {
    const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];
    for manifest in ["Cargo.toml", bpf::ENTRIES, bpf::LINKER] {
        cargo("fmt --check --all --manifest-path").arg(manifest).run()?;
    }
    bpf::check()?;
    cargo("check --locked --workspace").run()?;
    cargo("clippy --locked --workspace --all-targets --all-features").args(DENY_WARNINGS).run()?;
    match bpf::toolchain() {
        Ok(library) => {
            cargo("clippy --locked --manifest-path").arg(bpf::LINKER).args(DENY_WARNINGS).run()?;
            let packages = "clippy --package downstack-entries --package downstack-eviction --package downstack-policy --package downstack-probes --package downstack-pushdown";
            bpf::for_bpf(packages, &library).args(DENY_WARNINGS).run()?;
            Ok(None)
        }
        Err(why) => Ok(Some(format!("clippy on the eBPF build and its linker: {why}"))),
    }
}
