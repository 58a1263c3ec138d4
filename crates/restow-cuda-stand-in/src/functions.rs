//! The kernels that the program has looked up in its modules.

use crate::handle::Handle;
use crate::kernels::Kernel;

pub(crate) struct Function {
    pub(crate) module: Handle,
    /// `None` for a kernel whose name starts with "idle", which does nothing.
    pub(crate) kernel: Option<Kernel>,
    /// The size of each parameter.
    pub(crate) sizes: Vec<usize>,
}

/// The sizes of the parameters of the kernel `name` in a module's PTX.
pub(crate) fn parameter_sizes(ptx: &str, name: &str) -> Option<Vec<usize>> {
    let (list, _) = ptx.split_once(&format!(".entry {name}("))?.1.split_once(')')?;
    // A parameter is `.param .u64 name`, or `.param .align 8 .b8 name[24]`.
    let size = |parameter: &str| {
        let mut words = parameter.split_whitespace();
        let bits: usize = words.find_map(|it| it.strip_prefix('.')?.get(1..)?.parse().ok())?;
        let count = parameter.split(['[', ']']).nth(1).map_or(Some(1), |it| it.parse().ok())?;
        Some(bits / 8 * count)
    };
    list.split(".param ").skip(1).map(size).collect()
}
