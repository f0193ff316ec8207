//! Makes this process and the command look like one, as they would be under `env`.
//!
//! The command stays in the caller's process group, so a terminal and a shell's job control treat
//! it as they always do. Signals that are sent to this process alone are passed on, and this process
//! stops when the command does.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGXCPU, c_int};
use rustix::process::{Pid, WaitId, WaitIdOptions, getpgid, getpgrp, getpid, waitid};

use super::witness::Witness;
use crate::signals::{Received, Signals, is_pending, restore_default, take, take_default_action};

const STOPS: [c_int; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

pub(crate) struct Relay {
    signals: Signals,
    witness: Witness,
}

impl Relay {
    /// Call it before any thread is started. Signals wait from now until the command has started.
    pub(crate) fn start() -> Result<Self> {
        let signals = Signals::block_all()?;
        // If the caller ignores it, there would be no word of the command's end.
        restore_default(SIGCHLD);
        Ok(Self { signals, witness: Witness::start()? })
    }

    /// Call it just before the command starts, which has missed what the group was sent so far.
    pub(super) fn begin(&mut self) {
        self.witness.forget();
    }

    /// Passes on the signals that have come.
    pub(super) fn pass_on(&mut self, command: Pid) {
        while let Some(received) = self.signals.next() {
            if let Some(id) = self.recipient(received, command) {
                received.send_to(id);
            }
        }
    }

    /// The process that has yet to get this signal or, below zero, the group.
    fn recipient(&mut self, received: Received, command: Pid) -> Option<i32> {
        let Received { number, sender, .. } = received;
        let is_about_us = match sender {
            // The kernel gives our own id for SIGPIPE and SIGXFSZ.
            Some(id) => id == std::process::id(),
            None => matches!(number, SIGCHLD | SIGXCPU),
        };
        if is_about_us {
            return None;
        }
        let was_for_group = self.witness.has_seen(number);
        if sender == Some(self.witness.id()) || is_cancelled(number) {
            return None;
        }
        if !was_for_group {
            return Some(command.as_raw_pid());
        }
        // Instances of an ordinary signal merge while they wait. One that has come meanwhile may have
        // merged in the witness and not here, and would then pass for ours alone.
        while number < libc::SIGRTMIN() && take(number).is_some() {
            self.witness.has_seen(number);
        }
        // A command that makes a group of its own, as `timeout` does, would in our place lead this one.
        let has_own_group = getpgid(Some(command)) == Ok(command);
        (has_own_group && getpgrp() == getpid()).then(|| -command.as_raw_pid())
    }

    /// If the command is stopped, stops by the same signal until either of us is continued.
    pub(super) fn stop_with(&mut self, command: Pid) {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(command), options).ok().flatten();
        let Some(number) = status.and_then(|it| it.stopping_signal()) else { return };
        self.witness.follow(command);
        // To stop would discard it. It is passed on first.
        if !is_pending(SIGCONT) {
            take_default_action(number);
        }
    }
}

/// It is readable when a signal has come.
impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}

/// SIGCONT and the signals that stop a process each discard the other kind, in the witness too.
fn is_cancelled(number: c_int) -> bool {
    match number {
        SIGCONT => STOPS.into_iter().any(is_pending),
        _ => STOPS.contains(&number) && is_pending(SIGCONT),
    }
}
