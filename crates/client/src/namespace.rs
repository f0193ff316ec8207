//! A namespace: reads and writes, and reconnecting beneath them.

use std::fmt;
use std::ops::{Add, Sub};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use downstack_chain::{Extent, FileMap, Piece};
use downstack_nvme::{Command, Nqn};
use futures_util::future::{join_all, try_join_all};
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::handshake::Dialer;
use crate::session::{Disk, Session, describe};
use crate::{Error, File, Options, Url, discovery};

/// How often a command that is safe to repeat is sent before its error is returned.
const ATTEMPTS_MAX: usize = 4;
const BACK_OFF_FIRST: Duration = Duration::from_millis(20);
const BACK_OFF_MAX: Duration = Duration::from_secs(1);
/// How long after the Keep Alive timeout a target may take to act on it.
const KEEP_ALIVE_MARGIN: Duration = Duration::from_secs(2);
/// The most that one call reads.
const READ_BYTES_MAX: usize = 1 << 30;

/// What has crossed a namespace's I/O queues. Bytes are those of NVMe/TCP, without TCP's headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Commands.
    pub round_trips: u64,
    /// Bytes to the target.
    pub bytes_sent: u64,
    /// Bytes from it.
    pub bytes_received: u64,
}

impl Traffic {
    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            round_trips: with(self.round_trips, other.round_trips),
            bytes_sent: with(self.bytes_sent, other.bytes_sent),
            bytes_received: with(self.bytes_received, other.bytes_received),
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

/// A connection to one namespace. Clones share it, and any number of calls may be under way.
///
/// A lost connection is made again when it is next needed. Reads, flushes and functions are then
/// sent again. A write that was in flight is not, because its caller may no longer want it: it
/// fails, and may or may not have been done. If it could still be on its way, later writes wait
/// until the target must have dropped it.
pub struct Namespace(
    Arc<Inner>,
    /// How many of the losses this clone's flushes have reported.
    AtomicU64,
);

impl Clone for Namespace {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0), self.1.load(Ordering::Acquire).into())
    }
}

struct Inner {
    dialer: Dialer,
    /// With nothing left out.
    url: Url,
    subsystem: Nqn,
    /// Whether its controller holds a claim, so that no other may take its place.
    is_claim: bool,
    /// As it was at the first connection.
    disk: Disk,
    /// The namespace as one file, at the size that it was last seen to have.
    whole: RwLock<Arc<FileMap>>,
    session: RwLock<Arc<Session>>,
    /// Held while reconnecting. It keeps the last failure, for those who waited meanwhile.
    reconnecting: tokio::sync::Mutex<Option<(Instant, Error)>>,
    earlier_traffic: Mutex<Traffic>,
    /// How often a connection has been lost with writes that were not flushed.
    losses: AtomicU64,
    /// When the target will have dropped a controller that may still have a write of ours.
    writes_held_until: Mutex<Option<Instant>>,
}

impl Namespace {
    /// Connects, discovering what `url` leaves out. The queues run on the current tokio runtime,
    /// which needs its I/O and time drivers.
    pub async fn connect(url: &Url, options: &Options) -> Result<Self, Error> {
        Self::connect_on(url, options, Handle::current()).await
    }

    pub(crate) async fn connect_on(
        url: &Url,
        options: &Options,
        admin_runtime: Handle,
    ) -> Result<Self, Error> {
        let dialer = Dialer::new(options, admin_runtime, Handle::current())?;
        let (subsystem, places) = match &url.nqn {
            Some(nqn) => (nqn.clone(), vec![url.clone()]),
            None => dialer.in_time(discovery::only_subsystem(&dialer, url)).await?,
        };
        let mut first_error = None;
        for place in places {
            match dialer.in_time(Session::open(&dialer, &place, &subsystem)).await {
                Ok(session) => return Ok(Self::new(dialer, place, subsystem, session, false)),
                // A port that is only for discovery knows no subsystem.
                Err(error @ (Error::NotFound(_) | Error::Unreachable { .. })) => {
                    first_error = first_error.or(Some(error))
                }
                Err(error) => return Err(error),
            }
        }
        Err(first_error.expect("the URL itself was tried"))
    }

    /// The same disk through a new controller that is never replaced, for a claim.
    pub(crate) async fn on_one_connection(&self) -> Result<Self, Error> {
        let Inner { dialer, url, subsystem, disk, .. } = &*self.0;
        let session = dialer.in_time(Session::open(dialer, url, subsystem)).await?;
        if !session.disk.is_still(disk) {
            return Err(Error::Replaced);
        }
        Ok(Self::new(dialer.clone(), url.clone(), subsystem.clone(), session, true))
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.dialer.options
    }

    fn new(
        dialer: Dialer,
        place: Url,
        subsystem: Nqn,
        session: Arc<Session>,
        is_claim: bool,
    ) -> Self {
        Self(
            Arc::new(Inner {
                dialer,
                url: Url { nqn: Some(subsystem.clone()), nsid: Some(session.disk.nsid), ..place },
                subsystem,
                is_claim,
                disk: session.disk.clone(),
                whole: RwLock::new(Arc::new(FileMap::whole(session.disk.bytes))),
                session: RwLock::new(session),
                reconnecting: tokio::sync::Mutex::default(),
                earlier_traffic: Mutex::default(),
                losses: 0.into(),
                writes_held_until: Mutex::default(),
            }),
            0.into(),
        )
    }

    /// Its URL, with nothing left out.
    pub fn url(&self) -> &Url {
        &self.0.url
    }

    /// Its size in bytes, as of connecting or of the last [`Namespace::refresh_size`].
    pub fn size(&self) -> u64 {
        self.0.whole.read().size()
    }

    /// Asks the target for the size again, since a namespace can grow while it is in use.
    pub async fn refresh_size(&self) -> Result<u64, Error> {
        let Inner { subsystem, disk, whole, .. } = &*self.0;
        let now = self
            .repeatable(
                |session| async move { describe(&session.admin, subsystem, disk.nsid).await },
            )
            .await?;
        if !now.is_still(disk) {
            return Err(Error::Replaced);
        }
        *whole.write() = Arc::new(FileMap::whole(now.bytes));
        Ok(now.bytes)
    }

    /// Its block size in bytes.
    pub fn block_size(&self) -> u32 {
        self.0.disk.block_bytes
    }

    /// Its UUID, if it has one.
    pub fn uuid(&self) -> Option<[u8; 16]> {
        self.0.disk.uuid
    }

    /// Whether this host could not write it when it was connected.
    pub fn is_read_only(&self) -> bool {
        self.0.disk.read_only
    }

    /// Whether the target runs functions for this host.
    pub fn offers_pushdown(&self) -> bool {
        self.current().registrations.are_offered()
    }

    /// How many I/O queues the target has granted.
    pub fn queues(&self) -> usize {
        self.current().queue_count()
    }

    /// What has crossed the network so far.
    pub fn traffic(&self) -> Traffic {
        *self.0.earlier_traffic.lock() + self.current().traffic()
    }

    /// A file of `size` bytes that lies in `extents`, given in the file's order. The rest is holes.
    pub fn file(&self, size: u64, extents: Vec<Extent>) -> Result<File, Error> {
        File::new(size, extents, self.size())
    }

    /// Reads any range of bytes, up to 1 GiB.
    pub async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
        self.check_range(offset, len)?;
        match len {
            0 => return Ok(Vec::new()),
            1..=READ_BYTES_MAX => {}
            _ => {
                return Err(Error::Invalid(format!(
                    "one call reads at most {READ_BYTES_MAX} bytes"
                )));
            }
        }
        let (start, whole_len) =
            Piece { disk_offset: offset, input_offset: 0, len }.blocks(self.block_size());
        let mut bytes = self.read_blocks(start, whole_len).await?;
        bytes.drain(..(offset - start) as usize);
        bytes.truncate(len);
        Ok(bytes)
    }

    #[inline]
    pub(crate) async fn read_blocks(&self, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
        self.repeatable(|session| async move {
            let read = |offset: u64, len: usize| {
                session.queue().succeed(
                    "Read",
                    self.on_blocks(Command::read, offset, len),
                    &[],
                    len as u32,
                )
            };
            let step = session.transfer_bytes;
            if len <= step {
                return Ok(read(offset, len).await?.data);
            }
            let parts =
                (0..len).step_by(step).map(|at| read(offset + at as u64, step.min(len - at)));
            let parts: Vec<_> =
                Box::pin(try_join_all(parts)).await?.into_iter().map(|it| it.data).collect();
            Ok(parts.concat())
        })
        .await
    }

    /// Writes whole blocks. They are durable after the next [`Namespace::flush`].
    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<(), Error> {
        self.check_range(offset, data.len())?;
        let block = u64::from(self.block_size());
        if !offset.is_multiple_of(block) || !(data.len() as u64).is_multiple_of(block) {
            let len = data.len();
            return Err(Error::Invalid(format!(
                "{len} bytes at offset {offset} are not whole blocks of {block}"
            )));
        }
        let held_until = *self.0.writes_held_until.lock();
        if let Some(time) = held_until.filter(|&time| time > Instant::now()) {
            Box::pin(tokio::time::sleep_until(time)).await;
        }
        let mut session = self.session().await?;
        // Nothing has been sent yet, so a loss that is already known costs this write nothing.
        if session.has_lost_a_queue() {
            session = Box::pin(self.reconnect(&session)).await?;
        }
        let step = session.transfer_bytes;
        if (1..=step).contains(&data.len()) {
            return self.write_part(&session, offset, data).await;
        }
        // Every part is awaited, so that none can land after the caller's next write.
        let parts = data.chunks(step).zip((offset..).step_by(step));
        Box::pin(join_all(parts.map(|(part, at)| self.write_part(&session, at, part))))
            .await
            .into_iter()
            .collect()
    }

    async fn write_part(&self, session: &Session, offset: u64, data: &[u8]) -> Result<(), Error> {
        let command = self.on_blocks(Command::write, offset, data.len());
        if let Err(error) = session.queue().succeed("Write", command, data, 0).await {
            note_failure(session, &error);
            if error.leaves_the_target_unaware() {
                let dropped_by =
                    Instant::now() + self.0.dialer.options.keep_alive + KEEP_ALIVE_MARGIN;
                *self.0.writes_held_until.lock() = Some(dropped_by);
            }
            return Err(self.reported(session, error));
        }
        session.written.fetch_add(1, Ordering::SeqCst);
        // The session may have been replaced before this write was counted.
        if session.has_failed() {
            self.0.losses.fetch_add(1, Ordering::AcqRel);
        }
        Ok(())
    }

    /// Makes every write that has returned durable.
    ///
    /// [`Error::WritesInDoubt`] is reported once to each clone, as Linux reports a failed
    /// write-back once to each open file. So give each writer a clone of its own.
    pub async fn flush(&self) -> Result<(), Error> {
        self.repeatable(|session| async move {
            let covered = session.written.load(Ordering::Acquire);
            session.queue().succeed("Flush", Command::flush(self.0.disk.nsid), &[], 0).await?;
            Ok(session.flushed.fetch_max(covered, Ordering::AcqRel))
        })
        .await?;
        let losses = self.0.losses.load(Ordering::Acquire);
        match self.1.fetch_max(losses, Ordering::AcqRel) < losses {
            true => Err(Error::WritesInDoubt),
            false => Ok(()),
        }
    }

    /// Gives up the writes that are in doubt now, so that this clone's flushes no longer fail for them.
    pub fn accept_lost_writes(&self) {
        self.1.fetch_max(self.0.losses.load(Ordering::Acquire), Ordering::AcqRel);
    }

    /// What the caller is told of `error`.
    fn reported(&self, session: &Session, error: Error) -> Error {
        if self.0.is_claim && session.has_failed() { Error::ClaimLost(error.into()) } else { error }
    }

    fn check_range(&self, offset: u64, len: usize) -> Result<(), Error> {
        let size = self.size();
        match offset.checked_add(len as u64) {
            Some(end) if end <= size => Ok(()),
            _ => Err(Error::Invalid(format!(
                "{len} bytes at offset {offset} reach past the namespace's {size}"
            ))),
        }
    }

    #[inline]
    fn on_blocks(&self, command: fn(u32, u64, u32) -> Command, offset: u64, len: usize) -> Command {
        let bits = self.block_size().trailing_zeros();
        command(self.0.disk.nsid, offset >> bits, (len >> bits) as u32)
    }

    pub(crate) fn whole(&self) -> Arc<FileMap> {
        Arc::clone(&self.0.whole.read())
    }

    /// Makes an attempt that is safe to repeat, again after a transient error. A timeout is
    /// returned at once, so that it bounds the caller's wait.
    #[inline]
    pub(crate) async fn repeatable<T, F>(
        &self,
        attempt: impl Fn(Arc<Session>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut attempts = 1;
        loop {
            let session = self.session().await?;
            let error = match attempt(Arc::clone(&session)).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            note_failure(&session, &error);
            if attempts == ATTEMPTS_MAX
                || !error.is_transient()
                || matches!(error, Error::Timeout(_))
            {
                return Err(self.reported(&session, error));
            }
            attempts += 1;
        }
    }

    #[inline]
    pub(crate) fn current(&self) -> Arc<Session> {
        Arc::clone(&self.0.session.read())
    }

    /// A session that has not been seen to fail.
    #[inline]
    async fn session(&self) -> Result<Arc<Session>, Error> {
        let session = self.current();
        if session.has_failed() { Box::pin(self.reconnect(&session)).await } else { Ok(session) }
    }

    async fn reconnect(&self, lost: &Arc<Session>) -> Result<Arc<Session>, Error> {
        let Inner { dialer, url, subsystem, disk, .. } = &*self.0;
        let asked = Instant::now();
        lost.fail(&Error::closed("another of its queues was lost"));
        if self.0.is_claim {
            return Err(Error::ClaimLost(lost.admin.failure().into()));
        }
        let mut last_failure = self.0.reconnecting.lock().await;
        match (self.current(), &*last_failure) {
            (current, _) if !Arc::ptr_eq(&current, lost) => return Ok(current),
            (_, Some((when, error))) if *when >= asked => return Err(error.clone()),
            _ => {}
        }
        let (deadline, mut pause) =
            (Instant::now() + dialer.options.reconnect_time, BACK_OFF_FIRST);
        let error = loop {
            match dialer.in_time(Session::open(dialer, url, subsystem)).await {
                Ok(session) if session.disk.is_still(disk) => {
                    return Ok(self.replace(lost, session));
                }
                Ok(_) => break Error::Replaced,
                Err(error) if !error.is_transient() || Instant::now() >= deadline => break error,
                Err(_) => tokio::time::sleep_until(deadline.min(Instant::now() + pause)).await,
            }
            pause = (pause * 2).min(BACK_OFF_MAX);
        };
        *last_failure = Some((Instant::now(), error.clone()));
        Err(error)
    }

    fn replace(&self, lost: &Session, session: Arc<Session>) -> Arc<Session> {
        let unflushed = lost.written.load(Ordering::Acquire) > lost.flushed.load(Ordering::Acquire);
        self.0.losses.fetch_add(unflushed.into(), Ordering::AcqRel);
        let mut earlier = self.0.earlier_traffic.lock();
        *earlier = *earlier + lost.traffic();
        *self.0.session.write() = Arc::clone(&session);
        session
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Namespace({})", self.url())
    }
}

/// One lost queue ends the whole session.
pub(crate) fn note_failure(session: &Session, error: &Error) {
    if matches!(error, Error::Disconnected(_) | Error::Timeout(_) | Error::Protocol(_)) {
        session.fail(error);
    }
}
