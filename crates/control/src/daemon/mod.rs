//! What both daemons do for their operator: a control socket, metrics, and word to systemd.

mod exposition;
mod metrics;
pub mod notify;
mod socket;

pub use self::exposition::Exposition;
pub use self::metrics::Metrics;
pub(crate) use self::socket::exchange;
pub use self::socket::{ControlSocket, clear_socket};
