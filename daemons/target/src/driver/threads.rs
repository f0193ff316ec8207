//! Threads for disk calls that block. They start on demand and end when idle.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Bell, DiskOp, Event, Token};
use crate::limits::{DISK_THREADS_MAX, IDLE_TIME};
use crate::storage::{Backing, Disk, DiskKey};

const STACK_BYTES: usize = 256 << 10;

/// Each disk has threads of its own, so one that hangs holds up no other.
pub(super) struct DiskThreads {
    lanes: HashMap<DiskKey, Arc<Lane>>,
    finished: Arc<Finished>,
}

struct Finished {
    events: Mutex<VecDeque<Event>>,
    bell: Bell,
}

#[derive(Default)]
struct Lane {
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(Token, Arc<Disk>, DiskOp)>,
    threads: usize,
    idle: usize,
}

impl DiskThreads {
    pub(super) fn new(bell: Bell) -> Self {
        Self {
            lanes: HashMap::new(),
            finished: Arc::new(Finished { events: Mutex::default(), bell }),
        }
    }

    pub(super) fn start(&mut self, token: Token, disk: Arc<Disk>, op: DiskOp) {
        if !self.lanes.contains_key(&disk.key()) {
            self.lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        }
        let lane = self.lanes.entry(disk.key()).or_default();
        let mut state = lane.state.lock();
        if state.waiting.len() >= state.idle && state.threads < DISK_THREADS_MAX {
            let (lane, finished) = (Arc::clone(lane), Arc::clone(&self.finished));
            let builder = std::thread::Builder::new().name("disk".into()).stack_size(STACK_BYTES);
            match builder.spawn(move || lane.serve(&finished)) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(error) => return self.finished.push(Event::Disk(token, op, Err(error))),
            }
        }
        state.waiting.push_back((token, disk, op));
        lane.work.notify_one();
    }

    /// Call it whenever the bell has rung.
    pub(super) fn collect(&self, events: &mut VecDeque<Event>) {
        self.finished.bell.silence();
        events.append(&mut self.finished.events.lock());
        events.push_back(Event::Woken);
    }
}

impl Finished {
    fn push(&self, event: Event) {
        let mut events = self.events.lock();
        events.push_back(event);
        if events.len() == 1 {
            self.bell.ring();
        }
    }
}

impl Lane {
    fn serve(&self, finished: &Finished) {
        let mut state = self.state.lock();
        loop {
            while let Some((token, disk, mut op)) = state.waiting.pop_front() {
                let result = MutexGuard::unlocked(&mut state, || perform(disk, &mut op));
                finished.push(Event::Disk(token, op, result));
            }
            state.idle += 1;
            let timed_out = self.work.wait_for(&mut state, IDLE_TIME).timed_out();
            state.idle -= 1;
            if timed_out && state.waiting.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }
}

fn perform(disk: Arc<Disk>, op: &mut DiskOp) -> io::Result<()> {
    match &disk.backing {
        Backing::File(disk) => match op {
            DiskOp::Read { offset, buffer } => disk.file().read_exact_at(buffer, *offset),
            DiskOp::Write { offset, buffer } => disk.file().write_all_at(buffer, *offset),
            DiskOp::Sync => disk.file().sync_data(),
            DiskOp::Zero { range, deallocate } => disk.zero(range.clone(), *deallocate),
            DiskOp::Discard { ranges } => ranges.iter().try_for_each(|it| disk.discard(it.clone())),
        },
        Backing::Absent(_) => Err(io::Error::other("the disk is offline")),
        Backing::Memory(memory) => {
            match op {
                DiskOp::Read { offset, buffer } => memory.read_into(*offset, buffer),
                DiskOp::Write { offset, buffer } => memory.write(*offset, buffer),
                DiskOp::Sync => {}
                DiskOp::Zero { range, .. } => memory.zero(range.clone()),
                DiskOp::Discard { ranges } => ranges.iter().for_each(|it| memory.zero(it.clone())),
            }
            Ok(())
        }
    }
}
