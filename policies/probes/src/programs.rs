//! The programs. Each that is attached has the name of its tracepoint.

use core::ops::ControlFlow;

use crate::abi::{Inode, Kind, QUEUE_BYTES, RING_RECORDS, Record, SLOTS, WALK_RECORDS};
use crate::kernel::{Direct, File, Folio, Probed, Reach, Task};
use crate::maps::{backlog, board, enqueue, entry, ring};

/// The agent is woken as the queue passes this, and page faults are dropped beyond twice as much.
const BACKLOG_BYTES_MAX: u64 = QUEUE_BYTES as u64 / 4;
/// Several processors may add at once, so the level is passed within a few records.
const BACKLOG_SLACK_BYTES: u64 = 1024;
/// Where `prev` is in a `list_head`.
const LIST_PREV: u64 = 8;
const NO_SLOT: u64 = SLOTS as u64;

macro_rules! programs {
    ($($section:literal fn $name:ident($args:ident) $body:block)*) => {$(
        // SAFETY, of the name and the section: nothing else in the object has this name.
        #[expect(unsafe_code, reason = "a program is found by its name")]
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $name($args: &[u64; 3]) -> u32 {
            let _: Option<()> = $body;
            0
        }
    )*};
}

programs! {
    "tp_btf/add" fn mm_filemap_add_to_page_cache(args) { changed(Folio(args[0]), true) }
    "tp_btf/delete" fn mm_filemap_delete_from_page_cache(args) { changed(Folio(args[0]), false) }
    "tp_btf/read" fn mm_filemap_get_pages(args) { read(args[0], args[1], args[2]) }
    "tp_btf/map" fn mm_filemap_map_pages(args) { mapped(args[0], args[1], args[2]) }
    "tp_btf/fault" fn mm_filemap_fault(args) { mapped(args[0], args[1], args[1]) }
    "tp_btf/exit" fn sched_process_exit(_args) { ended() }
    "raw_tp/peek" fn peek(args) { peek_at(args[0]) }
    "raw_tp/walk" fn walk(_args) {
        downstack_policy::repeat(WALK_RECORDS as u32, |_| match walk_one() {
            Some(()) => ControlFlow::Continue(()),
            None => ControlFlow::Break(()),
        });
        None
    }
}

#[inline(always)]
fn is_filling(backlog: u64) -> bool {
    backlog.wrapping_sub(BACKLOG_BYTES_MAX) < BACKLOG_SLACK_BYTES
}

#[inline(always)]
fn changed(folio: Folio, is_added: bool) -> Option<()> {
    let slot = folio.css().slot()?;
    let (file, task, pages) = (folio.file()?, Task::current(), folio.pages());
    let kind = match is_added {
        true if task.is_writing(file) => Kind::Written,
        true => Kind::Fetched,
        false if task.is_reclaiming() => Kind::Reclaimed,
        false => Kind::Deleted,
    };
    let what = Record::pack(kind, slot, pages);
    let record = task.record(file.inode::<Probed>(), folio.first_page(), what);
    let counters = entry(&board()?.slots, slot.into());
    let mut wakes = is_filling(backlog());
    if is_added {
        let before = counters.added.get();
        counters.added.set(before + pages);
        wakes |= counters.wake_at.get().wrapping_sub(before + 1) < pages;
    }
    if !enqueue(&record, wakes) {
        counters.lost_changes.set(counters.lost_changes.get() + 1);
    }
    Some(())
}

/// Every buffered read on the machine comes here, so nothing slower than an array is touched
/// while a processor stays with one cgroup.
#[inline(always)]
fn read(mapping: u64, first: u64, last: u64) -> Option<()> {
    let (task, ring, epoch) = (Task::current(), ring()?, board()?.epoch.get());
    let css = task.css();
    let cgroup = css.id::<Direct>();
    if ring.last_cgroup.get() != cgroup || ring.last_epoch.get() != epoch {
        ring.last_slot.set(css.slot().map_or(NO_SLOT, u64::from));
        ring.last_cgroup.set(cgroup);
        ring.last_epoch.set(epoch);
    }
    let slot = Some(ring.last_slot.get()).filter(|&slot| slot != NO_SLOT)? as u32;
    let file = File::of::<Direct>(mapping)?;
    let what = Record::pack(Kind::Read, slot, file.pages_within(first, last));
    let head = ring.head.get();
    entry(&ring.records, head).set(task.record(file.inode::<Direct>(), first, what));
    ring.head.set(head + 1);
    if head.is_multiple_of(RING_RECORDS as u64 / 2) {
        enqueue(&Record::default(), true);
    }
    Some(())
}

/// Faults go to the queue, since a ring has one writer and this program may preempt that one.
#[inline(always)]
fn mapped(mapping: u64, first: u64, last: u64) -> Option<()> {
    let task = Task::current();
    let (slot, file, backlog) = (task.css().slot()?, File::of::<Direct>(mapping)?, backlog());
    let what = Record::pack(Kind::Mapped, slot, file.pages_within(first, last));
    let record = task.record(file.inode::<Direct>(), first, what);
    if backlog > 2 * BACKLOG_BYTES_MAX || !enqueue(&record, is_filling(backlog)) {
        let lost = &entry(&board()?.slots, slot.into()).lost_faults;
        lost.set(lost.get() + 1);
    }
    Some(())
}

/// A thread's count of its reads is lost with it, unless its parent waits for it.
#[inline(always)]
fn ended() -> Option<()> {
    let task = Task::current();
    let bytes = Some(task.bytes_read()).filter(|&bytes| bytes > 0)?;
    let slot = task.css().slot()?;
    let record = task.record(Inode::default(), bytes, Record::pack(Kind::Ended, slot, 0));
    if !enqueue(&record, is_filling(backlog())) {
        let lost = &entry(&board()?.slots, slot.into()).lost_changes;
        lost.set(lost.get() + 1);
    }
    Some(())
}

/// Gives the word at `address` or, for 0, where the caller's own memory cgroup is.
#[inline(always)]
fn peek_at(address: u64) -> Option<()> {
    let word = if address == 0 { Task::current().css().0 } else { Probed::read(address, 0) };
    board()?.peeked.set(word);
    Some(())
}

/// The list is not locked. A folio that has moved leads elsewhere, which shows in its owner.
#[inline(always)]
fn walk_one() -> Option<()> {
    let walk = &board()?.walk;
    let link = Some(walk.cursor.get()).filter(|&link| link != walk.list.get())?;
    let folio = Folio::at_link(link);
    if folio.css().0 != walk.css.get() {
        walk.cursor.set(0);
        return None;
    }
    walk.cursor.set(Probed::read(link, LIST_PREV));
    if let Some(file) = folio.file() {
        let (inode, what) = (file.inode::<Probed>(), Record::pack(Kind::Found, 0, folio.pages()));
        let record = Record { inode, page: folio.first_page(), what, ..Record::default() };
        entry(&walk.records, walk.found.get()).set(record);
        walk.found.set(walk.found.get() + 1);
    }
    Some(())
}
