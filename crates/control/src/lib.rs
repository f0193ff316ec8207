//! What Downstack's programs share: sizes as people write them, and configuration files.

#![forbid(unsafe_code)]

mod size;
mod source;
pub mod target;

pub use size::{Size, SizeError};
pub use source::{ConfigError, read_secret, read_text};
