//! A lane's *last frees*: what has been freed on it since its last request.
//!
//! PyTorch's allocator never gives one stream's memory to another. So under it a freed tensor's pointer is
//! good until the stream's next request, and many extensions launch work on one. Here the last frees stay
//! with their lane until the thread that made them has moved on, or memory runs short.

use std::sync::{Arc, Weak};

thread_local! {
    /// Stands for this thread, and ends with it.
    static THREAD: Arc<()> = Arc::new(());
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Kept {
    /// There are no last frees.
    #[default]
    No,
    /// Until the one thread that made them makes any request, or ends.
    ForThread,
    /// Several threads made them. They stay until the stream makes a request, or is destroyed.
    ForStream,
    /// A graph may have captured one of them. They stay until the stream makes a request.
    ForGraph,
}

#[derive(Default)]
pub(crate) struct LastFrees {
    kept: Kept,
    /// The thread that freed last.
    thread: Weak<()>,
}

impl LastFrees {
    /// Notes a free by this thread.
    #[inline]
    pub(crate) fn add(&mut self, may_be_captured: bool) {
        let mut kept = Kept::ForThread;
        if !self.is_this_threads() {
            if self.exist() && self.thread.strong_count() > 0 {
                kept = Kept::ForStream;
            }
            self.thread = THREAD.try_with(Arc::downgrade).unwrap_or_default();
        }
        self.kept = self.kept.max(if may_be_captured { Kept::ForGraph } else { kept });
    }

    #[inline]
    fn is_this_threads(&self) -> bool {
        THREAD.try_with(|thread| Arc::as_ptr(thread) == self.thread.as_ptr()).unwrap_or(false)
    }

    #[inline]
    pub(crate) fn exist(&self) -> bool {
        self.kept != Kept::No
    }

    #[inline]
    pub(crate) fn may_be_captured(&self) -> bool {
        self.kept == Kept::ForGraph
    }

    /// Whether they are over, now that this thread makes a request on another lane.
    #[inline]
    pub(crate) fn are_left_behind(&self, stream_exists: bool) -> bool {
        match self.kept {
            Kept::No | Kept::ForGraph => false,
            _ if !stream_exists => true,
            Kept::ForStream => false,
            Kept::ForThread => self.thread.strong_count() == 0 || self.is_this_threads(),
        }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.kept = Kept::No;
    }
}
