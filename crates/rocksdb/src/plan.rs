//! Decides, without a read of the disk, which blocks a get needs.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use downstack_client::files::{OpenFile, run_locally};
use downstack_client::{Answer, Error, Function, Request};
use downstack_pushdown::sst::{self, BLOCK_BYTES_MAX, PROBES_MAX, Probe};

use crate::Fallback;
use crate::counts::Way;
use crate::format::{Handle, KeyHashes};
use crate::table::Table;
use crate::view::View;

/// Only blocks up to this size are read together, so that eight fit the input and the fuel.
const COMPANION_BYTES_MAX: u32 = 16 << 10;

pub(crate) static GET: LazyLock<Function> =
    LazyLock::new(|| Function::with_native::<sst::Get>(downstack_objects::SST));

/// A key's value, if it has one.
pub(crate) type Value = Option<Vec<u8>>;

/// The blocks that must come from the disk, and what holds if none of them has the key.
pub(crate) struct Plan<'a> {
    pub(crate) files: Vec<&'a OpenFile>,
    probes: Vec<Probe>,
    otherwise: Result<Value, Fallback>,
    has_read_locally: bool,
}

impl<'a> Plan<'a> {
    /// Blocks that are in the page cache are searched at once if `use_page_cache`.
    pub(crate) fn new(view: &'a View, key: &[u8], use_page_cache: bool) -> Self {
        let (files, probes) = Default::default();
        let mut plan = Self { files, probes, otherwise: Ok(None), has_read_locally: false };
        plan.otherwise = plan.fill(view, key, use_page_cache);
        // Most keys are in the oldest tables, so a request for the newer ones would seldom help.
        if plan.otherwise.is_err() {
            plan.probes.clear();
        }
        plan
    }

    fn fill(
        &mut self,
        view: &'a View,
        key: &[u8],
        use_page_cache: bool,
    ) -> Result<Value, Fallback> {
        if key.len() > sst::KEY_BYTES_MAX {
            return Err(Fallback::TooLarge);
        }
        let (hashes, mut has_guessed) = (KeyHashes::new(key), false);
        for slot in view.candidates(key) {
            let table = slot.open().ok_or_else(|| slot.fallback())?;
            table.uses.fetch_add(1, Relaxed);
            if table.may_delete(key) {
                return Err(Fallback::RangeDeletion);
            }
            let Some(Start { block, height, is_guess }) = start_in(table, key, &hashes)? else {
                continue;
            };
            // RocksDB would skip most such tables, and so make one read where we would make many.
            if std::mem::replace(&mut has_guessed, is_guess) {
                return Err(Fallback::Filter);
            }
            if block.len() > BLOCK_BYTES_MAX || self.probes.len() == PROBES_MAX {
                return Err(Fallback::TooLarge);
            }
            let (offset, size) = (block.offset.into(), block.size.into());
            let (seal, layout) = (table.layout.seal, table.layout.index_bits);
            let probe = Probe { offset, size, seal, height, layout, companions: 0 };
            if use_page_cache && height == 0 && table.file.is_cached(block.offset, block.len()) {
                self.has_read_locally = true;
                let answer = run_locally(&GET, &[&table.file], Request::new(&query(key, &[probe])));
                if let Some(value) = decision(answer)? {
                    return Ok(value);
                }
            } else {
                self.files.push(&table.file);
                self.probes.push(probe);
            }
        }
        Ok(None)
    }

    /// The query for the blocks that are left, if any are, `at_once` at a time.
    pub(crate) fn query(&mut self, key: &[u8], at_once: usize) -> Option<Vec<u8>> {
        let is_small = |probe: &Probe| probe.height == 0 && probe.size <= COMPANION_BYTES_MAX;
        for run in self.probes.chunk_by_mut(|one, next| is_small(one) && is_small(next)) {
            run.chunks_mut(at_once).for_each(|batch| batch[0].companions = batch.len() as u8 - 1);
        }
        (!self.probes.is_empty()).then(|| query(key, &self.probes))
    }

    /// The get's answer, given the query's.
    pub(crate) fn finish(
        self,
        answer: Option<Result<Answer, Error>>,
    ) -> Result<(Value, Way), Fallback> {
        let Some(answer) = answer else {
            return Ok((
                self.otherwise?,
                if self.has_read_locally { Way::Local } else { Way::Filtered },
            ));
        };
        let way = Way::Pushed(answer.as_ref().map_or(0, |it| it.reads));
        Ok((decision(answer)?.map_or(self.otherwise, Ok)?, way))
    }
}

/// Where the search of one table starts.
struct Start {
    block: Handle,
    height: u8,
    /// Whether the table has a filter that could not be consulted.
    is_guess: bool,
}

/// `None` if `table` lacks the key.
#[inline]
fn start_in(table: &Table, key: &[u8], hashes: &KeyHashes<'_>) -> Result<Option<Start>, Fallback> {
    let layout = &table.layout;
    let guide = table.guide.load();
    let Some(guide) = &*guide else {
        if layout.top_index_bytes > BLOCK_BYTES_MAX.into() {
            return Err(Fallback::IndexNotCached);
        }
        let (block, height) = (layout.index, layout.index_height);
        return Ok(Some(Start { block, height, is_guess: layout.has_filter }));
    };
    let may_contain = guide.filter.as_ref().and_then(|filter| filter.may_contain(hashes));
    if may_contain == Some(false) {
        return Ok(None);
    }
    let is_guess = layout.has_filter && may_contain.is_none();
    Ok(guide.index.find(key).map(|block| Start { block, height: 0, is_guess }))
}

pub(crate) fn query(key: &[u8], probes: &[Probe]) -> Vec<u8> {
    let (head, [key, probes]) = sst::query(key, probes).expect("the plan is within the limits");
    [head.as_ref(), key, probes].concat()
}

/// `None` if no table had an entry.
fn decision(answer: Result<Answer, Error>) -> Result<Option<Value>, Fallback> {
    let answer = answer.map_err(|error| Fallback::of(&error))?;
    match answer.code {
        sst::ABSENT => Ok(None),
        sst::DELETED => Ok(Some(None)),
        sst::FOUND => Ok(Some(Some(answer.output))),
        _ => Err(Fallback::Damaged),
    }
}
