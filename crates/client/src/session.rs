//! One controller with its queues, from connecting until any of them is lost.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use downstack_nvme::command::feature;
use downstack_nvme::identify::{self, IDENTIFY_BYTES, cns};
use downstack_nvme::{Command, Nqn};
use futures_util::future::try_join_all;
use zerocopy::FromBytes;

use crate::connection::Connection;
use crate::handshake::Dialer;
use crate::registrations::Registrations;
use crate::spread::Spread;
use crate::{Error, Traffic, Url};

/// The most that is put in one command, even if the target would take more.
const TRANSFER_BYTES_MAX: u64 = 1 << 20;
const BLOCK_BITS: std::ops::RangeInclusive<u8> = 9..=16;
const KEEP_ALIVES_PER_TIMEOUT: u32 = 3;

pub(crate) struct Session {
    pub(crate) admin: Connection,
    queues: Vec<Connection>,
    /// Of each of them.
    depth: usize,
    spread: Spread,
    pub(crate) disk: Disk,
    pub(crate) transfer_bytes: usize,
    pub(crate) registrations: Registrations,
    /// How many writes have completed, and how many of those a flush has covered.
    pub(crate) written: AtomicU64,
    pub(crate) flushed: AtomicU64,
}

/// What Identify says about the namespace.
#[derive(Clone, Debug)]
pub(crate) struct Disk {
    pub(crate) nsid: u32,
    pub(crate) block_bytes: u32,
    pub(crate) bytes: u64,
    pub(crate) read_only: bool,
    pub(crate) uuid: Option<[u8; 16]>,
    pub(crate) nguid_and_eui: ([u8; 16], [u8; 8]),
}

impl Disk {
    pub(crate) fn is_still(&self, old: &Self) -> bool {
        (self.uuid, self.nguid_and_eui, self.block_bytes)
            == (old.uuid, old.nguid_and_eui, old.block_bytes)
            && self.bytes >= old.bytes
    }
}

impl Session {
    pub(crate) async fn open(
        dialer: &Dialer,
        url: &Url,
        subsystem: &Nqn,
    ) -> Result<Arc<Self>, Error> {
        let admin = dialer.admin(url, subsystem).await?;
        let (controller_id, entries_max, admin) =
            (admin.controller_id, admin.queue_entries_max, admin.connection);
        let controller: identify::Controller = identify(&admin, cns::CONTROLLER, 0).await?;
        let nsid = match url.nsid {
            Some(nsid) => nsid,
            None => only_namespace(&admin, subsystem).await?,
        };
        let disk = describe(&admin, subsystem, nsid).await?;
        let transfer_bytes =
            controller.transfer_bytes_max().unwrap_or(u64::MAX).min(TRANSFER_BYTES_MAX) as usize;
        if transfer_bytes < disk.block_bytes as usize {
            return Err(Error::Protocol("its largest transfer is less than a block".into()));
        }

        let last = dialer.options.queues as u32 - 1;
        let wanted = Command::set_feature(feature::NUMBER_OF_QUEUES, last << 16 | last);
        let granted = admin
            .succeed("Set Features (number of queues)", wanted, &[], 0)
            .await?
            .completion
            .result();
        let count = (last as u16).min(granted as u16).min((granted >> 16) as u16) + 1;
        let commands_max =
            Some(usize::from(controller.maxcmd.get())).filter(|&it| it > 0).unwrap_or(usize::MAX);
        let depth = dialer.options.depth.min(entries_max.min(commands_max) - 1).max(1);
        let queues = try_join_all(
            (1..=count).map(|id| dialer.queue(url, subsystem, controller_id, id, depth)),
        )
        .await?;
        let queues: Vec<_> = queues.into_iter().map(|(queue, _)| queue).collect();
        queues
            .iter()
            .for_each(|queue| queue.set_capsule_data_bytes(controller.capsule_data_bytes()));

        let registrations = Registrations::negotiate(&admin, &controller).await?;
        let (spread, written, flushed) = Default::default();
        let session = Arc::new(Self {
            admin,
            queues,
            depth,
            spread,
            disk,
            transfer_bytes,
            registrations,
            written,
            flushed,
        });
        dialer.admin_runtime.spawn(keep_alive(Arc::downgrade(&session), dialer.options.keep_alive));
        Ok(session)
    }

    /// The one for the next command.
    #[inline]
    pub(crate) fn queue(&self) -> &Connection {
        match &self.queues[..] {
            [only] => only,
            queues => &queues[self.spread.pick(queues.len(), self.depth, |at| queues[at].room())],
        }
    }

    pub(crate) fn queue_count(&self) -> usize {
        self.queues.len()
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.admin.has_failed()
    }

    /// Whether any queue is known to be lost. This looks at them all.
    pub(crate) fn has_lost_a_queue(&self) -> bool {
        self.has_failed() || self.queues.iter().any(Connection::has_failed)
    }

    pub(crate) fn fail(&self, error: &Error) {
        self.queues.iter().chain([&self.admin]).for_each(|queue| queue.fail(error.clone()));
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.queues
            .iter()
            .map(Connection::traffic)
            .fold(Traffic::default(), |sum, traffic| sum + traffic)
    }
}

async fn keep_alive(session: Weak<Session>, timeout: Duration) {
    loop {
        tokio::time::sleep(timeout / KEEP_ALIVES_PER_TIMEOUT).await;
        let Some(session) = session.upgrade() else { return };
        // The admin queue's own timeout bounds this.
        if let Err(error) = session.admin.succeed("Keep Alive", Command::keep_alive(), &[], 0).await
        {
            return session.fail(&Error::closed(&format!("Keep Alive failed: {error}")));
        }
    }
}

async fn identify<T: FromBytes>(admin: &Connection, what: u8, nsid: u32) -> Result<T, Error> {
    let completed = admin
        .succeed("Identify", Command::identify(what, nsid), &[], IDENTIFY_BYTES as u32)
        .await?;
    Ok(T::read_from_bytes(&completed.data).expect("a read is whole"))
}

async fn only_namespace(admin: &Connection, subsystem: &Nqn) -> Result<u32, Error> {
    let list: [u32; IDENTIFY_BYTES / 4] = identify(admin, cns::ACTIVE_NAMESPACES, 0).await?;
    match list {
        [0, ..] => Err(Error::NotFound(format!("{subsystem} has no namespace"))),
        [only, 0, ..] => Ok(only),
        _ => {
            let nsids: Vec<String> =
                list.iter().take_while(|&&nsid| nsid != 0).map(u32::to_string).collect();
            Err(Error::NotFound(format!(
                "{subsystem} has several namespaces; put one in the URL: {}",
                nsids.join(", ")
            )))
        }
    }
}

pub(crate) async fn describe(
    admin: &Connection,
    subsystem: &Nqn,
    nsid: u32,
) -> Result<Disk, Error> {
    let absent = || Error::NotFound(format!("{subsystem} has no namespace {nsid}"));
    let data: identify::Namespace = match identify(admin, cns::NAMESPACE, nsid).await {
        Err(Error::Status { .. }) => return Err(absent()),
        result => result?,
    };
    let format = data.format();
    if data.ncap == 0 {
        return Err(absent());
    }
    if format.ms != 0 || !BLOCK_BITS.contains(&format.lbads) {
        return Err(Error::Invalid(format!(
            "namespace {nsid} has metadata or a block size that this client does not support"
        )));
    }
    let bytes = data
        .nsze
        .get()
        .checked_mul(1 << format.lbads)
        .filter(|&bytes| i64::try_from(bytes).is_ok());
    // Controllers before NVMe 1.3 have no descriptor list.
    let uuid = match identify::<[u8; IDENTIFY_BYTES]>(admin, cns::DESCRIPTORS, nsid).await {
        Err(Error::Status { .. }) => None,
        list => identify::uuid_in(&list?),
    };
    Ok(Disk {
        nsid,
        block_bytes: 1 << format.lbads,
        bytes: bytes.ok_or_else(|| Error::Protocol("its namespace is impossibly large".into()))?,
        read_only: data.nsattr & 1 != 0,
        uuid,
        nguid_and_eui: (data.nguid, data.eui64),
    })
}
