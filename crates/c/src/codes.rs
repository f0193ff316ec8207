//! The kinds of failure that C can tell apart.

use std::cell::Cell;
use std::ffi::c_int;
use std::{error, fmt, io, iter};

use downstack_client::Error;

use crate::ffi::export;

/// `enum downstack_error_code`, which says what each means. A number never changes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Code {
    Ok = 0,
    Invalid = 1,
    Unreachable = 2,
    Disconnected = 3,
    Timeout = 4,
    Protocol = 5,
    Status = 6,
    Denied = 7,
    NotFound = 8,
    Replaced = 9,
    WritesInDoubt = 10,
    Refused = 11,
    Function = 12,
    File = 13,
    Database = 14,
    Internal = 15,
}

thread_local! {
    /// It has no destructor, so it can be used while its thread ends.
    static LAST: Cell<Code> = const { Cell::new(Code::Ok) };
}

/// A failure that has only a message and a code.
#[derive(Debug)]
struct Coded(Code, String);

impl fmt::Display for Coded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl error::Error for Coded {}

impl Code {
    /// An error with this code.
    pub(crate) fn error(self, message: impl Into<String>) -> Box<dyn error::Error> {
        Box::new(Coded(self, message.into()))
    }

    /// That of `error` or of its nearest cause that has one. The rest are faults in arguments.
    pub(crate) fn of(error: &(dyn error::Error + 'static)) -> Self {
        let mut causes = iter::successors(Some(error), |error| error.source());
        let known = causes.find_map(|cause| {
            if let Some(Coded(code, _)) = cause.downcast_ref() {
                Some(*code)
            } else if cause.is::<io::Error>() {
                Some(Self::File)
            } else {
                cause.downcast_ref().map(Self::of_client)
            }
        });
        known.unwrap_or(Self::Invalid)
    }

    fn of_client(error: &Error) -> Self {
        match error {
            Error::Invalid(_) => Self::Invalid,
            Error::Unreachable { .. } => Self::Unreachable,
            Error::Disconnected(_) => Self::Disconnected,
            Error::Timeout(_) => Self::Timeout,
            Error::Protocol(_) => Self::Protocol,
            Error::Status { .. } => Self::Status,
            Error::Denied(_) => Self::Denied,
            Error::NotFound(_) => Self::NotFound,
            Error::Replaced => Self::Replaced,
            Error::WritesInDoubt => Self::WritesInDoubt,
            Error::Refused(_) | Error::PushdownUnsupported | Error::Obstructed(_) => Self::Refused,
            Error::Fault { .. } | Error::Failed(_) | Error::TooLong { .. } => Self::Function,
            Error::File { .. } => Self::File,
            // No call that C has gives the others.
            _ => Self::Internal,
        }
    }

    /// Makes it what `downstack_last_error_code` returns on this thread.
    pub(crate) fn set_last(self) {
        LAST.set(self);
    }
}

export! {
    extern "C" fn downstack_last_error_code() -> c_int {
        LAST.get() as c_int
    }
}
