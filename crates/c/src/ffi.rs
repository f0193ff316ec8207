//! Arguments and results, as C has them.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};

use crate::codes::Code;

pub(crate) type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// A string argument. C promises that it is null, or ends with a NUL and lasts through the call.
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl Text {
    pub(crate) fn os(&self) -> Outcome<&OsStr> {
        let start = present(Some(self.0).filter(|it| !it.is_null()))?;
        // SAFETY: only C makes one of these, with that promise.
        Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(start) }.to_bytes()))
    }

    pub(crate) fn str(&self) -> Outcome<&str> {
        Ok(self.os()?.to_str().ok_or("an argument is not UTF-8")?)
    }
}

/// Where a failure's message goes. C promises that what is there is null or from `malloc`.
#[repr(transparent)]
pub(crate) struct Failure<'a>(Option<&'a mut *mut c_char>);

impl Failure<'_> {
    /// Does `work`, and reports its failure or its panic.
    pub(crate) fn attempt<T>(self, work: impl FnOnce() -> Outcome<T>) -> Option<T> {
        let report = |error: Box<dyn std::error::Error>| {
            Code::of(&*error).set_last();
            if let Some(place) = self.0 {
                // SAFETY: only C makes one of these, with that promise.
                unsafe { libc::free(std::mem::replace(place, give(error.to_string())).cast()) };
            }
        };
        catch(work).inspect(|_| Code::Ok.set_last()).map_err(report).ok()
    }

    /// The same, for a call that returns 0 or -1.
    pub(crate) fn status(self, work: impl FnOnce() -> Outcome<()>) -> c_int {
        self.attempt(work).map_or(-1, |()| 0)
    }
}

/// Does `work`, and turns a panic into an error. One that reached C would abort the application.
pub(crate) fn catch<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no reason is known");
        Err(Code::Internal.error(format!("libdownstack failed internally: {text}")))
    })
}

/// What an exported function can return.
pub(crate) trait Returned {
    /// What it returns after a panic.
    const FAILED: Self;
}

macro_rules! returned {
    ($($type:ty => $failed:expr),*) => {$(
        impl Returned for $type {
            const FAILED: Self = $failed;
        }
    )*};
}

returned!(() => (), c_int => -1, u32 => 0, u64 => 0, *mut c_char => null_mut(), *const c_char => null());

impl<T> Returned for Option<Box<T>> {
    const FAILED: Self = None;
}

/// Runs the body of an exported function.
pub(crate) fn guard<T: Returned>(body: impl FnOnce() -> T) -> T {
    catch(|| Ok(body())).unwrap_or_else(|_| {
        Code::Internal.set_last();
        T::FAILED
    })
}

pub(crate) fn present<T>(argument: Option<T>) -> Outcome<T> {
    Ok(argument.ok_or("an argument is NULL")?)
}

/// # Safety
/// `start` is null, or has `count` items that last for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, count: usize) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => present(None),
        _ if count > isize::MAX as usize / size_of::<T>() => Err("a length is too large".into()),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// A copy that C may free, with a NUL after it.
pub(crate) fn give(bytes: impl AsRef<[u8]>) -> *mut c_char {
    let bytes = bytes.as_ref();
    // SAFETY: the new memory has room for the bytes and the NUL.
    unsafe {
        let copy = libc::malloc(bytes.len() + 1).cast::<u8>();
        if copy.is_null() {
            // As Rust does whenever it has no memory.
            std::process::abort();
        }
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        copy.add(bytes.len()).write(0);
        copy.cast()
    }
}

/// The same, or null.
pub(crate) fn give_any(bytes: Option<impl AsRef<[u8]>>) -> *mut c_char {
    bytes.map_or(null_mut(), give)
}

/// Exports functions under their own names, each with its body under [`guard`]. An argument named
/// `_` would be dropped outside that.
macro_rules! export {
    () => {};
    (unsafe extern "C" fn $($rest:tt)*) => { $crate::ffi::export!(@one [unsafe] $($rest)*); };
    (extern "C" fn $($rest:tt)*) => { $crate::ffi::export!(@one [] $($rest)*); };
    (@one [$($unsafe:tt)?] $name:ident $arguments:tt $(-> $type:ty)? $body:block $($rest:tt)*) => {
        // SAFETY: every name starts with `downstack_`, which no other library uses.
        #[unsafe(no_mangle)]
        $($unsafe)? extern "C" fn $name $arguments $(-> $type)? {
            $crate::ffi::guard(|| $body)
        }
        $crate::ffi::export!($($rest)*);
    };
}

pub(crate) use export;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        let error = catch::<()>(|| panic!("out of order")).unwrap_err();
        assert!(error.to_string().contains("failed internally: out of order"));
    }
}
