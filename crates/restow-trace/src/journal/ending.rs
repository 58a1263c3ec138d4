//! What a replay knows only at its end, and its records cannot show. It stands in comments after the
//! last record, so the format's version is the same with it and without.

use std::fmt;

use crate::line::{Escaped, unescape};

const HOST_BYTES: &str = "peak host bytes: ";
const FAILURE: &str = "failed: ";

#[derive(Clone, Debug, Default)]
pub(crate) struct Ending {
    /// The most host memory that the manager held for its host copies, if it held any.
    pub(crate) peak_host_bytes: Option<u64>,
    /// Why the replay stopped early.
    pub(crate) failure: Option<String>,
}

impl Ending {
    /// Takes from the text of a comment whatever belongs here.
    pub(super) fn read(&mut self, comment: &str) {
        let comment = comment.trim();
        if let Some(bytes) = comment.strip_prefix(HOST_BYTES) {
            self.peak_host_bytes = bytes.parse().ok();
        } else if let Some(cause) = comment.strip_prefix(FAILURE) {
            self.failure = Some(unescape(cause).into_owned());
        }
    }
}

/// The comments, each with its line end.
impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peak_host_bytes.iter().try_for_each(|bytes| writeln!(f, "# {HOST_BYTES}{bytes}"))?;
        self.failure.iter().try_for_each(|cause| writeln!(f, "# {FAILURE}{}", Escaped(cause)))
    }
}
