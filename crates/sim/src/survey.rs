//! Counts what is in a trace, in bounded memory.

use rustc_hash::FxHashSet;

use crate::{Error, Trace};

/// Up to this many distinct pages are counted exactly, in 36 MiB.
const HASHES_MAX: usize = 3 << 20;

/// The size of a trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// Rows or records, before they are split into pages.
    pub requests: u64,
    /// Uses of pages.
    pub accesses: u64,
    /// How many different pages there are.
    pub distinct: u64,
    /// If not, `distinct` comes from a sample, with a standard error under 0.1%.
    pub is_exact: bool,
}

impl Survey {
    /// Reads all of `trace`.
    pub fn of(trace: &mut Trace<'_>) -> Result<Self, Error> {
        // Only the hashes that start with `zeros` zeros are kept.
        let (mut survey, mut hashes, mut zeros) = (Self::default(), FxHashSet::default(), 0);
        while let Some(request) = trace.next_request()? {
            survey.requests += u64::from(request.counted() > 0);
            survey.accesses += request.counted();
            for hash in request.accesses().map(|access| access.hash()) {
                if hash.leading_zeros() >= zeros && hashes.insert(hash) && hashes.len() > HASHES_MAX
                {
                    zeros += 1;
                    hashes.retain(|hash| hash.leading_zeros() >= zeros);
                }
            }
        }
        Ok(Self { distinct: (hashes.len() as u64) << zeros, is_exact: zeros == 0, ..survey })
    }
}
