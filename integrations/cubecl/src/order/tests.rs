//! The order's decisions, on queues that only note what they are told.

use restow::storage::host::HostTimeline;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Told {
    Signal(u64),
    HoldBack(Lane, u64),
}

#[derive(Clone)]
struct Noting {
    told: Arc<Mutex<Vec<Told>>>,
    signals: HostTimeline,
    lanes: [HostTimeline; 2],
}

impl Queues for Noting {
    fn launches_per_signal(&self) -> u32 {
        2
    }

    fn signal(&mut self, value: u64) -> Result {
        self.told.lock().unwrap().push(Told::Signal(value));
        Ok(())
    }

    fn hold_back(&mut self, lane: Lane, value: u64) -> Result {
        self.told.lock().unwrap().push(Told::HoldBack(lane, value));
        Ok(())
    }

    fn timeline(&self, lane: Option<Lane>) -> &dyn AnyTimeline {
        lane.map_or(&self.signals, |lane| &self.lanes[lane as usize])
    }
}

struct Rig {
    order: Arc<Order>,
    queues: Noting,
}

const LAUNCHES: Source = Source::Stock(Kind::Launch);
const MOVES: Source = Source::Stock(Kind::Move);
const FETCHES: Source = Source::Lane(Lane::ToDevice);

impl Rig {
    fn new() -> Self {
        let [signals, lanes @ ..] = [(); 3].map(|()| HostTimeline::new());
        let queues = Noting { told: Arc::default(), signals, lanes };
        Self { order: Arc::new(Order::new(Some(Box::new(queues.clone())))), queues }
    }

    fn point(&self, source: Source, value: u64) -> Wait<Clock> {
        Wait { timeline: Clock::new(&self.order, source, |_| Ok(())), value }
    }

    /// What a copy to the host is made to wait for.
    fn cross(&self, waits: &[Wait<Clock>]) -> After {
        let mut seen = None;
        self.order.cross(Lane::ToHost, waits, |after| Ok(seen.insert(after).signal)).unwrap();
        seen.unwrap()
    }

    fn launch(&self, values: impl IntoIterator<Item = u64>) {
        values.into_iter().for_each(|value| self.order.before_launch(&[], value).unwrap());
    }

    fn told(&self) -> Vec<Told> {
        std::mem::take(&mut self.queues.told.lock().unwrap())
    }
}

#[test]
fn a_crossing_waits_for_the_first_signal_after_the_work_that_it_names() {
    let rig = Rig::new();
    assert_eq!(rig.cross(&[]).signal, 1);
    rig.launch(1..=5);
    assert_eq!(rig.told(), [1, 2, 3].map(Told::Signal));

    let signals = [1, 2, 3, 4, 5].map(|launch| rig.cross(&[rig.point(LAUNCHES, launch)]).signal);
    assert_eq!(signals, [2, 2, 3, 3, 4]);
    assert_eq!(rig.cross(&[rig.point(FETCHES, 7)]), After { signal: 1, lanes: [0, 7] });
    assert_eq!(rig.order.reached(LAUNCHES), Ok(0));
    rig.queues.signals.signal(3);
    assert_eq!(rig.order.reached(LAUNCHES), Ok(4));
    assert_eq!(rig.cross(&[]).signal, 0);
}

#[test]
fn work_that_was_counted_early_or_never_stamped_holds_back_every_later_crossing() {
    let rig = Rig::new();
    rig.order.count(Kind::Move);
    assert_eq!((rig.order.reached(MOVES), rig.told()), (Ok(1), vec![]));
    assert_eq!(rig.cross(&[]).signal, 1);
    rig.order.count(Kind::Move);
    assert_eq!((rig.order.reached(MOVES), rig.cross(&[]).signal), (Ok(1), 1));
    rig.order.count(Kind::Untracked);
    assert_eq!(rig.cross(&[]).signal, 2);

    rig.launch(1..=u64::from(QUIET_LAUNCHES));
    assert_eq!(rig.order.reached(LAUNCHES), Ok(QUIET_LAUNCHES.into()));
    rig.told();
    let signal = rig.cross(&[]).signal;
    assert_eq!(rig.told(), [Told::Signal(signal)]);

    rig.order.expect_unseen_work();
    assert_eq!([(); 2].map(|()| rig.cross(&[]).signal), [signal + 1, signal + 2]);
}

#[test]
fn the_stock_queue_waits_once_for_a_copy_that_is_still_running() {
    let rig = Rig::new();
    rig.cross(&[]);
    rig.queues.lanes[Lane::ToDevice as usize].signal(1);
    rig.told();
    for (launch, fetch) in [(1, 1), (2, 3), (3, 2)] {
        rig.order.before_launch(&[rig.point(FETCHES, fetch)], launch).unwrap();
    }
    assert_eq!(rig.told(), [Told::Signal(2), Told::HoldBack(Lane::ToDevice, 3)]);
}

#[test]
fn a_move_whose_results_the_host_reads_is_never_counted_early() {
    let rig = Rig::new();
    let value = rig.order.count_move_for_host();
    rig.launch(1..=2 * u64::from(QUIET_LAUNCHES));
    assert_eq!((value, rig.order.reached(MOVES)), (1, Ok(0)));
    rig.queues.signals.signal(1);
    rig.launch([1 << 20]);
    assert_eq!((rig.order.is_tracking(), rig.order.reached(MOVES)), (false, Ok(1)));
}
