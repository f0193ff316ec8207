//! What a run cost.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use downstack_control::agent::{Cgroup, CgroupStatus, State};
use downstack_control::{Size, Spec};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde::Serialize;

use crate::agent::Agent;

const BLOCK_BYTES: u64 = 512;

/// The readings before the command started.
pub(super) struct Meter {
    started: Instant,
    blocks_read: u64,
}

#[derive(Serialize)]
pub(super) struct Summary {
    policy: Spec,
    limit_bytes: Option<u64>,
    seconds: f64,
    /// By the command and all the descendants that were waited for, as the kernel counts it.
    bytes_read: u64,
    oom_kills: u64,
    agent_cpu_seconds: f64,
    agent_resident_bytes: u64,
    buffer_bytes: u64,
    /// There is none for the baseline.
    status: Option<CgroupStatus>,
}

impl Meter {
    pub(super) fn start() -> Result<Self> {
        Ok(Self { started: Instant::now(), blocks_read: blocks_read()? })
    }

    pub(super) fn finish(
        self,
        policy: &Spec,
        cgroup: &Cgroup,
        mut agent: Option<Agent>,
    ) -> Result<Summary> {
        let seconds = self.started.elapsed().as_secs_f64();
        let mut status = agent.as_mut().and_then(|agent| agent.status().ok()).unwrap_or_default();
        let own = getrusage(UsageWho::RUSAGE_SELF)?;
        Ok(Summary {
            policy: policy.clone(),
            limit_bytes: cgroup.levels().iter().map(|level| level.limit).min(),
            seconds,
            bytes_read: (blocks_read()? - self.blocks_read) * BLOCK_BYTES,
            oom_kills: cgroup.oom_kills(),
            agent_cpu_seconds: (own.user_time() + own.system_time()).num_microseconds() as f64
                / 1e6,
            agent_resident_bytes: anonymous_bytes().unwrap_or(0),
            buffer_bytes: status.buffer_bytes,
            status: status.cgroups.pop(),
        })
    }
}

fn blocks_read() -> Result<u64> {
    Ok(getrusage(UsageWho::RUSAGE_CHILDREN)?.block_reads().try_into()?)
}

fn anonymous_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = self.limit_bytes.map_or("no limit".into(), |bytes| Size(bytes).to_string());
        let (policy, read) = (&self.policy, Size(self.bytes_read));
        writeln!(
            f,
            "downstack run: {policy} with {limit}: {read} read from disk in {:.2} s",
            self.seconds
        )?;
        if self.oom_kills > 0 {
            writeln!(f, "  processes killed for lack of memory: {}", self.oom_kills)?;
        }
        let Some(status) = &self.status else { return Ok(()) };
        let totals = &status.totals;
        let hits = totals
            .hit_ratio
            .map_or("hits not counted".into(), |it| format!("{:.1}% hits", 100.0 * it));
        let share = totals.policy_share.map_or("nothing evicted".into(), |it| {
            format!("{:.1}% of evictions by the policy", 100.0 * it)
        });
        writeln!(f, "  {hits}, {share}, {} events lost", totals.lost_events)?;
        writeln!(
            f,
            "  the agent took {:.2} s of CPU and {}, with {} of maps and {} of buffers",
            self.agent_cpu_seconds,
            Size(self.agent_resident_bytes),
            Size(status.map_bytes),
            Size(self.buffer_bytes),
        )?;
        if let Some(auto) = &status.auto {
            writeln!(f, "  its leader at the end: {}; switches: {}", auto.leader, auto.switches)?;
        }
        let reason = status.reason.as_ref().filter(|_| status.state != State::Watching);
        if let Some(why) = reason.or(status.last_stand_down.as_ref()) {
            let state = if status.state == State::Failed { status.state } else { State::StoodDown };
            writeln!(f, "  the policy {state}: {why}")?;
        }
        match status.last_error.as_ref().filter(|_| status.state != State::Failed) {
            Some(error) => writeln!(f, "  its last error: {error}"),
            None => Ok(()),
        }
    }
}
