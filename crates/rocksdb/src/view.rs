//! A column family's tables under one super version.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;

use downstack_client::files::Filesystem;

use crate::binding::{Binding, Doubt};
use crate::format::Unusable;
use crate::table::Table;
use crate::{Fallback, LiveTable};

/// It never changes. While RocksDB's super version is `version`, these are all its tables.
#[derive(Default)]
pub(crate) struct View {
    /// `None` before the first listing.
    pub(crate) version: Option<u64>,
    /// How many of its tables it may have open.
    pub(crate) room: usize,
    /// Newest first. The tables of a run are in key order and overlap in one key at most. Each
    /// table of level 0 is a run.
    runs: Vec<Vec<Slot>>,
}

pub(crate) struct Slot {
    pub(crate) listed: LiveTable,
    /// `None` if too many tables are open.
    pub(crate) table: Option<Result<Arc<Table>, Unusable>>,
}

impl Slot {
    #[inline]
    pub(crate) fn open(&self) -> Option<&Arc<Table>> {
        self.table.as_ref()?.as_ref().ok()
    }

    /// What a get that needs this table is counted under, if it is not open.
    pub(crate) fn fallback(&self) -> Fallback {
        match self.table {
            Some(Err(Unusable::Unbound(_) | Unusable::Elsewhere)) => Fallback::Folder,
            _ => Fallback::Table,
        }
    }

    /// Its name and why it is not open, if it is not.
    pub(crate) fn why_closed(&self) -> Option<String> {
        let why = match &self.table {
            Some(table) => table.as_ref().err()?.to_string(),
            None => "too many tables are open; raise `ulimit -n` or tables_max".into(),
        };
        Some(format!("{}: {why}", self.listed.name))
    }

    /// The same, also for a table that is open and cannot now be read by the target.
    pub(crate) fn obstacle(&self) -> Option<String> {
        match self.open() {
            Some(table) => Some(format!("{}: {}", self.listed.name, table.file.obstacle()?)),
            None => self.why_closed(),
        }
    }
}

impl View {
    /// The view that follows this one, with at most `room` tables open: the newest, since the
    /// most gets pass through them. It shares the tables that both have, and calls `bind` only if
    /// there are others to open.
    pub(crate) fn next(
        &self,
        version: u64,
        mut tables: Vec<LiveTable>,
        filesystem: &Filesystem,
        bind: impl FnOnce(&[LiveTable]) -> Result<Binding, Doubt>,
        room: usize,
    ) -> Self {
        let known: HashMap<_, _> = self.slots().map(|it| (&it.listed.name, &it.table)).collect();
        tables.sort_by_key(|listed| listed.level);
        let (mut runs, mut left) = (Vec::<Vec<Slot>>::new(), room);
        let binding = LazyCell::new(|| bind(&tables));
        let open = |listed| match &*binding {
            Ok(binding) => Table::open(filesystem, binding, listed).map(Arc::new),
            Err(doubt) => Err(Unusable::Unbound(doubt.to_string())),
        };
        for listed in &tables {
            let table = (left > 0).then(|| match known.get(&listed.name) {
                Some(Some(table)) if !table.as_ref().is_err_and(Unusable::may_pass) => {
                    table.clone()
                }
                _ => open(listed),
            });
            let slot = Slot { listed: listed.clone(), table };
            left -= usize::from(slot.open().is_some());
            let continues = |run: &&mut Vec<Slot>| {
                run.last().is_some_and(|Slot { listed: last, .. }| {
                    (last.level, last.level > 0) == (slot.listed.level, true)
                        && last.largest <= slot.listed.smallest
                })
            };
            match runs.last_mut().filter(continues) {
                Some(run) => run.push(slot),
                None => runs.push(vec![slot]),
            }
        }
        Self { version: Some(version), room, runs }
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.runs.iter().flatten()
    }

    pub(crate) fn open_tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.slots().filter_map(Slot::open)
    }

    /// Whether listing the same tables again could open more of them.
    pub(crate) fn has_gaps(&self) -> bool {
        self.slots().any(|slot| matches!(&slot.table, Some(Err(why)) if why.may_pass()))
    }

    /// The tables whose range has `key`, in the order in which RocksDB searches them.
    #[inline]
    pub(crate) fn candidates<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = &'a Slot> {
        self.runs.iter().flat_map(move |run| {
            let first = run.partition_point(|slot| &slot.listed.largest[..] < key);
            run[first..].iter().take_while(move |slot| &slot.listed.smallest[..] <= key)
        })
    }
}
