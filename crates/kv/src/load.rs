//! Puts a table on a namespace, so that at every moment, and after any crash, there is one whole
//! store: the old or the new.

use downstack_client::{Contents, Namespace};
use futures_util::{TryStreamExt, stream};
use tokio::sync::mpsc;

use crate::superblock::{ALIGN_BYTES, DATA_START, Superblock, Superblocks};
use crate::tree::{Output, Packer};
use crate::{Error, Info, Table};

const WRITES_IN_FLIGHT: usize = 4;
/// How much of each end is zeroed, so that no tool finds the old contents' labels.
const WIPE_BYTES: u64 = 1 << 20;

/// What a load may destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overwrite {
    /// Only an earlier store, which it replaces atomically.
    StoreOnly,
    /// Also anything else, and a damaged store, whose readers should then open it again.
    Anything,
}

/// Fails as [`Table::load`] would, for any reason but lack of room. It writes nothing.
pub async fn check_destination(disk: &Namespace, overwrite: Overwrite) -> Result<(), Error> {
    survey(disk, overwrite).await.map(drop)
}

/// The superblocks, or `None` if the namespace must be wiped first.
async fn survey(disk: &Namespace, overwrite: Overwrite) -> Result<Option<Superblocks>, Error> {
    if disk.is_read_only() {
        return Err(Error::ReadOnly);
    }
    if u64::from(disk.block_size()) > ALIGN_BYTES {
        return Err(Error::BlockSize(disk.block_size()));
    }
    disk.refresh_size().await?;
    let found = match disk.contents().await? {
        Contents::Blank => Ok(Superblocks::default()),
        Contents::Store => intact_store(disk).await,
        other => Err(Error::Occupied(other)),
    };
    match found {
        Err(Error::Occupied(_) | Error::Damaged(_) | Error::Version(_))
            if overwrite == Overwrite::Anything =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// Some formats leave the start of a disk alone, so superblocks alone do not show that it is ours.
async fn intact_store(disk: &Namespace) -> Result<Superblocks, Error> {
    let found = Superblocks::read(disk).await?;
    if let Some(store) = found.current() {
        let root = disk.read(store.root.get(), store.node_bytes.get() as usize).await?;
        store.header_of(&root).ok_or(Error::Damaged(
            "its root is gone, so something else may be using the namespace",
        ))?;
    }
    Ok(found)
}

/// Stores take turns at the two ends, so all the room that one leaves is in one piece.
fn place(needed: u64, current: Option<Superblock>, disk_bytes: u64) -> Result<u64, Error> {
    let end = disk_bytes / ALIGN_BYTES * ALIGN_BYTES;
    // A first store leaves room for an empty one, so that it can always be replaced.
    let taken = current.map_or(end.saturating_sub(ALIGN_BYTES)..end, |current| current.extent());
    let (below, above) = (taken.start.saturating_sub(DATA_START), end.saturating_sub(taken.end));
    match needed {
        _ if needed <= below => Ok(DATA_START),
        _ if needed <= above => Ok(end - needed),
        _ => Err(Error::NoRoom {
            needed,
            free: below.max(above),
            held: current.map_or(0, |it| it.info().size),
        }),
    }
}

impl Table {
    /// Makes this the namespace's store. A get that begins after this returns sees it.
    ///
    /// There must be only one load on a namespace at a time. `progress` is told how many bytes
    /// have been written, out of [`Info::size`].
    pub async fn load(
        &self,
        disk: &Namespace,
        overwrite: Overwrite,
        progress: impl FnMut(u64),
    ) -> Result<Info, Error> {
        let surveyed = survey(disk, overwrite).await?;
        // Its own clone, so that it hears of every loss from here on and of none before.
        let disk = &disk.clone();
        match disk.flush().await {
            Ok(()) | Err(downstack_client::Error::WritesInDoubt) => {}
            Err(error) => return Err(error.into()),
        }
        let old = surveyed.unwrap_or_default();
        let start = place(self.layout.bytes(), old.current(), disk.size())?;
        if surveyed.is_none() {
            wipe_ends(disk).await?;
        }
        let (newest, newest_place) = match old.newer {
            Some(newer) => newer,
            None => {
                disk.write(
                    0,
                    &[Superblock::claim().encode(), vec![0; ALIGN_BYTES as usize]].concat(),
                )
                .await?;
                disk.flush().await?;
                (Superblock::claim(), 0)
            }
        };
        // The last load may have stopped just before this step, and a reader may still be there.
        if let Some(older) = old.older.filter(|older| !newest.extent().contains(&older.root.get()))
        {
            invalidate_root(disk, older).await?;
        }

        let before = Superblocks::read(disk).await?;
        let new = Superblock::new(newest.sequence.get() + 1, start, &self.layout);
        self.write_tree(disk, &new, progress).await?;
        disk.flush().await?;
        if Superblocks::read(disk).await? != before {
            return Err(Error::OtherLoader);
        }
        disk.write((1 - newest_place) * ALIGN_BYTES, &new.encode()).await?;
        disk.flush().await?;
        invalidate_root(disk, newest).await?;
        Ok(new.info())
    }

    /// Gives `write` each part of the tree that `new` describes, with its offset.
    pub(crate) fn pack(
        &self,
        new: &Superblock,
        mut write: impl FnMut((u64, Vec<u8>)) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let output = Output::new(&self.layout, new.extent().start, new.generation.get());
        let mut packer = Packer::new(self.layout.node_bytes, Some(output));
        self.try_for_each(|key, value| {
            packer.add(key, value);
            packer.take_writes().try_for_each(&mut write)
        })?;
        assert_eq!(packer.finish(), self.layout, "the same rows were packed differently");
        packer.take_writes().try_for_each(write)
    }

    /// One thread packs nodes while this task writes them.
    async fn write_tree(
        &self,
        disk: &Namespace,
        new: &Superblock,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Error> {
        let (sender, mut writes) = mpsc::channel(WRITES_IN_FLIGHT);
        let (table, new) = (self.clone(), *new);
        // A send fails only when the writer has, and then nobody looks at the error.
        let packing = tokio::task::spawn_blocking(move || {
            table.pack(&new, |write| sender.blocking_send(write).map_err(|_| Error::Unsettled))
        });
        let writes = stream::poll_fn(|cx| writes.poll_recv(cx).map(|write| write.map(Ok)));
        let written = writes.map_ok(|(offset, bytes)| async move {
            disk.write(offset, &bytes).await.map(|()| bytes.len() as u64)
        });
        let count = |total: u64, len: u64| {
            progress(total + len);
            std::future::ready(Ok(total + len))
        };
        written.try_buffer_unordered(WRITES_IN_FLIGHT).try_fold(0, count).await?;
        packing.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

/// Makes every reader that still starts from this root look at the superblocks again.
async fn invalidate_root(disk: &Namespace, old: Superblock) -> Result<(), Error> {
    if old.has_tree() && old.extent().end <= disk.size() {
        disk.write(old.root.get(), &[0; ALIGN_BYTES as usize]).await?;
        disk.flush().await?;
    }
    Ok(())
}

/// Also zeroes whatever even a damaged superblock calls its root, for the readers that are there.
async fn wipe_ends(disk: &Namespace) -> Result<(), Error> {
    for root in Superblocks::claimed_roots(disk).await? {
        disk.write(root, &[0; ALIGN_BYTES as usize]).await?;
    }
    let zeros = vec![0; WIPE_BYTES.min(disk.size()) as usize];
    disk.write(0, &zeros).await?;
    Ok(disk.write(disk.size() - zeros.len() as u64, &zeros).await?)
}
