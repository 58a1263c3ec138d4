//! restow's own failures, told in a way that the stock runtime passes on.
//!
//! Only the stock runtime knows what a compiled kernel reads and writes, so it must decide which
//! launches a failure stops. It takes no error from outside. But it does remember one for an allocation
//! that it refused. So it is asked for an impossible size, which names the real cause; that allocation
//! *stands in* for the one that failed; and the cause is put back when an error comes out.

use std::collections::VecDeque;
use std::fmt;

use cubecl_environment::backtrace::BackTrace;
use cubecl_runtime::server::{BufferBinding, IoError, ProfileError, ServerError};
use restow::Bytes;

use crate::stock::Stock;
use crate::stock_server::IMPOSSIBLE_SIZE;

/// Far enough apart that rounding one up does not reach the next.
const SIZE_STEP: u64 = 1 << 20;
/// A program that carries on after failures must not grow for them. Older ones lose their figures.
const KEPT_CAUSES: usize = 1024;

const WHEN_FULL: &str = ". The budget must hold all the tensors of one launch, and the host the rest. \
    Burn's fusion puts many in one launch, unless the device is flushed between them";

#[derive(Clone, Debug)]
pub(crate) struct Cause {
    pub(crate) error: ServerError,
    /// restow's own account, for which CubeCL's typed errors have no field.
    details: Option<String>,
}

impl Cause {
    /// Why `size` bytes could not be had on the device.
    fn of(error: &restow::Error, size: u64) -> Self {
        let backtrace = BackTrace::capture();
        let (typed, advice) = match error {
            restow::Error::Full(_) => (IoError::OutOfMemory { size, backtrace }, WHEN_FULL),
            restow::Error::BufferTooBig { .. } => (IoError::BufferTooBig { size, backtrace }, ""),
            _ => return server_error(error).into(),
        };
        Self { error: typed.into(), details: Some(format!("restow: {error}{advice}")) }
    }
}

impl From<ServerError> for Cause {
    fn from(error: ServerError) -> Self {
        Self { error, details: None }
    }
}

pub(crate) fn server_error(error: &restow::Error) -> ServerError {
    let (reason, backtrace) = (format!("restow: {error}"), BackTrace::capture());
    match error {
        restow::Error::DeviceLost => cubecl_runtime::poison::DevicePoison::new(reason).into(),
        _ => ServerError::Generic { reason, backtrace },
    }
}

/// The cause of a failure mark of restow's.
#[derive(Debug)]
pub(crate) struct StandIn(pub(crate) BufferBinding);

impl fmt::Display for StandIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CubeCL work that could not run")
    }
}

impl std::error::Error for StandIn {}

#[derive(Debug, Default)]
pub(crate) struct Refusals {
    causes: VecDeque<Cause>,
    forgotten: u64,
    /// The kernel that is being launched, or else the one that was launched last.
    pub(crate) last_kernel: Option<&'static str>,
    /// The first allocation that has failed since the program last saw an error.
    first: Option<String>,
}

impl Refusals {
    /// The cause of an allocation's failure to get a place on the device. One failure often brings on others,
    /// so each cause names the first. `number` is the allocation's place among all of the device's.
    pub(crate) fn cause_of(&mut self, error: &restow::Error, number: u64, size: u64) -> Cause {
        let kernel = self.last_kernel.map(|name| format!(", at or after the launch of `{name}`"));
        let this = format!("number {number}, of {}{}", Bytes(size), kernel.unwrap_or_default());
        let first = self.first.get_or_insert_with(|| this.clone());
        let mut cause = Cause::of(error, size);
        if let Some(details) = &mut cause.details {
            *details += &format!(". The first allocation that failed was {first}");
            if *first != this {
                *details += &format!(". This one is {this}");
            }
        }
        cause
    }

    /// Says that the program has seen an error, so that the next failure counts as a first again.
    pub(crate) fn note_report(&mut self) {
        self.first = None;
    }

    pub(crate) fn stand_in(&mut self, stock: &Stock, cause: Cause) -> BufferBinding {
        let number = self.forgotten + self.causes.len() as u64;
        self.causes.push_back(cause);
        if self.causes.len() > KEPT_CAUSES {
            self.causes.pop_front();
            self.forgotten += 1;
        }
        stock.allocate(IMPOSSIBLE_SIZE + number * SIZE_STEP).0
    }

    /// An error of the stock runtime's, with the real causes in it.
    pub(crate) fn explain(&self, mut error: ServerError) -> ServerError {
        self.put_back(&mut error);
        error
    }

    pub(crate) fn explain_profile(&self, mut error: ProfileError) -> ProfileError {
        if let ProfileError::Server(cause) = &mut error {
            self.put_back(cause);
        }
        error
    }

    /// Returns the details of a cause that took the place of the error itself.
    fn put_back(&self, error: &mut ServerError) -> Option<String> {
        match error {
            ServerError::Several { errors, .. } => {
                errors.iter_mut().for_each(|it| _ = self.put_back(it))
            }
            ServerError::Unwritten { root, chain, .. } => chain.extend(self.put_back(root)),
            ServerError::Io(
                IoError::BufferTooBig { size, .. } | IoError::OutOfMemory { size, .. },
            ) => {
                let Cause { error: real, details } =
                    self.cause(size.checked_sub(IMPOSSIBLE_SIZE)? / SIZE_STEP);
                *error = real;
                return details;
            }
            _ => {}
        }
        None
    }

    fn cause(&self, number: u64) -> Cause {
        let kept = number.checked_sub(self.forgotten).and_then(|at| self.causes.get(at as usize));
        kept.cloned().unwrap_or_else(|| {
            let reason = format!("restow refused this, over {KEPT_CAUSES} refusals ago");
            ServerError::Generic { reason, backtrace: BackTrace::capture() }.into()
        })
    }
}
