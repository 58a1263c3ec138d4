//! A capture that somebody else has begun, and the life of the graph that it makes.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use restow_storage::StorageError;

use crate::CudaDevice;
use crate::context::call;
use crate::driver::Raw;

const CU_STREAM_CAPTURE_STATUS_ACTIVE: c_uint = 1;
const CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;

/// A capture that is under way on one of the program's streams.
#[derive(Debug)]
pub struct ForeignCapture {
    device: CudaDevice,
    id: u64,
    graph: Raw,
}

impl ForeignCapture {
    /// The capture that `stream` is part of, if there is one that has not been ruined.
    ///
    /// # Safety
    /// `stream` is a stream of the device, and its capture does not end while the result exists.
    ///
    /// # Errors
    /// The driver's.
    pub unsafe fn of(
        device: &CudaDevice,
        stream: *mut c_void,
    ) -> Result<Option<Self>, StorageError> {
        let (entered, stream) = (device.context().enter()?, Raw(stream));
        let (mut status, mut id, mut graph) = (0, 0, Raw::NULL);
        // SAFETY: the caller vouches for the stream, and it writes the three values.
        unsafe {
            call!(
                entered,
                cuStreamGetCaptureInfo_v2(
                    stream,
                    &mut status,
                    &mut id,
                    &mut graph,
                    null_mut(),
                    null_mut()
                )
            )
        }?;
        let is_active = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(is_active.then(|| Self { device: device.clone(), id, graph }))
    }

    /// A number that no other capture of the process has.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Starts to follow the life of the captured graph.
    ///
    /// # Errors
    /// The driver's.
    pub fn graph_life(&self) -> Result<GraphLife, StorageError> {
        /// The driver calls this once, on a thread of its own, when the last graph lets the token go.
        unsafe extern "system" fn drop_token(token: *const c_void) {
            // SAFETY: the pointer came from `into_raw` below.
            drop(unsafe { Arc::from_raw(token.cast::<()>()) });
        }
        let (entered, token, mut object) =
            (self.device.context().enter()?, Arc::new(()), Raw::NULL);
        let (life, token) = (GraphLife(Arc::downgrade(&token)), Arc::into_raw(token).cast());
        let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
        // SAFETY: the object owns the token once it exists. The graph is alive during its capture, and
        // takes a reference of its own to the object before ours is released.
        unsafe {
            call!(entered, cuUserObjectCreate(&mut object, token, drop_token, 1, flags))
                .inspect_err(|_| drop_token(token))?;
            let retained = call!(entered, cuGraphRetainUserObject(self.graph, object, 1, 0));
            retained.and(call!(entered, cuUserObjectRelease(object, 1)))?;
        }
        Ok(life)
    }
}

/// Tells whether a captured graph can still run.
#[derive(Clone, Debug)]
pub struct GraphLife(Weak<()>);

impl GraphLife {
    /// True once the graph, its copies and its executables are destroyed, and their launches have ended.
    pub fn is_over(&self) -> bool {
        self.0.strong_count() == 0
    }
}
