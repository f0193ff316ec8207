//! Runs eviction policies in the kernel.

mod loaded;
mod verifier;

pub use loaded::{LoadError, LoadedPolicy, describe};
