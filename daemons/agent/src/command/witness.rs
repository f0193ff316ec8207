//! A second process in the caller's process group, which tells who a signal was for.
//!
//! A signal does not say whether it was sent to a process or to its group. The command is in the
//! group too, so it must be passed only the first kind. The witness blocks every signal and nobody
//! knows its id, so those that wait in it are of the second kind.
//!
//! It also continues this process, when this has stopped with the command and somebody has then
//! continued the command alone.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use libc::c_int;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getppid, kill_process, waitid};

use crate::signals::{is_pending, take};
use crate::threads::Thread;

/// It is not the program's name, so that a signal sent by that name does not pass for a group's.
const NAME: &str = "signal-witness";
/// How often either process looks whether the one that it waits for is stopped.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// How often the witness looks for signals that were sent to it alone.
const STRAY_INTERVAL: Duration = Duration::from_millis(200);
/// How many times `LOOK_INTERVAL` an answer may take.
const ANSWER_INTERVALS_MAX: u32 = 600;
const SIGNAL_MAX: c_int = 64;

/// A request is one of these and an argument. Its answer is one byte.
mod request {
    /// Forget all the signals that have come.
    pub(super) const FORGET: i32 = 0;
    /// Take one instance of this signal, and say whether there was one.
    pub(super) const TAKE: i32 = 1;
    /// Until the next request, continue your parent whenever this process is not stopped.
    pub(super) const FOLLOW: i32 = 2;
}

/// If it fails to answer, it is ended, and has seen nothing from then on.
pub(super) struct Witness {
    child: Child,
    socket: UnixStream,
}

impl Witness {
    /// All signals must be blocked, so that it starts that way.
    pub(super) fn start() -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(LOOK_INTERVAL))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).arg("witness");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let child = command.spawn().context("cannot start a process to watch for signals")?;
        Ok(Self { child, socket })
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn forget(&mut self) {
        self.ask(request::FORGET, 0);
    }

    /// Whether the group has been sent this signal. Each instance is told of once.
    pub(super) fn has_seen(&mut self, number: c_int) -> bool {
        // The kernel signals a group's members one by one, under a lock that setpgid waits for. It
        // has no more to do here, since the witness has run exec.
        let id = Some(Pid::from_child(&self.child));
        let _ = rustix::process::setpgid(id, Some(rustix::process::getpgrp()));
        self.ask(request::TAKE, number)
    }

    pub(super) fn follow(&mut self, command: Pid) {
        self.ask(request::FOLLOW, command.as_raw_pid());
    }

    fn ask(&mut self, request: i32, argument: i32) -> bool {
        self.try_ask(request, argument).unwrap_or_else(|_| {
            let _ = self.child.kill();
            false
        })
    }

    fn try_ask(&mut self, request: i32, argument: i32) -> io::Result<bool> {
        let bytes: [u8; 8] = zerocopy::transmute!([request, argument]);
        self.socket.write_all(&bytes)?;
        let id = Pid::from_child(&self.child);
        let mut answer = [0];
        for _ in 0..ANSWER_INTERVALS_MAX {
            // SIGSTOP to the group stops it too, and SIGCONT may have come to us alone.
            if waitid(WaitId::Pid(id), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG)?.is_some() {
                kill_process(id, Signal::CONT)?;
            }
            match self.socket.read_exact(&mut answer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return read.map(|()| answer == [1]),
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The witness's own side. It answers on its standard input, until that is closed.
pub fn witness() -> Result<ExitCode> {
    let parent = getppid().context("it has no parent")?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut followed = None;
    let mut strays: Vec<c_int> = Vec::new();
    loop {
        let interval = if followed.is_some() { LOOK_INTERVAL } else { STRAY_INTERVAL };
        socket.set_read_timeout(Some(interval))?;
        let mut bytes = [0u8; 8];
        match socket.read_exact(&mut bytes) {
            Ok(()) => {
                followed = None;
                strays.clear();
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::WouldBlock && followed.is_none() => {
                strays = forget_strays(parent, &strays);
                continue;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let command = followed.and_then(Thread::first_of);
                if !command.is_some_and(|it| it.is_stopped()) {
                    kill_process(parent, Signal::CONT)?;
                }
                continue;
            }
            Err(_) => return Ok(ExitCode::SUCCESS),
        }
        let [request, argument]: [i32; 2] = zerocopy::transmute!(bytes);
        let mut has_seen = false;
        match request {
            request::TAKE => has_seen = take(argument).is_some_and(|it| it != parent.as_raw_pid()),
            request::FOLLOW => followed = Some(argument as u32),
            _ => (1..=SIGNAL_MAX).for_each(|number| while take(number).is_some() {}),
        }
        socket.write_all(&[has_seen.into()])?;
    }
}

/// A signal that was sent to the witness by its id would make the next one for its parent pass for
/// the group's. This forgets those that the parent has not had at two looks in a row, and returns
/// those for which this is the first.
fn forget_strays(parent: Pid, suspects: &[c_int]) -> Vec<c_int> {
    let mut strays = Vec::from_iter((1..=SIGNAL_MAX).filter(|&number| is_pending(number)));
    if !strays.is_empty() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", parent.as_raw_pid()));
        let status = status.unwrap_or_default();
        let mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"));
        let theirs =
            mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok()).unwrap_or(u64::MAX);
        strays.retain(|number| theirs >> (number - 1) & 1 == 0);
    }
    for number in strays.extract_if(.., |number| suspects.contains(number)) {
        while take(number).is_some() {}
    }
    strays
}
