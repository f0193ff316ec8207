//! What runs a policy, for the simulator and the agent. This is not a stable Rust interface. What
//! passes between the agent and an eBPF object is, and it is all in `abi.rs`.

pub mod abi;
#[cfg(not(target_arch = "bpf"))]
mod audit;
#[cfg(target_arch = "bpf")]
pub mod bpf;
mod engine;
mod index;
#[cfg(not(target_arch = "bpf"))]
mod native;
pub(super) mod node;
pub(super) mod store;

#[cfg(not(target_arch = "bpf"))]
pub use self::audit::Census;
#[cfg(target_arch = "bpf")]
use self::bpf as memory;
pub use self::engine::Engine;
#[cfg(not(target_arch = "bpf"))]
use self::native as memory;
#[cfg(not(target_arch = "bpf"))]
pub use self::native::NoMemory;
