//! What a table's footer, metaindex and properties say, and the reading of its blocks.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use downstack_chain::native::{self, Decoders};
use downstack_client::Error;
use downstack_client::files::OpenFile;
use downstack_pushdown::sst::{self, Seal, TRAILER_BYTES, layout};

use super::Unusable::{self, Damaged, Unsupported};
use super::block::{Handle, entries, varint};
use crate::options_file::BYTEWISE;

const FOOTER_BYTES: usize = 53;
const MAGIC: u64 = 0x88e2_41b7_85f4_cff7;
const FORMATS: RangeInclusive<u32> = 2..=7;
/// From this format the footer has a checksum, and no longer the index's place.
const NEW_FOOTER_FORMAT: u32 = 6;
const NEW_FOOTER_MARK: [u8; 4] = [0x3e, 0x00, 0x7a, 0x00];
/// From this format the compression property starts with the name of a set of codecs.
const CODEC_SETS_FORMAT: u32 = 7;
const CHECKSUM_KINDS: u8 = 5;
const SNAPPY: u8 = 1;
/// The largest block that is read here, as stored and as decoded, and the largest index or filter.
pub(super) const BYTES_MAX: usize = 256 << 20;
/// The largest metaindex or block of properties.
const DIRECTORY_BYTES_MAX: u32 = 16 << 20;
/// The most that is kept of a property's name or value.
const PROPERTY_BYTES_MAX: usize = 256;
const MISMATCH: Unusable = Damaged("a block does not match its checksum");

/// A table's bytes.
pub(crate) trait ReadAt {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error>;
}

impl ReadAt for OpenFile {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        self.read_at(offset, bytes)
    }
}

/// Where the parts of a table are, and how they are written.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    size: u64,
    pub(crate) seal: Seal,
    pub(crate) index: Handle,
    /// 2 if the index is partitioned, and otherwise 1.
    pub(crate) index_height: u8,
    /// Bits of [`layout`].
    pub(crate) index_bits: u8,
    /// The size of `index` once it is decoded.
    pub(crate) top_index_bytes: u64,
    /// A filter of RocksDB's own that has whole keys, and whether it is partitioned.
    pub(crate) filter: Option<(Handle, bool)>,
    /// Whether it has a filter of any kind, which RocksDB can use.
    pub(crate) has_filter: bool,
    pub(crate) range_deletions: Option<Handle>,
    pub(crate) entries: u64,
    pub(crate) merge_operands: u64,
    /// About how much memory the index and the filter take.
    pub(crate) memory: u64,
}

type Directory = HashMap<Vec<u8>, Vec<u8>>;

impl Layout {
    pub(crate) fn read(file: &impl ReadAt, size: u64) -> Result<Self, Unusable> {
        let (mut this, format, metaindex) = Self::from_footer(file, size)?;
        let parts = directory(&this.block(file, small(metaindex)?)?)?;
        let part = |name: &str| parts.get(name.as_bytes()).map(|it| Handle::take(&mut &it[..]));
        let properties = part("rocksdb.properties").ok_or(Damaged("it has no properties"))??;
        let properties = this.properties(file, small(properties)?)?;
        let text = |name: &str| properties.get(name.as_bytes()).map(Vec::as_slice);
        let number = |name: &str| text(name).and_then(|mut it| varint(&mut it)).unwrap_or(0);

        let codecs = text("rocksdb.compression").unwrap_or_default();
        let has_own_codecs = codecs.starts_with(b";") || codecs.starts_with(b"BuiltinV2;");
        let refusals = [
            (text("rocksdb.comparator") != Some(BYTEWISE.as_bytes()), "another comparator"),
            (part("rocksdb.compression_dict").is_some(), "a compression dictionary"),
            (format >= CODEC_SETS_FORMAT && !has_own_codecs, "a custom compression"),
            (number("rocksdb.udi.is.primary.index") != 0, "a user-defined index"),
            (number("rocksdb.separate.key.value.in.data.block") != 0, "keys apart from values"),
        ];
        if let Some((_, what)) = refusals.into_iter().find(|(applies, _)| *applies) {
            return Err(Unsupported(what));
        }

        if format >= NEW_FOOTER_FORMAT {
            this.index = part("rocksdb.index").ok_or(Damaged("it has no index"))??;
        }
        let index_bytes = number("rocksdb.index.size");
        (this.index_height, this.index_bits, this.top_index_bytes) =
            match text("rocksdb.block.based.table.index.type") {
                None | Some([0 | 1, 0, 0, 0]) => (1, 0, index_bytes),
                Some([2, 0, 0, 0]) => (2, 0, number("rocksdb.top-level.index.size")),
                Some([3, 0, 0, 0]) => (1, layout::FIRST_KEYS, index_bytes),
                Some(_) => return Err(Unsupported("a new type of index")),
            };
        for (name, bit) in [
            ("rocksdb.index.key.is.user.key", layout::USER_KEYS),
            ("rocksdb.index.value.is.delta.encoded", layout::DELTAS),
        ] {
            this.index_bits |= if number(name) != 0 { bit } else { 0 };
        }
        if text("rocksdb.block.based.table.whole.key.filtering") == Some(b"1") {
            let whole = part("fullfilter.rocksdb.BuiltinBloomFilter").transpose()?;
            let parted = part("partitionedfilter.rocksdb.BuiltinBloomFilter").transpose()?;
            this.filter = whole.map(|it| (it, false)).or(parted.map(|it| (it, true)));
        }
        this.has_filter = number("rocksdb.filter.size") > 0;
        this.merge_operands = number("rocksdb.merge.operands");
        this.range_deletions = part("rocksdb.range_del").transpose()?;
        this.entries = number("rocksdb.num.entries");
        // We keep a block's place in about 8 bytes more than RocksDB does.
        let parts = [index_bytes, number("rocksdb.num.data.blocks").saturating_mul(8)];
        let filter_bytes = this.filter.map_or(0, |_| number("rocksdb.filter.size"));
        this.memory = parts.into_iter().fold(filter_bytes, u64::saturating_add);
        Ok(this)
    }

    /// Enough to read blocks with, the format, and where the metaindex is.
    fn from_footer(file: &impl ReadAt, size: u64) -> Result<(Self, u32, Handle), Unusable> {
        let start = size.checked_sub(FOOTER_BYTES as u64).ok_or(Damaged("it has no footer"))?;
        let mut footer = [0; FOOTER_BYTES];
        file.read_at(start, &mut footer)?;
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| footer[at + index]));
        let (kind, format) = (footer[0], word(41));
        if footer[45..] != MAGIC.to_le_bytes() {
            return Err(Unsupported("no block-based footer"));
        }
        if !FORMATS.contains(&format) || kind >= CHECKSUM_KINDS {
            return Err(Unsupported("a format other than 2 to 7"));
        }
        let mut this = Self {
            size,
            seal: Seal { context: 0.into(), kind },
            index: Handle::default(),
            index_height: 1,
            index_bits: 0,
            top_index_bytes: 0,
            filter: None,
            has_filter: false,
            range_deletions: None,
            entries: 0,
            merge_operands: 0,
            memory: 0,
        };
        if format < NEW_FOOTER_FORMAT {
            let mut handles = &footer[1..41];
            let metaindex = Handle::take(&mut handles)?;
            this.index = Handle::take(&mut handles)?;
            return Ok((this, format, metaindex));
        }
        this.seal.context = word(9).into();
        // It is sealed as a block is, whose last byte stands for the compression.
        let sealed = [&footer[..5], &[0; 4], &footer[9..], &footer[5..9]].concat();
        if footer[1..5] != NEW_FOOTER_MARK || !this.is_sound(&sealed, start) {
            return Err(Damaged("its footer does not match its checksum"));
        }
        if footer[33..41] != [0; 8] {
            return Err(Unsupported("a new feature in its footer"));
        }
        let offset = start.saturating_sub(u64::from(word(13)) + u64::from(TRAILER_BYTES));
        Ok((this, format, Handle { offset, size: word(13) }))
    }

    /// Ingestion may write a sequence number into the properties and leave their checksum as it was.
    fn properties(&self, file: &impl ReadAt, handle: Handle) -> Result<Directory, Unusable> {
        let mut stored = self.stored(file, handle)?;
        if !self.is_sound(&stored, handle.offset) {
            let mut patched = None;
            entries(&stored[..handle.size as usize], |name, value| {
                if name == b"rocksdb.external_sst_file.global_seqno" {
                    let start = value.as_ptr().addr() - stored.as_ptr().addr();
                    patched = Some(start..start + value.len());
                }
                Ok(())
            })
            .map_err(|_| MISMATCH)?;
            stored[patched.ok_or(MISMATCH)?].fill(0);
        }
        directory(&self.unseal(stored, handle)?)
    }

    /// Reads a block, checks it and decodes it.
    pub(crate) fn block(&self, file: &impl ReadAt, handle: Handle) -> Result<Vec<u8>, Unusable> {
        self.unseal(self.stored(file, handle)?, handle)
    }

    fn stored(&self, file: &impl ReadAt, handle: Handle) -> Result<Vec<u8>, Unusable> {
        if handle.offset.checked_add(handle.len().into()).is_none_or(|end| end > self.size) {
            return Err(Damaged("a block lies outside it"));
        }
        let mut stored = vec![0; bounded(handle.len().into())?];
        file.read_at(handle.offset, &mut stored)?;
        Ok(stored)
    }

    /// `stored` has the trailer.
    fn is_sound(&self, stored: &[u8], offset: u64) -> bool {
        let size = stored.len() - TRAILER_BYTES as usize;
        self.seal.covers(size as u32).is_none_or(|(kind, len)| {
            native::checksum(kind as u32, &stored[..len as usize], 0).is_ok_and(|computed| {
                let expected = self.seal.stored(computed as u32, stored[size], offset);
                stored[size + 1..] == expected.to_le_bytes()
            })
        })
    }

    fn unseal(&self, mut stored: Vec<u8>, handle: Handle) -> Result<Vec<u8>, Unusable> {
        const UNDECODABLE: Unusable = Damaged("a block cannot be decoded");
        if !self.is_sound(&stored, handle.offset) {
            return Err(MISMATCH);
        }
        let compression = stored[handle.size as usize];
        stored.truncate(handle.size as usize);
        if compression == 0 {
            return Ok(stored);
        }
        let codec = sst::codec_of(compression)
            .ok_or(Unsupported("a compression other than Snappy, LZ4 and zstd"))?;
        let mut rest = &stored[..];
        let mut decoded = vec![0; bounded(varint(&mut rest).ok_or(UNDECODABLE)?)?];
        let data = if compression == SNAPPY { &stored } else { rest };
        match Decoders::default().decode(codec as u32, data, &mut decoded) {
            Ok(len) if len == decoded.len() => Ok(decoded),
            _ => Err(UNDECODABLE),
        }
    }
}

pub(super) fn bounded(len: u64) -> Result<usize, Unusable> {
    let len = usize::try_from(len).ok().filter(|&len| len <= BYTES_MAX);
    len.ok_or(Unsupported("a block, an index or a filter of over 256 MiB"))
}

fn small(handle: Handle) -> Result<Handle, Unusable> {
    let fits = handle.size <= DIRECTORY_BYTES_MAX;
    fits.then_some(handle).ok_or(Unsupported("properties of over 16 MiB"))
}

fn directory(block: &[u8]) -> Result<Directory, Unusable> {
    let mut found = Directory::new();
    entries(block, |name, value| {
        // Collectors of the application's own may add much, and none of it is wanted.
        let value = &value[..value.len().min(PROPERTY_BYTES_MAX)];
        found.extend((name.len() <= PROPERTY_BYTES_MAX).then(|| (name.to_vec(), value.to_vec())));
        Ok(())
    })?;
    Ok(found)
}
