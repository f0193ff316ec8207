//! The files and pages that a cgroup is known to have. The policy's word is never taken for that.

use std::hash::BuildHasher;

use downstack_policy::eviction::{Class, Key};
use downstack_probes::abi::Inode;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::PageSet;

/// A file is known for as long as it has a page.
#[derive(Default)]
pub(crate) struct Residents {
    known: FxHashMap<Inode, File>,
    inodes: FxHashMap<u32, Inode>,
    pages: PageSet,
}

#[derive(Clone, Copy)]
pub(crate) struct File {
    /// What the policy calls it.
    pub(crate) number: u32,
    pub(crate) class: Class,
    pages: u64,
}

impl Residents {
    pub(crate) fn pages(&self) -> &PageSet {
        &self.pages
    }

    pub(crate) fn file(&self, inode: &Inode) -> Option<File> {
        self.known.get(inode).copied()
    }

    pub(crate) fn inode(&self, number: u32) -> Option<Inode> {
        self.inodes.get(&number).copied()
    }

    /// Notes some pages. For a new file, `admit` gives its class, or nothing to leave it out.
    pub(crate) fn add(
        &mut self,
        inode: Inode,
        (page, pages): (u64, u64),
        admit: impl FnOnce() -> Option<Class>,
    ) -> Option<File> {
        let file = match self.known.get_mut(&inode) {
            Some(file) => file,
            None => {
                let class = admit()?;
                // A file that comes back nearly always gets its old number, so its ghosts match.
                let hash = FxBuildHasher.hash_one(inode) as u32;
                let mut numbers = (0..u32::MAX).map(|step| hash.wrapping_add(step));
                let number = numbers.find(|number| !self.inodes.contains_key(number))?;
                self.inodes.insert(number, inode);
                self.known.entry(inode).or_insert(File { number, class, pages: 0 })
            }
        };
        file.pages += self.pages.insert(Key { file: file.number, page }, pages);
        Some(*file)
    }

    pub(crate) fn remove(&mut self, inode: &Inode, (page, pages): (u64, u64)) -> Option<Key> {
        let file = self.known.get_mut(inode)?;
        let first = Key { file: file.number, page };
        file.pages -= self.pages.remove(first, pages);
        if file.pages == 0 {
            self.known.remove(inode);
            self.inodes.remove(&first.file);
        }
        Some(first)
    }
}
