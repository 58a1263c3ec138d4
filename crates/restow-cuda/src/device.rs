//! A device: its context, what it can do, and what its storages and streams share.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::{Arc, Mutex};

use restow_storage::StorageError;
use restow_storage::parts::TimelineList;

use crate::context::{Context, call};
use crate::copy::Kernels;
use crate::deferred::DeferredFrees;
use crate::driver::{Driver, Raw};
use crate::packing::PackingKernels;
use crate::pieces::{PieceSupport, Pieces};
use crate::side::Side;
use crate::{OpenError, lock, require};

const CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: c_uint = 41;

/// A CUDA context that restow works in. Clones are the same device.
///
/// Any thread may use it, whatever context is current there. All that is made from it holds a clone.
/// Dropping the last of them may wait for the device.
#[derive(Clone, Debug)]
pub struct CudaDevice(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) context: Arc<Context>,
    /// The driver's name for the device.
    pub(crate) id: c_int,
    name: String,
    pub(crate) capacity: u64,
    device_pieces: PieceSupport,
    host_pieces: PieceSupport,
    pub(crate) timelines: TimelineList,
    pub(crate) deferred: DeferredFrees,
    kernels: Mutex<Option<Arc<Kernels>>>,
    packing_kernels: Mutex<Option<Arc<PackingKernels>>>,
}

impl CudaDevice {
    /// How many devices there are.
    ///
    /// # Errors
    /// If there is no driver, or it is too old or does not start.
    pub fn count() -> Result<usize, OpenError> {
        Driver::get()?.start()
    }

    /// The number of the device whose context is current on this thread, if any is.
    pub fn current() -> Option<usize> {
        let (driver, mut id) = (Driver::get().ok()?, 0);
        // SAFETY: it writes one integer.
        driver.check("cuCtxGetDevice", unsafe { (driver.cuCtxGetDevice)(&mut id) }).ok()?;
        usize::try_from(id).ok()
    }

    /// Opens a device's primary context, which is the one that the CUDA runtime API, cudarc and
    /// PyTorch use.
    ///
    /// # Errors
    /// As [`count`](Self::count), or if there is no such device.
    pub fn open(index: usize) -> Result<Self, OpenError> {
        let (driver, id, mut raw) = (Driver::get()?, device_id(index)?, Raw::NULL);
        // SAFETY: it writes one handle.
        let retained = unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut raw, id) };
        driver.check("cuDevicePrimaryCtxRetain", retained)?;
        Ok(Self::describe(Context::new(driver, raw, Some(id)))?)
    }

    /// Opens a device's primary context only if the process has started that context already. Starting
    /// one takes some hundreds of MiB of the device's memory.
    ///
    /// # Errors
    /// As [`open`](Self::open).
    pub fn open_if_started(index: usize) -> Result<Option<Self>, OpenError> {
        let (driver, id, mut flags, mut is_active) = (Driver::get()?, device_id(index)?, 0, 0);
        // SAFETY: it writes two integers.
        let status = unsafe { (driver.cuDevicePrimaryCtxGetState)(id, &mut flags, &mut is_active) };
        driver.check("cuDevicePrimaryCtxGetState", status)?;
        (is_active != 0).then(|| Self::open(index)).transpose()
    }

    /// Borrows the runtime's `CUcontext`.
    ///
    /// # Safety
    /// It is a context, and outlives this device and all that is made from it.
    ///
    /// # Errors
    /// As [`count`](Self::count), or if the driver refuses the context.
    pub unsafe fn borrow(context: *mut c_void) -> Result<Self, OpenError> {
        Self::count()?;
        require(!context.is_null(), "the context is null")?;
        Ok(Self::describe(Context::new(Driver::get()?, Raw(context), None))?)
    }

    fn describe(context: Context) -> Result<Self, StorageError> {
        let context = Arc::new(context);
        let entered = context.enter()?;
        let (mut id, mut name, mut free, mut total) = (0, [0u8; 256], 0, 0);
        // SAFETY: each writes the values that it is given, and of the name all but the last byte.
        unsafe {
            call!(entered, cuCtxGetDevice(&mut id))?;
            call!(entered, cuDeviceGetName(name.as_mut_ptr().cast(), 255, id))?;
            call!(entered, cuMemGetInfo_v2(&mut free, &mut total))?;
        }
        if entered.attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, id) == 0 {
            return Err(StorageError::Unsupported("a device without unified addressing"));
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(Self(Arc::new(Shared {
            id,
            name: name.to_string_lossy().into_owned(),
            capacity: total as u64,
            device_pieces: PieceSupport::on(Side::Device, &entered, id)?,
            host_pieces: PieceSupport::on(Side::Host, &entered, id)?,
            timelines: TimelineList::default(),
            deferred: DeferredFrees::new(context.clone()),
            kernels: Mutex::default(),
            packing_kernels: Mutex::default(),
            context: context.clone(),
        })))
    }

    /// The driver's name for it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether work has touched an address with no memory behind it, which ends the use of the context.
    pub fn has_faulted(&self) -> bool {
        const CUDA_ERROR_ILLEGAL_ADDRESS: u32 = 700;
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two integers.
        self.context().enter().is_ok_and(|entered| unsafe {
            (entered.driver().cuMemGetInfo_v2)(&mut free, &mut total) == CUDA_ERROR_ILLEGAL_ADDRESS
        })
    }

    /// The bytes of its memory.
    pub fn capacity(&self) -> u64 {
        self.0.capacity
    }

    /// The driver's figure of the device's free memory. It may be too low where the host shares that memory.
    ///
    /// # Errors
    /// The driver's.
    pub fn free_bytes(&self) -> Result<u64, StorageError> {
        let (entered, mut free, mut total) = (self.context().enter()?, 0, 0);
        // SAFETY: it writes two integers.
        unsafe { call!(entered, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    /// Its `CUcontext`.
    pub fn raw(&self) -> *mut c_void {
        self.0.context.raw.0
    }

    /// A function of the driver by its exported name, such as `cuMemcpyAsync`, for a program that has
    /// no other bindings. It stays valid for the life of the process.
    ///
    /// # Safety
    /// `F` is the function's pointer type.
    ///
    /// # Errors
    /// [`StorageError::Driver`] if the driver exports no such name.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, StorageError> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let found = unsafe { self.0.context.driver.library.get::<F>(name.as_bytes()) };
        found.map(|function| *function).map_err(|error| StorageError::Driver(error.to_string()))
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    /// The virtual memory of one side, where the driver has that.
    pub(crate) fn pieces(&self, side: Side) -> Option<Pieces> {
        match side {
            Side::Device => self.0.device_pieces.pieces(self.context()),
            Side::Host => self.0.host_pieces.pieces(self.context()),
        }
    }

    /// Checks that the device is not lost, and that `other` is in the same context.
    pub(crate) fn works_with(&self, other: &Self) -> Result<(), StorageError> {
        require(self.raw() == other.raw(), "it belongs to another CUDA context")?;
        self.context().alive().and(other.context().alive())
    }

    /// The copy kernels, which the driver compiles on first use.
    pub(crate) fn kernels(&self) -> Result<Arc<Kernels>, StorageError> {
        loaded(&self.0.kernels, || Kernels::load(&self.0.context))
    }

    /// The kernels of packing, likewise.
    pub(crate) fn packing_kernels(&self) -> Result<Arc<PackingKernels>, StorageError> {
        loaded(&self.0.packing_kernels, || PackingKernels::load(&self.0.context))
    }
}

fn loaded<T>(
    kept: &Mutex<Option<Arc<T>>>,
    load: impl FnOnce() -> Result<T, StorageError>,
) -> Result<Arc<T>, StorageError> {
    match &mut *lock(kept) {
        Some(kernels) => Ok(kernels.clone()),
        none => Ok(none.insert(Arc::new(load()?)).clone()),
    }
}

/// The driver's name for the device with this number.
pub(crate) fn device_id(index: usize) -> Result<c_int, OpenError> {
    let (driver, count, mut id) = (Driver::get()?, CudaDevice::count()?, 0);
    if index >= count {
        return Err(OpenError::NoDevice { index, count });
    }
    // SAFETY: it writes one integer.
    driver.check("cuDeviceGet", unsafe { (driver.cuDeviceGet)(&mut id, index as c_int) })?;
    Ok(id)
}
