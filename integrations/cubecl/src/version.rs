//! What CubeCL 0.11 and 0.12 do differently: dry runs, in which the program's launches are thrown away.

use cubecl_runtime::client::Client;
#[cfg(cubecl_0_11)]
pub(crate) use cubecl_runtime::dry_run::LaunchMode;
#[cfg(not(cubecl_0_11))]
pub(crate) use cubecl_runtime::execution::LaunchMode;

/// Until it is dropped, this thread's launches on `client` run even in a dry run.
pub(crate) fn really_running(client: &Client) -> impl Drop + use<> {
    #[cfg(cubecl_0_11)]
    {
        _ = client;
        cubecl_runtime::dry_run::RealRun::new()
    }
    #[cfg(not(cubecl_0_11))]
    {
        use cubecl_runtime::execution::{StreamMode, StreamModeOverride};
        StreamModeOverride::new(StreamMode::Execute, client)
    }
}
