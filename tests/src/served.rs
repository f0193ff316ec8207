//! A target inside the test's own process.

use std::net::SocketAddr;
use std::path::PathBuf;

use downstack_client::Options;
use downstack_client::blocking::Namespace;
use downstack_target::{Config, Error, Target};
use downstack_testkit::RawHost;
use tempfile::TempDir;

/// The subsystem of most tests.
pub const NQN: &str = "nqn.test:disk";

/// What a namespace is made of, and the driver that serves it.
#[derive(Clone, Copy, Debug)]
pub struct Disk {
    in_memory: bool,
    block_size: u32,
    /// `None` is io_uring where the machine allows it.
    driver: Option<&'static str>,
}

/// Each path through the worker.
pub const EVERY_DISK: [Disk; 4] = [
    Disk { in_memory: true, block_size: 512, driver: None },
    Disk { in_memory: false, block_size: 512, driver: None },
    Disk { in_memory: false, block_size: 4096, driver: Some("epoll") },
    Disk { in_memory: true, block_size: 4096, driver: Some("epoll") },
];

/// A running target, with a folder for its files.
pub struct Served {
    /// The target.
    pub target: Target,
    /// Where relative paths in its configuration lead.
    pub folder: TempDir,
}

impl Served {
    /// Starts on `text`, which is given two workers and, unless it has one, a listener.
    pub fn start(text: &str) -> Self {
        Self::start_in(crate::scratch_dir(), text).expect("the target starts")
    }

    /// The same in a folder that is already there, and with the error.
    pub fn start_in(folder: TempDir, text: &str) -> Result<Self, Error> {
        Ok(Self { target: Target::start(&parse(&folder, text)?)?, folder })
    }

    /// One namespace of `size` in [`NQN`].
    pub fn one(disk: Disk, size: &str) -> Self {
        let driver = disk.driver.map(|name| format!("driver = '{name}'")).unwrap_or_default();
        let kind = if disk.in_memory { "memory" } else { "file = 'disk', size" };
        let namespace = format!("{{ {kind} = '{size}', block_size = {} }}", disk.block_size);
        Self::start(&format!(
            "{driver}\nsubsystem = [{{ nqn = '{NQN}', namespace = [{namespace}] }}]"
        ))
    }

    /// One namespace in memory.
    pub fn memory(size: &str) -> Self {
        Self::one(EVERY_DISK[0], size)
    }

    /// Changes to `text`.
    pub fn reload(&mut self, text: &str) -> Result<(), Error> {
        self.target.reload(&parse(&self.folder, text)?)
    }

    /// The first listener.
    pub fn address(&self) -> SocketAddr {
        self.target.addresses()[0]
    }

    /// Its URL, with everything else left to discovery.
    pub fn url(&self) -> String {
        format!("nvme+tcp://{}", self.address())
    }

    /// A file in its folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Our client.
    pub fn connect(&self) -> Namespace {
        connect(&self.url(), |_| ()).expect("the client connects")
    }

    /// An admin queue and an I/O queue on [`NQN`].
    pub fn raw(&self) -> (RawHost, RawHost) {
        let admin = RawHost::admin(self.address(), NQN);
        let io = admin.io_queue(NQN, 1);
        (admin, io)
    }
}

fn parse(folder: &TempDir, text: &str) -> Result<Config, Error> {
    let listener =
        if text.contains("listener =") { "" } else { "listener = [{ address = '127.0.0.1:0' }]" };
    Ok(Config::parse(
        &folder.path().join("target.toml"),
        &format!("workers = 2\n{listener}\n{text}"),
    )?)
}

/// Options for the host that [`RawHost`] is too.
pub fn options() -> Options {
    let mut options = Options::default();
    options.host_nqn = Some("nqn.test:host".parse().expect("a valid NQN"));
    options
}

/// Our client, with changed options.
pub fn connect(
    url: &str,
    change: impl FnOnce(&mut Options),
) -> Result<Namespace, downstack_client::Error> {
    let mut options = options();
    change(&mut options);
    Namespace::connect(&url.parse()?, &options)
}
