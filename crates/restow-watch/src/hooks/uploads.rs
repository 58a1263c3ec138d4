//! Reads the pointers that a small copy from the host carries.
//!
//! The processor may be unable to read a copy's source. The driver takes an address whose device memory is
//! paged out for the host's, and a graph may outlive a disabled copy's source. So the kernel does the
//! reading, and nothing faults.

use std::io;

use super::reach::{array, could_be_address};

/// The most pieces that Linux reads in one call.
const MOST_ROWS: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Upload {
    /// The first address that it writes.
    pub(crate) target: u64,
    /// The words that arrive at aligned addresses: where each run of them starts, and how many it has.
    pub(crate) rows: Vec<(u64, usize)>,
    /// Whether the call says that the source is host memory, and whether the driver says so.
    pub(crate) is_said_host: bool,
    pub(crate) is_pinned: bool,
}

impl Upload {
    /// Fills an empty list with the words that could be addresses.
    ///
    /// # Safety
    /// If `is_running`, the program is handing this copy to the driver now.
    pub(crate) unsafe fn read(&self, is_running: bool, words: &mut Vec<u64>) {
        let is_vouched_for = is_running && self.is_said_host;
        for rows in self.rows.chunks(MOST_ROWS) {
            // The kernel does not read all pinned memory, and a sandbox may forbid its call.
            let is_direct = is_vouched_for && self.is_pinned
                || read_through_kernel(rows, words).is_err_and(|error| {
                    is_vouched_for && error.raw_os_error() != Some(libc::EFAULT)
                });
            for &(start, count) in rows.iter().filter(|_| is_direct) {
                // SAFETY: the call says that these bytes are host memory, and nothing says otherwise.
                let row = unsafe { array::<[u8; 8]>(start, count as u64) };
                words.extend(row.iter().map(|&bytes| u64::from_le_bytes(bytes)));
            }
        }
        words.retain(|&word| could_be_address(word));
    }
}

/// Appends the words of these rows, up to the first that cannot be read.
fn read_through_kernel(rows: &[(u64, usize)], words: &mut Vec<u64>) -> io::Result<()> {
    let piece =
        |&(start, count): &(u64, usize)| libc::iovec { iov_base: start as _, iov_len: 8 * count };
    let sources: Vec<_> = rows.iter().map(piece).collect();
    let count = rows.iter().map(|&(_, count)| count).sum();
    words.reserve(count);
    let room = piece(&(words.spare_capacity_mut().as_mut_ptr() as u64, count));
    // SAFETY: the kernel writes only into the spare capacity, and says how much it wrote.
    unsafe {
        let read =
            libc::process_vm_readv(libc::getpid(), &room, 1, sources.as_ptr(), rows.len() as _, 0);
        words.set_len(
            words.len() + usize::try_from(read).map_err(|_| io::Error::last_os_error())? / 8,
        );
    }
    Ok(())
}
