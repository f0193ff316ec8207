//! Whether a disk can be served, and whether it answers.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

use downstack_nvme::Status;
use parking_lot::Mutex;

/// How long hosts are kept waiting for a disk that is offline. Linux waits as long for a target
/// that it cannot reach.
const OUTAGE_WAIT_MAX: Duration = Duration::from_secs(600);

/// Why a disk is offline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It cannot be opened, or is not what was served before.
    Unavailable,
    /// Its last name was removed while it was served.
    Deleted,
    /// It still has a name, but its path leads to another file.
    Replaced,
    /// It has lost blocks that hosts know of.
    CutShort,
    /// The device was pulled, or the filesystem has failed.
    Gone,
}

#[derive(Clone, Debug)]
pub(crate) struct Outage {
    pub(crate) cause: Cause,
    /// For the operator.
    pub(crate) reason: String,
    pub(crate) since: Instant,
}

impl Outage {
    pub(crate) fn new(cause: Cause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into(), since: Instant::now() }
    }
}

impl From<std::io::Error> for Outage {
    fn from(error: std::io::Error) -> Self {
        Self::new(Cause::Unavailable, error.to_string())
    }
}

/// A disk never comes back online: its namespace gets a new one that has been opened afresh.
#[derive(Debug, Default)]
pub(crate) struct Health {
    /// Whether `state` has an outage. Workers read this for each command.
    is_offline: AtomicBool,
    state: Mutex<State>,
    /// The thread to wake when the disk goes offline.
    keeper: OnceLock<Thread>,
}

#[derive(Debug, Default)]
struct State {
    outage: Option<Outage>,
    stalled_since: Option<Instant>,
    is_moved: bool,
}

impl Health {
    pub(crate) fn report_to(&self, keeper: &Thread) {
        self.keeper.get_or_init(|| keeper.clone());
    }

    #[inline]
    pub(crate) fn is_offline(&self) -> bool {
        self.is_offline.load(Ordering::Acquire)
    }

    pub(crate) fn outage(&self) -> Option<Outage> {
        self.state.lock().outage.clone()
    }

    /// The first cause that is found is the one that stays.
    pub(super) fn go_offline(&self, path: &Path, outage: Outage) {
        let mut state = self.state.lock();
        if state.outage.is_none() {
            tracing::error!("{} is offline: {}", path.display(), outage.reason);
            state.outage = Some(outage);
            self.is_offline.store(true, Ordering::Release);
            self.keeper.get().inspect(|keeper| keeper.unpark());
        }
    }

    /// Says why a disk that stands in for another is offline, and whether that is news.
    pub(crate) fn explain(&self, outage: Outage) -> bool {
        let reason = outage.reason.clone();
        let earlier = self.state.lock().outage.replace(outage);
        self.is_offline.store(true, Ordering::Release);
        earlier.is_none_or(|earlier| earlier.reason != reason)
    }

    /// What a command for this disk is answered with while it is offline.
    ///
    /// Linux sends a command again after a path error, on another path if it has one, and does not
    /// count that as a failure. So a mounted filesystem waits for the disk to come back.
    #[cold]
    pub(crate) fn refusal(&self) -> Status {
        match &self.state.lock().outage {
            Some(outage) if outage.since.elapsed() < OUTAGE_WAIT_MAX => Status::INTERNAL_PATH_ERROR,
            _ => Status::NAMESPACE_NOT_READY,
        }
    }

    pub(super) fn set_moved(&self, path: &Path, is_moved: bool) {
        let was_moved = std::mem::replace(&mut self.state.lock().is_moved, is_moved);
        if is_moved && !was_moved {
            let path = path.display();
            tracing::warn!("{path} has been moved, so a restart would not find it");
        }
    }

    /// Whether the file is still served, though nothing is at its path.
    pub(crate) fn is_moved(&self) -> bool {
        self.state.lock().is_moved
    }

    /// Notes an operation that has been on the disk since `since`, and says whether that is news.
    pub(crate) fn begin_stall(&self, since: Instant) -> bool {
        let mut state = self.state.lock();
        let earlier = state.stalled_since;
        state.stalled_since = Some(earlier.map_or(since, |earlier| earlier.min(since)));
        earlier.is_none()
    }

    /// Notes that such an operation has ended. Returns how long the stall has lasted.
    pub(crate) fn end_stall(&self) -> Option<Duration> {
        self.state.lock().stalled_since.take().map(|since| since.elapsed())
    }

    pub(crate) fn stalled_for(&self) -> Option<Duration> {
        self.state.lock().stalled_since.map(|since| since.elapsed())
    }
}
