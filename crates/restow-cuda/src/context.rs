//! A context, and the one way in which driver calls are made on it.
//!
//! A call leaves the calling thread as it found it: its current context, and its capture mode.

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};

use restow_storage::StorageError;

use crate::driver::{Driver, Raw, Status};

const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;

/// Calls a driver function through an [`Entered`] context, and checks its status.
macro_rules! call {
    ($entered:expr, $name:ident($($argument:expr),*)) => {
        $entered.check(stringify!($name), ($entered.driver().$name)($($argument),*))
    };
}
pub(crate) use call;

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) raw: Raw,
    /// The device whose primary context this is, if it was retained here.
    retained: Option<c_int>,
    lost: AtomicBool,
}

impl Context {
    pub(crate) fn new(driver: &'static Driver, raw: Raw, retained: Option<c_int>) -> Self {
        Self { driver, raw, retained, lost: AtomicBool::new(false) }
    }

    pub(crate) fn alive(&self) -> Result<(), StorageError> {
        if self.lost.load(Ordering::Acquire) { Err(StorageError::DeviceLost) } else { Ok(()) }
    }

    pub(crate) fn check(&self, function: &str, status: Status) -> Result<(), StorageError> {
        let checked = self.driver.check(function, status);
        if checked == Err(StorageError::DeviceLost) {
            self.lost.store(true, Ordering::Release);
        }
        checked
    }

    /// The context that is current on this thread, which may be another one.
    pub(crate) fn current(&self) -> Result<Option<Raw>, StorageError> {
        let mut current = Raw::NULL;
        // SAFETY: it writes one handle.
        let status = unsafe { (self.driver.cuCtxGetCurrent)(&mut current) };
        self.driver.check("cuCtxGetCurrent", status)?;
        Ok(Some(current).filter(|&it| it != Raw::NULL))
    }

    /// Makes the context current, for the runtime's own calls. That works on a lost device too.
    pub(crate) fn bind(&self) -> Result<Entered<'_>, StorageError> {
        // SAFETY: the context is retained, or its lender keeps it alive.
        self.check("cuCtxPushCurrent", unsafe { (self.driver.cuCtxPushCurrent_v2)(self.raw) })?;
        Ok(Entered { context: self, old_mode: None, on_this_thread: PhantomData })
    }

    /// Makes the context current for restow's calls, and relaxes the thread's capture mode. While the runtime
    /// captures a graph, the driver would otherwise refuse to allocate or poll, and ruin the capture.
    pub(crate) fn enter(&self) -> Result<Entered<'_>, StorageError> {
        let (mut entered, mut mode) = (self.bind()?, CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: it swaps one integer with the thread's.
        unsafe { call!(entered, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        entered.old_mode = Some(mode);
        Ok(entered)
    }

    /// Gives something back to the driver. If that fails there is nobody to tell, and it is leaked.
    pub(crate) fn give_back(&self, calls: impl FnOnce(&Entered<'_>) -> Result<(), StorageError>) {
        _ = self.enter().and_then(|entered| calls(&entered));
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.retained {
            // SAFETY: it was retained once, and all that was made in it holds this value.
            unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(device) };
        }
    }
}

/// Proof that a context is current on this thread.
#[derive(Debug)]
pub(crate) struct Entered<'a> {
    context: &'a Context,
    old_mode: Option<c_uint>,
    on_this_thread: PhantomData<*const ()>,
}

impl Entered<'_> {
    pub(crate) fn driver(&self) -> &'static Driver {
        self.context.driver
    }

    pub(crate) fn check(&self, function: &str, status: Status) -> Result<(), StorageError> {
        self.context.check(function, status)
    }

    /// An attribute of a device, or 0 if the driver is older than the attribute.
    pub(crate) fn attribute(&self, attribute: c_uint, device: c_int) -> c_int {
        let mut value = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }
            .map_or(0, |()| value)
    }

    /// Declares the device lost, because a submission has run only in part and cannot be taken
    /// back. A loss promises that nothing is running, so this waits for the device first.
    pub(crate) fn abandon(&self) -> StorageError {
        // SAFETY: it takes no argument.
        _ = unsafe { call!(self, cuCtxSynchronize()) };
        self.context.lost.store(true, Ordering::Release);
        StorageError::DeviceLost
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let (driver, mut popped) = (self.driver(), Raw::NULL);
        // SAFETY: each undoes the call that made this value, on the same thread.
        unsafe {
            if let Some(mode) = &mut self.old_mode {
                (driver.cuThreadExchangeStreamCaptureMode)(mode);
            }
            (driver.cuCtxPopCurrent_v2)(&mut popped);
        }
    }
}
