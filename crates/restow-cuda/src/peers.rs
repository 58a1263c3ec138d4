//! Access to spans and views from other devices.

use crate::OpenError;
use crate::device::device_id;
use crate::driver::Location;
use crate::spans::SharedSpans;

/// Opens a [storage's](crate::CudaStorage::peer_access) spans and views to other devices, which
/// enabling peer access between contexts does not do.
#[derive(Clone, Debug)]
pub struct PeerAccess(pub(crate) SharedSpans);

impl PeerAccess {
    /// Lets kernels of the device with the number `peer` read and write all that is mapped, now or
    /// later. It starts no context there. Takes time in proportion to the mappings.
    ///
    /// # Errors
    /// If there is no such device, or the driver's, which refuses devices that cannot reach one another.
    pub fn allow(&self, peer: usize) -> Result<(), OpenError> {
        Ok(self.0.write().add_user(Location::device(device_id(peer)?))?)
    }
}
