//! The network, the disk and the clock, and the driver that puts a worker on them.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::WORKERS;
use super::disk::{BLOCK_BYTES, Moment, SimulatedDisk, bytes_of, stamp_of};
use crate::buffer::{Batch, Buffer};
use crate::driver::{DiskOp, Driver, Event, Received, Token};
use crate::storage::Disk;
use crate::worker::MemoryLimits;

pub(super) const STEP: Duration = Duration::from_micros(500);
const RECEIVE_BYTES: usize = 32 << 10;
const SCARCE_BYTES: usize = 128 << 10;

/// Each seed has its own mixture. Chances are in thousandths.
#[derive(Clone, Copy)]
pub(super) struct Faults {
    pub(super) direct: bool,
    pub(super) flushes_work: bool,
    pub(super) failure_chance: u32,
    pub(super) stall_chance: u32,
    pub(super) crumb_chance: u32,
    /// No operation on the disk takes effect or completes.
    pub(super) disk_hangs: bool,
    pub(super) memory: MemoryLimits,
}

impl Faults {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let mut one_of = |chances: [u32; 3]| chances[rng.usize(..3)];
        let (failure_chance, stall_chance, crumb_chance) =
            (one_of([0, 3, 40]), one_of([0, 20, 100]), one_of([0, 300, 800]));
        // Scaled down to the disk, so that commands go in pieces and memory runs short.
        let memory = MemoryLimits {
            worker: [SCARCE_BYTES, 1 << 20, 1 << 30][rng.usize(..3)],
            connection_min: BLOCK_BYTES << rng.u32(..3),
            connection_max: 8 << 10 << rng.u32(..4),
            piece_max: 2 << 10 << rng.u32(..4),
        };
        Self {
            direct: rng.bool(),
            failure_chance,
            stall_chance,
            crumb_chance,
            memory,
            ..Self::none()
        }
    }

    /// No faults, and the limits of a real worker.
    pub(super) fn none() -> Self {
        Self {
            direct: true,
            flushes_work: true,
            failure_chance: 0,
            stall_chance: 0,
            crumb_chance: 0,
            disk_hangs: false,
            memory: MemoryLimits::for_one_of(WORKERS),
        }
    }

    /// Whether a worker may have to close healthy connections for their memory.
    pub(super) fn may_shed(&self) -> bool {
        self.memory.worker == SCARCE_BYTES
    }
}

/// One TCP connection.
#[derive(Default)]
pub(super) struct Wire {
    pub(super) to_target: VecDeque<u8>,
    pub(super) to_host: VecDeque<u8>,
    /// The step from which the target can see that the host has gone.
    pub(super) ends_at: Option<u64>,
    pub(super) closed_by_target: bool,
}

struct Operation {
    worker: usize,
    token: Token,
    op: DiskOp,
    started: Moment,
    /// When it takes effect. Its completion comes some time after that.
    due: u64,
    result: Option<io::Result<()>>,
}

pub(super) struct World {
    rng: Rng,
    pub(super) faults: Faults,
    pub(super) step: u64,
    pub(super) disk: SimulatedDisk,
    pub(super) wires: Vec<Wire>,
    operations: Vec<Operation>,
    events: [VecDeque<Event>; WORKERS],
}

impl World {
    pub(super) fn new(rng: Rng, faults: Faults) -> Self {
        let (wires, operations, events) = Default::default();
        Self { rng, faults, step: 0, disk: SimulatedDisk::new(), wires, operations, events }
    }

    pub(super) fn wake(&mut self, worker: usize) {
        self.events[worker].push_back(Event::Woken);
    }

    pub(super) fn heal(&mut self) {
        self.faults = Faults { failure_chance: 0, stall_chance: 0, crumb_chance: 0, ..self.faults };
    }

    pub(super) fn lose_power(&mut self) {
        (self.operations, self.events) = Default::default();
        self.disk.lose_power(&mut self.rng);
    }

    /// How many of `available` bytes move now.
    pub(super) fn portion(&mut self, available: usize) -> usize {
        let most = if self.happens(self.faults.crumb_chance) { 100 } else { RECEIVE_BYTES };
        self.rng.usize(..=most).min(available)
    }

    fn happens(&mut self, chance: u32) -> bool {
        self.rng.u32(..1000) < chance
    }

    fn delay(&mut self) -> u64 {
        let most = if self.happens(self.faults.stall_chance) { 600 } else { 6 };
        self.step + self.rng.u64(..most)
    }

    pub(super) fn advance(&mut self) {
        self.step += 1;
        if self.faults.disk_hangs {
            return;
        }
        let now = self.step;
        for mut operation in self.operations.extract_if(.., |it| it.due <= now).collect::<Vec<_>>()
        {
            match operation.result {
                Some(result) => self.events[operation.worker].push_back(Event::Disk(
                    operation.token,
                    operation.op,
                    result,
                )),
                None => {
                    operation.result = Some(self.perform(&mut operation.op, operation.started));
                    self.operations.push(Operation { due: now + self.rng.u64(..6), ..operation });
                }
            }
        }
    }

    /// An operation that fails may have been done in part.
    fn perform(&mut self, op: &mut DiskOp, started: Moment) -> io::Result<()> {
        let fails = self.happens(self.faults.failure_chance);
        let blocks = |bytes: Range<u64>| {
            bytes.start as usize / BLOCK_BYTES..bytes.end as usize / BLOCK_BYTES
        };
        let mut writes = Vec::new();
        match op {
            DiskOp::Read { offset, buffer } => {
                let bytes = bytes_of(blocks(*offset..*offset + buffer.len() as u64), |index| {
                    self.disk.contents()[index]
                });
                buffer.copy_from_slice(&bytes);
            }
            DiskOp::Write { offset, buffer } => {
                let indexed = (*offset as usize / BLOCK_BYTES..).zip(buffer.chunks(BLOCK_BYTES));
                writes.extend(indexed.map(|(index, bytes)| (index, stamp_of(index, bytes))));
            }
            DiskOp::Zero { range, .. } => {
                writes.extend(blocks(range.clone()).map(|index| (index, 0)))
            }
            DiskOp::Discard { ranges } => {
                writes.extend(ranges.iter().cloned().flat_map(blocks).map(|index| (index, 0)))
            }
            DiskOp::Sync if !self.faults.flushes_work || (fails && self.faults.direct) => {}
            DiskOp::Sync => self.disk.write_back(started, !fails),
        }
        writes.retain(|_| !fails || self.rng.bool());
        writes.into_iter().for_each(|(index, stamp)| self.disk.write(index, stamp));
        if fails { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
    }
}

struct Socket {
    wire: usize,
    receiving: bool,
    sending: Option<(Batch, usize)>,
    shut: bool,
    unsent_limit: usize,
}

pub(super) struct SimulatedDriver {
    world: Rc<RefCell<World>>,
    worker: usize,
    epoch: Instant,
    sockets: BTreeMap<usize, Socket>,
    buffers: Vec<Buffer>,
    receive_bytes: usize,
}

impl SimulatedDriver {
    pub(super) fn new(world: &Rc<RefCell<World>>, worker: usize) -> Self {
        Self {
            world: Rc::clone(world),
            worker,
            epoch: Instant::now(),
            sockets: BTreeMap::new(),
            buffers: Vec::new(),
            receive_bytes: RECEIVE_BYTES,
        }
    }

    fn socket(&mut self, id: usize) -> &mut Socket {
        self.sockets.get_mut(&id).unwrap()
    }
}

impl Driver for SimulatedDriver {
    /// An index into the world's wires.
    type Socket = usize;

    fn attach(&mut self, id: usize, wire: usize) -> io::Result<()> {
        assert!(
            self.sockets
                .insert(
                    id,
                    Socket {
                        wire,
                        receiving: false,
                        sending: None,
                        shut: false,
                        unsent_limit: usize::MAX
                    }
                )
                .is_none()
        );
        Ok(())
    }

    fn detach(&mut self, id: usize) {
        let socket = self.sockets.remove(&id).unwrap();
        assert!(
            !socket.receiving && socket.sending.is_none(),
            "detached with an operation outstanding"
        );
    }

    fn shut_down(&mut self, id: usize, how: Shutdown) {
        self.socket(id).shut |= how == Shutdown::Both;
        self.world.borrow_mut().wires[self.sockets[&id].wire].closed_by_target = true;
    }

    fn receive(&mut self, id: usize) {
        assert!(!std::mem::replace(&mut self.socket(id).receiving, true), "two receives at once");
    }

    fn recycle(&mut self, received: Received) {
        self.buffers.push(received.buffer);
    }

    fn send(&mut self, id: usize, batch: Batch) {
        assert!(self.socket(id).sending.replace((batch, 0)).is_none(), "two sends at once");
    }

    fn start(&mut self, token: Token, _: &Arc<Disk>, op: DiskOp) {
        let world = &mut *self.world.borrow_mut();
        let (started, due) = (world.disk.moment(), world.delay());
        world.operations.push(Operation {
            worker: self.worker,
            token,
            op,
            started,
            due,
            result: None,
        });
    }

    /// What is on its way to the target counts as being in the network.
    fn socket_bytes(&mut self, id: usize) -> usize {
        self.world.borrow().wires[self.sockets[&id].wire].to_host.len()
    }

    fn limit_unsent(&mut self, id: usize, bytes: usize) {
        self.socket(id).unsent_limit = bytes;
    }

    fn limit_receives(&mut self, bytes: usize) {
        self.receive_bytes = bytes;
    }

    fn wait(&mut self, _: Option<Duration>) -> io::Result<()> {
        let world = &mut *self.world.borrow_mut();
        for (&id, socket) in &mut self.sockets {
            let ended =
                socket.shut || world.wires[socket.wire].ends_at.is_some_and(|at| at <= world.step);
            let available = world.wires[socket.wire].to_target.len().min(self.receive_bytes);
            let len = if ended { 0 } else { world.portion(available) };
            if socket.receiving && (ended || len > 0) {
                socket.receiving = false;
                let received = (!ended).then(|| {
                    let mut buffer =
                        self.buffers.pop().unwrap_or_else(|| Buffer::new(RECEIVE_BYTES));
                    io::Read::read_exact(
                        &mut world.wires[socket.wire].to_target,
                        &mut buffer[..len],
                    )
                    .unwrap();
                    Received { buffer, len, id: 0 }
                });
                world.events[self.worker].push_back(Event::Received(id, received));
            }
            if let Some((batch, sent)) = &mut socket.sending {
                let free =
                    socket.unsent_limit.saturating_sub(world.wires[socket.wire].to_host.len());
                let mut room = if ended { 0 } else { world.portion(free) };
                let already = *sent;
                for part in batch.parts(already) {
                    let part = &part[..room.min(part.len())];
                    world.wires[socket.wire].to_host.extend(part);
                    (*sent, room) = (*sent + part.len(), room - part.len());
                }
            }
            let finished = socket
                .sending
                .take_if(|(batch, sent)| ended || batch.parts(*sent).next().is_none());
            world.events[self.worker]
                .extend(finished.map(|(batch, _)| Event::Sent(id, batch, !ended)));
        }
        Ok(())
    }

    fn next_event(&mut self) -> Option<Event> {
        self.world.borrow_mut().events[self.worker].pop_front()
    }

    fn now(&self) -> Instant {
        self.epoch + STEP * self.world.borrow().step as u32
    }
}
