//! What a connection does about disks that are offline or do not answer.

use std::time::{Duration, Instant};

use downstack_nvme::Status;
use downstack_nvme::controller::Pending;

use super::Context;
use super::connection::Connection;
use crate::storage::Disk;

/// An operation that has been on a disk for this long is reported. Linux gives up after 30 s.
const STALL_REPORT_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Outages {
    /// Commands for a disk that is offline, which have come since the last sweep and before it.
    /// Linux repeats such a command as soon as it is answered, so the answer waits a second or two.
    refused: [Vec<Pending>; 2],
    /// By slot: how many operations its command has on a disk, and since when none has ended.
    on_disk: Vec<(usize, Instant)>,
}

impl Outages {
    pub(super) fn refuse_later(&mut self, pending: Pending) {
        self.refused[0].push(pending);
    }

    #[inline]
    pub(super) fn memory_bytes(&self) -> usize {
        self.on_disk.capacity() * size_of::<(usize, Instant)>()
    }

    pub(super) fn has_refusals(&self) -> bool {
        self.refused.iter().any(|commands| !commands.is_empty())
    }

    #[inline]
    pub(super) fn begin_operation(&mut self, slot: usize, now: Instant) {
        if self.on_disk.len() <= slot {
            self.on_disk.resize(slot + 1, (0, now));
        }
        let (count, since) = &mut self.on_disk[slot];
        if *count == 0 {
            *since = now;
        }
        *count += 1;
    }
}

impl Connection {
    #[inline]
    pub(super) fn end_operation(&mut self, slot: usize, now: Instant) {
        let (count, since) = &mut self.outages.on_disk[slot];
        *count -= 1;
        if now >= std::mem::replace(since, now) + STALL_REPORT_TIME
            && let Some(namespace) = self.tasks[slot].as_ref().map(|task| task.namespace())
            && let Some(time) = namespace.disk.health.end_stall()
        {
            let (nsid, uuid, seconds) = (namespace.nsid, namespace.uuid, time.as_secs());
            tracing::warn!(nsid, %uuid, "the disk answers again, after {seconds} s");
        }
    }

    /// Reports the disks that have stalled, and answers the refused commands that have waited.
    /// Says whether there is something to send.
    pub(super) fn sweep_outages<D>(&mut self, cx: &Context<D>) -> bool {
        for (task, &(count, since)) in self.tasks.iter().zip(&self.outages.on_disk) {
            if let Some(namespace) = task.as_ref().map(|task| task.namespace())
                && count > 0
                && cx.now >= since + STALL_REPORT_TIME
                && namespace.disk.health.begin_stall(since)
            {
                let (nsid, uuid) = (namespace.nsid, namespace.uuid);
                tracing::error!(nsid, %uuid, "the disk has not answered for {STALL_REPORT_TIME:?}");
            }
        }
        self.outages.refused.swap(0, 1);
        let due = std::mem::take(&mut self.outages.refused[0]);
        if due.is_empty() || !self.is_serving() {
            return false;
        }
        for pending in due {
            self.queue.complete(pending, Status::INTERNAL_PATH_ERROR, 0, &mut self.outbox.bytes);
        }
        true
    }
}

/// Refuses a write to a file that has been deleted or cut short. A write past the new end would
/// make the lost blocks read as zeros. The file is looked at once in each turn.
#[inline]
pub(super) fn check_before_write<D>(disk: &Disk, cx: &mut Context<D>) -> Result<(), Status> {
    let this = Some((disk.key(), cx.now));
    if disk.is_regular_file() && cx.last_checked != this {
        cx.last_checked = this;
        disk.check_descriptor();
    }
    if disk.health.is_offline() { Err(disk.health.refusal()) } else { Ok(()) }
}
