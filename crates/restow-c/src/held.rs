//! Freed allocations that were also used on other streams. Not even their own stream gets the memory
//! before those streams' work has finished, so their handles are held here until then.

use std::collections::VecDeque;

use restow::Handle;
use restow::storage::Timeline;
use restow_cuda::CudaMarker;
use restow_watch::captures;

use crate::failure::Result;
use crate::fences::Fences;
use crate::stream_name::StreamName;

/// The use of an allocation by a stream other than its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Use {
    pub(crate) stream: StreamName,
    /// Whether the program has promised that the stream still exists when the allocation is freed.
    pub(crate) stream_lasts: bool,
}

/// Handles, each after the number of the mark or fence that it waits for, in rising order.
type Queue = VecDeque<(u64, Handle)>;

/// A stream whose own progress is followed, so that other streams' long kernels hold nothing up.
struct Followed {
    stream: StreamName,
    marker: CudaMarker,
    marks: u64,
    handles: Queue,
}

#[derive(Default)]
pub(crate) struct Held {
    followed: Vec<Followed>,
    until_a_fence: Queue,
}

impl Held {
    /// Holds an allocation that is being freed until the work of one of its uses has finished.
    pub(crate) fn hold(&mut self, handle: &Handle, used: Use, fences: &mut Fences) {
        if !used.stream_lasts || self.hold_until_a_mark(handle, used.stream, fences).is_none() {
            self.until_a_fence.push_back((fences.request(), handle.clone()));
        }
    }

    /// `None` if the stream cannot be marked now.
    fn hold_until_a_mark(
        &mut self,
        handle: &Handle,
        stream: StreamName,
        fences: &mut Fences,
    ) -> Option<()> {
        if self.followed.iter().all(|it| it.stream != stream) {
            let device = fences.device(stream.device).ok()??;
            // SAFETY: the marker marks only below, where the program has promised that the stream exists.
            let marker = unsafe { CudaMarker::borrow(device, stream.handle()) }.ok()?;
            self.followed.push(Followed { stream, marker, marks: 0, handles: Queue::new() });
        }
        let followed = self.followed.iter_mut().find(|it| it.stream == stream)?;
        followed.marks += 1;
        captures::unless_known(|| followed.marker.mark(followed.marks))?.ok()?;
        followed.handles.push_back((followed.marks, handle.clone()));
        Some(())
    }

    #[inline]
    pub(crate) fn follows_a_stream(&self) -> bool {
        !self.followed.is_empty()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.followed.is_empty() && self.until_a_fence.is_empty()
    }

    /// Lets go of the allocations whose work has finished.
    pub(crate) fn catch_up(&mut self, passed_fence: u64) -> Result {
        let release = |queue: &mut Queue, passed| {
            while queue.pop_front_if(|(number, _)| *number <= passed).is_some() {}
        };
        release(&mut self.until_a_fence, passed_fence);
        for followed in &mut self.followed {
            release(&mut followed.handles, followed.marker.timeline().reached()?);
        }
        self.followed.retain(|followed| !followed.handles.is_empty());
        Ok(())
    }
}
