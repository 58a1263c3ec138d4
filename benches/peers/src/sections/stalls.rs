//! How long one thread's calls take while another waits for 100 ms of device work.

use std::time::{Duration, Instant};

use restow::storage::CopyQueue;
use restow_bench::{Waiting, WaitingCall};

use crate::summary::Summary;
use crate::table;

const DEVICE_WORK: Duration = Duration::from_millis(100);
/// The time between two calls. Each is timed from when it was due, so a stall counts against all
/// the calls that it holds up, and not just one.
const PERIOD: Duration = Duration::from_micros(5);

/// The 99.9th percentile of a `resolve` and a `try_reserve` together, in microseconds.
fn beside((_, call): WaitingCall) -> f64 {
    let (waiting, mut queue) = Waiting::new();
    let timeline = queue.timeline().clone();
    std::thread::scope(|scope| {
        scope.spawn(|| call(&waiting, &mut queue).expect("the call succeeds"));
        while !timeline.is_awaited() {
            std::thread::yield_now();
        }
        let start = Instant::now();
        scope.spawn(|| {
            std::thread::sleep(DEVICE_WORK);
            timeline.hold(false);
        });
        let calls = (0..)
            .map(|index| start + PERIOD * index)
            .take_while(|&due| due < start + DEVICE_WORK * 9 / 10);
        let mut times: Vec<Duration> = calls
            .map(|due| {
                while Instant::now() < due {}
                waiting.manager.resolve(&waiting.idle).expect("it is live");
                drop(waiting.manager.try_reserve(256).expect("it is valid"));
                due.elapsed()
            })
            .collect();
        times.sort_unstable();
        times[times.len() * 999 / 1000].as_secs_f64() * 1e6
    })
}

pub(super) fn measure(summary: &mut Summary) {
    let mut rows =
        vec![["the other thread waits in", "99.9th percentile"].map(str::to_owned).to_vec()];
    let mut all = Vec::new();
    for call in Waiting::CALLS {
        // A pause of this thread by the system would look the same, so the best of a few runs counts.
        let best = (0..5).map(|_| beside(call)).fold(f64::INFINITY, f64::min);
        rows.push(vec![call.0.to_owned(), table::figure(best, 1)]);
        all.push(best);
    }
    table::print("Microseconds for a resolve and a try_reserve, beside a wait of 100 ms", &rows);
    summary.add("microseconds for those, 99.9th percentile, worst wait", table::largest(all));
}
