//! Counts all that a connection holds, in the target and in the kernel, and keeps that to the budget.

use std::time::Instant;

use super::budget::Account;
use super::closing::Phase;
use super::connection::Connection;
use super::outages::Outages;
use super::pushdown::ChainSlot;
use super::task::Task;
use super::{Context, Worker};
use crate::buffer::Batch;
use crate::driver::Driver;

/// A socket is measured once it may hold this fraction of the connection's allowance.
const MEASURING_DIVISOR: usize = 16;

pub(super) struct Memory {
    pub(super) account: Account,
    /// What the slots of its chains hold.
    pub(super) chain_bytes: usize,
    /// What the batch that is being sent takes.
    sending_bytes: usize,
    /// What the socket held when it was last measured, and all that has been sent since.
    socket_bytes: usize,
    /// What the socket has been told that it may hold unsent. Zero before the first send.
    unsent_limit: usize,
    /// When a send last ended.
    sent_at: Instant,
}

impl Memory {
    pub(super) fn new(account: Account, now: Instant) -> Self {
        Self {
            account,
            chain_bytes: 0,
            sending_bytes: 0,
            socket_bytes: 0,
            unsent_limit: 0,
            sent_at: now,
        }
    }
}

impl Connection {
    /// Tells the budget what it holds.
    #[inline]
    pub(super) fn account<D>(&mut self, cx: &mut Context<D>) {
        let buffers = self.inbound_bytes + self.outbound_bytes + self.spill.capacity();
        let batches =
            self.outbox.memory_bytes() + self.spare.memory_bytes() + self.memory.sending_bytes;
        let tables = self.tasks.capacity() * size_of::<Option<Task>>()
            + self.chains.capacity() * size_of::<ChainSlot>()
            + self.outages.memory_bytes()
            + self.memory.chain_bytes;
        let held = buffers + batches + tables + self.memory.socket_bytes;
        cx.budget.record(&mut self.memory.account, held);
    }

    /// Gives up its account, when it has ended.
    pub(super) fn leave<D>(self, cx: &mut Context<D>) {
        cx.budget.close_account(&self.membership.controller.peer.host, self.memory.account);
    }

    /// Whether to take more from the host. Data in a capsule cannot be put off as other data can,
    /// so a connection whose disk is that far behind is not read until the disk catches up.
    #[inline]
    pub(super) fn may_receive<D>(&self, cx: &Context<D>) -> bool {
        // The buffers of R2Ts do not count, since only reading can free them.
        let unwritten = self.inbound_bytes - self.awaited_bytes;
        unwritten < cx.budget.capsule_allowance(&self.memory.account) || self.phase != Phase::Open
    }

    /// Counts a batch that is about to be sent, and keeps the socket to the allowance.
    #[inline]
    pub(super) fn note_sending<D: Driver>(&mut self, batch: &Batch, cx: &mut Context<D>) {
        let memory = &mut self.memory;
        memory.sending_bytes = batch.memory_bytes();
        memory.socket_bytes += batch.held_bytes();
        let allowance = cx.budget.allowance(&memory.account);
        // It is not raised for one doubling, so that it does not flap.
        if allowance < memory.unsent_limit || allowance > 2 * memory.unsent_limit {
            memory.unsent_limit = allowance;
            cx.driver.limit_unsent(self.id, allowance);
        }
    }

    /// Call it when a send has ended and its batch has become the spare one.
    #[inline]
    pub(super) fn note_sent<D: Driver>(&mut self, cx: &mut Context<D>) {
        let memory = &mut self.memory;
        memory.sending_bytes = 0;
        memory.sent_at = cx.now;
        let allowance = cx.budget.allowance(&memory.account);
        // A batch is filled until it passes the allowance, so twice that is usual.
        self.spare.trim(2 * allowance);
        if memory.socket_bytes >= allowance / MEASURING_DIVISOR {
            self.measure_socket(cx);
        }
    }

    /// Replaces the estimate of the socket by what it holds, and may still take of a send.
    fn measure_socket<D: Driver>(&mut self, cx: &mut Context<D>) {
        let measured = cx.driver.socket_bytes(self.id);
        let room = self.memory.unsent_limit.saturating_sub(measured);
        self.memory.socket_bytes = measured + self.sending.unwrap_or(0).min(room);
    }

    /// Says whether it has been active since the last call or its socket holds something, and
    /// frees its memory if it is idle.
    pub(super) fn release_if_idle<D: Driver>(&mut self, cx: &mut Context<D>) -> bool {
        let active = std::mem::take(&mut self.active)
            || self.awaits_data()
            || self.outages.has_refusals()
            || self.disk_ops > 0;
        if !active {
            self.release_unused();
        }
        // A socket that is not read fills without any event.
        if active || !self.receiving || self.memory.socket_bytes > 0 {
            self.measure_socket(cx);
        }
        self.account(cx);
        active || !self.receiving || self.memory.socket_bytes > 0
    }

    /// Frees what it keeps only for later commands.
    fn release_unused(&mut self) {
        self.outbox.trim(0);
        self.spare.trim(0);
        if self.queue.pending() == 0 {
            self.tasks = Vec::new();
            self.chains = Vec::new();
            self.outages = Outages::default();
            self.memory.chain_bytes = 0;
        }
    }
}

impl<D: Driver> Worker<D> {
    /// Gets back under the budget, which allowances alone cannot ensure: capsules come unasked,
    /// and a chain's step cannot be cut into pieces.
    ///
    /// It closes only connections that hold more than the least allowance, of hosts that are over
    /// their share. Those that have gone longest without taking an answer are first.
    #[cold]
    pub(super) fn shed(&mut self) {
        let cx = &mut self.context;
        for (_, connection) in &mut self.connections {
            // Nobody is closed for an estimate, or for memory that is only kept.
            connection.measure_socket(cx);
            connection.release_unused();
            connection.account(cx);
        }
        let limits = cx.budget.limits;
        let mut candidates = Vec::new();
        for (id, connection) in &self.connections {
            let Memory { account, sent_at, .. } = &connection.memory;
            let holds_much = account.held() > 2 * limits.connection_min;
            if connection.phase != Phase::Closed && holds_much && cx.budget.is_over_share(account) {
                candidates.push((*sent_at, id));
            }
        }
        candidates.sort_unstable();

        // A little more than it must, so that this is rare.
        let excess = cx.budget.held().saturating_sub(limits.worker / 16 * 15);
        let mut freed = 0;
        let mut closed = 0;
        for &(_, id) in &candidates {
            if freed >= excess {
                break;
            }
            let connection = &mut self.connections[id];
            freed += connection.memory.account.held();
            connection.close(&mut self.context);
            self.list(id);
            closed += 1;
        }
        if closed > 0 {
            let host = &self.connections[candidates[0].1].membership.controller.peer.host;
            tracing::warn!(%host, closed, "closing connections that hold more than their share of memory");
            self.runnable = true;
        }
        self.context.budget.tolerate();
    }
}
