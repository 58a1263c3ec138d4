//! Plain, pinned and virtual memory. A device address is a real address of this process.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE};

use crate::devices::DEVICES;
use crate::handle::Handle;
use crate::lacks::{HOST_MEMORY, HOST_PIECES, RDMA, lacks};
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Outcome, require};

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const UNBACKED: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

static USED: [AtomicUsize; DEVICES.len()] = [const { AtomicUsize::new(0) }; DEVICES.len()];

pub(crate) fn free_bytes(device: usize) -> usize {
    DEVICES[device].capacity - USED[device].load(Relaxed)
}

/// Bytes of a device's capacity, until it is dropped.
struct Charge {
    device: usize,
    size: usize,
}

impl Charge {
    fn new(device: usize, size: usize) -> Outcome<Arc<Self>> {
        require(size <= free_bytes(device), OUT_OF_MEMORY)?;
        USED[device].fetch_add(size, Relaxed);
        Ok(Arc::new(Self { device, size }))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        USED[self.device].fetch_sub(self.size, Relaxed);
    }
}

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct PieceKind {
    kind: u32,
    handle_types: u32,
    location: u32,
    location_id: u32,
    win32_metadata: usize,
    compression: u8,
    allows_rdma: u8,
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    location: u32,
    id_and_flags: [u32; 2],
}

const ON_DEVICE: u32 = 1;
const ON_HOST: u32 = 3;

pub(crate) struct Piece {
    file: File,
    size: usize,
    is_exportable: bool,
    /// `None` on the host.
    charge: Option<Arc<Charge>>,
}

impl Piece {
    pub(crate) fn new(size: usize, kind: &PieceKind, device: usize) -> Outcome<Self> {
        granularity(device, &[size]).and(require(size > 0, INVALID_VALUE))?;
        require(kind.location == ON_DEVICE || !lacks(HOST_PIECES), INVALID_VALUE)?;
        require(kind.location == ON_DEVICE || !lacks(HOST_MEMORY), OUT_OF_MEMORY)?;
        require(kind.allows_rdma == 0 || !lacks(RDMA), NOT_SUPPORTED)?;
        let charge = (kind.location == ON_DEVICE).then(|| Charge::new(device, size)).transpose()?;
        // SAFETY: the name ends with a NUL, and nothing else owns the new descriptor.
        let file = unsafe {
            let descriptor = libc::memfd_create(c"piece".as_ptr(), libc::MFD_CLOEXEC);
            require(descriptor >= 0, OUT_OF_MEMORY)?;
            File::from_raw_fd(descriptor)
        };
        file.set_len(size as u64).map_err(|_| OUT_OF_MEMORY)?;
        Ok(Self { file, size, is_exportable: kind.handle_types != 0, charge })
    }

    /// The exporting process pays for the piece.
    pub(crate) fn import(file: BorrowedFd<'_>) -> Outcome<Self> {
        let file = File::from(file.try_clone_to_owned().map_err(|_| INVALID_VALUE)?);
        let size = file.metadata().map_err(|_| INVALID_VALUE)?.len() as usize;
        Ok(Self { file, size, is_exportable: false, charge: Some(Charge::new(0, 0)?) })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Pinned,
    Piece { accessible: bool },
}

struct Mapping {
    size: usize,
    kind: Kind,
    /// `None` on the host.
    charge: Option<Arc<Charge>>,
}

#[derive(Default)]
pub(crate) struct Memory {
    mappings: BTreeMap<usize, Mapping>,
    /// The size of each, by its start.
    reservations: BTreeMap<usize, usize>,
    pieces: BTreeMap<Handle, Piece>,
    /// The starts of the mapped pieces that the host has been given access to.
    open_to_host: BTreeSet<usize>,
}

impl Memory {
    pub(crate) fn objects(&self) -> usize {
        self.mappings.len() + self.reservations.len() + self.pieces.len()
    }

    /// Whether work may touch every byte of the range.
    pub(crate) fn is_usable(&self, start: usize, size: usize) -> bool {
        let mut at = start;
        while at < start + size {
            match self.holding(at) {
                Some((start, it)) if it.kind != (Kind::Piece { accessible: false }) => {
                    at = start + it.size;
                }
                _ => return false,
            }
        }
        true
    }

    pub(crate) fn is_pinned(&self, address: usize) -> bool {
        self.holding(address).is_some_and(|(_, mapping)| mapping.charge.is_none())
    }

    /// Whether the range runs past the end of a piece that is open to the host.
    pub(crate) fn leaves_a_host_piece(&self, start: usize, size: usize) -> bool {
        let first = self.holding(start).filter(|(at, _)| self.open_to_host.contains(at));
        first.is_some_and(|(at, piece)| start + size > at + piece.size)
    }

    fn holding(&self, address: usize) -> Option<(usize, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address < start + mapping.size).then_some((start, mapping))
    }

    fn overlaps_a_mapping(&self, start: usize, size: usize) -> bool {
        let last = self.mappings.range(..start + size).next_back();
        last.is_some_and(|(at, mapping)| at + mapping.size > start)
    }

    /// The starts of the mapped pieces that make up exactly this range.
    fn whole_pieces(&self, start: usize, size: usize) -> Outcome<Vec<usize>> {
        let (mut starts, mut at) = (Vec::new(), start);
        while at < start + size {
            let piece = self.mappings.get(&at).filter(|it| matches!(it.kind, Kind::Piece { .. }));
            starts.push(at);
            at += piece.ok_or(INVALID_VALUE)?.size;
        }
        require(size > 0 && at == start + size, INVALID_VALUE).map(|()| starts)
    }

    pub(crate) fn allocate(&mut self, size: usize, kind: Kind, device: usize) -> Outcome<usize> {
        require(size > 0, INVALID_VALUE)?;
        require(kind == Kind::Plain || !lacks(HOST_MEMORY), OUT_OF_MEMORY)?;
        let charge = (kind == Kind::Plain).then(|| Charge::new(device, size)).transpose()?;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap(0, size, READ_WRITE, UNBACKED, -1) }?;
        self.mappings.insert(start, Mapping { size, kind, charge });
        Ok(start)
    }

    pub(crate) fn free(&mut self, start: usize, kind: Kind) -> Outcome {
        let size =
            self.mappings.get(&start).filter(|it| it.kind == kind).ok_or(INVALID_VALUE)?.size;
        self.mappings.remove(&start);
        // SAFETY: it was mapped here, and its owner has given it up.
        unsafe { libc::munmap(start as _, size) };
        Ok(())
    }

    /// Reserves addresses, and returns their start.
    pub(crate) fn reserve(&mut self, size: usize, device: usize) -> Outcome<usize> {
        let unit = granularity(device, &[size])?;
        require(size > 0, INVALID_VALUE)?;
        // SAFETY: the kernel chooses the address, and only the ends of that range are given back.
        let address = unsafe {
            let start = mmap(0, size + unit, PROT_NONE, UNBACKED, -1)?;
            let address = start.next_multiple_of(unit);
            libc::munmap(start as _, address - start);
            libc::munmap((address + size) as _, start + unit - address);
            address
        };
        self.reservations.insert(address, size);
        Ok(address)
    }

    pub(crate) fn free_reservation(&mut self, start: usize, size: usize) -> Outcome {
        require(self.reservations.get(&start) == Some(&size), INVALID_VALUE)?;
        require(!self.overlaps_a_mapping(start, size), INVALID_VALUE)?;
        self.reservations.remove(&start);
        // SAFETY: it was reserved here, and holds nothing.
        unsafe { libc::munmap(start as _, size) };
        Ok(())
    }

    pub(crate) fn add_piece(&mut self, name: Handle, piece: Piece) {
        self.pieces.insert(name, piece);
    }

    /// A new descriptor for a piece, which the caller owns.
    pub(crate) fn export(&self, piece: Handle) -> Outcome<i32> {
        let piece = self.pieces.get(&piece).filter(|it| it.is_exportable).ok_or(INVALID_VALUE)?;
        Ok(piece.file.try_clone().map_err(|_| OUT_OF_MEMORY)?.into_raw_fd())
    }

    /// Forgets a piece's name. Its mappings keep its memory.
    pub(crate) fn release_piece(&mut self, piece: Handle) -> Outcome {
        self.pieces.remove(&piece).map(drop).ok_or(INVALID_VALUE)
    }

    pub(crate) fn map(
        &mut self,
        start: usize,
        size: usize,
        offset: usize,
        piece: Handle,
        device: usize,
    ) -> Outcome {
        granularity(device, &[start, size])?;
        let piece = self.pieces.get(&piece).ok_or(INVALID_VALUE)?;
        require(offset == 0 && size == piece.size, NOT_SUPPORTED)?;
        let around = self.reservations.range(..=start).next_back();
        require(around.is_some_and(|(at, length)| start + size <= at + length), INVALID_VALUE)?;
        require(!self.overlaps_a_mapping(start, size), INVALID_VALUE)?;
        // SAFETY: the range lies in a reservation.
        unsafe { mmap(start, size, PROT_NONE, MAP_FIXED | MAP_SHARED, piece.file.as_raw_fd()) }?;
        let kind = Kind::Piece { accessible: false };
        self.mappings.insert(start, Mapping { size, kind, charge: piece.charge.clone() });
        Ok(())
    }

    pub(crate) fn set_access(&mut self, start: usize, size: usize, access: &[Access]) -> Outcome {
        let names = |location| access.iter().any(|it| it.location == location);
        for piece in self.whole_pieces(start, size)? {
            let mapping = self.mappings.get_mut(&piece).expect("it was just found");
            // Here the host can always reach a piece, so this checks what restow should ask for. A host
            // piece with a reservation to itself is a page, which the host maps.
            let is_page = self.reservations.get(&piece) == Some(&mapping.size);
            let suits_host =
                if mapping.charge.is_none() { names(ON_HOST) || !is_page } else { !names(ON_HOST) };
            require(names(ON_DEVICE) && suits_host, NOT_SUPPORTED)?;
            mapping.kind = Kind::Piece { accessible: true };
            self.open_to_host.extend(names(ON_HOST).then_some(piece));
        }
        // SAFETY: the range is mapped pieces of this library.
        require(unsafe { libc::mprotect(start as _, size, READ_WRITE) } == 0, OUT_OF_MEMORY)
    }

    pub(crate) fn unmap(&mut self, start: usize, size: usize) -> Outcome {
        for piece in self.whole_pieces(start, size)? {
            self.mappings.remove(&piece);
            self.open_to_host.remove(&piece);
        }
        // SAFETY: the range lies in a reservation.
        unsafe { mmap(start, size, PROT_NONE, MAP_FIXED | UNBACKED, -1) }.map(drop)
    }
}

/// # Safety
/// With `MAP_FIXED`, the range is a reservation of this library.
unsafe fn mmap(start: usize, size: usize, access: i32, flags: i32, file: i32) -> Outcome<usize> {
    // SAFETY: the caller vouches for what is replaced.
    let start = unsafe { libc::mmap(start as _, size, access, flags, file, 0) };
    require(start != libc::MAP_FAILED, OUT_OF_MEMORY).map(|()| start as usize)
}

/// The device's granularity, if all of `values` are multiples of it.
pub(crate) fn granularity(device: usize, values: &[usize]) -> Outcome<usize> {
    let unit = DEVICES[device].granularity.ok_or(NOT_SUPPORTED)?;
    require(values.iter().all(|value| value.is_multiple_of(unit)), INVALID_VALUE).map(|()| unit)
}
