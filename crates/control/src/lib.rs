//! What Downstack's programs share: sizes and policies as people write them, and configuration files.
//!
//! ```
//! use downstack_control::{Size, Spec};
//!
//! assert_eq!("490MiB".parse::<Size>()?, Size(490 << 20));
//! assert_eq!("s3fifo:small=0.2".parse::<Spec>()?.name(), "s3fifo");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

pub mod agent;
#[doc(hidden)]
pub mod daemon;
#[doc(hidden)]
pub mod deployed;
mod function;
mod poller;
mod size;
mod source;
mod spec;
pub mod target;

pub use daemon::Metrics;
pub use function::{INSTALLED_FUNCTIONS_MAX, InstalledFunction};
#[doc(hidden)]
pub use poller::{POLL_TIME_MAX, Poller};
pub use size::{Size, SizeError};
pub use source::{ConfigError, boot_id, read_secret, read_text};
pub use spec::{Spec, SpecError};
