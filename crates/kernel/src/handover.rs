//! How the agent gives functions to a target, over a Unix socket of packets.
//!
//! The target sends one [`Hello`], which holds no code. For each function that the kernel has
//! accepted, the agent answers with its SHA-256 and two descriptors. The target uses them for as
//! long as the connection lasts.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most frames that a target may ask for: 576 MiB for each function.
pub const FRAMES_MAX: u32 = 1024;
const VERSION: u32 = 1;

/// What a target says.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    version: u32,
    frames: u32,
}

/// One function.
#[derive(Debug)]
pub struct Offer {
    /// That of its object.
    pub sha256: [u8; 32],
    /// The program, and its array.
    pub descriptors: [OwnedFd; 2],
}

/// A socket of the right kind.
pub fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

impl Hello {
    /// Asks for each function with this many frames.
    pub fn send(socket: impl AsFd, frames: u32) -> io::Result<()> {
        let hello = Self { version: VERSION, frames };
        Ok(rustix::net::send(socket, hello.as_bytes(), SendFlags::NOSIGNAL).map(drop)?)
    }

    /// Returns the number of frames.
    pub fn receive(socket: impl AsFd) -> io::Result<u32> {
        let mut packet = [0; size_of::<Self>()];
        let (_, len) = rustix::net::recv(socket, &mut packet, RecvFlags::TRUNC)?;
        match zerocopy::transmute!(packet) {
            Self { version: VERSION, frames: frames @ 1..=FRAMES_MAX } if len == packet.len() => {
                Ok(frames)
            }
            _ => Err(io::Error::other(format!(
                "it did not ask for 1 to {FRAMES_MAX} frames in version {VERSION}"
            ))),
        }
    }
}

impl Offer {
    /// Sends it.
    pub fn send(&self, socket: impl AsFd) -> io::Result<()> {
        let descriptors = self.descriptors.each_ref().map(AsFd::as_fd);
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(
            socket,
            &[IoSlice::new(&self.sha256)],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    /// The next one. The end of the connection is an error.
    pub fn receive(socket: impl AsFd) -> io::Result<Self> {
        let (mut sha256, mut room) =
            ([0; 32], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
        let (mut control, flags) =
            (RecvAncillaryBuffer::new(&mut room), RecvFlags::CMSG_CLOEXEC | RecvFlags::TRUNC);
        let len =
            rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut sha256)], &mut control, flags)?
                .bytes;
        let descriptors = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => {
                Vec::from_iter(descriptors).try_into().ok()
            }
            _ => None,
        });
        match (len, descriptors) {
            (0, _) => Err(io::Error::other("it has closed the connection")),
            (32, Some(descriptors)) => Ok(Self { sha256, descriptors }),
            _ => Err(io::Error::other("it sent something that is not a function")),
        }
    }
}
