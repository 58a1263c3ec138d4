//! The driver's library, and the table of the functions that the back end calls.
//!
//! Each is looked up by its exported name, which carries its version and so fixes its signature.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;
use restow_storage::StorageError;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// CUDA 12.0, the first to take the committed PTX.
const OLDEST_VERSION: c_int = 12_000;

/// A `CUresult`.
pub(crate) type Status = c_uint;
pub(crate) const SUCCESS: Status = 0;
pub(crate) const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
pub(crate) const NOT_READY: Status = 600;

/// The flag of a stream that does not wait for the default stream.
pub(crate) const CU_STREAM_NON_BLOCKING: c_uint = 1;

/// The flag of an event that is only waited for, which makes it cheaper.
pub(crate) const CU_EVENT_DISABLE_TIMING: c_uint = 2;

/// Why a device could not be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// NVIDIA's driver is not installed, or not on the loader's path. Holds the loader's words.
    #[error("no CUDA driver was found: {0}")]
    NoDriver(String),
    /// The driver is older than CUDA 12.0.
    #[error("the driver is for CUDA {major}.{minor}, and restow needs 12.0 or later")]
    OldDriver {
        /// The driver's major CUDA version.
        major: u32,
        /// Its minor one.
        minor: u32,
    },
    /// No device has this number.
    #[error("there is no CUDA device {index}: the driver has {count}")]
    NoDevice {
        /// The number asked for.
        index: usize,
        /// How many devices there are.
        count: usize,
    },
    /// The driver failed, or the device lacks something.
    #[error("CUDA did not start: {0}")]
    Storage(#[from] StorageError),
}

/// A context, stream, event, module, function or graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Raw(pub(crate) *mut c_void);

// SAFETY: it is only a name, which the driver takes from any thread.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

impl Raw {
    pub(crate) const NULL: Self = Self(std::ptr::null_mut());
}

/// A `CUmemLocation`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Location {
    kind: c_uint,
    id: c_int,
}

impl Location {
    pub(crate) fn device(id: c_int) -> Self {
        const CU_MEM_LOCATION_TYPE_DEVICE: c_uint = 1;
        Self { kind: CU_MEM_LOCATION_TYPE_DEVICE, id }
    }

    pub(crate) fn host(numa_node: c_int) -> Self {
        const CU_MEM_LOCATION_TYPE_HOST_NUMA: c_uint = 3;
        Self { kind: CU_MEM_LOCATION_TYPE_HOST_NUMA, id: numa_node }
    }
}

/// The handle type of a piece that can be exported as a file descriptor.
pub(crate) const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_uint = 1;

/// A `CUmemAllocationProp`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct PieceKind {
    kind: c_uint,
    handle_types: c_uint,
    pub(crate) location: Location,
    win32_metadata: usize,
    compression: u8,
    allows_rdma: bool,
    other_flags: [u8; 6],
}

impl PieceKind {
    pub(crate) fn at(location: Location) -> Self {
        const CU_MEM_ALLOCATION_TYPE_PINNED: c_uint = 1;
        Self {
            kind: CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: 0,
            location,
            win32_metadata: 0,
            compression: 0,
            allows_rdma: false,
            other_flags: [0; 6],
        }
    }

    /// Pieces of this kind can be sent to another process.
    pub(crate) fn exportable(self) -> Self {
        Self { handle_types: CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, ..self }
    }

    /// Pieces of this kind can be registered with a network card.
    pub(crate) fn with_rdma(self) -> Self {
        Self { allows_rdma: true, ..self }
    }
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    location: Location,
    flags: c_uint,
}

impl Access {
    pub(crate) fn read_write(location: Location) -> Self {
        const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_uint = 3;
        Self { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)+) => {
        #[derive(Debug)]
        #[allow(non_snake_case, reason = "the driver's own names")]
        pub(crate) struct Driver {
            pub(crate) library: Library,
            /// Drivers before CUDA 12.5 lack this function.
            pub(crate) cuCtxRecordEvent: Option<unsafe extern "system" fn(Raw, Raw) -> Status>,
            $(pub(crate) $name: unsafe extern "system" fn($($argument),*) -> Status,)+
        }

        impl Driver {
            fn look_up(library: Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the type is that of cuda.h, and the table keeps the library loaded.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)+
                    // SAFETY: as above.
                    cuCtxRecordEvent: unsafe { library.get(b"cuCtxRecordEvent") }.ok().map(|f| *f),
                    library,
                })
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
    cuDevicePrimaryCtxRetain(*mut Raw, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    cuCtxPushCurrent_v2(Raw);
    cuCtxPopCurrent_v2(*mut Raw);
    cuCtxGetCurrent(*mut Raw);
    cuCtxGetDevice(*mut c_int);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_uint);

    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemGetAllocationGranularity(*mut usize, *const PieceKind, c_uint);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemCreate(*mut u64, usize, *const PieceKind, u64);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_int, u64, c_uint, u64);
    cuMemImportFromShareableHandle(*mut u64, isize, c_uint);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemUnmap(u64, usize);
    cuMemSetAccess(u64, usize, *const Access, usize);
    cuMemcpyAsync(u64, u64, usize, Raw);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Raw);
    cuMemsetD8Async(u64, u8, usize, Raw);

    cuStreamCreate(*mut Raw, c_uint);
    cuStreamCreateWithPriority(*mut Raw, c_uint, c_int);
    cuStreamDestroy_v2(Raw);
    cuStreamGetCtx(Raw, *mut Raw);
    cuStreamSynchronize(Raw);
    cuStreamWaitEvent(Raw, Raw, c_uint);
    cuEventCreate(*mut Raw, c_uint);
    cuEventDestroy_v2(Raw);
    cuEventRecord(Raw, Raw);
    cuEventQuery(Raw);

    cuModuleLoadData(*mut Raw, *const c_void);
    cuModuleUnload(Raw);
    cuModuleGetFunction(*mut Raw, Raw, *const c_char);
    cuLaunchKernel(
        Raw, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Raw,
        *mut *mut c_void, *mut *mut c_void
    );

    cuStreamIsCapturing(Raw, *mut c_uint);
    cuStreamGetCaptureInfo_v2(Raw, *mut c_uint, *mut u64, *mut Raw, *mut c_void, *mut usize);
    cuStreamBeginCapture_v2(Raw, c_uint);
    cuStreamEndCapture(Raw, *mut Raw);
    cuGraphInstantiateWithFlags(*mut Raw, Raw, u64);
    cuGraphDestroy(Raw);
    cuGraphLaunch(Raw, Raw);
    cuGraphExecDestroy(Raw);
    cuUserObjectCreate(*mut Raw, *const c_void, unsafe extern "system" fn(*const c_void), c_uint, c_uint);
    cuUserObjectRelease(Raw, c_uint);
    cuGraphRetainUserObject(Raw, Raw, c_uint, c_uint);
}

impl Driver {
    /// The process's driver. It is never unloaded, since it has threads of its own.
    pub(crate) fn get() -> Result<&'static Self, OpenError> {
        static DRIVER: OnceLock<Result<Driver, OpenError>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, OpenError> {
        // SAFETY: the driver's library may be loaded at any time, on any thread.
        let driver = unsafe { Library::new(LIBRARY) }.and_then(Self::look_up);
        driver.map_err(|error| OpenError::NoDriver(error.to_string()))
    }

    /// Starts the driver, if nobody has yet, and counts its devices.
    pub(crate) fn start(&self) -> Result<usize, OpenError> {
        let (mut version, mut count) = (0, 0);
        // SAFETY: it writes one integer.
        self.check("cuDriverGetVersion", unsafe { (self.cuDriverGetVersion)(&mut version) })?;
        if version < OLDEST_VERSION {
            let version = version.unsigned_abs();
            return Err(OpenError::OldDriver { major: version / 1000, minor: version % 1000 / 10 });
        }
        // SAFETY: it may be called any number of times.
        match unsafe { (self.cuInit)(0) } {
            NO_DEVICE => return Ok(0),
            status => self.check("cuInit", status)?,
        }
        // SAFETY: it writes one integer.
        self.check("cuDeviceGetCount", unsafe { (self.cuDeviceGetCount)(&mut count) })?;
        Ok(count as usize)
    }

    /// Turns a function's status into an error.
    pub(crate) fn check(&self, function: &str, status: Status) -> Result<(), StorageError> {
        match status {
            SUCCESS => Ok(()),
            OUT_OF_MEMORY => Err(StorageError::OutOfMemory),
            _ if is_sticky(status) => Err(StorageError::DeviceLost),
            _ => Err(StorageError::Driver(format!("{function} gave {}", self.name(status)))),
        }
    }

    fn name(&self, status: Status) -> String {
        let mut name = std::ptr::null();
        // SAFETY: on success the driver gives a string that lasts as long as it does.
        unsafe {
            match (self.cuGetErrorName)(status, &mut name) {
                SUCCESS => CStr::from_ptr(name).to_string_lossy().into_owned(),
                _ => format!("error {status}"),
            }
        }
    }
}

/// Whether the context can do no more work after this error, by cuda.h's account of each.
fn is_sticky(status: Status) -> bool {
    matches!(
        status,
        4 // the driver is shutting down
        | 214 | 220 | 226 // uncorrectable errors of memory or of a link
        | 700 | 702 | 710 | 714
            ..=719 | 721 // faults of a kernel
        | 709 // the context was destroyed
        | 810 | 911 // the process was ended by MPS, or an external device failed
    )
}
