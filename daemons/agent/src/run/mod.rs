//! `downstack run`: one command under one policy, with no service.

mod enclosure;
mod summary;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use downstack_control::agent::{ClassRule, Settings, State};
use downstack_control::{Size, Spec};
use nix::sys::signal::{self, SigSet, Signal};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use self::enclosure::Enclosure;
use self::summary::Meter;
use crate::agent::Agent;
use crate::catalog::Program;
use crate::signals::{Signals, restore_default};

const BASELINE: &str = "kernel";
const MEMORY_MIN: Size = Size(4 << 20);
/// All but the first are passed on to the command.
const SIGNALS: [Signal; 9] = {
    use Signal::*;
    [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH]
};

/// Run a command in a cgroup of its own, whose page cache a policy evicts
///
/// The command keeps its input, output, signals and exit status, and a summary goes to standard
/// error. It needs root and Linux 6.12 or later, and no running service.
#[derive(clap::Args)]
pub struct Args {
    /// A policy from `downstack policy list`, the path of an object, or `kernel` for the baseline
    #[arg(long, short)]
    policy: Spec,
    /// The cgroup's limit, such as 490MiB
    #[arg(long, short, value_name = "SIZE")]
    memory: Size,
    /// Give work a class: 1=thread:NAME or 1=file:PATH, with * and ?. May be repeated
    #[arg(long, value_name = "RULE")]
    class: Vec<ClassRule>,
    /// Count hits from the start, and not only near the limit
    #[arg(long)]
    count_hits: bool,
    /// Make the cgroup beneath this one, and not beneath the caller's or as a systemd scope
    #[arg(long, value_name = "CGROUP")]
    parent: Option<PathBuf>,
    /// Write the summary to this file, as JSON, and not to standard error
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Give the summary as one line of JSON
    #[arg(long)]
    json: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Args {
    /// Returns the command's exit status, or ends by the signal that ended it.
    pub fn run(self) -> Result<ExitCode> {
        let signals = Signals::block(&SIGNALS)?;
        // If the caller ignores it, there would be no word of the command's end.
        restore_default(Signal::SIGCHLD);
        ensure!(
            self.memory >= MEMORY_MIN,
            "--memory is at least {MEMORY_MIN}, not {}",
            self.memory
        );
        let settings = self.settings()?;
        let create =
            |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {path:?}"));
        let mut agent = settings.is_some().then(Agent::start).transpose()?;
        let enclosure = Enclosure::make(self.memory, self.parent.as_deref())?;
        if let Some(above) =
            enclosure.cgroup().ancestors().find(|it| matches!(it.claim(), Ok(None)))
        {
            let above = above.to_string();
            let _ = writeln!(
                io::stderr(),
                "downstack run: an agent manages {above:?}, and its policy covers this run too"
            );
        }
        if let (Some(agent), Some(settings)) = (&mut agent, &settings) {
            agent.manage(&[(enclosure.cgroup().clone(), settings)])?;
            wait_until_loaded(agent)?;
            agent.wake_for(&signals)?;
        }
        let file = self.summary.as_ref().map(create).transpose()?;
        let meter = Meter::start()?;
        let mut child = match self.spawn(&enclosure, &signals)? {
            Ok(child) => child,
            Err(error) => {
                let _ = writeln!(io::stderr(), "downstack run: {:?}: {error}", self.command[0]);
                return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                    127
                } else {
                    126
                }));
            }
        };
        let ended = supervise(&mut child, &mut agent, &signals)?;
        let summary = meter.finish(&self.policy, enclosure.cgroup(), agent)?;
        drop(enclosure);
        let written = match file {
            Some(mut file) => writeln!(file, "{}", serde_json::to_string(&summary)?),
            None if self.json => writeln!(io::stderr(), "{}", serde_json::to_string(&summary)?),
            None => write!(io::stderr(), "{summary}"),
        };
        if let Err(error) = written {
            let _ = writeln!(io::stderr(), "downstack run: cannot write the summary: {error}");
        }
        Ok(end_like(ended))
    }

    /// There are none for the baseline.
    fn settings(&self) -> Result<Option<Settings>> {
        if self.policy.name() == BASELINE {
            self.policy.allow(&[])?;
            return Ok(None);
        }
        let mut settings = Settings::new(self.policy.clone());
        (settings.classes, settings.count_hits) = (self.class.clone(), self.count_hits);
        if let Err((_, why)) = settings.check() {
            bail!(why);
        }
        Program::find(&settings)?;
        Ok(Some(settings))
    }

    /// The inner error is the command's own.
    #[expect(unsafe_code, reason = "the child joins its cgroup between fork and exec")]
    fn spawn(&self, enclosure: &Enclosure, signals: &Signals) -> Result<io::Result<Child>> {
        let (door, mask) = (enclosure.door()?, signals.inherited_mask);
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env("DOWNSTACK_CGROUP", enclosure.cgroup().folder());
        let enter = move || {
            rustix::io::write(&door, b"0")?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        Ok(unsafe { command.pre_exec(enter) }.spawn())
    }
}

fn wait_until_loaded(agent: &mut Agent) -> Result<()> {
    while let Some(status) = agent.status()?.cgroups.pop() {
        match (status.state, status.reason) {
            (State::Loading, _) => agent.turn().map(drop)?,
            (State::Failed, Some(why)) => bail!("cannot use the policy: {why}"),
            _ => break,
        }
    }
    Ok(())
}

/// If the agent fails it is dropped, and the command goes on under the kernel.
fn supervise(
    child: &mut Child,
    agent: &mut Option<Agent>,
    signals: &Signals,
) -> Result<ExitStatus> {
    let id = Pid::from_raw(child.id().try_into()?);
    loop {
        match agent.as_mut().map(Agent::turn) {
            Some(Ok(false)) => continue,
            Some(Ok(true)) => {}
            Some(Err(error)) => {
                let _ = writeln!(io::stderr(), "downstack run: the kernel is in charge: {error:#}");
                *agent = None;
            }
            None => drop(poll(&mut [PollFd::new(signals, PollFlags::IN)], None)),
        }
        while let Some(received) = signals.next() {
            let is_shared = received.is_from_kernel && received.signal != Signal::SIGHUP;
            if received.signal != Signal::SIGCHLD && !is_shared {
                let _ = signal::kill(id, received.signal);
            }
        }
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
    }
}

fn end_like(ended: ExitStatus) -> ExitCode {
    if let Some(signal) = ended.signal().and_then(|number| Signal::try_from(number).ok()) {
        // Any core dump is the command's to leave.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        restore_default(signal);
        let _ = SigSet::from(signal).thread_unblock();
        let _ = signal::raise(signal);
    }
    ExitCode::from(ended.code().or(ended.signal().map(|it| 128 + it)).unwrap_or(2) as u8)
}
