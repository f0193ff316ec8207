//! Enough of HTTP for Prometheus: one GET for each connection.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::socket::ACCEPT_RETRY;

const CLIENTS_AT_ONCE_MAX: usize = 4;
const REQUEST_BYTES_MAX: usize = 16 << 10;
/// For all of a request, and again for all of its answer.
const CLIENT_WAIT_MAX: Duration = Duration::from_secs(5);
const OFF: &str = "off";

/// Where a daemon serves its metrics. It is written as an address, or as `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Metrics {
    /// Nowhere.
    Off,
    /// At `http://ADDRESS/metrics`.
    At(SocketAddr),
}

impl TryFrom<String> for Metrics {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse() {
            _ if text == OFF => Ok(Self::Off),
            Ok(address) => Ok(Self::At(address)),
            Err(_) => Err(format!(
                "write an IP address and a port, as in \"127.0.0.1:9420\", or \"{OFF}\""
            )),
        }
    }
}

impl From<Metrics> for String {
    fn from(metrics: Metrics) -> Self {
        match metrics {
            Metrics::Off => OFF.into(),
            Metrics::At(address) => address.to_string(),
        }
    }
}

/// Serves what `page` gives until the process ends. It is no error that the default port is taken.
pub fn serve_metrics(
    configured: Option<Metrics>,
    default_port: u16,
    page: impl Fn() -> io::Result<String> + Send + Sync + 'static,
) -> io::Result<()> {
    let address = match configured {
        Some(Metrics::Off) => return Ok(()),
        Some(Metrics::At(address)) => address,
        None => (Ipv4Addr::LOCALHOST, default_port).into(),
    };
    let listener = match TcpListener::bind(address) {
        Ok(listener) => listener,
        Err(error) if configured.is_some() => {
            return Err(io::Error::other(format!("metrics: cannot listen on {address}: {error}")));
        }
        Err(error) => {
            tracing::warn!("no metrics are served, since {address} cannot be had: {error}");
            return Ok(());
        }
    };
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let shared = Arc::new((listener, page));
    for _ in 0..CLIENTS_AT_ONCE_MAX {
        let shared = Arc::clone(&shared);
        std::thread::Builder::new().name("metrics".into()).spawn(move || {
            for client in shared.0.incoming() {
                match client {
                    // A client that has gone needs no answer.
                    Ok(client) => drop(respond(&client, &shared.1)),
                    Err(_) => std::thread::sleep(ACCEPT_RETRY),
                }
            }
        })?;
    }
    Ok(())
}

fn respond(mut client: &TcpStream, page: impl Fn() -> io::Result<String>) -> io::Result<()> {
    let request = read_head(client)?;
    let mut words = request.split(' ');
    let (method, path) = (words.next(), words.next().and_then(|it| it.split('?').next()));
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match page() {
            Ok(page) => ("200 OK", page),
            Err(error) => ("503 Service Unavailable", format!("{error}\n")),
        },
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        _ => ("405 Method Not Allowed", "Use GET.\n".into()),
    };
    let answer = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET, HEAD\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body }
    );
    let (mut rest, deadline) = (answer.as_bytes(), Instant::now() + CLIENT_WAIT_MAX);
    while !rest.is_empty() {
        client.set_write_timeout(Some(left(deadline)?))?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}

fn read_head(mut client: &TcpStream) -> io::Result<String> {
    let (mut head, mut len, deadline) =
        (vec![0; REQUEST_BYTES_MAX], 0, Instant::now() + CLIENT_WAIT_MAX);
    loop {
        client.set_read_timeout(Some(left(deadline)?))?;
        match client.read(&mut head[len..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => len += read,
        }
        let text = String::from_utf8_lossy(&head[..len]);
        if text.contains("\n\r\n") || text.contains("\n\n") {
            return Ok(text.into_owned());
        }
    }
}

fn left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut.into())
}
