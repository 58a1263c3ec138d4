//! Calls whose cost must not follow the number of live allocations.

use std::time::Instant;

use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Config, Handle, Lifetime, Manager, Memory, PassLimits, Request};

use crate::summary::Summary;
use crate::table::{self, median};

const COUNTS: [u64; 2] = [4_000, 100_000];
const CALLS: usize = 41;

/// What is timed, and the request that the live allocations were made with.
type Call = (&'static str, fn(u64) -> Request<'static>, fn(&Manager<SimStorage>, &mut SimQueue));

fn dedicated(size: u64) -> Request<'static> {
    Request::new(size).lifetime(Lifetime::Dedicated)
}

fn uniform(_: u64) -> Request<'static> {
    Request::new(64).memory(Memory::Uniform)
}

const CALLS_TIMED: [Call; 4] = [
    ("a pass of 16 moves", Request::new, |manager, queue| {
        manager.cleanup_pass(PassLimits::NONE.moves(16), queue).expect("a pass runs");
    }),
    (
        "a refusal",
        |size| Request::new(size).label("held"),
        |manager, queue| {
            manager.set_budget(Some(manager.limits().max_page_size / 2)).expect("nothing fails");
            manager
                .reserve_moving(manager.limits().max_page_size, queue)
                .expect_err("it cannot fit");
        },
    ),
    ("a dedicated request", dedicated, |manager, _| drop(manager.reserve(dedicated(4096)))),
    ("a uniform request", uniform, |manager, _| drop(manager.reserve(uniform(64)))),
];

/// The median microseconds of a call, with `count` allocations live among as many holes.
fn time((_, request, call): Call, count: u64) -> f64 {
    let storage = SimStorage::new();
    let mut queue = storage.queue();
    let manager = Manager::new(storage, Config::new()).expect("the default works");
    let reserve =
        |index| manager.reserve(request(4096 + index * 7919 % 8192)).expect("there is no budget");
    let all: Vec<Handle> = (0..2 * count).map(reserve).collect();
    let _live: Vec<Handle> = all.into_iter().step_by(2).collect();
    manager.poll().expect("nothing fails");
    median((0..CALLS).map(|_| {
        let start = Instant::now();
        call(&manager, &mut queue);
        start.elapsed().as_secs_f64() * 1e6
    }))
}

pub(super) fn measure(summary: &mut Summary) {
    let [few, many] = COUNTS;
    let mut rows = vec![vec!["call".to_owned(), format!("{few} live"), format!("{many} live")]];
    for call in CALLS_TIMED {
        let times = COUNTS.map(|count| time(call, count));
        rows.push(vec![call.0.to_owned(), table::figure(times[0], 2), table::figure(times[1], 2)]);
        summary.add(format!("{}: time with {many} live over {few}", call.0), times[1] / times[0]);
    }
    table::print("Microseconds a call, as more is live", &rows);
}
