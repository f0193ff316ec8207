//! Runs a script of `tests/guest` under Debian's kernel, in QEMU.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::UnshareFlags;
use tempfile::TempDir;

const TIMEOUT_SECONDS: &str = "1500";

fn in_tests(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("guest").join(name)
}

/// Gives this thread, and all that it starts, a network that has only loopback.
#[expect(unsafe_code, reason = "unshare(2) is unsafe for some of its flags")]
pub fn leave_the_network() {
    // SAFETY: only the network is unshared, so this thread keeps the process's descriptors.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
        .expect("root may make a network namespace");
    assert!(
        Command::new("ip").args(["link", "set", "lo", "up"]).status().expect("ip runs").success()
    );
}

/// A network of its own, and a folder that the guest shares.
/// Make it before the target that the guest is to reach.
pub struct Guest {
    /// `$SHARE` in the guest.
    pub share: TempDir,
    /// Emulation is slow enough with a core to itself.
    _turn: MutexGuard<'static, ()>,
}

impl Guest {
    /// Fetches the kernel if need be, and then leaves the machine's network.
    pub fn prepare() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        crate::binary("downstack-target");
        assert!(
            Command::new(in_tests("guest-run"))
                .arg("--fetch")
                .status()
                .expect("bash runs")
                .success()
        );
        leave_the_network();
        Self { share: crate::scratch_dir(), _turn: turn }
    }

    /// Runs the tests of this program whose names have `filter`, which must be some and must pass.
    pub fn run_tests(&self, filter: &str, options: &[&str]) {
        let mut guest = Command::new(in_tests("guest-run"));
        guest.args(["--timeout", TIMEOUT_SECONDS]).args(options);
        guest.args(["--", "env", "DOWNSTACK_BINARIES_BUILT=1"]);
        guest.arg(std::env::current_exe().expect("the test has a path"));
        let ran = crate::Ran::of(guest.args(["--ignored", filter]), b"");
        assert!(ran.code == Some(0) && !ran.out.contains(" 0 passed"), "{}{}", ran.out, ran.err);
    }

    /// Runs `script`, which must succeed. When it says `ask WORD`, it waits for `answer(WORD)`.
    pub fn run(&self, script: &str, options: &[&str], mut answer: impl FnMut(&str)) {
        let mut guest = Command::new(in_tests("guest-run"));
        guest.args(["--timeout", TIMEOUT_SECONDS, "--share"]).arg(self.share.path()).args(options);
        guest
            .args(["--", "bash"])
            .arg(in_tests(script))
            .arg(crate::binary(""))
            .args(crate::SECRETS);
        let mut child =
            guest.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().expect("bash runs");
        let lines = BufReader::new(child.stdout.take().expect("it has a pipe")).lines();
        let answered = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for line in lines.map_while(Result::ok) {
                println!("guest: {line}");
                if let Some(word) = line.strip_prefix("@ask ") {
                    answer(word);
                    std::fs::write(self.share.path().join(format!("answered-{word}")), "")
                        .expect("the folder is writable");
                }
            }
        }));
        if answered.is_err() {
            let _ = rustix::process::kill_process(
                rustix::process::Pid::from_child(&child),
                rustix::process::Signal::TERM,
            );
        }
        let status = child.wait().expect("it is our child");
        answered.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        assert!(status.success(), "{script} ended with {status}");
    }
}
