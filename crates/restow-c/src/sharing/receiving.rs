//! The receiver's side: the memory of other processes that is mapped in this one.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use restow_cuda::CudaImport;
use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg, send};

use super::ticket::{Ticket, address_of};
use crate::failure::{Result, Status};
use crate::{devices, waiting};

/// Each import, with the number of its device, by its address. No device's lock is taken under this one.
fn imports() -> MutexGuard<'static, BTreeMap<u64, (usize, CudaImport)>> {
    static IMPORTS: Mutex<BTreeMap<u64, (usize, CudaImport)>> = Mutex::new(BTreeMap::new());
    IMPORTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Maps the pieces of a ticket for a device, and returns their address.
pub(crate) fn open(index: usize, ticket: &str) -> Result<u64> {
    let invalid = || Status::Invalid.because("this is not a ticket from restow_share");
    let Ticket { socket, pieces } = Ticket::parse(ticket).ok_or_else(invalid)?;
    let size =
        pieces.iter().try_fold(0, |sum: u64, piece| sum.checked_add(piece.end - piece.start));
    let size = size.filter(|&size| size > 0).ok_or_else(invalid)?;
    let gone = |error| {
        Status::Invalid.because(format_args!(
            "cannot get shared memory from its sender, which must still be running and keep the allocation: {error}"
        ))
    };
    let sender = address_of(&socket).and_then(|it| UnixStream::connect_addr(&it)).map_err(gone)?;
    let cuda = devices::open(index)?.cuda.clone();
    let mut import = CudaImport::new(&cuda, size)?;
    for piece in pieces {
        import.append(ask(&sender, piece.start).map_err(gone)?, piece.end - piece.start)?;
    }
    // The device stays locked, so that no peer is allowed between these two steps.
    let (device, address) = (devices::open(index)?, import.address());
    device.peers.iter().try_for_each(|&peer| import.peer_access().allow(peer))?;
    imports().insert(address, (index, import));
    Ok(address)
}

fn ask(sender: &UnixStream, piece: u64) -> io::Result<OwnedFd> {
    retry_on_intr(|| send(sender, &piece.to_ne_bytes(), SendFlags::NOSIGNAL))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut attached, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    retry_on_intr(|| {
        recvmsg(sender, &mut [IoSliceMut::new(&mut byte)], &mut attached, RecvFlags::CMSG_CLOEXEC)
    })?;
    let file = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| io::Error::other("it sent nothing"))
}

/// Waits for the work that may use an import, and unmaps it.
pub(crate) fn close(address: u64) -> Result {
    let unknown = || Status::BadPointer.because("the pointer is not from restow_open_shared");
    let index = imports().get(&address).ok_or_else(unknown)?.0;
    waiting::for_all_work(index)?;
    imports().remove(&address).map(drop).ok_or_else(unknown)
}

/// Opens the imports of a device to a peer.
pub(crate) fn allow_peer(index: usize, peer: usize) -> Result {
    let imports = imports();
    let mut own = imports.values().filter(|(device, _)| *device == index);
    Ok(own.try_for_each(|(_, import)| import.peer_access().allow(peer))?)
}
