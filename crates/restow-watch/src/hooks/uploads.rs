//! Reads the pointers that a small copy from the host carries.
//!
//! The processor may be unable to read a copy's source. The driver takes an address whose device memory is
//! paged out for the host's, and a graph may outlive a disabled copy's source. So the kernel does the
//! reading, and nothing faults.

use std::io;

use super::reach::{array, could_be_address};

/// The most pieces that Linux reads in one call.
const MOST_ROWS: usize = 1024;

/// A run of words that arrive at aligned addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) source: u64,
    pub(crate) target: u64,
    pub(crate) count: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Upload {
    pub(crate) rows: Vec<Row>,
    /// Whether the call says that the source is host memory, and whether the driver says so.
    pub(crate) is_said_host: bool,
    pub(crate) is_pinned: bool,
}

impl Upload {
    /// The words that could be addresses, as pairs of the address that is written and the word. `words` is
    /// an empty list to work in.
    ///
    /// # Safety
    /// If `is_running`, the program is handing this copy to the driver now.
    pub(crate) unsafe fn read(&self, is_running: bool, words: &mut Vec<u64>) -> Vec<(u64, u64)> {
        let (is_vouched_for, mut entries) = (is_running && self.is_said_host, Vec::new());
        for rows in self.rows.chunks(MOST_ROWS) {
            // The kernel does not read all pinned memory, and a sandbox may forbid its call.
            let is_direct = is_vouched_for && self.is_pinned
                || read_through_kernel(rows, words).is_err_and(|error| {
                    is_vouched_for && error.raw_os_error() != Some(libc::EFAULT)
                });
            for row in rows.iter().filter(|_| is_direct) {
                // SAFETY: the call says that these bytes are host memory, and nothing says otherwise.
                let row = unsafe { array::<[u8; 8]>(row.source, row.count as u64) };
                words.extend(row.iter().map(|&bytes| u64::from_le_bytes(bytes)));
            }
            let targets = |row: &Row| {
                let first = row.target;
                (0..row.count as u64).map(move |index| first.wrapping_add(8 * index))
            };
            let all = rows.iter().flat_map(targets).zip(words.drain(..));
            entries.extend(all.filter(|&(_, word)| could_be_address(word)));
        }
        entries
    }
}

/// Appends the words of these rows, up to the first that cannot be read.
fn read_through_kernel(rows: &[Row], words: &mut Vec<u64>) -> io::Result<()> {
    let piece = |start: u64, count| libc::iovec { iov_base: start as _, iov_len: 8 * count };
    let sources: Vec<_> = rows.iter().map(|row| piece(row.source, row.count)).collect();
    let count = rows.iter().map(|row| row.count).sum();
    words.reserve(count);
    let room = piece(words.spare_capacity_mut().as_mut_ptr() as u64, count);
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
