//! A disk with a volatile cache.

use std::ops::Range;

use fastrand::Rng;

pub(super) const BLOCK_BYTES: usize = 512;
pub(super) const BLOCKS: usize = 120;

/// Names one write. 0 is a block of zeros.
pub(super) type Stamp = u64;

/// The bytes of `blocks` after a write. They depend on the block too, so misplaced data shows.
pub(super) fn bytes_of(blocks: Range<usize>, stamp: impl Fn(usize) -> Stamp) -> Vec<u8> {
    let word = |index: usize| if stamp(index) == 0 { 0 } else { stamp(index) << 16 | index as u64 };
    blocks
        .map(|index| word(index).to_le_bytes().repeat(BLOCK_BYTES / 8))
        .collect::<Vec<_>>()
        .concat()
}

/// The stamp of some whole words from block `index`.
pub(super) fn stamp_of(index: usize, bytes: &[u8]) -> Stamp {
    let stamp = u64::from_le_bytes(bytes[..8].try_into().unwrap()) >> 16;
    assert!(
        bytes == &bytes_of(index..index + 1, |_| stamp)[..bytes.len()],
        "block {index} is torn or misplaced"
    );
    stamp
}

/// Which writes a sync that starts now must make durable.
#[derive(Clone, Copy)]
pub(super) struct Moment(u64);

pub(super) struct SimulatedDisk {
    visible: Vec<Stamp>,
    stable: Vec<Stamp>,
    /// In order: when, which block, and what.
    cached: Vec<(u64, usize, Stamp)>,
    writes: u64,
}

impl SimulatedDisk {
    pub(super) fn new() -> Self {
        Self { visible: vec![0; BLOCKS], stable: vec![0; BLOCKS], cached: Vec::new(), writes: 0 }
    }

    pub(super) fn contents(&self) -> &[Stamp] {
        &self.visible
    }

    pub(super) fn write(&mut self, index: usize, stamp: Stamp) {
        self.writes += 1;
        self.visible[index] = stamp;
        self.cached.push((self.writes, index, stamp));
    }

    pub(super) fn moment(&self) -> Moment {
        Moment(self.writes)
    }

    /// Takes the writes up to `moment` out of the cache. Without `keep` they are lost, as Linux
    /// loses the pages whose write-back has failed.
    pub(super) fn write_back(&mut self, Moment(moment): Moment, keep: bool) {
        let covered = self.cached.partition_point(|&(when, ..)| when <= moment);
        self.cached
            .drain(..covered)
            .filter(|_| keep)
            .for_each(|(_, index, stamp)| self.stable[index] = stamp);
    }

    /// Any of the cached writes may have reached the medium.
    pub(super) fn lose_power(&mut self, rng: &mut Rng) {
        self.cached
            .drain(..)
            .filter(|_| rng.bool())
            .for_each(|(_, index, stamp)| self.stable[index] = stamp);
        self.visible.clone_from(&self.stable);
    }
}
