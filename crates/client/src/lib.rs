//! A userspace NVMe/TCP initiator that can push a function down to the target.
//!
//! It works with any target. Where pushdown is not offered, [`Namespace::run`] runs the same
//! function here over plain reads, and gives the same answer.
//!
//! ```no_run
//! use downstack_client::{Function, Namespace, Options, Read, Request};
//!
//! # async fn example(object: Vec<u8>) -> Result<(), downstack_client::Error> {
//! let disk = Namespace::connect(&"nvme+tcp://127.0.0.1".parse()?, &Options::default()).await?;
//! let first_block = disk.read(0, 4096).await?;
//!
//! let function = Function::from_object(object);
//! let root = [Read { file: 0, offset: 4096, len: 512 }];
//! let answer = disk.run(&function, Request::new(b"query").first_reads(&root)).await?;
//! println!("{} bytes after {} reads", answer.output.len(), answer.reads);
//! # Ok(()) }
//! ```
//!
//! [`Namespace`] needs a tokio runtime. [`blocking::Namespace`] needs none. For files on a
//! filesystem that is mounted from a namespace, see [`files`].

pub mod blocking;
mod connection;
mod contents;
mod discovery;
mod error;
pub mod files;
mod function;
mod handshake;
mod harness;
mod namespace;
mod options;
mod pushdown;
#[doc(hidden)]
pub mod recording;
mod registrations;
mod session;
#[doc(hidden)]
pub mod threads;
mod url;
mod usage;

pub use contents::{Contents, DISPOSABLE_MARK};
pub use downstack_chain::{Budget, Extent, FaultKind};
pub use downstack_nvme::auth::Secret;
pub use downstack_nvme::{Digests, Nqn, Status};
pub use downstack_policy::Read;
pub use error::Error;
pub use function::{File, Function, Start};
pub use harness::Harness;
pub use namespace::{Namespace, Traffic};
pub use options::Options;
pub use pushdown::{Answer, Continuation, Place, Request};
pub use url::Url;
pub use usage::{EngineKind, FunctionUse};
