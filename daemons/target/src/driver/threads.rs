//! Threads for disk calls that block. They start on demand and end when idle.

use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Bell, DiskOp, Event, Token};
use crate::limits::{DISK_THREADS_MAX, IDLE_TIME};
use crate::storage::{Backing, Disk};

const STACK_BYTES: usize = 256 << 10;

pub(super) struct DiskThreads(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    work: Condvar,
    bell: Bell,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(Token, Arc<Disk>, DiskOp)>,
    finished: VecDeque<Event>,
    threads: usize,
    idle: usize,
}

impl DiskThreads {
    pub(super) fn new(bell: Bell) -> Self {
        Self(Arc::new(Shared { state: Mutex::default(), work: Condvar::new(), bell }))
    }

    pub(super) fn start(&self, token: Token, disk: Arc<Disk>, op: DiskOp) {
        let mut state = self.0.state.lock();
        if state.waiting.len() >= state.idle && state.threads < DISK_THREADS_MAX {
            let shared = Arc::clone(&self.0);
            let builder = std::thread::Builder::new().name("disk".into()).stack_size(STACK_BYTES);
            match builder.spawn(move || shared.serve()) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(error) => return self.0.finish(&mut state, Event::Disk(token, op, Err(error))),
            }
        }
        state.waiting.push_back((token, disk, op));
        self.0.work.notify_one();
    }

    /// Call it whenever the bell has rung.
    pub(super) fn collect(&self, events: &mut VecDeque<Event>) {
        self.0.bell.silence();
        events.append(&mut self.0.state.lock().finished);
        events.push_back(Event::Woken);
    }
}

impl Shared {
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            while let Some((token, disk, mut op)) = state.waiting.pop_front() {
                let result = MutexGuard::unlocked(&mut state, || perform(disk, &mut op));
                self.finish(&mut state, Event::Disk(token, op, result));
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

    fn finish(&self, state: &mut State, event: Event) {
        state.finished.push_back(event);
        if state.finished.len() == 1 {
            self.bell.ring();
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
