//! A RocksDB that is loaded at run time, for the command line and the tests. Applications give a
//! [`crate::Source`] for their own copy instead.

#![expect(unsafe_code, reason = "this module calls RocksDB's C API")]

mod column;
mod database;
mod frozen;
mod functions;
mod merge;
mod scratch;

pub use self::column::{Change, Column};
pub use self::database::{Access, Database};
pub use self::functions::Library;

/// RocksDB's status, or why it could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Status(String);
