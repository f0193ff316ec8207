//! The real programs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Once;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// One of the workspace's programs, built from today's source.
pub fn binary(name: &str) -> PathBuf {
    static BUILD: Once = Once::new();
    let test = std::env::current_exe().expect("the test has a path");
    let folder = test.parent().and_then(Path::parent).expect("it is in target/PROFILE/deps");
    BUILD.call_once(|| {
        if std::env::var_os("DOWNSTACK_BINARIES_BUILT").is_none() {
            let mut build = Command::new(env!("CARGO"));
            build
                .args(["build", "--quiet", "--workspace", "--all-targets"])
                .args(folder.ends_with("release").then_some("--release"));
            assert!(build.status().expect("cargo runs").success());
        }
    });
    folder.join(name)
}

/// A program that `cargo xtask test` has put in the build folder.
pub fn tool(name: &str) -> PathBuf {
    binary("../tools/bin").join(name)
}

/// `cargo xtask`, with those programs first on its PATH.
pub fn xtask() -> Command {
    let (mut xtask, path) =
        (Command::new(binary("xtask")), std::env::var_os("PATH").unwrap_or_default());
    let path = std::env::join_paths([tool("")].into_iter().chain(std::env::split_paths(&path)));
    xtask.env("CARGO_TARGET_DIR", binary("..")).env("PATH", path.expect("no folder has a colon"));
    xtask
}

/// How a program ended.
#[derive(Debug, PartialEq, Eq)]
pub struct Ran {
    /// Its exit status.
    pub code: Option<i32>,
    /// Its standard output.
    pub out: String,
    /// Its standard error.
    pub err: String,
}

impl Ran {
    /// Runs `command` to its end with `input` as standard input.
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("it starts");
        // It may refuse before it reads.
        let _ = child.stdin.take().expect("it has a pipe").write_all(input);
        let output = child.wait_with_output().expect("it ends");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
    }

    /// Its output, which must be that of a success.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.out
    }

    /// The same, as JSON.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.success()).expect("it prints one JSON value")
    }

    /// Checks that it failed with an error that has `text` in it.
    #[track_caller]
    pub fn fails_with(self, text: &str) {
        assert!(
            self.code == Some(2) && self.out.is_empty() && self.err.contains(text),
            "no {text:?} in {self:?}"
        );
    }
}

/// Runs `downstack` with these words.
pub fn downstack(words: &str, input: &[u8]) -> Ran {
    Ran::of(Command::new(binary("downstack")).args(words.split_whitespace()), input)
}

/// A running `downstack-target` or `downstack-agent`, which is killed when this is dropped.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
    /// The first URL that it printed.
    pub url: String,
}

impl Daemon {
    /// The command for `downstack-target` with these words, in `folder`, where it keeps its state too.
    pub fn command(folder: impl AsRef<Path>, words: &str) -> Command {
        let mut command = Command::new(binary("downstack-target"));
        command.env("XDG_STATE_HOME", folder.as_ref().join("state"));
        command.current_dir(folder).args(words.split_whitespace());
        command
    }

    /// Starts a target, and waits until it is ready.
    pub fn start(command: &mut Command) -> Self {
        let mut daemon = Self::spawn(command);
        let line =
            BufReader::new(daemon.child.stdout.take().expect("it has a pipe")).lines().next();
        daemon.url = line.and_then(Result::ok).unwrap_or_default();
        assert!(!daemon.url.is_empty(), "the target did not start: {}", daemon.log());
        daemon
    }

    /// Starts it, and waits until it has logged `text`.
    pub fn start_until(command: &mut Command, text: &str) -> Self {
        let mut daemon = Self::spawn(command);
        crate::eventually("it had started", || {
            assert!(matches!(daemon.child.try_wait(), Ok(None)), "it has ended");
            daemon.log().contains(text)
        });
        daemon
    }

    fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let to_log = File::options().append(true).open(&log).expect("the log opens");
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(to_log)
            .spawn()
            .expect("it starts");
        Self { child, log, url: String::new() }
    }

    /// The address in its URL.
    pub fn address(&self) -> SocketAddr {
        self.url
            .split('/')
            .nth(2)
            .and_then(|text| text.parse().ok())
            .expect("the URL has an address")
    }

    /// What it has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).expect("the log is text")
    }

    /// Where it has said that its metrics are.
    pub fn metrics_address(&self) -> SocketAddr {
        let log = self.log();
        let address =
            log.split("metrics are at http://").nth(1).and_then(|it| it.split('/').next());
        address.and_then(|address| address.parse().ok()).expect("it serves metrics")
    }

    /// Its answer to an HTTP request at that address.
    pub fn http(&self, request: &[u8]) -> String {
        let mut stream = TcpStream::connect(self.metrics_address()).expect("it listens");
        stream.write_all(request).expect("it reads");
        std::io::read_to_string(stream).unwrap_or_default()
    }

    /// The value of the first metric that starts with `name` and has `label`.
    #[track_caller]
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let page = self.http(b"GET /metrics HTTP/1.1\r\n\r\n");
        let line = page.lines().find(|line| line.starts_with(name) && line.contains(label));
        let value = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
        value.unwrap_or_else(|| panic!("no {name} with {label} in {page}"))
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("it is our child");
    }

    /// Has it read its configuration again, and waits for the outcome to be logged.
    pub fn reload(&self) {
        let outcomes = || self.log().matches(" configuration").count();
        let before = outcomes();
        self.signal(Signal::HUP);
        crate::eventually("it reloaded", || outcomes() > before);
    }

    /// Sends it a signal and waits for it to end.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.child.wait().expect("it is our child")
    }

    /// Something in its folder of /proc.
    pub fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.child.id()).into()
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(self.proc("fd")).expect("it is running").count()
    }

    /// The ids of the eBPF programs that it has loaded.
    pub fn programs(&self) -> BTreeSet<u64> {
        self.ids("prog_id:")
    }

    /// How many eBPF programs it has attached.
    pub fn links(&self) -> usize {
        self.ids("link_id:").len()
    }

    fn ids(&self, name: &str) -> BTreeSet<u64> {
        let descriptors = fs::read_dir(self.proc("fdinfo")).expect("it is running").flatten();
        descriptors.map(|it| Self::figure(&it.path(), name)).filter(|&id| id != 0).collect()
    }

    /// A number in a file such as `status`, from the line that starts with `name`.
    pub fn figure(path: &Path, name: &str) -> u64 {
        let text = fs::read_to_string(path).unwrap_or_default();
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
            .unwrap_or(0)
    }

    /// Its resident memory, in KiB.
    pub fn resident_kib(&self) -> u64 {
        Self::figure(&self.proc("status"), "VmRSS:")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "the end of the daemon's log:\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
    }
}
