//! How a connection ends: by draining, by an error or a stall, or because its host has gone.

use std::net::Shutdown;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::Context;
use super::connection::Connection;
use super::task::Task;
use crate::driver::{DiskOp, Driver};
use crate::limits::{IDLE_TIME, LINGER_TIME_MAX, STALL_TIME_MAX};

/// A stall is counted in the worker's sweeps and not by the clock. However long the target itself
/// was paused, that is one sweep, and the data that is waiting in the socket is read after it.
const STALL_SWEEPS_MAX: u32 = (STALL_TIME_MAX.as_millis() / IDLE_TIME.as_millis()) as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// It takes no new commands, and lingers when those it has are done.
    Draining,
    /// It has no commands. It delivers its last bytes and waits for the host to close, since
    /// closing first could reset the connection and lose them.
    Lingering {
        until: Instant,
        sent_all: bool,
    },
    Closed,
}

impl Connection {
    /// Closes a connection that is late with the data it was asked for, and says whether it did.
    /// Call it once for each sweep.
    pub(super) fn close_if_stalled<D: Driver>(&mut self, cx: &mut Context<D>) -> bool {
        // A host cannot be late with what is not being read.
        if self.awaits_data() && self.receiving {
            self.sweeps_awaited += 1;
        }
        let stalled = self.awaits_data() && self.sweeps_awaited > STALL_SWEEPS_MAX;
        if stalled {
            let host = &self.membership.controller.peer.host;
            tracing::warn!(%host, "closing a connection: it sent no command's data for {STALL_TIME_MAX:?}");
            self.close(cx);
        }
        stalled
    }

    /// Ends a connection whose host sends ever more commands while it reads nothing.
    ///
    /// No command that has come since the outstanding send began can have been answered, so a host
    /// that keeps to its queue's depth has sent at most that many. nvmet puts up with twice as many.
    #[inline]
    pub(super) fn linger_if_overrun<D: Driver>(&mut self, cx: &mut Context<D>) {
        let unanswered = self.queue.admitted() - self.admitted_at_send;
        if unanswered > 2 * self.queue.depth() as u64 && self.sending.is_some() && self.is_serving()
        {
            let host = &self.membership.controller.peer.host;
            tracing::warn!(%host, "closing a connection: it sent more commands than its queue holds");
            self.linger(cx);
        }
    }

    pub(super) fn linger<D: Driver>(&mut self, cx: &mut Context<D>) {
        self.stop_serving(
            Phase::Lingering { until: cx.now + LINGER_TIME_MAX, sent_all: false },
            cx,
        );
    }

    pub(super) fn drain(&mut self) -> bool {
        if self.phase == Phase::Open {
            self.phase = Phase::Draining;
        }
        true
    }

    pub(super) fn wind_down<D: Driver>(&mut self, cx: &mut Context<D>) {
        let unsent = self.unsent_bytes();
        if self.phase == Phase::Draining && unsent == 0 && self.tasks.iter().all(Option::is_none) {
            self.phase = Phase::Lingering { until: cx.now + LINGER_TIME_MAX, sent_all: false };
        }
        match &mut self.phase {
            Phase::Lingering { until, .. } if *until <= cx.now => self.close(cx),
            Phase::Lingering { sent_all: sent_all @ false, .. } if unsent == 0 => {
                *sent_all = true;
                cx.driver.shut_down(self.id, Shutdown::Write);
            }
            _ => {}
        }
        if self.phase == Phase::Closed {
            self.outbox.clear(&mut cx.pool);
        }
    }

    pub(super) fn close<D: Driver>(&mut self, cx: &mut Context<D>) {
        if self.phase != Phase::Closed {
            self.stop_serving(Phase::Closed, cx);
            cx.driver.shut_down(self.id, Shutdown::Both);
        }
    }

    /// Drops every task that is not on a disk. The others are dropped as they come back.
    fn stop_serving<D: Driver>(&mut self, phase: Phase, cx: &mut Context<D>) {
        let was_serving = self.is_serving();
        let arriving = self.tasks.iter().flatten().filter(|task| task.buffer.is_some());
        let mut slots: Vec<usize> = arriving.map(|task| task.pending.slot()).collect();
        slots.extend(self.waiting.iter_mut().flat_map(std::mem::take));
        for slot in slots {
            let task = self.take(slot);
            self.abandon(task, cx);
        }
        for task in self.tasks.iter().flatten().filter(|task| was_serving && task.number.is_some())
        {
            task.namespace().disk.abandoned_writes.fetch_add(1, Ordering::AcqRel);
        }
        (self.phase, self.awaited_bytes) = (phase, 0);
    }

    /// Gives back all that a task holds, and leaves its command unanswered.
    pub(super) fn abandon<D: Driver>(&mut self, mut task: Task, cx: &mut Context<D>) {
        self.release(&mut task, cx);
    }

    pub(super) fn release<D: Driver>(&mut self, task: &mut Task, cx: &mut Context<D>) {
        let unwritten = match task.write.take() {
            Some(DiskOp::Write { buffer, .. }) => Some(buffer),
            _ => task.buffer.take(),
        };
        if let Some(buffer) = unwritten {
            self.release_inbound(buffer, cx);
        }
        self.end_write(task, cx);
        self.release_chain(task.pending.slot(), cx);
    }
}
