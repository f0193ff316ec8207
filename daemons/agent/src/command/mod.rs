//! A user's command in a cgroup of its own. It keeps its input, output, signals and exit status.

mod enclosure;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, ExitCode, ExitStatus};

use anyhow::Result;
use nix::sys::signal::{self, SigSet, Signal};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

pub(crate) use self::enclosure::Enclosure;
use crate::signals::{Signals, restore_default};

/// All but the first are passed on to the command.
const SIGNALS: [Signal; 9] = {
    use Signal::*;
    [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH]
};

/// Call it before any thread is started.
pub(crate) fn block_signals() -> Result<Signals> {
    let signals = Signals::block(&SIGNALS)?;
    // If the caller ignores it, there would be no word of the command's end.
    restore_default(Signal::SIGCHLD);
    Ok(signals)
}

pub(crate) struct Command<'a> {
    child: process::Child,
    signals: &'a Signals,
}

impl<'a> Command<'a> {
    /// If it cannot be run, `caller` says so, and the inner error is the status that a shell gives.
    #[expect(unsafe_code, reason = "the child joins its cgroup between fork and exec")]
    pub(crate) fn spawn(
        caller: &str,
        words: &[OsString],
        enclosure: &Enclosure,
        signals: &'a Signals,
    ) -> Result<Result<Self, ExitCode>> {
        let (door, mask) = (enclosure.door()?, signals.inherited_mask);
        let mut command = process::Command::new(&words[0]);
        command.args(&words[1..]).env("DOWNSTACK_CGROUP", enclosure.cgroup().folder());
        let enter = move || {
            rustix::io::write(&door, b"0")?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        let spawned = unsafe { command.pre_exec(enter) }.spawn();
        Ok(spawned.map(|child| Self { child, signals }).map_err(|error| {
            let _ = writeln!(io::stderr(), "{caller}: {:?}: {error}", words[0]);
            ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        }))
    }

    /// Passes on the signals that have come, and says whether it has ended.
    pub(crate) fn attend(&mut self) -> Result<Option<ExitStatus>> {
        while let Some(received) = self.signals.next() {
            let is_shared = received.is_from_kernel && received.signal != Signal::SIGHUP;
            if received.signal != Signal::SIGCHLD && !is_shared {
                let _ = signal::kill(Pid::from_raw(self.child.id().try_into()?), received.signal);
            }
        }
        Ok(self.child.try_wait()?)
    }

    /// Does that until it has.
    pub(crate) fn wait(&mut self) -> Result<ExitStatus> {
        loop {
            if let Some(status) = self.attend()? {
                return Ok(status);
            }
            let _ = poll(&mut [PollFd::new(self.signals, PollFlags::IN)], None);
        }
    }
}

/// Returns the command's exit status, or ends by the signal that ended it.
pub(crate) fn end_like(ended: ExitStatus) -> ExitCode {
    if let Some(signal) = ended.signal().and_then(|number| Signal::try_from(number).ok()) {
        // Any core dump is the command's to leave.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        restore_default(signal);
        let _ = SigSet::from(signal).thread_unblock();
        let _ = signal::raise(signal);
    }
    ExitCode::from(ended.code().or(ended.signal().map(|it| 128 + it)).unwrap_or(2) as u8)
}
