//! RocksDB's two Bloom filters. Any other filter, a Ribbon too, says nothing of a key.

use std::cell::OnceCell;

use downstack_pushdown::sst::layout::FIRST_KEYS;

use super::layout::bounded;
use super::{Index, Layout, ReadAt, Unusable, hash};

const LINE_BYTES: usize = 64;
/// The first byte of the trailer of a filter from format 5 on. Before, it is the number of probes.
const NEW_MARK: u8 = 0xff;

/// A key, and its hashes once they are needed. Every table uses the same ones.
pub(crate) struct KeyHashes<'a> {
    key: &'a [u8],
    new: OnceCell<u64>,
}

impl<'a> KeyHashes<'a> {
    pub(crate) fn new(key: &'a [u8]) -> Self {
        Self { key, new: OnceCell::new() }
    }
}

/// A table's filter, with all its partitions.
#[derive(Debug)]
pub(crate) struct Filter {
    partitions: Option<Index>,
    blooms: Vec<Bloom>,
}

#[derive(Debug)]
enum Bloom {
    New { lines: Vec<u8>, probes: u8 },
    Old { lines: Vec<u8>, probes: u8 },
    Unknown,
}

impl Filter {
    pub(crate) fn read(file: &impl ReadAt, layout: &Layout) -> Result<Option<Self>, Unusable> {
        let Some((top, is_partitioned)) = layout.filter else { return Ok(None) };
        let bits = layout.index_bits & !FIRST_KEYS;
        let partitions =
            is_partitioned.then(|| Index::of_blocks(file, layout, [top], bits)).transpose()?;
        let (mut blooms, mut read) = (Vec::new(), 0);
        for handle in partitions.as_ref().map_or(vec![top], |it| it.handles().collect()) {
            let block = layout.block(file, handle)?;
            read = bounded((read + block.len() + size_of::<Bloom>()) as u64)?;
            blooms.push(Bloom::new(block));
        }
        Ok(Some(Self { partitions, blooms }))
    }

    /// `None` if it is of another kind.
    #[inline]
    pub(crate) fn may_contain(&self, key: &KeyHashes<'_>) -> Option<bool> {
        let partition = self.partitions.as_ref().map_or(Some(0), |it| it.position(key.key));
        partition.map_or(Some(true), |partition| self.blooms[partition].may_contain(key))
    }

    pub(crate) fn bytes(&self) -> u64 {
        let bytes = |bloom: &Bloom| match bloom {
            Bloom::New { lines, .. } | Bloom::Old { lines, .. } => lines.len(),
            Bloom::Unknown => 0,
        };
        let blooms = size_of_val(&self.blooms[..]) + self.blooms.iter().map(bytes).sum::<usize>();
        blooms as u64 + self.partitions.as_ref().map_or(0, Index::bytes)
    }
}

impl Bloom {
    fn new(mut block: Vec<u8>) -> Self {
        let Some((bits, &trailer)) = block.split_last_chunk::<5>() else { return Self::Unknown };
        let (len, count) = (bits.len(), (bits.len() / LINE_BYTES) as u32);
        block.truncate(len);
        match trailer {
            _ if count == 0 => Self::Unknown,
            // The probes' upper bits would give lines of another size.
            [NEW_MARK, 0, probes @ 1..=30, 0, 0] => Self::New { lines: block, probes },
            [probes @ 1..=127, lines @ ..]
                if lines == count.to_le_bytes() && len % LINE_BYTES == 0 =>
            {
                Self::Old { lines: block, probes }
            }
            _ => Self::Unknown,
        }
    }

    #[inline]
    fn may_contain(&self, key: &KeyHashes<'_>) -> Option<bool> {
        let has = |line: &[u8; LINE_BYTES], bit: u32| line[bit as usize / 8] >> (bit % 8) & 1 != 0;
        match self {
            Self::New { lines, probes } => {
                let hash = *key.new.get_or_init(|| hash::new(key.key));
                let lines = lines.as_chunks().0;
                let line = &lines[(((hash & 0xffff_ffff) * lines.len() as u64) >> 32) as usize];
                let next = |probe: &u32| Some(probe.wrapping_mul(0x9e37_79b9));
                let sequence = std::iter::successors(Some((hash >> 32) as u32), next);
                Some(sequence.take((*probes).into()).all(|probe| has(line, probe >> 23)))
            }
            Self::Old { lines, probes } => {
                let (hash, lines) = (hash::old(key.key), lines.as_chunks().0);
                let (line, step) = (&lines[hash as usize % lines.len()], hash.rotate_right(17));
                let probe = |number: u8| hash.wrapping_add(step.wrapping_mul(number.into()));
                Some((0..*probes).all(|number| has(line, probe(number) % 512)))
            }
            Self::Unknown => None,
        }
    }
}
