//! What Downstack's programs share: sizes and policies as people write them, and configuration files.

#![forbid(unsafe_code)]

pub mod agent;
#[doc(hidden)]
pub mod daemon;
#[doc(hidden)]
pub mod deployed;
mod function;
mod size;
mod source;
mod spec;
pub mod target;

pub use daemon::Metrics;
pub use function::{INSTALLED_FUNCTIONS_MAX, InstalledFunction};
pub use size::{Size, SizeError};
pub use source::{ConfigError, boot_id, read_secret, read_text};
pub use spec::{Spec, SpecError};
