//! What an eviction policy is written against.
//!
//! A [`Policy`] is safe `no_std` Rust. The same source runs in the simulator and, through
//! [`export_policy!`](crate::export_policy), as eBPF.
//!
//! ```
//! use downstack_policy::eviction::{About, Cache, Folio, List, Policy};
//!
//! const QUEUE: List = List::new(0);
//!
//! #[derive(zerocopy::FromZeros)]
//! struct Lifo;
//!
//! impl Policy for Lifo {
//!     type Data = ();
//!     const ABOUT: About = About::new("lifo", "Evicts what came last.");
//!
//!     fn added(&mut self, cache: &mut Cache<()>, folio: Folio) {
//!         cache.push(QUEUE, folio);
//!     }
//!
//!     fn evict(&mut self, cache: &mut Cache<()>) -> Option<Folio> {
//!         cache.newest(QUEUE)
//!     }
//! }
//! ```

mod about;
mod array;
mod cache;
#[doc(hidden)]
pub mod runtime;

use zerocopy::FromZeros;

pub use self::about::{About, PARAMETERS_MAX, Parameter, Value, Values};
pub use self::array::Array;
pub use self::cache::{Cache, Folio, Ghosts, List};

/// How many uses of a folio, hits and misses alike, there are between calls of [`Policy::tick`].
pub const TICK_USES: u64 = 64;

/// Chooses what leaves a cache. It starts as all zeros.
///
/// A folio's life is [`admit`](Self::admit), [`added`](Self::added), any number of
/// [`accessed`](Self::accessed), perhaps [`evict`](Self::evict), and [`removed`](Self::removed).
/// It begins once the folio has been read through, so a policy never sees readahead that is still
/// awaited, and the read that missed is not a hit.
pub trait Policy: FromZeros {
    /// What the policy keeps for each folio, as `cache[folio]`. It starts as zeros, or as its
    /// ghost left it. Up to 4 bytes take no room.
    type Data: FromZeros + Copy;

    /// The policy's name, uses and parameters.
    const ABOUT: About;

    /// Takes the parameters' values, in the order of [`Self::ABOUT`], before any other call.
    fn configure(&mut self, _values: &Values) {}

    /// Whether a folio that has missed is worth keeping. Those that are not are the first to be
    /// evicted, and the policy is asked again if one is used before then. Room for the folio may
    /// be made between this call and [`Self::added`].
    fn admit(&mut self, _cache: &mut Cache<Self::Data>, _folio: Folio) -> bool {
        true
    }

    /// Puts an admitted folio on a list.
    fn added(&mut self, cache: &mut Cache<Self::Data>, folio: Folio);

    /// Notes a hit. A folio of many pages has one each time that as many pages of it are read.
    fn accessed(&mut self, _cache: &mut Cache<Self::Data>, _folio: Folio) {}

    /// Takes one step towards an eviction: names a folio that is on a list, or returns `None` to
    /// be called again. That stands for the loop in a paper's pseudocode, and lets the caller
    /// bound the time spent in the kernel. It is called only when some list has a folio.
    fn evict(&mut self, cache: &mut Cache<Self::Data>) -> Option<Folio>;

    /// Notes that a folio has left the cache, and may [`Cache::remember`] it.
    fn removed(&mut self, _cache: &mut Cache<Self::Data>, _folio: Folio, _how: Departure) {}

    /// Takes back a victim that could not be evicted, because it was dirty or mapped.
    fn survived(&mut self, cache: &mut Cache<Self::Data>, folio: Folio, from: List) {
        cache.push(from, folio);
    }

    /// Does periodic work, every [`TICK_USES`].
    fn tick(&mut self, _cache: &mut Cache<Self::Data>) {}
}

/// How a folio left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departure {
    /// The list that it was last on.
    pub from: List,
    /// Whether the policy chose it. Otherwise the kernel did, or its file was cut or deleted.
    pub evicted: bool,
}

/// A kind of work, such as scans or compaction, that the operator tells apart from the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class(u8);

impl Class {
    /// The class of all work that has been given no other.
    pub const DEFAULT: Self = Self(0);
    /// The highest number.
    pub const MAX: u8 = 15;

    /// The class with this number, if it is at most [`Self::MAX`].
    pub const fn new(number: u8) -> Option<Self> {
        if number <= Self::MAX { Some(Self(number)) } else { None }
    }

    /// Its number.
    pub const fn number(self) -> u8 {
        self.0
    }
}

/// Names a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    /// The file or volume.
    pub file: u32,
    /// The page's number within it.
    pub page: u64,
}
