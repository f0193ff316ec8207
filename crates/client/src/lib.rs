//! A userspace NVMe/TCP initiator that can push a function down to the target.
//!
//! It works with any target. Where pushdown is not offered, [`Namespace::run`] runs the same
//! function here over plain reads, and gives the same answer.
//!
//! ```
//! use downstack_client::{Function, Namespace, Options, Start};
//! use downstack_pushdown::search_tree::{LowerBound, Query};
//! use zerocopy::IntoBytes;
//!
//! # let config = "listener = [{ address = '127.0.0.1:0' }]
//! #     subsystem = [{ nqn = 'nqn.test:disk', namespace = [{ memory = '1MiB' }] }]";
//! # let target = downstack_target::Target::start(&downstack_target::Config::parse("".as_ref(), config)?)?;
//! # let url = format!("nvme+tcp://{}", target.addresses()[0]);
//! # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//! let disk = Namespace::connect(&url.parse()?, &Options::default()).await?; // nvme+tcp://HOST
//!
//! // A search tree: each node is a key, a value, and the offsets of its children.
//! let mut nodes = [[0u64; 4]; 16];
//! (nodes[1], nodes[2]) = ([5, 50, 0, 64], [8, 80, 0, 0]);
//! disk.write(0, nodes.as_bytes()).await?;
//!
//! let function = Function::from_object(downstack_objects::SEARCH_TREE);
//! let start = Start::of::<LowerBound>(&Query { root: 32, key: 7 });
//! let answer = disk.run(&function, start.request()).await?;
//! assert_eq!((answer.reads, &answer.output[..]), (2, [8u64, 80].as_bytes()));
//! # Ok::<_, Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Namespace`] needs a tokio runtime. [`blocking::Namespace`] needs none. For files on a
//! filesystem that is mounted from a namespace, see [`files`].

pub mod blocking;
mod claim;
mod connection;
mod contents;
mod discovery;
#[doc(hidden)]
pub mod environment;
mod error;
pub mod files;
mod function;
mod handshake;
mod harness;
mod namespace;
mod options;
mod outbox;
mod pushdown;
#[doc(hidden)]
pub mod recording;
mod registrations;
mod session;
mod spread;
#[doc(hidden)]
pub mod threads;
mod url;
mod usage;

pub use claim::Claim;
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
