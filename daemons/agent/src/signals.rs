//! Signals, as something to read.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub(crate) struct Signals {
    source: SignalFd,
    /// What was blocked before.
    pub(crate) inherited_mask: SigSet,
}

pub(crate) struct Received {
    pub(crate) signal: Signal,
    /// A terminal sends its signals to the whole process group.
    pub(crate) is_from_kernel: bool,
}

impl Signals {
    /// Call it before any thread is started, so that they all block these.
    pub(crate) fn block(signals: &[Signal]) -> Result<Self> {
        let set = SigSet::from_iter(signals.iter().copied());
        let inherited_mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let source = SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { source, inherited_mask })
    }

    pub(crate) fn next(&self) -> Option<Received> {
        let info = self.source.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        Some(Received { signal, is_from_kernel: info.ssi_code == libc::SI_KERNEL })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}

#[expect(unsafe_code, reason = "setting an action is unsafe for handlers")]
pub(crate) fn restore_default(signal: Signal) {
    // SAFETY: the default action runs no code of ours.
    let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) };
}
