//! What pushdown functions and [`eviction`] policies are written against.
//!
//! A [`Function`] is safe `no_std` Rust. The same source runs natively and, through
//! [`export_function!`], as eBPF. A [`Traversal`] is a simpler form of one.
//!
//! ```
//! use downstack_policy::{Action, Frame, Function, Read, Span};
//!
//! /// Follows a list whose 16-byte cells hold the next cell's offset, then a value.
//! struct LastValue;
//!
//! impl Function for LastValue {
//!     fn call(frame: Frame<'_>) -> Action {
//!         match frame.input.u64_at(0) {
//!             0 => frame.next.done(0, Span::input(8, 8)),
//!             offset => frame.next.read(Read { file: 0, offset, len: 16 }),
//!         }
//!     }
//! }
//! ```

#![no_std]

#[cfg(target_endian = "big")]
compile_error!("the frame is little-endian, and so must the machine be");

#[cfg(not(target_arch = "bpf"))]
extern crate alloc;

pub mod abi;
mod bytes;
pub mod eviction;
mod function;
mod repeat;
mod traversal;
mod wrap;

pub use abi::{Read, Span};
pub use bytes::Bytes;
pub use function::{Action, Cause, Checksum, Codec, Frame, Function, Next, call};
pub use repeat::repeat;
pub use traversal::{Block, End, Traversal};
