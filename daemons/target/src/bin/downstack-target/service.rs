//! What a target with a configuration file offers its operator.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Result;
use downstack_control::daemon::{ControlSocket, notify};
use downstack_control::target::{DEFAULT_SOCKET, Request, Response};
use downstack_target::{Config, Monitor};
use downstack_usage::serve_metrics;
use tokio::sync::{mpsc, oneshot};

const METRICS_PORT: u16 = 9420;
const STOPPING: &str = "the target is stopping";

/// A request to reload, which is answered with the outcome.
pub(crate) type Reload = oneshot::Sender<Result<(), String>>;

/// Starts the metrics and the control socket. The default socket is had only where it can be.
pub(crate) fn start(
    config: &Config,
    monitor: &Monitor,
    reloads: mpsc::Sender<Reload>,
) -> Result<Option<ControlSocket>> {
    let (scraped, asked) = (monitor.clone(), monitor.clone());
    let page = move || {
        scraped.status().map(|it| crate::metrics::page(&it)).ok_or(io::Error::other(STOPPING))
    };
    serve_metrics(config.metrics, METRICS_PORT, page)?;
    let listen = |path: &Path| {
        ControlSocket::listen(path, 0o660, "target", move |client, line| {
            let done = match serde_json::from_slice(line) {
                Ok(Request::Reload) => reload(client, &reloads),
                Ok(_) => Ok(()),
                Err(error) => Err(format!("this is not a request: {error}")),
            };
            let status = done.and_then(|()| asked.status().ok_or(STOPPING.into()));
            Ok(status.map_or_else(Response::Error, Response::Status))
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

fn reload(client: &UnixStream, reloads: &mpsc::Sender<Reload>) -> Result<(), String> {
    let user = rustix::net::sockopt::socket_peercred(client).map_err(|it| it.to_string())?.uid;
    if !user.is_root() && user != rustix::process::geteuid() {
        return Err("only root and the target's own user may reload it".into());
    }
    let (reply, outcome) = oneshot::channel();
    reloads.blocking_send(reply).map_err(|_| STOPPING)?;
    outcome.blocking_recv().map_err(|_| STOPPING)?
}

/// Has the target that is running with `config` read it again.
pub(crate) fn ask_to_reload(config: &Config) -> io::Result<()> {
    Request::Reload.send(config.socket.as_deref().unwrap_or(DEFAULT_SOCKET.as_ref())).map(drop)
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
