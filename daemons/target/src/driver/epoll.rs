//! The driver for machines that refuse io_uring: epoll for sockets, threads for disks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};

use super::threads::DiskThreads;
use super::{Bell, DiskOp, Driver, Event, RECEIVE_BYTES, Received, Token, entry, socket};
use crate::buffer::{Batch, Buffer};
use crate::storage::Disk;

const BELL: u64 = u64::MAX;
const READY_MAX: usize = 256;
/// Fewer than [`super::SEND_PARTS_MAX`], because these are set up on the stack for each call.
const SEND_PARTS: usize = super::SEND_PARTS_MAX / 8;

pub(crate) struct Epoll {
    epoll: OwnedFd,
    ready: Vec<epoll::Event>,
    sockets: Vec<Option<Socket>>,
    /// Sockets that the worker wants to read and that may have bytes. Only the first
    /// `reads_this_turn` are read before the next wait, so one busy socket cannot starve the rest.
    readable: VecDeque<usize>,
    reads_this_turn: usize,
    buffer: Option<Buffer>,
    receive_bytes: usize,
    events: VecDeque<Event>,
    threads: DiskThreads,
}

struct Socket {
    stream: TcpStream,
    wants_bytes: bool,
    may_have_bytes: bool,
    /// The end of the stream raises no second edge, so from then on it is always worth a read.
    hung_up: bool,
    sending: Option<(Batch, usize)>,
}

impl Epoll {
    pub(crate) fn new(bell: Bell) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        Ok(Self {
            epoll,
            ready: Vec::with_capacity(READY_MAX),
            sockets: Vec::new(),
            readable: VecDeque::new(),
            reads_this_turn: 0,
            buffer: None,
            receive_bytes: RECEIVE_BYTES,
            events: VecDeque::new(),
            threads: DiskThreads::new(bell),
        })
    }

    fn socket(&mut self, id: usize) -> &mut Socket {
        self.sockets[id].as_mut().expect("the socket is attached")
    }

    fn notice(&mut self, id: usize, flags: EventFlags) {
        let socket = self.socket(id);
        socket.hung_up |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        if (socket.hung_up || flags.contains(EventFlags::IN))
            && !std::mem::replace(&mut socket.may_have_bytes, true)
            && socket.wants_bytes
        {
            self.readable.push_back(id);
        }
        self.go_on_sending(id);
    }

    fn go_on_sending(&mut self, id: usize) {
        let socket = self.socket(id);
        let Some((batch, sent)) = &mut socket.sending else { return };
        let whole = loop {
            let mut parts = [IoSlice::new(&[]); SEND_PARTS];
            let filled = parts.iter_mut().zip(batch.parts(*sent));
            let count = filled.map(|(slot, part)| *slot = IoSlice::new(part)).count();
            if count == 0 {
                break true;
            }
            let control = &mut SendAncillaryBuffer::default();
            match rustix::net::sendmsg(
                &socket.stream,
                &parts[..count],
                control,
                SendFlags::NOSIGNAL,
            ) {
                Ok(len) => *sent += len,
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR) => {}
                Err(_) => break false,
            }
        };
        let finished = socket.sending.take();
        self.events.extend(finished.map(|(batch, _)| Event::Sent(id, batch, whole)));
    }

    fn read(&mut self, id: usize) -> Option<Event> {
        let mut buffer = self.buffer.take().unwrap_or_else(|| Buffer::new(RECEIVE_BYTES));
        let room = self.receive_bytes;
        let socket = self.socket(id);
        let len = match socket.stream.read(&mut buffer[..room]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            result => Some(result.unwrap_or(0)),
        };
        socket.wants_bytes = len.is_none();
        socket.may_have_bytes = len.is_some_and(|len| len == room || socket.hung_up);
        if let Some(len @ 1..) = len {
            return Some(Event::Received(id, Some(Received { buffer, len, id: 0 })));
        }
        self.buffer = Some(buffer);
        len.map(|_| Event::Received(id, None))
    }
}

impl Driver for Epoll {
    type Socket = TcpStream;

    fn attach(&mut self, id: usize, stream: TcpStream) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&self.epoll, &stream, EventData::new_u64(id as u64), flags)?;
        let socket = Socket {
            stream,
            wants_bytes: false,
            may_have_bytes: true,
            hung_up: false,
            sending: None,
        };
        *entry(&mut self.sockets, id) = Some(socket);
        Ok(())
    }

    fn detach(&mut self, id: usize) {
        if let Some(socket) = self.sockets[id].take() {
            // Closing is not enough while a forked child still shares the descriptor.
            let _ = epoll::delete(&self.epoll, &socket.stream);
            socket::close(socket.stream);
        }
    }

    fn shut_down(&mut self, id: usize, how: Shutdown) {
        // It fails only if the connection has already gone.
        let _ = self.socket(id).stream.shutdown(how);
        if how == Shutdown::Both {
            self.notice(id, EventFlags::HUP);
        }
    }

    fn receive(&mut self, id: usize) {
        let socket = self.socket(id);
        socket.wants_bytes = true;
        if socket.may_have_bytes {
            self.readable.push_back(id);
        }
    }

    fn recycle(&mut self, received: Received) {
        self.buffer = Some(received.buffer);
    }

    fn send(&mut self, id: usize, batch: Batch) {
        self.socket(id).sending = Some((batch, 0));
        self.go_on_sending(id);
    }

    fn start(&mut self, token: Token, disk: &Arc<Disk>, op: DiskOp) {
        self.threads.start(token, Arc::clone(disk), op);
    }

    fn socket_bytes(&mut self, id: usize) -> usize {
        socket::memory(&self.socket(id).stream).total()
    }

    fn limit_unsent(&mut self, id: usize, bytes: usize) {
        socket::limit_unsent(&self.socket(id).stream, bytes);
    }

    #[inline]
    fn limit_receives(&mut self, bytes: usize) {
        self.receive_bytes = bytes.clamp(1, RECEIVE_BYTES);
    }

    fn wait(&mut self, at_most: Option<Duration>) -> io::Result<()> {
        let busy = !self.events.is_empty() || !self.readable.is_empty();
        let timeout = if busy { Some(Duration::ZERO) } else { at_most };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(&self.epoll, spare_capacity(&mut self.ready), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        while let Some(epoll::Event { flags, data, .. }) = self.ready.pop() {
            match data.u64() {
                BELL => self.threads.collect(&mut self.events),
                id => self.notice(id as usize, flags),
            }
        }
        self.reads_this_turn = self.readable.len();
        Ok(())
    }

    fn next_event(&mut self) -> Option<Event> {
        let mut event = self.events.pop_front();
        while event.is_none() && self.reads_this_turn > 0 {
            self.reads_this_turn -= 1;
            event = self.readable.pop_front().and_then(|id| self.read(id));
        }
        event
    }
}
