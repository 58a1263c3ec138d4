//! The calls that allocate, map and free memory.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::devices::DEVICES;
use crate::handle::Handle;
use crate::lacks::{FREE_FIGURE, lacks};
use crate::memory::{Access, Kind, Piece, PieceKind, free_bytes, granularity};
use crate::state::call;
use crate::status::{INVALID_VALUE, Status, require};

export! {
    cuMemGetInfo_v2 cuMemAlloc_v2 cuMemHostAlloc cuMemFree_v2 cuMemFreeHost cuPointerGetAttributes
    cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree cuMemCreate
    cuMemExportToShareableHandle cuMemImportFromShareableHandle cuMemRelease cuMemMap cuMemSetAccess
    cuMemUnmap
}

extern "C" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> Status {
    call("cuMemGetInfo", |_, device| {
        *total = DEVICES[device].capacity;
        *free = if lacks(FREE_FIGURE) { 0 } else { free_bytes(device) };
        Ok(())
    })
}

extern "C" fn cuMemAlloc_v2(address: &mut usize, size: usize) -> Status {
    call("cuMemAlloc", |state, device| {
        state.refuse_while_capturing()?;
        state.memory.allocate(size, Kind::Plain, device).map(|start| *address = start)
    })
}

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

extern "C" fn cuMemFree_v2(address: usize) -> Status {
    free_after_all_work("cuMemFree", address, Kind::Plain)
}

extern "C" fn cuMemFreeHost(address: usize) -> Status {
    free_after_all_work("cuMemFreeHost", address, Kind::Pinned)
}

/// Only for the type of memory. Like the driver's, it gives zero for ordinary and for unmapped memory alike.
extern "C" fn cuPointerGetAttributes(
    count: u32,
    attribute: &u32,
    value: &mut &mut u32,
    address: usize,
) -> Status {
    call("cuPointerGetAttributes", |state, _| {
        require((count, *attribute) == (1, 2), INVALID_VALUE)?;
        **value = match state.memory.is_usable(address, 1) {
            false => 0,
            true if state.memory.is_pinned(address) => 1,
            true => 2,
        };
        Ok(())
    })
}

extern "C" fn cuMemGetAllocationGranularity(unit: &mut usize, _kind: usize, _flags: u32) -> Status {
    call("cuMemGetAllocationGranularity", |_, device| {
        granularity(device, &[]).map(|found| *unit = found)
    })
}

extern "C" fn cuMemAddressReserve(
    address: &mut usize,
    size: usize,
    _alignment: usize,
    _hint: usize,
    _flags: u64,
) -> Status {
    call("cuMemAddressReserve", |state, device| {
        state.memory.reserve(size, device).map(|start| *address = start)
    })
}

extern "C" fn cuMemAddressFree(start: usize, size: usize) -> Status {
    call("cuMemAddressFree", |state, _| state.memory.free_reservation(start, size))
}

extern "C" fn cuMemCreate(
    piece: &mut Handle,
    size: usize,
    kind: &PieceKind,
    _flags: u64,
) -> Status {
    call("cuMemCreate", |state, device| {
        let made = Piece::new(size, kind, device)?;
        *piece = state.new_handle();
        state.memory.add_piece(*piece, made);
        Ok(())
    })
}

extern "C" fn cuMemExportToShareableHandle(
    file: &mut i32,
    piece: Handle,
    _: u32,
    _: u64,
) -> Status {
    call("cuMemExportToShareableHandle", |state, _| state.memory.export(piece).map(|it| *file = it))
}

unsafe extern "C" fn cuMemImportFromShareableHandle(
    piece: &mut Handle,
    file: isize,
    _: u32,
) -> Status {
    call("cuMemImportFromShareableHandle", |state, _| {
        // SAFETY: the caller gives an open descriptor.
        let imported = Piece::import(unsafe { BorrowedFd::borrow_raw(file as i32) })?;
        *piece = state.new_handle();
        state.memory.add_piece(*piece, imported);
        Ok(())
    })
}

extern "C" fn cuMemRelease(piece: Handle) -> Status {
    call("cuMemRelease", |state, _| state.memory.release_piece(piece))
}

extern "C" fn cuMemMap(start: usize, size: usize, offset: usize, piece: Handle, _: u64) -> Status {
    call("cuMemMap", |state, device| state.memory.map(start, size, offset, piece, device))
}

unsafe extern "C" fn cuMemSetAccess(
    start: usize,
    size: usize,
    access: *const Access,
    count: usize,
) -> Status {
    // SAFETY: the caller gives that many.
    let access = unsafe { std::slice::from_raw_parts(access, count) };
    call("cuMemSetAccess", |state, _| state.memory.set_access(start, size, access))
}

/// Like the driver's, it does not wait for work on the range.
extern "C" fn cuMemUnmap(start: usize, size: usize) -> Status {
    call("cuMemUnmap", |state, _| state.memory.unmap(start, size))
}
