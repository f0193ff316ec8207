//! The pushdown functions that Downstack ships, one to a module. Each runs natively as it is, and
//! `downstack-objects` has its eBPF build.

#![no_std]
#![forbid(unsafe_code)]

pub mod btree;
pub mod hash_table;
pub mod search_tree;
pub mod sst;
