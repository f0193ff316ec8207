//! Replays a trace through eviction policies: the very code that the agent runs as eBPF.
//!
//! ```
//! use downstack_sim::{Plan, Trace};
//!
//! let mut trace = Trace::generate(&"loop:pages=100:accesses=1000".parse()?)?;
//! let plan = Plan::new(&["lru".parse()?, "belady".parse()?], &[50])?;
//! let misses: Vec<_> = plan.run(&mut trace)?.into_iter().map(|it| it.misses).collect();
//! assert_eq!(misses, [Ok(1000), Ok(550)]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod belady;
mod catalog;
mod contest;
mod convert;
mod error;
mod generate;
mod linux;
mod memory;
mod plot;
#[doc(hidden)]
pub mod recording;
mod replay;
mod survey;
mod trace;
#[doc(hidden)]
pub mod tune;

pub use catalog::{policies, references};
#[doc(hidden)]
pub use contest::{AUTO, Contest};
pub use convert::Sequence;
pub use downstack_control::Spec;
pub use downstack_text::Column;
pub use error::{Error, Failure};
pub use plot::plot;
pub use replay::{Bytes, Outcome, Plan};
pub use survey::{Objects, Survey};
pub use trace::{Access, Format, ReadOptions, Sizing, TimeUnit, Trace};
