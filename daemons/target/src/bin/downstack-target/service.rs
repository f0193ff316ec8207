//! What a target with a configuration file offers its operator.

use std::io;
use std::path::Path;

use anyhow::Result;
use downstack_control::daemon::{ControlSocket, notify, serve_metrics};
use downstack_control::target::{DEFAULT_SOCKET, Request, Response};
use downstack_target::{Config, Monitor};

const METRICS_PORT: u16 = 9420;
const STOPPING: &str = "the target is stopping";

/// Starts the metrics and the control socket. The default socket is had only where it can be.
pub(crate) fn start(config: &Config, monitor: &Monitor) -> Result<Option<ControlSocket>> {
    let (scraped, asked) = (monitor.clone(), monitor.clone());
    let page = move || {
        scraped.status().map(|it| crate::metrics::page(&it)).ok_or(io::Error::other(STOPPING))
    };
    serve_metrics(config.metrics, METRICS_PORT, page)?;
    let listen = |path: &Path| {
        ControlSocket::listen(path, 0o660, "target", move |_, line| {
            Ok(match serde_json::from_slice::<Request>(line) {
                Ok(_) => asked.status().map_or(Response::Error(STOPPING.into()), Response::Status),
                Err(error) => Response::Error(format!("this is not a request: {error}")),
            })
        })
    };
    let default = Path::new(DEFAULT_SOCKET);
    Ok(match &config.socket {
        Some(path) => Some(listen(path)?),
        None if default.parent().is_some_and(Path::is_dir) => listen(default)
            .inspect_err(|error| tracing::warn!("there is no control socket: {error}"))
            .ok(),
        None => None,
    })
}

/// On a thread of its own, since a reload may wait long for a disk while hosts are being served.
pub(crate) fn feed_watchdog(mut monitor: Monitor) -> io::Result<()> {
    let Some(interval) = notify::watchdog_interval() else { return Ok(()) };
    let feed = move || loop {
        if monitor.is_responsive() {
            notify::alive();
        }
        std::thread::sleep(interval);
    };
    std::thread::Builder::new().name("watchdog".into()).spawn::<_, ()>(feed).map(drop)
}
