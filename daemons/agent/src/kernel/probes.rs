//! The probes' object, loaded. Nothing is pinned, so all of it goes with the process.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::maps::{HashMap, Map, MapData, RingBuf};
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{BtfTracePoint, RawTracePoint, RawTracePointRunOptions, TestRun};
use aya::{Btf, Ebpf, Endianness};
use downstack_probes::abi::{Board, QUEUE_BYTES, RING_RECORDS, Record, Ring};
use memmap2::{MmapOptions, MmapRaw};
use zerocopy::{FromBytes, IntoBytes};

use super::layout::Tree;
use super::shared::shared;
use crate::loaded::{LoadError, loader};

const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
const CHANGES: [&str; 2] = ["mm_filemap_delete_from_page_cache", "mm_filemap_add_to_page_cache"];
const READS: [&str; 3] = ["mm_filemap_get_pages", "mm_filemap_map_pages", "mm_filemap_fault"];
const ENDS: &str = "sched_process_exit";
/// One drain takes no more than the queue holds, however fast it is being filled.
const DRAIN_RECORDS_MAX: usize = QUEUE_BYTES as usize / size_of::<Record>();

pub(crate) struct Probes {
    ebpf: Ebpf,
    pub(super) tree: Tree,
    watched: HashMap<MapData, u64, u32>,
    queue: RingBuf<MapData>,
    board: MmapRaw,
    rings: MmapRaw,
    /// How much of each ring has been taken.
    tails: Vec<u64>,
    /// The ring from which reads were last taken.
    latest_cpu: usize,
    reads: Vec<Record>,
    change_links: Vec<BtfTracePointLink>,
    read_links: Vec<BtfTracePointLink>,
}

impl Probes {
    /// Loads them, and attaches none.
    pub(crate) fn load() -> Result<Self> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let bytes = std::fs::read(BTF_PATH).map_err(|error| {
            anyhow!("the agent needs a kernel with BTF, and cannot read {BTF_PATH}: {error}")
        })?;
        let unknown = || format!("the agent does not know the structures of Linux {release}");
        let btf = super::btf::Btf::parse(&bytes).with_context(unknown)?;
        for name in READS.iter().chain(&CHANGES) {
            ensure!(
                btf.has_typedef(&format!("btf_trace_{name}")),
                "the agent needs Linux 6.12 or later: {release} lacks the tracepoint {name}"
            );
        }
        let tree = Tree::find(&btf).with_context(unknown)?;
        let btf = Btf::parse(&bytes, Endianness::default()).with_context(unknown)?;
        Self::load_for(tree, &btf).context("cannot load the probes")
    }

    fn load_for(tree: Tree, btf: &Btf) -> Result<Self> {
        let processors = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        let mut ebpf = loader()
            .override_global("PROBES_LAYOUT", &*tree.probes.as_bytes().to_vec().leak(), false)
            .map_max_entries("PROBES_RINGS", processors.try_into()?)
            // The copy is aligned.
            .load(&Vec::from(downstack_objects::PROBES))?;
        for name in CHANGES.iter().chain(&READS).chain(&[ENDS]) {
            let loaded = tracepoint(&mut ebpf, name)?.load(name, btf);
            loaded.map_err(LoadError::from).context(*name)?;
        }
        for name in ["peek", "walk"] {
            let program: &mut RawTracePoint = ebpf.program_mut(name).context(name)?.try_into()?;
            program.load().map_err(LoadError::from).context(name)?;
        }
        let mapped = |name: &str, len: usize| {
            let Some(Map::Array(map)) = ebpf.map(name) else { bail!("it has no array {name}") };
            Ok(MmapOptions::new().len(len).map_raw(&map.fd().as_fd())?)
        };
        Ok(Self {
            board: mapped("BOARD", size_of::<Board>())?,
            rings: mapped("PROBES_RINGS", processors * size_of::<Ring>())?,
            watched: ebpf.take_map("WATCHED").context("WATCHED")?.try_into()?,
            queue: ebpf.take_map("QUEUE").context("QUEUE")?.try_into()?,
            tails: vec![0; processors],
            latest_cpu: 0,
            reads: Vec::new(),
            change_links: Vec::new(),
            read_links: Vec::new(),
            ebpf,
            tree,
        })
    }

    /// Attaches or detaches those that see folios come and go, and those that see reads.
    pub(crate) fn attach(&mut self, changes: bool, reads: bool) -> Result<()> {
        let groups = [
            (changes, &CHANGES[..], &mut self.change_links),
            (reads, &READS, &mut self.read_links),
        ];
        for (is_wanted, names, links) in groups {
            links.truncate(if is_wanted { names.len() } else { 0 });
            for name in names.iter().skip(links.len()).filter(|_| is_wanted) {
                let program = tracepoint(&mut self.ebpf, name)?;
                let link = program.attach().with_context(|| format!("cannot attach to {name}"))?;
                links.push(program.take_link(link)?);
            }
        }
        Ok(())
    }

    /// Attaches the probe that sees threads end, which only a run needs.
    pub(crate) fn attach_ends(&mut self) -> Result<()> {
        let program = tracepoint(&mut self.ebpf, ENDS)?;
        program.attach().with_context(|| format!("cannot attach to {ENDS}"))?;
        Ok(())
    }

    pub(crate) fn sees_reads(&self) -> bool {
        !self.read_links.is_empty()
    }

    /// From now on, events of this cgroup carry this slot. With none, there are no more.
    pub(crate) fn watch(&mut self, cgroup: u64, slot: Option<usize>) -> Result<()> {
        match slot {
            Some(slot) => self.watched.insert(cgroup, slot as u32, 0)?,
            None => self.watched.remove(&cgroup)?,
        }
        self.board().epoch.set(self.board().epoch.get() + 1);
        Ok(())
    }

    pub(super) fn is_watched(&self, cgroup: u64) -> bool {
        self.watched.get(&cgroup, 0).is_ok()
    }

    /// Adds what has happened to `records`, and says how many reads were overwritten first. Reads
    /// come last, and are taken first, so that none comes before the addition of its folio.
    pub(crate) fn drain(&mut self, records: &mut Vec<Record>) -> u64 {
        let (mut lost, rings) = (0, shared::<Ring>(&self.rings));
        // Reads have no time. A thread that has changed its CPU made the earlier ones where it was before.
        for cpu in (self.latest_cpu..self.tails.len()).chain(0..self.latest_cpu) {
            let (ring, tail) = (&rings[cpu], &mut self.tails[cpu]);
            let (head, start) = (ring.head.get(), self.reads.len());
            fence(Ordering::Acquire);
            let first = head.saturating_sub(RING_RECORDS as u64).max(*tail);
            let cells = (first..head).map(|at| &ring.records[at as usize % RING_RECORDS]);
            self.reads.extend(cells.map(|cell| cell.get()));
            fence(Ordering::Acquire);
            let sound =
                (ring.head.get() + 1).saturating_sub(RING_RECORDS as u64).clamp(first, head);
            self.reads.drain(start..start + (sound - first) as usize);
            self.latest_cpu = if head > *tail { cpu } else { self.latest_cpu };
            lost += sound - std::mem::replace(tail, head);
        }
        for _ in 0..DRAIN_RECORDS_MAX {
            let Some(item) = self.queue.next() else { break };
            records.extend(Record::read_from_bytes(&item).ok());
        }
        records.append(&mut self.reads);
        lost
    }

    pub(crate) fn board(&self) -> &Board {
        &shared::<Board>(&self.board)[0]
    }

    pub(crate) fn buffer_bytes(&self) -> u64 {
        u64::from(QUEUE_BYTES) + (self.board.len() + self.rings.len()) as u64
    }

    /// Runs `peek` or `walk`.
    pub(super) fn run(&self, name: &str, argument: u64) -> Result<()> {
        let program: &RawTracePoint = self.ebpf.program(name).context("no program")?.try_into()?;
        let mut options = RawTracePointRunOptions::new();
        options.args[0] = argument;
        program.test_run(options)?;
        Ok(())
    }
}

/// It is signalled when a probe wakes the agent.
impl AsFd for Probes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

fn tracepoint<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut BtfTracePoint> {
    Ok(ebpf.program_mut(name).context("no program")?.try_into()?)
}
