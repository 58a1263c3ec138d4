//! The sender's side: tickets, and the thread that hands out descriptors.
//!
//! A request is the address of a piece, in eight bytes. The answer is one byte, with a descriptor
//! attached if the piece could be exported.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::Ordering;
use std::sync::{Mutex, PoisonError};
use std::thread;

use restow_cuda::SpanMap;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg, sockopt};

use super::ticket::{Ticket, address_of};
use crate::device::Device;
use crate::failure::{Result, Status};
use crate::{devices, forks};

/// The name of this process's socket, once it listens.
static SOCKET: Mutex<Option<String>> = Mutex::new(None);

/// The ticket of the allocation that an address lies in, and that address's offset in the ticket's pieces.
pub(crate) fn share(device: &Device, address: u64) -> Option<Result<(String, u64)>> {
    let (addresses, heap) = device.around(address)?;
    let pieces = heap.map.as_ref().map_or(Vec::new(), |map| map.behind(addresses));
    let Some(offset) = pieces.first().map(|first| address - first.shown_at) else {
        return Some(Err(Status::Unsupported.because(
            "this allocation has overflowed to host memory, which this machine cannot share",
        )));
    };
    let pieces = pieces.into_iter().map(|shown| shown.piece).collect();
    let failed =
        |error| Status::Unsupported.because(format_args!("cannot listen on a socket: {error}"));
    Some(listen().map(|socket| (Ticket { socket, pieces }.to_string(), offset)).map_err(failed))
}

fn listen() -> io::Result<String> {
    let mut socket = SOCKET.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(name) = &*socket {
        return Ok(name.clone());
    }
    let name = format!("{:x}", RandomState::new().hash_one(std::process::id()));
    let listener = UnixListener::bind_addr(&address_of(&name)?)?;
    let descriptor = listener.as_raw_fd();
    thread::Builder::new().name("restow-sharing".into()).spawn(move || {
        for receiver in listener.incoming().flatten() {
            // If the thread cannot start, the receiver sees its connection close.
            _ = thread::Builder::new().spawn(|| restow_watch::unwatched(|| serve(receiver)));
        }
    })?;
    forks::LISTENER.store(descriptor, Ordering::Relaxed);
    Ok(socket.insert(name).clone())
}

/// Answers one receiver until it hangs up.
fn serve(mut receiver: UnixStream) -> io::Result<()> {
    let user = sockopt::socket_peercred(&receiver)?.uid;
    if user != rustix::process::geteuid() && !user.is_root() {
        return Ok(());
    }
    loop {
        let mut piece = [0; 8];
        receiver.read_exact(&mut piece)?;
        let maps: Vec<SpanMap> =
            devices::all_open().flatten().flat_map(|it| it.span_maps()).collect();
        let file = maps.iter().find_map(|map| map.export(u64::from_ne_bytes(piece)).ok());
        let files: Vec<_> = file.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&receiver, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL)?;
    }
}
