//! Resolving live handles, as a runtime does for each buffer of each launch.

use std::hint::black_box;

use restow::storage::host::HostTimeline;
use restow::storage::sim::SimStorage;
use restow::{Access, Config, Handle, Manager, Stream};

use crate::{Churn, Op};

/// A manager with live handles of the sizes of churn, in a random order.
#[derive(Debug)]
pub struct Resolver {
    manager: Manager<SimStorage>,
    stream: Stream,
    handles: Vec<Handle>,
}

impl Resolver {
    /// Makes `live` allocations.
    pub fn new(live: usize) -> Self {
        let manager = Manager::new(SimStorage::new(), Config::new()).expect("the default works");
        let reserve = |op| match op {
            Op::Allocate { size, .. } => manager.reserve(size).expect("there is no budget"),
            _ => unreachable!("a fill only allocates"),
        };
        let mut handles: Vec<_> = Churn::new(live, 1).fill().into_iter().map(reserve).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut handles);
        let stream = manager.stream(HostTimeline::new()).expect("the timeline is new");
        Self { manager, stream, handles }
    }

    /// Resolves each handle once, with no stream.
    pub fn resolve_all(&self) {
        for handle in &self.handles {
            black_box(self.manager.resolve(handle).expect("it is live"));
        }
    }

    /// Begins a batch, resolves each handle in it, every third for writing, and submits it.
    pub fn batch_all(&self) {
        let mut batch = self.manager.begin(&self.stream).expect("no other batch is open");
        let accesses = [Access::Read, Access::Read, Access::Write].into_iter().cycle();
        for (handle, access) in self.handles.iter().zip(accesses) {
            black_box(self.manager.resolve_in(&mut batch, handle, access).expect("it is live"));
        }
        let submitted = self.manager.submit(batch, |_, signal| {
            signal.timeline.signal(signal.value);
            Ok(())
        });
        submitted.expect("the simulated device takes all work");
    }
}
