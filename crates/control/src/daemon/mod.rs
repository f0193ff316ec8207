//! What both daemons do for their operator: a control socket, metrics, and word to systemd.

mod exposition;
mod http;
pub mod notify;
mod socket;

pub use self::exposition::Exposition;
pub use self::http::{Metrics, serve_metrics};
pub(crate) use self::socket::exchange;
pub use self::socket::{ControlSocket, clear_socket};
