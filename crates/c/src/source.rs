//! The application's RocksDB, behind its callbacks.

use std::ffi::{c_int, c_void};

use downstack_rocksdb::{LiveTable, Source, Tier};

use crate::ffi::{Text, export, slice};

/// `None` is Incomplete, and otherwise this is the status as text.
type Status = Option<String>;
type Results = Vec<Result<Option<Vec<u8>>, Status>>;
/// `None` once a table could not be added. A listing that lacked it would give wrong answers.
type Tables = Option<Vec<LiveTable>>;

/// C promises that any thread may call these with the context, until `destroy`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Callbacks {
    context: *mut c_void,
    get: extern "C" fn(*mut c_void, c_int, usize, *const *const u8, *const usize, &mut Results),
    super_version: extern "C" fn(*mut c_void, &mut u64) -> c_int,
    list_tables: extern "C" fn(*mut c_void, &mut Tables) -> c_int,
    destroy: extern "C" fn(*mut c_void),
}

pub(crate) struct Lent {
    pub(crate) callbacks: Callbacks,
    pub(crate) name: String,
    pub(crate) identity: Option<String>,
}

// SAFETY: that promise.
unsafe impl Send for Lent {}
// SAFETY: the same.
unsafe impl Sync for Lent {}

impl Lent {
    fn ask_many(&self, keys: &[&[u8]], tier: Tier) -> Results {
        let (starts, lens): (Vec<_>, Vec<_>) =
            keys.iter().map(|key| (key.as_ptr(), key.len())).unzip();
        self.ask(&starts, &lens, tier)
    }

    fn ask(&self, keys: &[*const u8], lens: &[usize], tier: Tier) -> Results {
        let (Callbacks { context, get, .. }, mut results) = (self.callbacks, Results::new());
        if !keys.is_empty() {
            get(
                context,
                (tier == Tier::Cache).into(),
                keys.len(),
                keys.as_ptr(),
                lens.as_ptr(),
                &mut results,
            );
        }
        results.resize_with(keys.len(), || Err(Some("RocksDB gave no result".into())));
        results
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        (self.callbacks.destroy)(self.callbacks.context);
    }
}

impl Source for Lent {
    type Error = Status;

    fn name(&self) -> String {
        self.name.clone()
    }

    fn identity(&self) -> Option<String> {
        self.identity.clone()
    }

    fn get(&self, key: &[u8], tier: Tier) -> Result<Option<Vec<u8>>, Status> {
        self.ask(&[key.as_ptr()], &[key.len()], tier).swap_remove(0)
    }

    fn multi_get(&self, keys: &[&[u8]]) -> Results {
        self.ask_many(keys, Tier::All)
    }

    fn get_each_cached(&self, keys: &[&[u8]]) -> Results {
        self.ask_many(keys, Tier::Cache)
    }

    fn is_incomplete(error: &Status) -> bool {
        error.is_none()
    }

    fn super_version(&self) -> Option<u64> {
        let mut version = 0;
        ((self.callbacks.super_version)(self.callbacks.context, &mut version) == 0)
            .then_some(version)
    }

    fn tables(&self) -> Tables {
        let mut tables = Some(Vec::new());
        let status = (self.callbacks.list_tables)(self.callbacks.context, &mut tables);
        tables.filter(|_| status == 0)
    }
}

export! {
    unsafe extern "C" fn downstack_results_add_value(
        results: &mut Results,
        value: *const u8,
        len: usize,
    ) {
        // SAFETY: the header asks for `len` bytes, unless it is null.
        let found = unsafe { slice(value, len) }.ok().filter(|_| !value.is_null());
        results.push(Ok(found.map(<[u8]>::to_vec)));
    }

    extern "C" fn downstack_results_add_incomplete(results: &mut Results) {
        results.push(Err(None));
    }

    extern "C" fn downstack_results_add_error(results: &mut Results, message: Text) {
        results.push(Err(Some(message.os().unwrap_or_default().to_string_lossy().into())));
    }

    unsafe extern "C" fn downstack_tables_add(
        tables: &mut Tables,
        name: Text,
        level: u32,
        size: u64,
        smallest: *const u8,
        smallest_len: usize,
        largest: *const u8,
        largest_len: usize,
    ) {
        // SAFETY: the header asks for keys of those lengths.
        let keys = unsafe { (slice(smallest, smallest_len), slice(largest, largest_len)) };
        match (tables.as_mut(), name.str(), keys) {
            (Some(tables), Ok(name), (Ok(smallest), Ok(largest))) => {
                let (smallest, largest) = (smallest.into(), largest.into());
                tables.push(LiveTable { name: name.into(), level, size, smallest, largest });
            }
            _ => *tables = None,
        }
    }
}
