//! The addresses among a kernel's parameters.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::driver::{self, INVALID_VALUE};
use super::reach::{Reach, array, read};

/// The keys of a launch's `extra` list.
const END: u64 = 0;
const BUFFER_POINTER: u64 = 1;
const BUFFER_SIZE: u64 = 2;

/// How often kernels have been unloaded. The driver may give their handles to other kernels.
static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// Each kernel's parameter sizes. Every thread has its own, so that a launch takes no lock.
#[derive(Default)]
struct Cache {
    unloads: u64,
    sizes: HashMap<u64, Box<[u32]>>,
}

thread_local!(static CACHE: RefCell<Cache> = RefCell::default());

/// Must be called before the driver unloads kernels.
pub(crate) fn forget_all() {
    UNLOADS.fetch_add(1, Ordering::SeqCst);
}

/// The kernel, `kernelParams` and `extra` arguments of a launch. `function` is a `CUfunction` or a `CUkernel`.
#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub(crate) function: u64,
    pub(crate) parameters: u64,
    pub(crate) extra: u64,
}

impl Launch {
    /// Reads a `CUDA_KERNEL_NODE_PARAMS`. Its first version cannot name a `CUkernel` in a field of its own.
    ///
    /// # Safety
    /// `address` is null, or such a struct lies there.
    pub(crate) unsafe fn of_node(address: u64, has_kernel_field: bool) -> Option<Self> {
        // SAFETY: the caller's promise.
        let [mut function, .., parameters, extra] = unsafe { read::<[u64; 7]>(address) }?;
        if function == 0 && has_kernel_field {
            // SAFETY: the later versions go on with the kernel.
            function = unsafe { read(address + 56) }?;
        }
        Some(Self { function, parameters, extra })
    }

    /// # Safety
    /// The arguments are valid for a launch, or null.
    pub(crate) unsafe fn add_to(self, reach: &mut Reach) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.parameters == 0 {
                reach.scan(self.buffer().unwrap_or_default());
            } else if self.function != 0 {
                // A thread that is ending has no cache any more.
                (CACHE.try_with(|cache| self.add_parameters(&mut cache.borrow_mut(), reach)))
                    .unwrap_or_else(|_| self.add_parameters(&mut Cache::default(), reach));
            }
        }
    }

    /// The parameters, if `extra` gives them as one buffer.
    unsafe fn buffer<'a>(self) -> Option<&'a [u8]> {
        let (mut start, mut size) = (0, 0);
        // SAFETY: `extra` is null, or a list of keys and values with an end.
        unsafe {
            for key in (self.extra..).step_by(16) {
                match read(key)? {
                    END => break,
                    BUFFER_POINTER => start = read(key + 8)?,
                    BUFFER_SIZE => size = read(read(key + 8)?)?,
                    _ => {}
                }
            }
            Some(array(start, size))
        }
    }

    unsafe fn add_parameters(self, cache: &mut Cache, reach: &mut Reach) {
        let unloads = UNLOADS.load(Ordering::SeqCst);
        if std::mem::replace(&mut cache.unloads, unloads) != unloads {
            cache.sizes.clear();
        }
        let sizes = match cache.sizes.entry(self.function) {
            Entry::Occupied(known) => known.into_mut(),
            // SAFETY: the program is handing this function to the driver.
            Entry::Vacant(place) => match unsafe { parameter_sizes(self.function) } {
                Some(sizes) => place.insert(sizes),
                None => return reach.is_unknown = true,
            },
        };
        // SAFETY: the program gives a pointer to each of the kernel's parameters.
        unsafe {
            for (&start, &size) in array(self.parameters, sizes.len() as u64).iter().zip(&**sizes) {
                match size {
                    0..8 => {}
                    8 => reach.add(read(start).unwrap_or(0)),
                    _ => reach.scan(array(start, size.into())),
                }
            }
        }
    }
}

/// Asks the driver, first as if `handle` were a function and then as if it were a kernel.
#[cold]
unsafe fn parameter_sizes(handle: u64) -> Option<Box<[u32]>> {
    let mut found = None;
    for ask in [driver::function_parameter, driver::kernel_parameter] {
        let (mut sizes, mut size) = (Vec::new(), 0);
        let error = loop {
            // SAFETY: the driver checks which kind of handle it is given.
            match unsafe { ask(handle, sizes.len(), &mut 0, &mut size) } {
                Ok(()) => sizes.push(size as u32),
                Err(error) => break error,
            }
        };
        // This error says that the index is past the last parameter.
        if error == INVALID_VALUE && !found.insert(sizes).is_empty() {
            break;
        }
    }
    found.map(Vec::into_boxed_slice)
}
