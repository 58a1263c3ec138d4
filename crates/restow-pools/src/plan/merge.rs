//! Merges small pages into large ones, so that less memory is lost at the ends of pages.
//!
//! Each new page takes the room that the pages before it released. So the room for one page is enough to
//! merge a whole pool.

use alloc::vec::Vec;

use restow_storage::StorageError;

use crate::backing::Grant;
use crate::job::{Job, Ran};
use crate::space::{BlockRow, Class, Draft, PageRow, Space};

/// The pages that would merge into pages of `size` bytes, sparsest first.
pub(crate) fn small_pages(space: &Space, size: u64) -> Vec<PageRow> {
    let is_ordinary = |class| matches!(class, Class::Large | Class::Aside);
    let mut pages = space
        .pages_where(|_, page| page.size <= size / 2 && page.is_loose() && is_ordinary(page.class));
    pages.sort_by_key(|&page| space.page(page).density());
    pages
}

/// Merges the small pages into pages of about `size` bytes. The last new pages take the room that is left
/// under the host's limit, but for `spare` bytes.
pub(crate) fn merge(job: &mut Job<'_>, size: u64, spare: u64) -> Result<(), StorageError> {
    loop {
        job.release_pages_towards(0);
        let room = job.host.limit(job.reserved()).saturating_sub(job.reserved() + spare);
        let room = job.backing.page_at_most(room.min(2 * size));
        let small = small_pages(job.space, size);
        let (mut pages, mut blocks, mut bytes) = (Vec::new(), Vec::<BlockRow>::new(), 0);
        for &page in &small {
            let own = job.space.index.blocks_of(page).filter(|(_, block)| !block.is_hole());
            let own: Vec<_> = own.map(|(row, _)| row).collect();
            let needed: u64 = own.iter().map(|&it| job.space.span(job.space.fit_of(it))).sum();
            if bytes + needed <= room.min(size) {
                pages.push(page);
                blocks.extend(own);
                bytes += needed;
            }
        }
        let new_size = match pages.len() {
            count if count == small.len() && room > size / 2 => room,
            2.. => job.backing.page_at_least(bytes),
            _ => return Ok(()),
        };
        let Grant::Granted(new) = job.add_page(new_size, Class::Large)? else { return Ok(()) };
        let mut draft = Draft::new();
        for block in blocks {
            let target = job.space.take_from(job.space.page(new).last, job.space.fit_of(block));
            job.space.draft_move(&mut draft, block, target);
        }
        if pages.is_empty() || job.run_draft(draft)? != Ran::Landed {
            return Ok(());
        }
        pages.into_iter().for_each(|page| job.release_page(page));
    }
}
