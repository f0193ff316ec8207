//! Readers and column families.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use downstack_rocksdb::{Counts, Fallback, Options, Reader};

use crate::codes::Code;
use crate::ffi::{Failure, Outcome, Text, catch, export, give_any, present, slice};
use crate::source::{CallbacksV1, CallbacksV2, Lent};

type Family = downstack_rocksdb::Family<Lent>;
type Counter = (CString, Box<dyn Fn(&Counts) -> u64 + Send + Sync>);

static COUNTERS: LazyLock<Vec<Counter>> = LazyLock::new(|| {
    let mut counters: Vec<Counter> = vec![
        (c"gets".into(), Box::new(Counts::gets)),
        (c"cached".into(), Box::new(|it| it.cached)),
        (c"filtered".into(), Box::new(|it| it.filtered)),
        (c"local".into(), Box::new(|it| it.local)),
        (c"pushed_down".into(), Box::new(|it| it.pushed_down)),
        (c"sampled".into(), Box::new(|it| it.sampled)),
        (c"blocks_read".into(), Box::new(|it| it.blocks_read)),
        (c"fallbacks".into(), Box::new(Counts::fallbacks)),
    ];
    for &reason in Fallback::ALL {
        let name = CString::new(format!("fallbacks.{}", reason.name())).unwrap_or_default();
        counters.push((name, Box::new(move |it| it.fallbacks_for(reason))));
    }
    counters
});

fn message(status: Option<String>) -> String {
    status.unwrap_or_else(|| "Result incomplete".into())
}

/// Sets the error code, for a call that has no place for a message.
fn create_family(
    reader: Option<&Reader>,
    source: Outcome<Lent>,
    [name, identity]: [Outcome<&[u8]>; 2],
) -> Option<Box<Family>> {
    let created = catch(|| {
        let mut source = source?;
        source.name = String::from_utf8_lossy(name?).into();
        source.identity = Some(String::from_utf8_lossy(identity?).into_owned());
        source.identity.take_if(|identity| identity.is_empty());
        Ok(Box::new(present(reader)?.family(source)))
    });
    created.as_ref().map_or_else(|error| Code::of(&**error), |_| Code::Ok).set_last();
    created.ok()
}

export! {
    extern "C" fn downstack_reader_open(
        folder: Text,
        options: Option<&Options>,
        error: Failure<'_>,
    ) -> Option<Box<Reader>> {
        let options = options.cloned().unwrap_or_default();
        error.attempt(|| Ok(Reader::open(folder.os()?, &options)?.into()))
    }

    extern "C" fn downstack_reader_destroy(reader: Option<Box<Reader>>) {
        drop(reader);
    }

    extern "C" fn downstack_reader_settle(reader: Option<&Reader>) {
        reader.into_iter().for_each(Reader::settle);
    }

    unsafe extern "C" fn downstack_family_create_v1(
        reader: Option<&Reader>,
        name: *const u8,
        name_len: usize,
        identity: *const u8,
        identity_len: usize,
        callbacks: Option<&CallbacksV1>,
    ) -> Option<Box<Family>> {
        // SAFETY: the header hands us the context, and asks for that many bytes of each text.
        unsafe {
            let source = present(callbacks).and_then(|it| Lent::from_v1(it));
            create_family(reader, source, [slice(name, name_len), slice(identity, identity_len)])
        }
    }

    unsafe extern "C" fn downstack_family_create_v2(
        reader: Option<&Reader>,
        name: *const u8,
        name_len: usize,
        identity: *const u8,
        identity_len: usize,
        callbacks: Option<&CallbacksV2>,
    ) -> Option<Box<Family>> {
        // SAFETY: the header hands us the context, and asks for that many bytes of each text.
        unsafe {
            let source = present(callbacks).and_then(|it| Lent::from_v2(it));
            create_family(reader, source, [slice(name, name_len), slice(identity, identity_len)])
        }
    }

    extern "C" fn downstack_family_destroy(family: Option<Box<Family>>) {
        drop(family);
    }

    unsafe extern "C" fn downstack_family_get(
        family: Option<&Family>,
        key: *const u8,
        key_len: usize,
        value_len: Option<&mut MaybeUninit<usize>>,
        error: Failure<'_>,
    ) -> *mut c_char {
        // SAFETY: the header asks for `key_len` bytes.
        let key = unsafe { slice(key, key_len) };
        let failed = |status| Code::Database.error(message(status));
        let value = error.attempt(|| present(family)?.get(key?).map_err(failed)).flatten();
        if let Some(len) = value_len {
            len.write(value.as_ref().map_or(0, Vec::len));
        }
        give_any(value)
    }

    unsafe extern "C" fn downstack_family_multi_get(
        family: Option<&Family>,
        count: usize,
        keys: *const *const u8,
        key_lens: *const usize,
        values: *mut *mut c_char,
        value_lens: *mut usize,
        errors: *mut *mut c_char,
    ) {
        let got = catch(|| {
            // SAFETY: the header asks for `count` keys, each of its length.
            let keys = unsafe {
                let pairs = slice(keys, count)?.iter().zip(slice(key_lens, count)?);
                pairs.map(|(&key, &len)| slice(key, len)).collect::<Outcome<Vec<_>>>()?
            };
            let has_places = !values.is_null() && !value_lens.is_null() && !errors.is_null();
            present((has_places || count == 0).then_some(()))?;
            Ok(present(family)?.multi_get(&keys))
        });
        let (code, results) = match got {
            Ok(results) if results.iter().any(Result::is_err) => (Code::Database, results),
            Ok(results) => (Code::Ok, results),
            Err(why) => (Code::of(&*why), vec![Err(Some(why.to_string())); count]),
        };
        code.set_last();
        for (index, result) in results.into_iter().enumerate() {
            let value = result.as_ref().ok().and_then(Option::as_ref);
            // SAFETY: the header asks for `count` places in each, and there are as many results.
            unsafe {
                if !value_lens.is_null() {
                    value_lens.add(index).write(value.map_or(0, Vec::len));
                }
                if !values.is_null() {
                    values.add(index).write(give_any(value));
                }
                if !errors.is_null() {
                    errors.add(index).write(give_any(result.err().map(message)));
                }
            }
        }
    }

    extern "C" fn downstack_family_obstacle(family: Option<&Family>) -> *mut c_char {
        give_any(family.and_then(Family::obstacle))
    }

    extern "C" fn downstack_counter_name(index: usize) -> *const c_char {
        COUNTERS.get(index).map_or(std::ptr::null(), |(name, _)| name.as_ptr())
    }

    extern "C" fn downstack_family_counter(family: Option<&Family>, name: Text) -> u64 {
        let name = name.str().unwrap_or_default().as_bytes();
        let counter = COUNTERS.iter().find(|(known, _)| known.as_bytes() == name);
        family.zip(counter).map_or(u64::MAX, |(family, (_, read))| read(&family.counts()))
    }
}
