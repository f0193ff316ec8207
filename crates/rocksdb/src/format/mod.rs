//! RocksDB's block-based table, as far as planning a lookup needs it.

mod block;
mod filter;
mod hash;
mod index;
mod layout;

pub(crate) use self::block::{Handle, entries, user_key};
pub(crate) use self::filter::{Filter, KeyHashes};
pub(crate) use self::index::Index;
pub(crate) use self::layout::{Layout, ReadAt};

/// Why a table cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Unusable {
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("it has {0}, which is not implemented")]
    Unsupported(&'static str),
    #[error(transparent)]
    Unreadable(#[from] downstack_client::Error),
}
