//! Holds one file to its [`Limit`]s.

use crate::ReadError;
use crate::limits::Limit;

/// Which value of each limit a file gets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Allowance {
    pub(crate) is_gzipped: bool,
    /// Each limit is halved this many times. Only tests lower the limits, to reach them quickly.
    pub(crate) halvings: u8,
}

impl Allowance {
    pub(crate) fn lowered(self, most: u64) -> u64 {
        most >> self.halvings
    }

    /// Refuses a `count` that is over the limit.
    #[inline]
    pub(crate) fn check(self, limit: Limit, count: u64) -> Result<(), ReadError> {
        let most = self.lowered(if self.is_gzipped { limit.gzipped } else { limit.plain });
        if count <= most { Ok(()) } else { Err(self.refusal(most, limit.what)) }
    }

    #[cold]
    fn refusal(self, most: u64, what: &str) -> ReadError {
        match self.is_gzipped {
            true => ReadError::limit(most, &format!("{what} in a gzipped file. {UNZIP_IT}")),
            false => ReadError::limit(most, what),
        }
    }
}

pub(crate) const UNZIP_IT: &str = "If the workload really is that large, unzip it first";
