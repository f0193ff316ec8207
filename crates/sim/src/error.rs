//! What can go wrong.

use std::io;

use downstack_control::SpecError;
use downstack_policy::eviction::runtime::abi::PAGES_MAX;
use downstack_text::{Fault, SplitError};

/// Why there are no results. A message names the flag of `downstack sim` that settles it, and each
/// such flag sets the field of [`ReadOptions`](crate::ReadOptions) that has its name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Something is wrong with a line of text.
    #[error("line {line}: {problem}")]
    Line {
        /// Counted from 1.
        line: u64,
        /// What is wrong.
        problem: String,
    },
    /// Something is wrong with a binary record.
    #[error("offset {offset}: {problem}")]
    Offset {
        /// In bytes, after any decompression.
        offset: u64,
        /// What is wrong.
        problem: String,
    },
    /// The trace as a whole cannot be used as it was asked to be.
    #[error("{0}")]
    Unsuitable(String),
    /// The objects were all to have one size, as [`Sizing::All`](crate::Sizing::All) says.
    #[error(
        "the first objects all have one size and later ones do not, so the trace is needed twice; save it in a file, or give --no-sizes"
    )]
    SizesDiffer,
    /// The trace has nothing to replay.
    #[error("the trace has no accesses")]
    Empty,
    /// There is nothing of that name.
    #[error("there is no {kind} {name:?}; there are {known}")]
    Unknown {
        /// A policy, a generator or a format.
        kind: &'static str,
        /// What was asked for.
        name: String,
        /// What there is.
        known: String,
    },
    /// A setting is unknown or out of range.
    #[error(transparent)]
    Spec(#[from] SpecError),
    /// A number is out of range.
    #[error("{0}")]
    Range(String),
    /// Reading or writing failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn line(line: u64, problem: impl Into<String>) -> Self {
        Self::Line { line, problem: problem.into() }
    }

    pub(crate) fn offset(offset: u64, problem: impl Into<String>) -> Self {
        Self::Offset { offset, problem: problem.into() }
    }

    pub(crate) fn split(SplitError { line, fault }: SplitError) -> Self {
        match fault {
            // The text was made by another reader, which knows the line better.
            Fault::Io(error) => {
                error.downcast().unwrap_or_else(|it| Self::line(line, it.to_string()))
            }
            fault => Self::line(line, fault.to_string()),
        }
    }

    pub(crate) fn unknown<'a>(
        kind: &'static str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        Self::Unknown { kind, name: name.into(), known: Vec::from_iter(known).join(", ") }
    }

    pub(crate) fn failed(policy: &impl std::fmt::Display, failure: &Failure) -> Self {
        Self::Unsuitable(format!("{policy}: {failure}"))
    }

    pub(crate) fn cache_size(pages: u64) -> Self {
        Self::Range(format!("a cache has from 1 to {PAGES_MAX} pages, not {pages}"))
    }
}

/// Why one policy has no result at one size. The others are not affected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// Its tables do not fit in the memory that is free.
    #[error("there is not enough memory; --sample needs less")]
    NoMemory,
    /// `evict` returned a folio that was on no list.
    #[error("it named a victim that was on none of its lists")]
    BadVictim,
    /// `evict` returned `None` again and again.
    #[error("it went on and on without naming a victim")]
    Stalled,
    /// Ids were chosen so as to collide in the index.
    #[error("too many of the trace's ids have the same hash")]
    Crowded,
    /// Its message.
    #[error("it panicked: {0}")]
    Panicked(String),
    /// Objects that fit in the cache do not fit in its sample.
    #[error("too many objects are larger than the sampled cache; raise --sample, or leave it out")]
    CoarseSample,
    /// The trace is too long for `belady`.
    #[error("it can look ahead through at most {} accesses; use --sample", u32::MAX - 1)]
    TooLong,
}
