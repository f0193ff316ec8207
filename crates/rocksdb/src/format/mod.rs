//! RocksDB's block-based table, as far as planning a lookup needs it.

mod block;
mod filter;
pub(crate) mod hash;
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
    /// It is not certain which file it is.
    #[error("{0}")]
    Unbound(String),
    #[error("the folder has no file of that name and size")]
    Elsewhere,
}

impl Unusable {
    /// Whether a later attempt may succeed.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self, Self::Unreadable(_) | Self::Unbound(_))
    }
}
