//! Gets the memory of pages, arenas and spans from the back end, and gives it back once no work touches it.

use alloc::vec::Vec;

use restow_pools::Layout;
use restow_storage::{Memory, PageId, PageRequest, Storage, StorageError, StorageRange};

use crate::PoolKind;
use crate::records::{Backed, Core, Page, Status};

/// The back end's answer.
pub(super) type Result<T = (), E = StorageError> = core::result::Result<T, E>;

fn is_lazy<S: Storage>(core: &Core<S>, pool: PoolKind) -> bool {
    core.config.lazy && pool.memory() == Memory::Device
}

/// Notes that the back end calls `page` by `id`.
fn attach<S: Storage>(core: &mut Core<S>, page: PageId, id: PageId) -> Result {
    let buffer =
        core.storage.buffer(id).ok_or(StorageError::Invalid("a new page has no buffer"))?;
    let address = core.storage.device_address(id);
    core.pages.get_mut(page).backed = Some(Backed { id, buffer, address });
    Ok(())
}

/// A page that counts in `pool`, for which the driver may take at most `room` bytes.
pub(crate) fn add_page<S: Storage>(
    core: &mut Core<S>,
    pool: PoolKind,
    memory: Memory,
    size: u64,
    room: u64,
) -> Result<PageId> {
    let mut request = PageRequest::new(size, memory);
    let exclusive = pool == PoolKind::Device && core.config.layout == Layout::Exclusive;
    // A driver allocation counts against one cap, so the host pool shares none with staging.
    request.may_share = exclusive || (memory != Memory::Device && pool != PoolKind::Host);
    request.room = room;
    let lazy = is_lazy(core, pool);
    let least = if lazy { core.storage.limits().driver_size(size) } else { size };
    if least > room && (lazy || !request.may_share) {
        return Err(StorageError::OutOfMemory);
    }
    let made = if lazy { None } else { Some(core.streams.note(core.storage.allocate(&request))?) };
    let is_new = made.is_none_or(|made| !core.pages.has_backing(made.backing.id));
    let page = core.pages.insert(pool, made.map(|made| made.backing.id));
    core.pages.resize(page, size);
    if is_new {
        let taken = made.map_or(least, |made| made.backing.size);
        core.pages.charge(StorageRange::new(page, 0, taken), &mut core.events);
    }
    if let Some(made) = made {
        attach(core, page, made.id).inspect_err(|_| release_page(core, page))?;
        core.pages.get_mut(page).base = made.backing.offset;
    }
    Ok(page)
}

/// Counts a new piece of an arena or a span, and returns the piece's end.
fn add_to<S: Storage>(core: &mut Core<S>, piece: StorageRange) -> u64 {
    core.pages.resize(piece.page, core.pages.get(piece.page).size + piece.size);
    core.pages.charge(piece, &mut core.events);
    piece.end()
}

fn take_from<S: Storage>(core: &mut Core<S>, range: StorageRange) {
    core.pages.resize(range.page, core.pages.get(range.page).size - range.size);
    core.pages.refund(range, &mut core.events);
}

pub(crate) fn add_arena<S: Storage>(core: &mut Core<S>, pool: PoolKind) -> PageId {
    let page = core.pages.insert(pool, None);
    core.pages.get_mut(page).pieces = Some((Vec::new(), 0));
    page
}

pub(crate) fn grow_arena<S: Storage>(core: &mut Core<S>, page: PageId, added: &[u64]) -> Result {
    let Page { pool, size, .. } = *core.pages.get(page);
    let bytes: u64 = added.iter().sum();
    if bytes > core.pages.account(pool).room() {
        return Err(StorageError::OutOfMemory);
    }
    core.pages.pieces_mut(page).0.extend(added);
    if !is_lazy(core, pool) {
        back(core, page).inspect_err(|_| {
            let (pieces, backed) = core.pages.pieces_mut(page);
            pieces.truncate(*backed);
        })?;
    }
    added.iter().fold(size, |end, &piece| add_to(core, StorageRange::new(page, end, piece)));
    Ok(())
}

/// Cuts an arena whose end no unfinished work touches. Returns the sizes of the pieces that went.
pub(crate) fn shrink_arena<S: Storage>(
    core: &mut Core<S>,
    page: PageId,
    size: u64,
) -> Result<Vec<u64>> {
    let id = core.pages.locate(page);
    let (pieces, backed) = core.pages.pieces_mut(page);
    let starts = pieces.iter().scan(0, |at, piece| Some(core::mem::replace(at, *at + piece)));
    let keep = starts.take_while(|&start| start < size).count();
    if let Some(id) = id.filter(|_| keep < *backed) {
        core.streams.note(core.storage.shrink(id, size))?;
        *backed = keep;
    }
    let gone = pieces.split_off(keep);
    take_from(core, StorageRange::new(page, size, gone.iter().sum()));
    Ok(gone)
}

/// A page for a span or a view that the back end has made. Its size counts only a span's pieces.
fn add_addresses<S: Storage>(core: &mut Core<S>, id: PageId) -> Result<PageId> {
    let page = core.pages.insert(PoolKind::Device, None);
    attach(core, page, id).inspect_err(|_| release_page(core, page)).map(|()| page)
}

pub(crate) fn add_span<S: Storage>(core: &mut Core<S>) -> Result<PageId> {
    let span = core.streams.note(core.storage.create_span())?;
    add_addresses(core, span.id)
}

pub(crate) fn add_view<S: Storage>(core: &mut Core<S>, pieces: &[StorageRange]) -> Result<PageId> {
    let pieces: Vec<_> =
        pieces.iter().map(|&piece| backed_range(core, piece)).collect::<Result<_>>()?;
    let view = core.streams.note(core.storage.create_view(&pieces))?;
    core.spans.mappings += pieces.len() as u64;
    add_addresses(core, view.id)
}

pub(crate) fn add_piece<S: Storage>(core: &mut Core<S>, piece: StorageRange) -> Result {
    if piece.size > core.pages.account(PoolKind::Device).room() {
        return Err(StorageError::OutOfMemory);
    }
    let backed = backed_range(core, piece)?;
    core.streams.note(core.storage.add_piece(backed))?;
    core.spans.mappings += 1;
    core.spans.pieces.insert(core.position(piece), piece.size);
    add_to(core, piece);
    Ok(())
}

/// Releases a piece of a span that no unfinished work touches.
pub(crate) fn remove_piece<S: Storage>(core: &mut Core<S>, piece: StorageRange) -> Result {
    let backed = backed_range(core, piece)?;
    core.streams.note(core.storage.remove_piece(backed))?;
    core.busy.take(piece);
    core.spans.pieces.remove(&core.position(piece));
    take_from(core, piece);
    Ok(())
}

/// Puts memory behind all of a lazy page, and returns the back end's name for the page.
pub(crate) fn back<S: Storage>(core: &mut Core<S>, page: PageId) -> Result<PageId> {
    if let Some(backed) = core.pages.backed(page) {
        return Ok(backed.id);
    }
    let record = core.pages.get(page);
    let id = match core.pages.locate(page) {
        Some(id) => id,
        None => {
            let made = match record.pieces {
                Some(_) => core.storage.create_arena(),
                None => core.storage.allocate(&PageRequest::new(record.size, record.pool.memory())),
            };
            let id = core.streams.note(made)?.id;
            attach(core, page, id)?;
            id
        }
    };
    let record = core.pages.get_mut(page);
    if let Some((pieces, backed)) =
        record.pieces.as_mut().filter(|(pieces, backed)| *backed < pieces.len())
    {
        core.streams.note(core.storage.grow(id, &pieces[*backed..]))?;
        *backed = pieces.len();
    }
    Ok(id)
}

/// A range in the back end's terms, with memory behind it.
pub(crate) fn backed_range<S: Storage>(
    core: &mut Core<S>,
    at: StorageRange,
) -> Result<StorageRange> {
    Ok(StorageRange { page: back(core, at.page)?, ..at })
}

/// Releases a page now, or once the work on its freed ranges has passed.
pub(crate) fn retire_page<S: Storage>(core: &mut Core<S>, page: PageId) {
    let freed = core.busy.take(StorageRange::new(page, 0, u64::MAX));
    let stamps = core.spans.view_stamps.remove(&page).unwrap_or(freed);
    if core.streams.have_passed(&stamps) {
        release_page(core, page);
    } else {
        core.pages.retiring.push((page, stamps));
    }
}

/// Releases the retiring pages whose work is known to have passed.
pub(crate) fn release_retired<S: Storage>(core: &mut Core<S>) {
    let passed = core.pages.retiring.extract_if(.., |(_, stamps)| core.streams.have_passed(stamps));
    for (page, _) in passed.collect::<Vec<_>>() {
        release_page(core, page);
    }
}

/// Polls the streams, and frees the ranges and pages that their finished work held. Never blocks.
pub(crate) fn catch_up<S: Storage>(core: &mut Core<S>) -> Result {
    let polled = core.streams.poll();
    // Unless some work has passed, no range can have become free.
    if core.streams.take_progress() || core.busy.wants_sweep() {
        core.let_go(|streams, stamps| streams.have_passed(stamps));
        core.busy.sweep(|point| core.streams.status(point) == Status::Passed);
    }
    release_retired(core);
    polled
}

fn release_page<S: Storage>(core: &mut Core<S>, page: PageId) {
    if let Some(id) = core.pages.locate(page) {
        core.storage.release(id);
    }
    core.pages.remove(page, &mut core.events);
    // The driver may give the buffer's name to another buffer.
    core.generations.advance();
}
