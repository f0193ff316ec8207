//! Namespaces, files and functions.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use downstack_client::blocking::{Filesystem, Namespace};
use downstack_client::files::OpenFile;
use downstack_client::{Answer, Function, Read, Request};
use downstack_rocksdb::Options;

use crate::ffi::{Failure, Outcome, Text, export, give, give_any, present, slice};

/// C promises that each pointer has that many items.
#[repr(C)]
struct RawRequest {
    query: *const u8,
    query_len: usize,
    first_reads: *const Read,
    first_read_count: usize,
}

impl RawRequest {
    fn get(&self) -> Outcome<Request<'_>> {
        // SAFETY: only C makes one of these, with that promise.
        let (query, reads) = unsafe {
            (slice(self.query, self.query_len)?, slice(self.first_reads, self.first_read_count)?)
        };
        Ok(Request::new(query).first_reads(reads))
    }
}

#[repr(C)]
struct RawAnswer {
    code: u32,
    reads: u64,
    output: *mut c_char,
    output_len: usize,
    fallback: *mut c_char,
}

fn deliver(
    place: &mut MaybeUninit<RawAnswer>,
    Answer { code, output, reads, fallback, .. }: Answer,
) {
    let fallback = give_any(fallback.map(|why| why.to_string()));
    place.write(RawAnswer {
        code,
        reads,
        output_len: output.len(),
        output: give(output),
        fallback,
    });
}

export! {
    unsafe extern "C" fn downstack_function_create(
        object: *const u8,
        len: usize,
    ) -> Option<Box<Function>> {
        // SAFETY: the header asks for `len` bytes.
        let object = unsafe { slice(object, len) }.ok()?;
        Some(Function::from_object(object).into())
    }

    extern "C" fn downstack_function_destroy(function: Option<Box<Function>>) {
        drop(function);
    }

    extern "C" fn downstack_namespace_connect(
        url: Text,
        options: Option<&Options>,
        error: Failure<'_>,
    ) -> Option<Box<Namespace>> {
        let options = options.cloned().unwrap_or_default().attach.connection;
        error.attempt(|| Ok(Namespace::connect(&url.str()?.parse()?, &options)?.into()))
    }

    extern "C" fn downstack_namespace_destroy(namespace: Option<Box<Namespace>>) {
        drop(namespace);
    }

    extern "C" fn downstack_namespace_size(disk: Option<&Namespace>) -> u64 {
        disk.map_or(0, |disk| disk.as_async().size())
    }

    extern "C" fn downstack_namespace_block_size(disk: Option<&Namespace>) -> u32 {
        disk.map_or(0, |disk| disk.as_async().block_size())
    }

    unsafe extern "C" fn downstack_namespace_read(
        disk: Option<&Namespace>,
        offset: u64,
        bytes: *mut u8,
        len: usize,
        error: Failure<'_>,
    ) -> c_int {
        error.status(|| {
            present((len == 0 || !bytes.is_null()).then_some(()))?;
            let read = present(disk)?.read(offset, len)?;
            // SAFETY: the header asks for room for `len` bytes, which is how many a read returns.
            unsafe { bytes.copy_from_nonoverlapping(read.as_ptr(), read.len()) };
            Ok(())
        })
    }

    unsafe extern "C" fn downstack_namespace_write(
        disk: Option<&Namespace>,
        offset: u64,
        bytes: *const u8,
        len: usize,
        error: Failure<'_>,
    ) -> c_int {
        // SAFETY: the header asks for `len` bytes.
        error.status(|| Ok(present(disk)?.write(offset, unsafe { slice(bytes, len) }?)?))
    }

    extern "C" fn downstack_namespace_flush(disk: Option<&Namespace>, error: Failure<'_>) -> c_int {
        error.status(|| Ok(present(disk)?.flush()?))
    }

    extern "C" fn downstack_namespace_accept_lost_writes(disk: Option<&Namespace>) {
        disk.into_iter().for_each(Namespace::accept_lost_writes);
    }

    extern "C" fn downstack_namespace_run(
        disk: Option<&Namespace>,
        function: Option<&Function>,
        request: Option<&RawRequest>,
        answer: Option<&mut MaybeUninit<RawAnswer>>,
        error: Failure<'_>,
    ) -> c_int {
        error.status(|| {
            let request = present(request)?.get()?;
            deliver(present(answer)?, present(disk)?.run(present(function)?, request)?);
            Ok(())
        })
    }

    extern "C" fn downstack_filesystem_attach(
        path: Text,
        options: Option<&Options>,
        error: Failure<'_>,
    ) -> Option<Box<Filesystem>> {
        let options = options.cloned().unwrap_or_default().attach;
        error.attempt(|| Ok(Filesystem::attach(path.os()?, &options)?.into()))
    }

    extern "C" fn downstack_filesystem_destroy(filesystem: Option<Box<Filesystem>>) {
        drop(filesystem);
    }

    extern "C" fn downstack_filesystem_obstacle(filesystem: Option<&Filesystem>) -> *mut c_char {
        give_any(filesystem.and_then(|it| it.as_async().obstacle()).map(|why| why.to_string()))
    }

    extern "C" fn downstack_filesystem_settle(filesystem: Option<&Filesystem>) {
        filesystem.into_iter().for_each(Filesystem::settle);
    }

    extern "C" fn downstack_file_open(
        filesystem: Option<&Filesystem>,
        path: Text,
        error: Failure<'_>,
    ) -> Option<Box<OpenFile>> {
        error.attempt(|| Ok(present(filesystem)?.open(path.os()?)?.into()))
    }

    extern "C" fn downstack_file_destroy(file: Option<Box<OpenFile>>) {
        drop(file);
    }

    unsafe extern "C" fn downstack_filesystem_run(
        filesystem: Option<&Filesystem>,
        function: Option<&Function>,
        files: *const Option<&OpenFile>,
        file_count: usize,
        request: Option<&RawRequest>,
        answer: Option<&mut MaybeUninit<RawAnswer>>,
        error: Failure<'_>,
    ) -> c_int {
        error.status(|| {
            // SAFETY: the header asks for `file_count` files.
            let files = unsafe { slice(files, file_count) }?;
            let files = present(files.iter().copied().collect::<Option<Vec<_>>>())?;
            let (function, request) = (present(function)?, present(request)?.get()?);
            deliver(present(answer)?, present(filesystem)?.run(function, &files, request)?);
            Ok(())
        })
    }
}
