//! A running target: its listeners, its catalog and its workers.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use downstack_control::target::{self as config, Config, Driver};
use downstack_control::{ConfigError, Size};
use downstack_nvme::Nqn;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinHandle;

use crate::catalog::{self, Catalog, Listener};
use crate::functions::Functions;
use crate::installer::Installer;
use crate::limits::{
    ADDRESS_DISCOVERY_CONNECTIONS_MAX, ADDRESS_HANDSHAKES_MAX, CONNECTIONS_MAX,
    DISCOVERY_CONNECTIONS_MAX, DRAIN_TIME_MAX, EXTENTS_MAX, HOST_CONNECTIONS_MAX, IDLE_TIME,
    IN_CAPSULE_BYTES_DEFAULT, POLL_TIME_DEFAULT, WORKERS_DEFAULT_MAX,
};
use crate::quota::Quota;
use crate::subsystem::{Settings, Subsystem};
use crate::timer::Progress;
use crate::worker::Workers;
use crate::{Monitor, accept, installed, process};

const BACKLOG: u32 = 1024;
/// Threads for compiling, authenticating and flushing.
const BLOCKING_THREADS_MAX: usize = 64;
/// Descriptors that connections may not take, so that a reload can always open its files.
const SPARE_DESCRIPTORS: u64 = 128;

/// Why a target cannot start, change or stop cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The configuration is wrong, or asks for what cannot be had.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The system refused a thread, a ring or memory.
    #[error("cannot start: {0}")]
    Start(#[from] io::Error),
    /// Some writes may not be on stable storage.
    #[error("not every disk could be flushed: {0}")]
    Flush(String),
}

/// What the control side's tasks share.
#[derive(Debug)]
pub(crate) struct Shared {
    catalog: Mutex<Arc<Catalog>>,
    discovery: Arc<Subsystem>,
    pub(crate) workers: Workers,
    pub(crate) functions: Functions,
    /// The folder of deployments, and why one of them is not in effect.
    pub(crate) deployments: Mutex<(Option<PathBuf>, Option<String>)>,
    pub(crate) in_capsule_bytes: u32,
    pub(crate) started: Instant,
    pub(crate) connections: Quota<()>,
    pub(crate) handshakes: Quota<IpAddr>,
    pub(crate) progress: Progress,
    pub(crate) host_connections: Quota<Nqn>,
    pub(crate) discoveries: Quota<()>,
    pub(crate) address_discoveries: Quota<IpAddr>,
    pub(crate) extents: Arc<Semaphore>,
    /// Asks for freed memory to be given back to the system soon.
    pub(crate) tidy: Notify,
}

impl Shared {
    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.catalog.lock())
    }

    pub(crate) fn subsystem(&self, nqn: &Nqn) -> Option<Arc<Subsystem>> {
        if nqn.is_discovery() {
            Some(Arc::clone(&self.discovery))
        } else {
            self.catalog().subsystems.get(nqn).cloned()
        }
    }

    /// Puts a new configuration into effect. It runs on the control thread, between two of that
    /// thread's tasks, so no Connect sees half of it.
    fn publish(&self, listeners: Vec<Listener>, settings: Vec<Settings>) {
        let old = self.catalog();
        let subsystems =
            settings.into_iter().map(|settings| match old.subsystems.get(&settings.config.nqn) {
                Some(subsystem) => {
                    subsystem.update(settings);
                    Arc::clone(subsystem)
                }
                None => Subsystem::new(settings),
            });
        let subsystems: BTreeMap<_, _> = subsystems.map(|it| (it.nqn.clone(), it)).collect();
        let removed = old.subsystems.values().filter(|it| !subsystems.contains_key(&it.nqn));
        removed
            .flat_map(|subsystem| subsystem.controllers())
            .for_each(|controller| controller.close());
        *self.catalog.lock() =
            Arc::new(Catalog { listeners, subsystems, generation: old.generation + 1 });
        self.discovery.controllers().iter().for_each(|controller| controller.changed.notify_one());
        self.workers.review();
    }
}

/// An NVMe/TCP target, which serves from threads of its own. Its methods block, so call them from
/// outside any async runtime.
///
/// ```
/// use downstack_target::{Config, Target};
///
/// let text = r#"
///     listener = [{ address = "127.0.0.1:0" }]
///     subsystem = [{ nqn = "nqn.2026-12.com.example:scratch", namespace = [{ memory = "64MiB" }] }]
/// "#;
/// let target = Target::start(&Config::parse("example.toml".as_ref(), text)?)?;
/// assert_ne!(target.addresses()[0].port(), 0);
/// target.stop()?;
/// # Ok::<(), downstack_target::Error>(())
/// ```
#[derive(Debug)]
pub struct Target {
    shared: Arc<Shared>,
    /// `None` once it has stopped.
    runtime: Option<Runtime>,
    /// By configured address.
    acceptors: BTreeMap<SocketAddr, JoinHandle<()>>,
    installer: Installer,
    driver: Driver,
    fixed: Fixed,
}

/// The settings that a reload cannot change: workers, driver, in-capsule size and polling time.
type Fixed = (Option<usize>, Option<Driver>, Option<Size>, Option<u64>);

impl Target {
    /// Finds what would stop `config` from starting, short of files and ports being in use. It
    /// creates, locks and binds nothing, so it can run beside a live target.
    pub fn check(config: &Config) -> Result<(), Error> {
        catalog::plan(config, &Catalog::default())?;
        Ok(installed::prepare(config, &Functions::new(0)).map(drop)?)
    }

    /// Opens the disks and starts to listen.
    pub fn start(config: &Config) -> Result<Self, Error> {
        catalog::plan(config, &Catalog::default())?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = config.workers.unwrap_or((cores / 2).clamp(1, WORKERS_DEFAULT_MAX));
        let descriptors = process::raise_descriptor_limit();
        let poll_time = config.poll_us.map_or(POLL_TIME_DEFAULT, Duration::from_micros);
        let (workers, driver) = Workers::start(count, config.driver, poll_time)?;
        let disks: usize =
            config.subsystems.iter().map(|subsystem| subsystem.namespaces.len()).sum();
        let room = descriptors
            .saturating_sub(SPARE_DESCRIPTORS + (disks + 2 * count) as u64)
            .max(descriptors / 2);
        if room < CONNECTIONS_MAX as u64 {
            tracing::warn!(
                "the limit of {descriptors} open files leaves room for only {room} connections"
            );
        }
        let shared = Arc::new(Shared {
            catalog: Mutex::default(),
            discovery: Subsystem::new(Settings::new(
                config::Subsystem::new(Nqn::discovery()),
                Vec::new(),
            )),
            workers,
            functions: Functions::new(count),
            deployments: Mutex::default(),
            in_capsule_bytes: config
                .in_capsule_size
                .map_or(IN_CAPSULE_BYTES_DEFAULT, |size| size.0 as u32),
            started: Instant::now(),
            connections: Quota::new(room.min(CONNECTIONS_MAX as u64) as usize),
            handshakes: Quota::new(ADDRESS_HANDSHAKES_MAX),
            progress: Progress::default(),
            host_connections: Quota::new(HOST_CONNECTIONS_MAX),
            discoveries: Quota::new(DISCOVERY_CONNECTIONS_MAX.min(room as usize / 4)),
            address_discoveries: Quota::new(ADDRESS_DISCOVERY_CONNECTIONS_MAX),
            extents: Arc::new(Semaphore::new(EXTENTS_MAX)),
            tidy: Notify::new(),
        });
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime
            .worker_threads(1)
            .max_blocking_threads(BLOCKING_THREADS_MAX)
            .thread_keep_alive(IDLE_TIME);
        let runtime = runtime.thread_name("control").enable_all().build()?;
        runtime.spawn(tidy(Arc::clone(&shared)));
        let fixed = (config.workers, config.driver, config.in_capsule_size, config.poll_us);
        let mut target = Self {
            shared,
            runtime: Some(runtime),
            acceptors: BTreeMap::new(),
            installer: Installer::default(),
            driver,
            fixed,
        };
        target.reload(config)?;
        Ok(target)
    }

    /// Changes to `config`, disturbing only the hosts that lose their access. After an error the
    /// old configuration is still in effect.
    pub fn reload(&mut self, config: &Config) -> Result<(), Error> {
        let (workers, driver, in_capsule, poll_us) = self.fixed;
        let changes = [
            ("workers", config.workers != workers),
            ("poll_us", config.poll_us != poll_us),
            ("driver", config.driver != driver),
            ("in_capsule_size", config.in_capsule_size != in_capsule),
        ];
        if let Some((key, _)) = changes.iter().find(|(_, changed)| *changed) {
            return Err(config.error(key, "changing this needs a restart").into());
        }
        let current = self.shared.catalog();
        let planned = catalog::plan(config, &current)?;
        let functions = installed::prepare(config, &self.shared.functions)?;
        let runtime = self.runtime.as_ref().expect("only stopping takes the runtime");
        let (listeners, sockets) = bind_all(config, &current, runtime)?;
        let settings = catalog::open(config, planned, &current, self.shared.workers.count())?;

        let before = current.namespaces();
        self.acceptors.retain(|address, acceptor| {
            let stays = listeners.iter().any(|listener| listener.config.address == *address);
            if !stays {
                acceptor.abort();
            }
            stays
        });
        let shared = Arc::clone(&self.shared);
        runtime
            .block_on(runtime.spawn(async move { shared.publish(listeners, settings) }))
            .map_err(io::Error::other)?;
        for (address, socket) in sockets {
            self.acceptors.insert(
                address,
                runtime.spawn(accept::listen(Arc::clone(&self.shared), socket, address)),
            );
        }
        let after = self.shared.catalog().namespaces();
        for removed in before
            .into_iter()
            .filter(|old| !after.iter().any(|new| Arc::ptr_eq(&new.disk, &old.disk)))
        {
            runtime.spawn_blocking(move || {
                removed.disk.sync().inspect_err(|error| tracing::error!(uuid = %removed.uuid, "cannot flush a removed namespace: {error}"))
            });
        }
        self.installer.configure(config, functions, &self.shared, runtime);
        Ok(())
    }

    /// Takes up any change in the folder that the configuration's `deployed` names. The daemon calls
    /// this every second.
    pub fn follow_deployments(&mut self) {
        let runtime = self.runtime.as_ref().expect("only stopping takes the runtime");
        self.installer.follow_deployments(&self.shared, runtime);
    }

    /// What reports on it, from any thread.
    pub fn monitor(&self) -> Monitor {
        let runtime = self.runtime.as_ref().expect("only stopping takes the runtime");
        Monitor::new(&self.shared, runtime.handle().clone(), self.driver)
    }

    /// Where it listens, in the configuration's order.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.shared.catalog().listeners.iter().map(|listener| listener.bound).collect()
    }

    /// What the workers run on.
    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// Stops listening, finishes the commands that have arrived, and flushes every disk.
    /// Dropping a target does the same, but cannot report a failure.
    pub fn stop(mut self) -> Result<(), Error> {
        self.wind_up()
    }

    fn wind_up(&mut self) -> Result<(), Error> {
        let Some(runtime) = self.runtime.take() else { return Ok(()) };
        self.acceptors.values().for_each(JoinHandle::abort);
        if !self.shared.workers.drain(Instant::now() + DRAIN_TIME_MAX) {
            tracing::warn!("some commands were still unfinished after {DRAIN_TIME_MAX:?}");
        }
        runtime.shutdown_timeout(IDLE_TIME);
        let namespaces = self.shared.catalog().namespaces();
        let (report, flushed) = mpsc::channel();
        std::thread::Builder::new().name("flush".into()).spawn(move || {
            let failed = namespaces
                .into_iter()
                .filter_map(|it| Some(format!("{}: {}", it.uuid, it.disk.sync().err()?)));
            drop(report.send(failed.collect::<Vec<_>>()));
        })?;
        match flushed.recv_timeout(DRAIN_TIME_MAX) {
            Ok(failures) if failures.is_empty() => Ok(()),
            Ok(failures) => Err(Error::Flush(failures.join("; "))),
            Err(_) => Err(Error::Flush(format!("it took more than {DRAIN_TIME_MAX:?}"))),
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Err(error) = self.wind_up() {
            tracing::error!("{error}");
        }
    }
}

async fn tidy(shared: Arc<Shared>) {
    loop {
        shared.tidy.notified().await;
        tokio::time::sleep(IDLE_TIME).await;
        process::release_free_memory();
    }
}

/// The new sockets, each with its configured address.
type Sockets = Vec<(SocketAddr, TcpListener)>;

/// Binds the listeners that are new. Nothing is accepted on them until the configuration is in.
fn bind_all(
    config: &Config,
    current: &Catalog,
    runtime: &Runtime,
) -> Result<(Vec<Listener>, Sockets), ConfigError> {
    let _context = runtime.enter();
    let (mut listeners, mut sockets) = (Vec::new(), Vec::new());
    for (index, wanted) in config.listeners_or_default().into_iter().enumerate() {
        let address = wanted.address;
        let bound =
            match current.listeners.iter().find(|listener| listener.config.address == address) {
                Some(listener) => listener.bound,
                None => {
                    let ours = current.listeners.iter().any(|it| it.bound.port() == address.port());
                    let advice =
                        if ours { "; to change a listener on the same port, restart" } else { "" };
                    let failed = |why| {
                        config.error(
                            &format!("listener[{index}].address"),
                            format!("cannot listen on {address}: {why}{advice}"),
                        )
                    };
                    // `[::]` takes IPv4 too, unless another listener wants that port.
                    let shares_port = config
                        .listeners
                        .iter()
                        .any(|it| it.address.is_ipv4() && it.address.port() == address.port());
                    let (socket, bound) = bind(address, shares_port).map_err(failed)?;
                    sockets.push((address, socket));
                    bound
                }
            };
        listeners.push(Listener { config: wanted, bound });
    }
    Ok((listeners, sockets))
}

fn bind(address: SocketAddr, ipv6_only: bool) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, ipv6_only)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let bound = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, bound))
}
