//! The application's RocksDB, behind its callbacks.

use std::ffi::{c_int, c_void};

use downstack_rocksdb::{LiveTable, Source, Tier};

use crate::ffi::{Outcome, Text, export, slice};

/// `None` is Incomplete, and otherwise this is the status as text.
type Status = Option<String>;
type Results = Vec<Result<Option<Vec<u8>>, Status>>;
/// `None` once a table could not be added. A listing that lacked it would give wrong answers.
type Tables = Option<Vec<LiveTable>>;

type Get =
    unsafe extern "C" fn(*mut c_void, c_int, usize, *const *const u8, *const usize, &mut Results);
type SuperVersion = unsafe extern "C" fn(*mut c_void, &mut u64) -> c_int;
type ListTables = unsafe extern "C" fn(*mut c_void, &mut Tables) -> c_int;
type Destroy = unsafe extern "C" fn(*mut c_void);
type Question = unsafe extern "C" fn(*mut c_void, &mut Results);

/// `downstack_source_v1_t`. Only C makes one, and promises that any thread may call these with the
/// context, until `destroy`.
#[repr(C)]
pub(crate) struct CallbacksV1 {
    context: *mut c_void,
    get: Option<Get>,
    super_version: Option<SuperVersion>,
    list_tables: Option<ListTables>,
    destroy: Option<Destroy>,
}

/// `downstack_source_v2_t`, with the same promise.
#[repr(C)]
pub(crate) struct CallbacksV2 {
    v1: CallbacksV1,
    try_merge: Option<Question>,
    list_unflushed: Option<Question>,
}

const NULL_CALLBACK: &str = "a callback is NULL";

/// The callbacks' context, which is destroyed with this.
struct Context(*mut c_void, Destroy);

// SAFETY: C's promise that any thread may use the context.
unsafe impl Send for Context {}
// SAFETY: the same.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this is the context's last use, and there is one of these for each.
        unsafe { (self.1)(self.0) }
    }
}

pub(crate) struct Lent {
    context: Context,
    get: Get,
    super_version: SuperVersion,
    list_tables: ListTables,
    try_merge: Option<Question>,
    list_unflushed: Option<Question>,
    pub(crate) name: String,
    pub(crate) identity: Option<String>,
}

impl Lent {
    /// Takes the context over, even if it fails.
    ///
    /// # Safety
    /// Nothing else destroys the context.
    pub(crate) unsafe fn from_v1(callbacks: &CallbacksV1) -> Outcome<Self> {
        let context = Context(callbacks.context, callbacks.destroy.ok_or(NULL_CALLBACK)?);
        Ok(Self {
            context,
            get: callbacks.get.ok_or(NULL_CALLBACK)?,
            super_version: callbacks.super_version.ok_or(NULL_CALLBACK)?,
            list_tables: callbacks.list_tables.ok_or(NULL_CALLBACK)?,
            try_merge: None,
            list_unflushed: None,
            name: String::new(),
            identity: None,
        })
    }

    /// # Safety
    /// As for [`Lent::from_v1`].
    pub(crate) unsafe fn from_v2(callbacks: &CallbacksV2) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let mut this = unsafe { Self::from_v1(&callbacks.v1) }?;
        this.try_merge = Some(callbacks.try_merge.ok_or(NULL_CALLBACK)?);
        this.list_unflushed = Some(callbacks.list_unflushed.ok_or(NULL_CALLBACK)?);
        Ok(this)
    }

    fn get_many(&self, keys: &[&[u8]], tier: Tier) -> Results {
        let (starts, lens): (Vec<_>, Vec<_>) =
            keys.iter().map(|key| (key.as_ptr(), key.len())).unzip();
        // SAFETY: they are the starts and the lengths of `keys`.
        unsafe { self.get_raw(&starts, &lens, tier) }
    }

    /// # Safety
    /// `lens` has the length of each of `keys`.
    unsafe fn get_raw(&self, keys: &[*const u8], lens: &[usize], tier: Tier) -> Results {
        let (cache_only, mut results) = ((tier == Tier::Cache).into(), Results::new());
        if !keys.is_empty() {
            let (count, keys, lens) = (keys.len(), keys.as_ptr(), lens.as_ptr());
            // SAFETY: the context is live, and the caller vouches for the keys.
            unsafe { (self.get)(self.context.0, cache_only, count, keys, lens, &mut results) };
        }
        results.resize_with(keys.len(), || Err(Some("RocksDB gave no result".into())));
        results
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

    fn try_merge(&self) -> Option<String> {
        let mut results = Results::new();
        // SAFETY: the context is live.
        unsafe { self.try_merge?(self.context.0, &mut results) };
        results.pop()?.err()?
    }

    fn unflushed_keys(&self) -> Option<Vec<Vec<u8>>> {
        let mut results = Results::new();
        // SAFETY: the context is live.
        unsafe { self.list_unflushed?(self.context.0, &mut results) };
        results.into_iter().map(|key| key.ok()?).collect()
    }

    fn get(&self, key: &[u8], tier: Tier) -> Result<Option<Vec<u8>>, Status> {
        // SAFETY: they are the start and the length of `key`.
        unsafe { self.get_raw(&[key.as_ptr()], &[key.len()], tier) }.swap_remove(0)
    }

    fn multi_get(&self, keys: &[&[u8]]) -> Results {
        self.get_many(keys, Tier::All)
    }

    fn get_each_cached(&self, keys: &[&[u8]]) -> Results {
        self.get_many(keys, Tier::Cache)
    }

    fn is_incomplete(error: &Status) -> bool {
        error.is_none()
    }

    fn super_version(&self) -> Option<u64> {
        let mut version = 0;
        // SAFETY: the context is live.
        let status = unsafe { (self.super_version)(self.context.0, &mut version) };
        (status == 0).then_some(version)
    }

    fn tables(&self) -> Tables {
        let mut tables = Some(Vec::new());
        // SAFETY: the context is live.
        let status = unsafe { (self.list_tables)(self.context.0, &mut tables) };
        tables.filter(|_| status == 0)
    }
}

fn add(results: Option<&mut Results>, result: Result<Option<Vec<u8>>, Status>) {
    if let Some(results) = results {
        results.push(result);
    }
}

export! {
    unsafe extern "C" fn downstack_results_add_value(
        results: Option<&mut Results>,
        value: *const u8,
        len: usize,
    ) {
        // SAFETY: the header asks for `len` bytes, unless it is null.
        let found = (!value.is_null()).then(|| unsafe { slice(value, len) }.map(<[u8]>::to_vec));
        add(results, found.transpose().map_err(|why| Some(why.to_string())));
    }

    extern "C" fn downstack_results_add_incomplete(results: Option<&mut Results>) {
        add(results, Err(None));
    }

    extern "C" fn downstack_results_add_error(results: Option<&mut Results>, message: Text) {
        add(results, Err(Some(message.os().unwrap_or_default().to_string_lossy().into())));
    }

    unsafe extern "C" fn downstack_tables_add(
        tables: Option<&mut Tables>,
        name: Text,
        level: u32,
        size: u64,
        smallest: *const u8,
        smallest_len: usize,
        largest: *const u8,
        largest_len: usize,
    ) {
        let Some(tables) = tables else { return };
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
