//! The kernel's memory for a TCP socket: measuring it, limiting it, and getting it back.

#![expect(unsafe_code, reason = "two socket options have no safe wrapper")]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// `SO_MEMINFO`, and the entries of its answer up to the last that is used here.
const SO_MEMINFO: libc::c_int = 55;
const MEMINFO_RECEIVED: usize = 0;
const MEMINFO_QUEUED: usize = 5;
/// A socket with more than this still to deliver is reset when it is closed.
const CLOSING_BYTES_MAX: usize = 16 << 10;

/// What the kernel holds for a socket, in bytes, with its own overhead.
pub(crate) struct Memory {
    /// What we have not read.
    received: usize,
    /// What the peer has not acknowledged.
    queued: usize,
}

impl Memory {
    pub(crate) fn total(&self) -> usize {
        self.received + self.queued
    }
}

/// Zero if the kernel does not say.
pub(crate) fn memory(socket: impl AsFd) -> Memory {
    let mut info = [0u32; MEMINFO_QUEUED + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes to `info`, for which any bytes are valid.
    unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, SO_MEMINFO, info.as_mut_ptr().cast(), &mut len)
    };
    Memory { received: info[MEMINFO_RECEIVED] as usize, queued: info[MEMINFO_QUEUED] as usize }
}

/// Makes a send wait while the socket has `bytes` that it has not passed on. Unlike a limit on the
/// send buffer, this does not limit what is in flight, and it can be raised again.
pub(crate) fn limit_unsent(socket: impl AsFd, bytes: usize) {
    let value = libc::c_int::try_from(bytes).unwrap_or(libc::c_int::MAX);
    let len = size_of_val(&value) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads `len` bytes from `value`. It fails only on a socket that is not TCP.
    unsafe {
        libc::setsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_NOTSENT_LOWAT,
            (&raw const value).cast(),
            len,
        )
    };
}

/// Closes a socket. The kernel would keep what the peer has left unread, where no limit counts it.
pub(crate) fn close(socket: impl AsFd) {
    if memory(&socket).queued > CLOSING_BYTES_MAX {
        // If this fails, the kernel gives the peer up a little later.
        let _ = rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
    }
}
