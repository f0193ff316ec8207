//! The control socket. Clients are served on threads of their own, so none can hold up evictions.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use downstack_control::agent::{MESSAGE_BYTES_MAX, Request, Response};
use rustix::event::{EventfdFlags, eventfd};

const CLIENTS_AT_ONCE_MAX: usize = 4;
const CLIENT_WAIT_MAX: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

type Question = (Request, mpsc::Sender<Response>);

pub(super) struct Socket {
    path: PathBuf,
    questions: mpsc::Receiver<Question>,
    bell: Arc<OwnedFd>,
    _lock: File,
}

impl Socket {
    pub(super) fn listen(path: &Path) -> Result<Self> {
        let failed = || format!("cannot listen at {}", path.display());
        fs::create_dir_all(path.parent().unwrap_or(path)).with_context(failed)?;
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path.with_added_extension("lock"));
        let lock = lock.with_context(failed)?;
        lock.try_lock().map_err(|_| anyhow!("another agent is running at {}", path.display()))?;
        let listener = bind(path).with_context(failed)?;
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, questions) = mpsc::channel();
        for _ in 0..CLIENTS_AT_ONCE_MAX {
            let (listener, sender, bell) = (listener.try_clone()?, sender.clone(), bell.clone());
            std::thread::Builder::new().name("control".into()).spawn(move || {
                for client in listener.incoming() {
                    match client {
                        // A client that has gone needs no answer.
                        Ok(client) => drop(converse(&client, &sender, &bell)),
                        Err(_) => std::thread::sleep(ACCEPT_RETRY),
                    }
                }
            })?;
        }
        Ok(Self { path: path.into(), questions, bell, _lock: lock })
    }

    /// Answers the requests that are waiting.
    pub(super) fn answer(&self, mut answer: impl FnMut(Request) -> Response) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        for (request, reply) in self.questions.try_iter().take(CLIENTS_AT_ONCE_MAX) {
            let _ = reply.send(answer(request));
        }
    }
}

/// It is readable while a request waits.
impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Removes a socket that an earlier run has left.
pub(super) fn clear(path: &Path, is_in_use: impl FnOnce() -> bool) -> Result<()> {
    if let Ok(found) = fs::symlink_metadata(path) {
        ensure!(found.file_type().is_socket(), "something that is not a socket is there");
        ensure!(!is_in_use(), "another program is listening there");
        fs::remove_file(path)?;
    }
    Ok(())
}

fn bind(path: &Path) -> Result<UnixListener> {
    clear(path, || UnixStream::connect(path).is_ok())?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

fn converse(
    mut client: &UnixStream,
    agent: &mpsc::Sender<Question>,
    bell: &OwnedFd,
) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_WAIT_MAX))?;
    client.set_write_timeout(Some(CLIENT_WAIT_MAX))?;
    let mut line = Vec::new();
    BufReader::new(client.take(MESSAGE_BYTES_MAX)).read_until(b'\n', &mut line)?;
    let is_root = rustix::net::sockopt::socket_peercred(client)?.uid.is_root();
    let response = match serde_json::from_slice(&line) {
        _ if !is_root => Response::Error("only root may ask the agent".into()),
        Err(error) => Response::Error(format!("this is not a request: {error}")),
        Ok(request) => {
            let (reply, response) = mpsc::channel();
            agent.send((request, reply)).map_err(|_| io::ErrorKind::BrokenPipe)?;
            rustix::io::write(bell, &1u64.to_ne_bytes())?;
            response.recv().map_err(io::Error::other)?
        }
    };
    client.write_all((serde_json::to_string(&response)? + "\n").as_bytes())
}
