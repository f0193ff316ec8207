//! A TCP relay on loopback that can fail.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use downstack_nvme::Status;

/// The first bytes of a response PDU without digests, and its length. It ends with the status.
const RESPONSE_START: [u8; 3] = [5, 0, 24];
const RESPONSE_BYTES: usize = 24;

/// Stops when it is dropped.
pub struct Proxy {
    /// Where it listens.
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    target: Mutex<SocketAddr>,
    streams: Mutex<Vec<TcpStream>>,
    /// How many more bytes may go to the target.
    allowance: AtomicI64,
    silent: AtomicBool,
    stopped: AtomicBool,
    /// Bytes that the target's are changed from, and to.
    rewrite: Option<(&'static [u8], &'static [u8])>,
    sent: Mutex<Vec<u8>>,
    /// Bytes to stop at on their way to the target, and how often to let them pass first.
    trap: Mutex<Option<(Vec<u8>, usize)>>,
    holding: AtomicBool,
    /// How many connections it has accepted, and how many of the first of them are frozen.
    accepted: AtomicUsize,
    frozen: AtomicUsize,
    /// The statuses to put in the next responses.
    failures: Mutex<Vec<Status>>,
}

impl Proxy {
    /// Relays to `target`.
    pub fn to(target: SocketAddr) -> Self {
        Self::rewriting(target, None)
    }

    /// The same, replacing one string by another of the same length in what the target sends.
    pub fn rewriting(target: SocketAddr, rewrite: Option<(&'static [u8], &'static [u8])>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("loopback has a port");
        let (streams, silent, stopped, sent, trap, holding) = Default::default();
        let shared = Arc::new(Shared {
            target: target.into(),
            streams,
            allowance: i64::MAX.into(),
            silent,
            stopped,
            rewrite,
            sent,
            trap,
            holding,
            accepted: 0.into(),
            frozen: 0.into(),
            failures: Mutex::default(),
        });
        let proxy = Self {
            address: listener.local_addr().expect("it is bound"),
            shared: Arc::clone(&shared),
        };
        std::thread::spawn(move || {
            for host in listener.incoming().flatten().take_while(|_| !shared.stopped.load(SeqCst)) {
                let target = *shared.target.lock().expect("no thread has panicked");
                let Ok(target) = TcpStream::connect(target) else { continue };
                let number = shared.accepted.fetch_add(1, SeqCst);
                for (from, to, inward) in [(&host, &target, true), (&target, &host, false)] {
                    let [from, to, kept] =
                        [from, to, from].map(|it| it.try_clone().expect("a descriptor is free"));
                    shared.streams.lock().expect("no thread has panicked").push(kept);
                    let shared = Arc::clone(&shared);
                    std::thread::spawn(move || shared.relay(number, from, to, inward));
                }
            }
        });
        proxy
    }

    /// The URL of [`crate::NQN`] through it.
    pub fn url(&self) -> String {
        format!("nvme+tcp://{}/{}", self.address, crate::NQN)
    }

    /// Cuts every connection that it has.
    pub fn cut(&self) {
        self.shared.cut();
    }

    /// Cuts only the connection that it accepted after `earlier` others since the last cut.
    pub fn cut_one(&self, earlier: usize) {
        let streams = self.shared.streams.lock().expect("no thread has panicked");
        streams[2 * earlier..][..2].iter().for_each(|it| drop(it.shutdown(Shutdown::Both)));
    }

    /// Delays all on the connections that it has now, even their ends, until [`Proxy::thaw`].
    pub fn freeze(&self) {
        self.shared.frozen.store(self.shared.accepted.load(SeqCst), SeqCst);
    }

    /// Lets them go on.
    pub fn thaw(&self) {
        self.shared.frozen.store(0, SeqCst);
    }

    /// Gives `status` to the next `count` responses that come alone, but for those on its first
    /// connection, which is an admin queue.
    pub fn fail_next_io(&self, status: Status, count: usize) {
        *self.shared.failures.lock().expect("no thread has panicked") = vec![status; count];
    }

    /// Sends later connections to another target.
    pub fn redirect(&self, target: SocketAddr) {
        *self.shared.target.lock().expect("no thread has panicked") = target;
    }

    /// Cuts them all, and every later one, once this many more bytes have gone to the target.
    pub fn allow(&self, bytes: i64) {
        self.shared.allowance.store(bytes, SeqCst);
    }

    /// Makes it swallow what it is sent, or stop doing so.
    pub fn set_silent(&self, silent: bool) {
        self.shared.silent.store(silent, SeqCst);
    }

    /// Lets `marker` go to the target `passes` times, and then holds it back until [`Proxy::release`].
    pub fn hold_at(&self, marker: &[u8], passes: usize) {
        *self.shared.trap.lock().expect("no thread has panicked") = Some((marker.into(), passes));
    }

    /// Waits until it is holding something back.
    pub fn await_hold(&self) {
        crate::eventually("the marker was sent", || self.shared.holding.load(SeqCst));
    }

    /// Lets that go on.
    pub fn release(&self) {
        self.shared.holding.store(false, SeqCst);
    }

    /// All that has gone to the target.
    pub fn sent(&self) -> Vec<u8> {
        self.shared.sent.lock().expect("no thread has panicked").clone()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        drop(TcpStream::connect(self.address));
        self.cut();
    }
}

impl Shared {
    fn cut(&self) {
        self.streams
            .lock()
            .expect("no thread has panicked")
            .drain(..)
            .for_each(|it| drop(it.shutdown(Shutdown::Both)));
    }

    fn wait_while_frozen(&self, number: usize) {
        while number < self.frozen.load(SeqCst) && !self.stopped.load(SeqCst) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    fn fail_if_asked(&self, bytes: &mut [u8]) {
        if bytes.len() == RESPONSE_BYTES
            && bytes.starts_with(&RESPONSE_START)
            && let Some(status) = self.failures.lock().expect("no thread has panicked").pop()
        {
            bytes[RESPONSE_BYTES - 2..].copy_from_slice(&status.to_field().to_le_bytes());
        }
    }

    fn hold_if_trapped(&self, bytes: &[u8]) {
        let mut trap = self.trap.lock().expect("no thread has panicked");
        let Some((marker, passes)) = &mut *trap else { return };
        if !bytes.windows(marker.len()).any(|window| window == marker) {
            return;
        }
        if let Some(left) = passes.checked_sub(1) {
            *passes = left;
            return;
        }
        *trap = None;
        drop(trap);
        self.holding.store(true, SeqCst);
        while self.holding.load(SeqCst) && !self.stopped.load(SeqCst) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    fn relay(&self, number: usize, mut from: TcpStream, mut to: TcpStream, inward: bool) {
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            self.wait_while_frozen(number);
            let allowed = if inward {
                self.allowance.fetch_sub(len as i64, SeqCst).clamp(0, len as i64) as usize
            } else {
                len
            };
            let bytes = &mut buffer[..allowed];
            if inward {
                self.hold_if_trapped(bytes);
                self.sent.lock().expect("no thread has panicked").extend_from_slice(bytes);
            } else if let Some((old, new)) = self.rewrite
                && let Some(at) = bytes.windows(old.len()).position(|window| window == old)
            {
                bytes[at..][..new.len()].copy_from_slice(new);
            }
            if !inward && number > 0 {
                self.fail_if_asked(bytes);
            }
            if (!self.silent.load(SeqCst) && to.write_all(bytes).is_err()) || allowed < len {
                self.cut();
            }
        }
        self.wait_while_frozen(number);
        let _ = to.shutdown(Shutdown::Both);
    }
}
