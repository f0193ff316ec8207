//! What each block may hold, judging only by what the hosts have sent and been told.

use std::ops::Range;

use super::disk::{BLOCKS, Stamp};

/// For each block, how many of its oldest versions are ruled out.
pub(super) type Floors = Vec<usize>;

#[derive(Clone)]
struct Block {
    /// Everything that has been sent for it, in order, whether or not it was acknowledged.
    versions: Vec<Stamp>,
    /// The last version that was acknowledged, and the last that was then flushed.
    written: usize,
    durable: usize,
}

pub(super) struct Model {
    blocks: Vec<Block>,
    last_stamp: Stamp,
    pub(super) blocks_checked: u64,
}

impl Default for Model {
    fn default() -> Self {
        let block = Block { versions: vec![0], written: 0, durable: 0 };
        Self { blocks: vec![block; BLOCKS], last_stamp: 0, blocks_checked: 0 }
    }
}

impl Model {
    pub(super) fn new_stamp(&mut self) -> Stamp {
        self.last_stamp += 1;
        self.last_stamp
    }

    /// A write has been sent. Returns the version that it is of each block.
    pub(super) fn send(&mut self, blocks: Range<usize>, stamp: Stamp) -> Floors {
        let push = |block: &mut Block| {
            block.versions.push(stamp);
            block.versions.len() - 1
        };
        self.blocks[blocks].iter_mut().map(push).collect()
    }

    pub(super) fn acknowledge(&mut self, blocks: Range<usize>, versions: &Floors, durable: bool) {
        for (block, &version) in self.blocks[blocks].iter_mut().zip(versions) {
            block.written = version;
            block.durable = if durable { version } else { block.durable };
        }
    }

    /// What a read or a flush that is sent now must reflect.
    pub(super) fn written(&self) -> Floors {
        self.blocks.iter().map(|block| block.written).collect()
    }

    pub(super) fn flushed(&mut self, floors: &Floors) {
        self.blocks
            .iter_mut()
            .zip(floors)
            .for_each(|(block, &floor)| block.durable = block.durable.max(floor));
    }

    pub(super) fn check(&mut self, index: usize, floor: usize, found: Stamp, when: &str) {
        let allowed = &self.blocks[index].versions[floor..];
        assert!(
            allowed.contains(&found),
            "block {index} holds {found} {when}, and may hold only {allowed:?}"
        );
        self.blocks_checked += 1;
    }

    pub(super) fn check_all(&mut self, contents: &[Stamp]) {
        (0..BLOCKS).for_each(|index| {
            self.check(index, self.blocks[index].written, contents[index], "at the end")
        });
    }

    pub(super) fn recover(&mut self, contents: &[Stamp]) {
        for (index, &found) in contents.iter().enumerate() {
            self.check(index, self.blocks[index].durable, found, "after a loss of power");
            self.blocks[index] = Block { versions: vec![found], written: 0, durable: 0 };
        }
    }
}
