//! Frames, and descriptors with them, over a socket that has no name.
//!
//! A frame is its length in eight little-endian bytes, and then that many. An empty one only carries
//! descriptors.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Serialize, de::DeserializeOwned};
use tidemill_spill::codec;

/// The kernel takes a few more than this in one message.
const FILES_MAX: usize = 250;
const HEADER: usize = size_of::<u64>();

#[cfg(target_os = "linux")]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
#[cfg(not(target_os = "linux"))]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());

/// One thread at a time may send, and one may receive.
pub(super) struct Channel(pub UnixStream);

impl Channel {
    /// Starts a process whose standard input is the other end. It has a process group of its own, so that
    /// Ctrl-C reaches only this one.
    pub fn spawn(mut command: Command) -> io::Result<(Self, Child)> {
        let (own, other) = UnixStream::pair()?;
        let child = command.stdin(OwnedFd::from(other)).process_group(0).spawn()?;
        Ok((Self(own), child))
    }

    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_bytes(&[&codec::encode(message).map_err(io::Error::other)?], files)
    }

    /// Sends one frame that is made of these parts.
    pub fn send_bytes(&self, parts: &[&[u8]], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut groups = files.chunks(FILES_MAX);
        let mut files = groups.next_back().unwrap_or_default();
        groups.try_for_each(|earlier| self.send_bytes(&[], earlier))?;

        let header = (parts.iter().map(|part| part.len() as u64).sum::<u64>()).to_le_bytes();
        let mut slices =
            Vec::from_iter([&header[..]].iter().chain(parts).map(|part| IoSlice::new(part)));
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_MAX))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !files.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(std::mem::take(&mut files)));
            }
            let sent = retry_on_intr(|| sendmsg(&self.0, rest, &mut control, FLAGS.0))?;
            IoSlice::advance_slices(&mut rest, sent);
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<File>)> {
        let (bytes, files) = self.receive_bytes()?;
        Ok((codec::decode(&bytes).map_err(io::Error::other)?, files))
    }

    pub fn receive_bytes(&self) -> io::Result<(Vec<u8>, Vec<File>)> {
        let mut files = Vec::new();
        loop {
            let mut header = [0; HEADER];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_MAX))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let mut start =
                || recvmsg(&self.0, &mut [IoSliceMut::new(&mut header)], &mut control, FLAGS.1);
            let came = retry_on_intr(&mut start)?.bytes;
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(more) = message {
                    files.extend(more.map(File::from));
                }
            }
            (&self.0).read_exact(&mut header[came..])?;
            if let len @ 1.. = u64::from_le_bytes(header) {
                let mut bytes = vec![0; len as usize];
                return (&self.0).read_exact(&mut bytes).map(|()| (bytes, files));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_long_frame_arrives_whole_with_more_descriptors_than_one_message_holds() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (file, long) = (tempfile::tempfile().unwrap(), "tide".repeat(1 << 20));
        std::thread::scope(|scope| {
            scope.spawn(|| Channel(theirs).send(&long, &[file.as_fd(); FILES_MAX + 3]).unwrap());
            let ours = Channel(ours);
            let (text, files) = ours.receive::<String>().unwrap();
            assert_eq!((text == long, files.len()), (true, FILES_MAX + 3));
            assert_eq!(ours.receive_bytes().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        });
    }
}
