//! Plain, pinned and virtual memory. A device address is a real address of this process.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE};

use crate::devices::DEVICES;
use crate::state::{Handle, call};
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Outcome, Status, require};

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const UNBACKED: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

static USED: [AtomicUsize; DEVICES.len()] = [const { AtomicUsize::new(0) }; DEVICES.len()];

/// Bytes of a device's capacity, until it is dropped.
struct Charge {
    device: usize,
    size: usize,
}

impl Charge {
    fn new(device: usize, size: usize) -> Outcome<Arc<Self>> {
        require(size <= DEVICES[device].capacity - USED[device].load(Relaxed), OUT_OF_MEMORY)?;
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
struct PieceKind {
    kind_and_handle_types: [u32; 2],
    location: u32,
}

/// A `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: u32,
    id_and_flags: [u32; 2],
}

const ON_DEVICE: u32 = 1;
const ON_HOST: u32 = 3;

struct Piece {
    file: File,
    size: usize,
    /// `None` on the host.
    charge: Option<Arc<Charge>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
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

    fn allocate(&mut self, size: usize, kind: Kind, device: usize) -> Outcome<usize> {
        require(size > 0, INVALID_VALUE)?;
        let charge = (kind == Kind::Plain).then(|| Charge::new(device, size)).transpose()?;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap(0, size, READ_WRITE, UNBACKED, -1) }?;
        self.mappings.insert(start, Mapping { size, kind, charge });
        Ok(start)
    }

    fn free(&mut self, start: usize, kind: Kind) -> Outcome {
        let size =
            self.mappings.get(&start).filter(|it| it.kind == kind).ok_or(INVALID_VALUE)?.size;
        self.mappings.remove(&start);
        // SAFETY: it was mapped here, and its owner has given it up.
        unsafe { libc::munmap(start as _, size) };
        Ok(())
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
fn granularity(device: usize, values: &[usize]) -> Outcome<usize> {
    let unit = DEVICES[device].granularity.ok_or(NOT_SUPPORTED)?;
    require(values.iter().all(|value| value.is_multiple_of(unit)), INVALID_VALUE).map(|()| unit)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> Status {
    call("cuMemGetInfo", |_, device| {
        *total = DEVICES[device].capacity;
        *free = *total - USED[device].load(Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut usize, size: usize) -> Status {
    call("cuMemAlloc", |state, device| {
        state.refuse_while_capturing()?;
        state.memory.allocate(size, Kind::Plain, device).map(|start| *address = start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: &mut usize, size: usize, _flags: u32) -> Status {
    call("cuMemHostAlloc", |state, device| {
        state.refuse_while_capturing()?;
        state.memory.allocate(size, Kind::Pinned, device).map(|start| *address = start)
    })
}

/// Like the driver's, it holds up every other thread while it waits.
fn free_after_all_work(name: &str, address: usize, kind: Kind) -> Status {
    call(name, |state, device| {
        state.refuse_while_capturing()?;
        while !state.run_everything(device) {
            std::thread::sleep(Duration::from_millis(1));
        }
        state.memory.free(address, kind)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> Status {
    free_after_all_work("cuMemFree", address, Kind::Plain)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: usize) -> Status {
    free_after_all_work("cuMemFreeHost", address, Kind::Pinned)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(unit: &mut usize, _kind: usize, _flags: u32) -> Status {
    call("cuMemGetAllocationGranularity", |_, device| {
        granularity(device, &[]).map(|found| *unit = found)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    address: &mut usize,
    size: usize,
    _alignment: usize,
    _hint: usize,
    _flags: u64,
) -> Status {
    call("cuMemAddressReserve", |state, device| {
        let unit = granularity(device, &[size])?;
        require(size > 0, INVALID_VALUE)?;
        // SAFETY: the kernel chooses the address, and only the ends of that range are given back.
        unsafe {
            let start = mmap(0, size + unit, PROT_NONE, UNBACKED, -1)?;
            *address = start.next_multiple_of(unit);
            libc::munmap(start as _, *address - start);
            libc::munmap((*address + size) as _, start + unit - *address);
        }
        state.memory.reservations.insert(*address, size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(start: usize, size: usize) -> Status {
    call("cuMemAddressFree", |state, _| {
        let memory = &mut state.memory;
        require(memory.reservations.get(&start) == Some(&size), INVALID_VALUE)?;
        require(!memory.overlaps_a_mapping(start, size), INVALID_VALUE)?;
        memory.reservations.remove(&start);
        // SAFETY: it was reserved here, and holds nothing.
        unsafe { libc::munmap(start as _, size) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    piece: &mut Handle,
    size: usize,
    kind: &PieceKind,
    _flags: u64,
) -> Status {
    call("cuMemCreate", |state, device| {
        granularity(device, &[size]).and(require(size > 0, INVALID_VALUE))?;
        let charge = (kind.location == ON_DEVICE).then(|| Charge::new(device, size)).transpose()?;
        // SAFETY: the name ends with a NUL, and nothing else owns the new descriptor.
        let file = unsafe {
            let descriptor = libc::memfd_create(c"piece".as_ptr(), libc::MFD_CLOEXEC);
            require(descriptor >= 0, OUT_OF_MEMORY)?;
            File::from_raw_fd(descriptor)
        };
        file.set_len(size as u64).map_err(|_| OUT_OF_MEMORY)?;
        *piece = state.new_handle();
        state.memory.pieces.insert(*piece, Piece { file, size, charge });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(piece: Handle) -> Status {
    call("cuMemRelease", |state, _| {
        state.memory.pieces.remove(&piece).map(drop).ok_or(INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(start: usize, size: usize, offset: usize, piece: Handle, _: u64) -> Status {
    call("cuMemMap", |state, device| {
        granularity(device, &[start, size])?;
        let memory = &mut state.memory;
        let piece = memory.pieces.get(&piece).ok_or(INVALID_VALUE)?;
        require(offset == 0 && size == piece.size, NOT_SUPPORTED)?;
        let around = memory.reservations.range(..=start).next_back();
        require(around.is_some_and(|(at, length)| start + size <= at + length), INVALID_VALUE)?;
        require(!memory.overlaps_a_mapping(start, size), INVALID_VALUE)?;
        // SAFETY: the range lies in a reservation.
        unsafe { mmap(start, size, PROT_NONE, MAP_FIXED | MAP_SHARED, piece.file.as_raw_fd()) }?;
        let kind = Kind::Piece { accessible: false };
        memory.mappings.insert(start, Mapping { size, kind, charge: piece.charge.clone() });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    start: usize,
    size: usize,
    access: *const Access,
    count: usize,
) -> Status {
    // SAFETY: the caller gives that many.
    let access = unsafe { std::slice::from_raw_parts(access, count) };
    let names = |location| access.iter().any(|it| it.location == location);
    call("cuMemSetAccess", |state, _| {
        for piece in state.memory.whole_pieces(start, size)? {
            let mapping = state.memory.mappings.get_mut(&piece).expect("it was just found");
            // Here the host can always reach a piece, so this checks what restow should ask for. A host
            // piece with a reservation to itself is a page, which the host maps.
            let is_page = state.memory.reservations.get(&piece) == Some(&mapping.size);
            let suits_host =
                if mapping.charge.is_none() { names(ON_HOST) || !is_page } else { !names(ON_HOST) };
            require(names(ON_DEVICE) && suits_host, NOT_SUPPORTED)?;
            mapping.kind = Kind::Piece { accessible: true };
            state.memory.open_to_host.extend(names(ON_HOST).then_some(piece));
        }
        // SAFETY: the range is mapped pieces of this library.
        require(unsafe { libc::mprotect(start as _, size, READ_WRITE) } == 0, OUT_OF_MEMORY)
    })
}

/// Like the driver's, it does not wait for work on the range.
#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(start: usize, size: usize) -> Status {
    call("cuMemUnmap", |state, _| {
        for piece in state.memory.whole_pieces(start, size)? {
            state.memory.mappings.remove(&piece);
            state.memory.open_to_host.remove(&piece);
        }
        // SAFETY: the range lies in a reservation.
        unsafe { mmap(start, size, PROT_NONE, MAP_FIXED | UNBACKED, -1) }.map(drop)
    })
}
