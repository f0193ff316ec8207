//! A Read or a Write that is longer than one buffer may be goes in pieces, one after another.
//!
//! Each piece of a Read is one C2HData. Each piece of a Write has an R2T of its own, is checked
//! against its digests, and is then ordered and written as a Write of that size would be. The next
//! is asked for when it is on the disk, and Force Unit Access syncs once, after the last. The first
//! piece that fails ends the command, and the pieces before it stay written, as NVMe allows.

use downstack_nvme::Status;
use downstack_nvme::command::nvm;
use downstack_nvme::controller::Part;

use super::Context;
use super::blocks::{count_read, count_write};
use super::connection::Connection;
use super::task::{Task, Wait};
use crate::buffer::Buffer;

impl Task {
    /// The next `len` bytes of a Read.
    #[inline]
    pub(super) fn part(&self, len: usize) -> Part {
        Part { offset: self.done, len, is_last: self.done + len == self.len }
    }

    /// Notes that the next `len` bytes of a Write are on the disk.
    #[inline]
    pub(super) fn note_written<D>(&mut self, len: usize, cx: &Context<D>) {
        self.done += len;
        if self.done == self.len {
            count_write(&self.namespace().disk, self.len, cx);
        }
    }

    #[inline]
    pub(super) fn has_more_to_write(&self) -> bool {
        self.command.opcode() == nvm::WRITE && self.done < self.len
    }
}

impl Connection {
    /// How much of a Read or a Write to move next.
    #[inline]
    pub(super) fn next_piece_bytes<D>(&self, task: &Task, cx: &Context<D>) -> usize {
        let left = task.len - task.done;
        if left <= cx.budget.limits.connection_min {
            return left;
        }
        left.min(cx.budget.allowance(&self.memory.account)).min(cx.budget.limits.piece_max)
    }

    /// Asks the host for the next piece of a Write, or for all the data of another command.
    pub(super) fn request_data<D>(&mut self, mut task: Task, cx: &mut Context<D>) {
        let is_write = task.command.opcode() == nvm::WRITE;
        let len = if is_write { self.next_piece_bytes(&task, cx) } else { task.len };
        let buffer = cx.pool.take(len);
        self.inbound_bytes += buffer.capacity();
        self.awaited_bytes += buffer.capacity();
        task.buffer = Some(buffer);
        let range = task.done as u32..(task.done + len) as u32;
        self.queue.request_range(&task.pending, range, &mut self.outbox.bytes);
        self.put(task);
    }

    /// Goes on with a Write whose next `len` bytes have been written to a memory namespace.
    #[inline]
    pub(super) fn written_to_memory<D>(&mut self, mut task: Task, len: usize, cx: &Context<D>) {
        task.note_written(len, cx);
        if task.has_more_to_write() {
            self.wait_first(task, Wait::Inbound);
        } else {
            self.finish(task, Status::SUCCESS);
        }
    }

    /// Sends the next piece of a Read from the buffer that the disk has filled.
    #[inline]
    pub(super) fn send_from_disk<D>(&mut self, task: Task, buffer: Buffer, cx: &Context<D>) {
        let len = buffer.len();
        let before = self.queue.send_part_around(
            &task.pending,
            task.part(len),
            &buffer,
            &mut self.outbox.bytes,
        );
        self.outbox.attach(before, buffer);
        self.piece_sent(task, len, cx);
    }

    /// Goes on with a Read whose next `len` bytes are in the outbox.
    #[inline]
    pub(super) fn piece_sent<D>(&mut self, mut task: Task, len: usize, cx: &Context<D>) {
        task.done += len;
        if task.done < task.len {
            return self.wait_first(task, Wait::Outbound);
        }
        count_read(&task.namespace().disk, task.len, cx);
        self.tally.note(&task, true);
        self.queue.complete_sent(task.pending, &mut self.outbox.bytes);
    }

    /// Puts a command that has begun at the front of a line. If all took turns, all would end late.
    pub(super) fn wait_first(&mut self, task: Task, wait: Wait) {
        self.waiting[wait as usize].push_front(task.pending.slot());
        self.put(task);
    }
}
