//! The agent's place in the scheduler.
//!
//! A reader fills a few MiB of headroom in a millisecond or two, so the agent runs at the lowest
//! real-time priority. It gives that up while it is busy enough to starve others.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(500);
/// The share of a window spent working, above which priority is given up, and below which it is
/// taken again.
const BUSY_SHARE_MAX: f64 = 0.7;
const BUSY_SHARE_TO_RESUME: f64 = 0.5;

pub(crate) struct Priority {
    is_raised: bool,
    since: Instant,
    slept: Duration,
}

impl Priority {
    /// Raises the calling thread's, but not that of the threads and processes that it starts.
    pub(crate) fn raise() -> Self {
        Scheduling::inherited();
        if !schedule(true) {
            tracing::info!("real-time priority is refused, so the kernel may make more evictions");
        }
        Self { is_raised: true, since: Instant::now(), slept: Duration::ZERO }
    }

    pub(crate) fn note_sleep(&mut self, from: Instant, to: Instant) {
        self.slept += to - from;
        if to - self.since >= WINDOW {
            let busy = 1.0 - self.slept.div_duration_f64(to - self.since);
            let raises = busy < if self.is_raised { BUSY_SHARE_MAX } else { BUSY_SHARE_TO_RESUME };
            if raises != self.is_raised {
                schedule(raises);
            }
            *self = Self { is_raised: raises, since: to, slept: Duration::ZERO };
        }
    }
}

fn schedule(is_real_time: bool) -> bool {
    let class = if is_real_time { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    set_class(class | libc::SCHED_RESET_ON_FORK, is_real_time.into())
}

#[expect(unsafe_code, reason = "no crate that we use wraps sched_setscheduler(2)")]
fn set_class(class: libc::c_int, priority: libc::c_int) -> bool {
    // SAFETY: the kernel reads its `sched_param`, which is one integer, during the call.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, class, &raw const priority) == 0 }
}

/// A place in the scheduler, as `nice` and `chrt` set it. The child of a raised thread has lost it.
#[derive(Clone, Copy)]
pub(crate) struct Scheduling {
    class: libc::c_int,
    priority: libc::c_int,
    niceness: i32,
}

impl Scheduling {
    /// The one that this process had before any [`Priority`] was raised.
    #[expect(unsafe_code, reason = "no crate that we use wraps sched_getscheduler(2)")]
    pub(crate) fn inherited() -> Self {
        static INHERITED: OnceLock<Scheduling> = OnceLock::new();
        *INHERITED.get_or_init(|| {
            let mut priority: libc::c_int = 0;
            // SAFETY: the kernel writes its `sched_param`, which is one integer, during the call.
            unsafe { libc::syscall(libc::SYS_sched_getparam, 0, &raw mut priority) };
            // SAFETY: it takes no pointer.
            let class = unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) } as libc::c_int;
            let niceness = rustix::process::getpriority_process(None).unwrap_or(0);
            Self { class, priority, niceness }
        })
    }

    /// Gives it to the calling thread. This only makes system calls.
    pub(crate) fn restore(self) {
        set_class(self.class, self.priority);
        let _ = rustix::process::setpriority_process(None, self.niceness);
    }
}
