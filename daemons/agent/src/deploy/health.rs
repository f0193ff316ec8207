//! Asks the running daemons how a release is doing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use downstack_control::agent::{self, CgroupStatus, Request, Response, State};
use downstack_control::deployed::{Kind, Release};
use downstack_control::target;
use rustix::event::{PollFd, PollFlags, poll};

use super::say;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// For the daemons to take up a release.
const SWITCH_WAIT_MAX: Duration = Duration::from_secs(60);
/// The target looks for deployments more often than this.
const TARGET_DELAY_MAX: Duration = Duration::from_millis(1500);
/// With fewer pages read or calls made, a ratio says nothing.
const PAGES_MIN: u64 = 10_000;
const CALLS_MIN: u64 = 20;

/// Their control sockets.
pub(super) struct Daemons {
    pub(super) agent: PathBuf,
    pub(super) target: PathBuf,
}

#[derive(Clone, Copy)]
pub(super) struct Watch {
    pub(super) time: Duration,
    /// How much a ratio may rise.
    pub(super) tolerance: f64,
}

/// Reads and misses by cgroup, or calls and failures of the function.
type Counts = BTreeMap<String, [u64; 2]>;

/// The share that went badly between two readings, for each that had enough to tell.
type Ratios = BTreeMap<String, f64>;

fn ratios(kind: Kind, from: &Counts, to: &Counts) -> Ratios {
    let least = if kind == Kind::Policy { PAGES_MIN } else { CALLS_MIN };
    let ratio = |(name, now): (&String, &[u64; 2])| {
        let then = from.get(name).copied().unwrap_or_default();
        let (all, bad) = (now[0].checked_sub(then[0])?, now[1].checked_sub(then[1])?);
        (all >= least).then(|| (name.clone(), (bad as f64 / all as f64).min(1.0)))
    };
    to.iter().filter_map(ratio).collect()
}

fn reads<'a>(cgroups: impl IntoIterator<Item = &'a CgroupStatus>) -> Counts {
    cgroups
        .into_iter()
        .map(|it| (it.cgroup.clone(), [it.totals.pages_read, it.totals.pages_missed]))
        .collect()
}

/// Sleeps, and fails if whoever ordered the deployment has gone.
fn pause(time: Duration) -> Result<()> {
    let out = std::io::stdout();
    let is_closed =
        poll(&mut [PollFd::new(&out, PollFlags::empty())], Some(&time.try_into()?)) == Ok(1);
    ensure!(!is_closed, "the connection was lost");
    Ok(())
}

impl Daemons {
    fn agent(&self) -> Result<agent::Status> {
        match agent::ask(&self.agent, &Request::Status)? {
            Response::Status(status) => Ok(status),
            other => bail!("the agent answered {other:?}"),
        }
    }

    fn target(&self) -> Result<target::Status> {
        Ok(target::Status::ask(&self.target)?)
    }

    /// The folder that the daemon for this kind follows, or with none, whichever is running.
    pub(super) fn folder(&self, kind: Option<Kind>) -> Result<PathBuf> {
        const OLD: &str = "the daemon that is running follows no deployments; restart it";
        let agent = self.agent().and_then(|it| it.deployed.context(OLD));
        let target = || self.target()?.deployed.context(OLD);
        match (kind, agent) {
            (Some(Kind::Policy), agent) | (None, agent @ Ok(_)) => agent,
            (None, Err(error)) => target().map_err(|other| anyhow::anyhow!("{error}, and {other}")),
            (Some(Kind::Function), agent) => {
                let folder = target()?;
                if let Some(other) = agent.ok().filter(|other| *other != folder) {
                    bail!(
                        "the target follows {folder:?} and the agent {other:?}; give both the same `deployed`"
                    );
                }
                Ok(folder)
            }
        }
    }

    /// How things go without the release, over half as long as it is to be watched.
    pub(super) fn baseline(&self, release: &Release, watch: Watch) -> Result<Ratios> {
        let read = || match release.kind {
            Kind::Policy => Ok(reads(&self.agent()?.cgroups)),
            Kind::Function => anyhow::Ok(calls(&self.target()?, release)),
        };
        let first = read()?;
        if !first.is_empty() && !watch.time.is_zero() {
            say(format_args!("measuring what is there now, for {:?}", watch.time / 2))?;
            pause(watch.time / 2)?;
        }
        Ok(ratios(release.kind, &first, &read()?))
    }

    /// Fails, with the reason, unless the release at `path` comes up and stays healthy. Its ratios are
    /// those of the second half of the time, since a policy has first to learn.
    pub(super) fn watch(
        &self,
        release: &Release,
        path: Option<&Path>,
        before: &Ratios,
        watch: Watch,
    ) -> Result<()> {
        let read = || match release.kind {
            Kind::Policy => self.policy(release, path),
            Kind::Function => self.function(release),
        };
        let deadline = Instant::now() + SWITCH_WAIT_MAX;
        let mut counts = loop {
            if let Some(counts) = read()? {
                break counts;
            }
            ensure!(Instant::now() < deadline, "it was not in use after {SWITCH_WAIT_MAX:?}");
            pause(POLL_INTERVAL)?;
        };
        say(format_args!("switched; watching it for {:?}", watch.time))?;
        let (started, mut halfway) = (Instant::now(), counts.clone());
        while started.elapsed() < watch.time {
            pause(POLL_INTERVAL)?;
            counts = read()?.unwrap_or(counts);
            if started.elapsed() < watch.time / 2 && release.kind == Kind::Policy {
                halfway.clone_from(&counts);
            }
        }
        let after = ratios(release.kind, &halfway, &counts);
        let (what, usual) = if release.kind == Kind::Policy {
            ("reads miss", None)
        } else {
            ("calls fail", Some(0.0))
        };
        for name in counts.keys() {
            let (then, Some(&now)) = (before.get(name).copied(), after.get(name)) else {
                say(format_args!("{name:?}: too little was measured to judge it"))?;
                continue;
            };
            let against = then
                .map(|then| format!(", against {:.1}% before", 100.0 * then))
                .unwrap_or_default();
            let finding = format!("{name:?}: {:.1}% of {what}{against}", 100.0 * now);
            ensure!(then.or(usual).is_none_or(|then| now <= then + watch.tolerance), "{finding}");
            say(finding)?;
        }
        Ok(())
    }

    /// `None` while it is being loaded.
    fn policy(&self, release: &Release, path: Option<&Path>) -> Result<Option<Counts>> {
        let (status, name) = (self.agent()?, path.unwrap_or(release.spec.name().as_ref()));
        let uses = |it: &&CgroupStatus| {
            it.policy.as_ref().is_some_and(|policy| Path::new(policy.name()) == name)
        };
        let users: Vec<_> = status.cgroups.iter().filter(uses).collect();
        if users.is_empty() {
            match release.cgroups.iter().find(|it| status.unmatched.contains(it)) {
                Some(selector) => bail!("{selector} names no cgroup"),
                None if release.cgroups.is_empty() => {
                    bail!("no cgroup here has a policy of that name; give --cgroup")
                }
                None => {
                    bail!("`downstack policy set` or `unset` overrides it; reload the agent first")
                }
            }
        }
        if let Some(failed) = users.iter().find(|it| it.state == State::Failed) {
            bail!(
                "it failed in {:?}: {}",
                failed.cgroup,
                failed.reason.as_deref().unwrap_or_default()
            );
        }
        Ok(users.iter().all(|it| it.state != State::Loading).then(|| reads(users)))
    }

    /// `None` until the target has it.
    fn function(&self, release: &Release) -> Result<Option<Counts>> {
        let (status, name) = (self.target()?, release.spec.name());
        if let Some(error) =
            status.deployment_error.as_ref().filter(|it| it.starts_with(&format!("{name}:")))
        {
            bail!("the target refuses {error}");
        }
        let has_it =
            status.functions.iter().any(|it| it.name == name && it.sha256 == release.sha256);
        Ok(has_it.then(|| calls(&status, release)))
    }

    /// Waits until a release has been let go of. Returns a line for each cgroup that has failed.
    pub(super) fn settle(&self, release: &Release) -> Vec<String> {
        if release.kind == Kind::Function {
            std::thread::sleep(TARGET_DELAY_MAX);
            return Vec::new();
        }
        let deadline = Instant::now() + SWITCH_WAIT_MAX;
        loop {
            // An agent that is not running has let go.
            let cgroups = self.agent().unwrap_or_default().cgroups;
            if cgroups.iter().all(|it| it.state != State::Loading) || Instant::now() > deadline {
                let failed = cgroups.into_iter().filter(|it| it.state == State::Failed);
                let line = |it: CgroupStatus| {
                    format!(
                        "the kernel is in charge of {:?}: {}",
                        it.cgroup,
                        it.reason.unwrap_or_default()
                    )
                };
                return failed.map(line).collect();
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn calls(status: &target::Status, release: &Release) -> Counts {
    let named = status.functions.iter().filter(|it| it.name == release.spec.name());
    named.map(|it| (it.name.clone(), [it.lengths.count(), it.failures])).collect()
}
