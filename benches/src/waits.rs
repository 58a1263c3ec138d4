//! Every kind of call that waits for the device, each set up so that it has to.

use restow::storage::CopyQueue;
use restow::{Config, Handle, Manager, NewPages, Request};

use crate::{SlowQueue, SlowStorage};

const MIB: u64 = 1 << 20;

/// A manager with holes, and a queue whose work does not end until its timeline is let go.
#[derive(Debug)]
pub struct Waiting {
    /// The manager, for other threads to call.
    pub manager: Manager<SlowStorage>,
    /// An allocation that no call moves or writes, and so resolves at once.
    pub idle: Handle,
    kept: Vec<Handle>,
}

/// A call's name, and the call.
pub type WaitingCall = (&'static str, fn(&Waiting, &mut SlowQueue) -> restow::Result<()>);

impl Waiting {
    /// The calls.
    pub const CALLS: [WaitingCall; 6] = [
        ("cleanup", |it, queue| it.manager.cleanup(queue).map(drop)),
        ("begin_capture", |it, queue| it.manager.begin_capture(NewPages::Allow, queue).map(drop)),
        ("reserve_moving", |it, queue| it.manager.reserve_moving(MIB / 2, queue).map(drop)),
        ("reserve that waits for a free", |it, queue| {
            let freed = it.manager.reserve(MIB / 4)?;
            it.manager.write(&freed, 0, &[1], queue)?;
            drop(freed);
            it.manager.reserve(Request::new(30 * MIB).wait(true)).err();
            Ok(())
        }),
        ("read", |it, queue| it.manager.read(&it.kept[0], 0, &mut [0; 64], queue)),
        ("write with staging full", |it, queue| {
            it.kept.iter().try_for_each(|handle| it.manager.write(handle, 0, &[1; 64 << 10], queue))
        }),
    ];

    /// The manager, and its queue with the timeline held.
    pub fn new() -> (Self, SlowQueue) {
        let storage = SlowStorage::default();
        let queue = storage.queue();
        let manager =
            Manager::new(storage, Config::new().staging_cap(MIB / 2)).expect("it is valid");
        let reserve =
            |request: Request<'_>| manager.reserve(request).expect("there is no budget yet");
        let idle = reserve(Request::new(64).lifetime(restow::Lifetime::Dedicated));
        let all: Vec<_> = (0..64).map(|_| reserve(Request::new(MIB / 4))).collect();
        let kept = all.into_iter().step_by(2).collect();
        manager.set_budget(Some(manager.report().reserved_bytes)).expect("nothing fails");
        queue.timeline().hold(true);
        (Self { manager, idle, kept }, queue)
    }
}
