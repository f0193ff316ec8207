//! The eBPF builds of Downstack's functions. They are committed, so that nobody needs LLVM to
//! build or install Downstack; `cargo xtask build-bpf` makes them again.

#![no_std]
#![forbid(unsafe_code)]

/// `downstack_pushdown::btree::Lookup`.
pub const BTREE: &[u8] = include_bytes!("../bpf/btree.o");
