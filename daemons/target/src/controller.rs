//! What a controller's admin queue and its I/O queues share.
//!
//! The admin side publishes an immutable [`View`] and raises a counter. A worker keeps its own
//! reference and reads only that counter, once for each batch of commands.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use downstack_nvme::{Command, Nqn, Status};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::limits::{ERROR_LOG_ENTRIES, IO_QUEUES_MAX};
use crate::registry::Registry;
use crate::storage::Namespace;
use crate::subsystem::{Grant, Subsystem};

/// Who has connected, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) host: Nqn,
    pub(crate) host_id: [u8; 16],
    /// The configured address of the listener that it came through.
    pub(crate) listener: SocketAddr,
}

/// One association of a host with a subsystem.
#[derive(Debug)]
pub(crate) struct Controller {
    pub(crate) id: u16,
    /// Unlike `id`, never used twice in this process.
    pub(crate) serial: u64,
    pub(crate) peer: Peer,
    pub(crate) subsystem: Arc<Subsystem>,
    /// Wakes the admin queue when the view has changed.
    pub(crate) changed: Notify,
    epoch: AtomicU64,
    state: Mutex<State>,
}

/// All that decides what a controller's commands may do.
#[derive(Clone, Debug)]
pub(crate) struct View {
    /// In order of NSID.
    pub(crate) namespaces: Arc<[Arc<Namespace>]>,
    pub(crate) grant: Grant,
    /// `None` until the host opts in.
    pub(crate) registry: Option<Registry>,
    /// Whether the host has set CC.EN, and has not shut the controller down.
    pub(crate) enabled: bool,
    /// Counts resets. An I/O queue from before one is dead.
    pub(crate) life: u64,
    /// The controller has ended, for good.
    pub(crate) closed: bool,
    /// Whether the host has turned the volatile write cache off, which makes every write FUA.
    pub(crate) write_through: bool,
}

impl View {
    #[inline]
    pub(crate) fn position(&self, nsid: u32) -> Option<usize> {
        self.namespaces.binary_search_by_key(&nsid, |namespace| namespace.nsid).ok()
    }

    pub(crate) fn namespace(&self, nsid: u32) -> Option<&Arc<Namespace>> {
        self.position(nsid).map(|index| &self.namespaces[index])
    }

    /// Ends the I/O queues, and forgets what a reset forgets.
    pub(crate) fn reset(&mut self) {
        (self.enabled, self.write_through, self.registry) = (false, false, None);
        self.life += 1;
    }
}

#[derive(Debug)]
struct State {
    view: Arc<View>,
    io_queues_allowed: u16,
    /// The life and ID of each connected I/O queue.
    io_queues: BTreeSet<(u64, u16)>,
    /// The newest first.
    errors: VecDeque<LoggedError>,
}

/// An entry of the Error Information log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoggedError {
    pub(crate) number: u64,
    pub(crate) queue_id: u16,
    pub(crate) command: Command,
    pub(crate) status: Status,
}

/// An I/O queue's place in its controller, which is given up when this is dropped.
#[derive(Debug)]
pub(crate) struct Membership {
    pub(crate) controller: Arc<Controller>,
    pub(crate) life: u64,
    queue_id: u16,
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.controller.state.lock().io_queues.remove(&(self.life, self.queue_id));
    }
}

/// Why an I/O queue cannot join.
#[derive(Clone, Copy, Debug)]
pub(crate) enum JoinError {
    NotEnabled,
    BadQueueId,
}

impl Controller {
    pub(crate) fn new(id: u16, peer: Peer, subsystem: Arc<Subsystem>, grant: Grant) -> Self {
        static LAST_SERIAL: AtomicU64 = AtomicU64::new(0);
        let namespaces = Arc::clone(&subsystem.settings().namespaces);
        let view = View {
            namespaces,
            grant,
            registry: None,
            enabled: false,
            life: 0,
            closed: false,
            write_through: false,
        };
        let state = State {
            view: Arc::new(view),
            io_queues_allowed: IO_QUEUES_MAX,
            io_queues: BTreeSet::new(),
            errors: VecDeque::new(),
        };
        Self {
            id,
            serial: LAST_SERIAL.fetch_add(1, Ordering::Relaxed) + 1,
            peer,
            subsystem,
            changed: Notify::new(),
            epoch: AtomicU64::new(0),
            state: Mutex::new(state),
        }
    }

    /// Changes whenever the view does. Read it before the view.
    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    pub(crate) fn view(&self) -> Arc<View> {
        Arc::clone(&self.state.lock().view)
    }

    /// Publishes a changed view. An idle queue sees it only when its worker is told to review.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut View) -> T) -> T {
        let result = change(Arc::make_mut(&mut self.state.lock().view));
        self.epoch.fetch_add(1, Ordering::Release);
        self.changed.notify_one();
        result
    }

    pub(crate) fn close(&self) {
        self.change(|view| {
            view.reset();
            view.closed = true;
        });
    }

    /// Takes up the subsystem's current namespaces and permissions, or ends if it has none left.
    pub(crate) fn follow_settings(&self) {
        let settings = self.subsystem.settings();
        let served = settings.config.is_served_at(self.peer.listener);
        let Some(grant) = settings.grant(&self.peer.host).filter(|_| served) else {
            tracing::info!(host = %self.peer.host, subsystem = %self.subsystem.nqn, "access revoked");
            return self.close();
        };
        self.change(|view| {
            view.namespaces = Arc::clone(&settings.namespaces);
            view.registry = view.registry.take().filter(|_| grant.functions);
            view.grant = grant;
        });
    }

    pub(crate) fn io_queues_allowed(&self) -> u16 {
        self.state.lock().io_queues_allowed
    }

    /// Sets how many I/O queues may connect. False if some already have.
    pub(crate) fn allow_io_queues(&self, count: u16) -> bool {
        let mut state = self.state.lock();
        let unused = state.io_queues.last().is_none_or(|&(life, _)| life != state.view.life);
        if unused {
            state.io_queues_allowed = count;
        }
        unused
    }

    pub(crate) fn join(self: &Arc<Self>, queue_id: u16) -> Result<Membership, JoinError> {
        let mut state = self.state.lock();
        let life = state.view.life;
        if !state.view.enabled {
            return Err(JoinError::NotEnabled);
        }
        if queue_id > state.io_queues_allowed || !state.io_queues.insert((life, queue_id)) {
            return Err(JoinError::BadQueueId);
        }
        Ok(Membership { controller: Arc::clone(self), life, queue_id })
    }

    pub(crate) fn log_error(&self, queue_id: u16, command: Command, status: Status) {
        let errors = &mut self.state.lock().errors;
        let number = errors.front().map_or(0, |newest| newest.number) + 1;
        errors.truncate(ERROR_LOG_ENTRIES - 1);
        errors.push_front(LoggedError { number, queue_id, command, status });
    }

    pub(crate) fn errors(&self) -> VecDeque<LoggedError> {
        self.state.lock().errors.clone()
    }
}
