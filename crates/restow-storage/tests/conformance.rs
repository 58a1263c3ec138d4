//! The conformance suite passes this crate's back ends, and catches broken ones.

use std::sync::Arc;
use std::time::Duration;

use restow_storage::conformance::{Failure, Suite};
use restow_storage::faults::Faults;
use restow_storage::host::HostStorage;
use restow_storage::packing::{PackJob, PackSubmission};
use restow_storage::reorder::{
    Commands, Options, Order, ReorderQueue, ReorderStorage, ReorderTimeline, Violation,
};
use restow_storage::sim::SimStorage;
use restow_storage::{
    CopyList, CopyQueue, CopyRecorder, Limits, Page, PageId, PageRequest, QueueLock, Storage,
    StorageError, StorageRange, Wait,
};

fn narrow(limits: &mut Limits) {
    limits.copy_alignment = 4;
    limits.copies_within_page = false;
    limits.maps_device_memory = false;
    limits.max_driver_allocations = 8;
    limits.max_page_size = 256 << 10;
    limits.capacity = Some(32 << 20);
}

#[test]
fn host_memory_conforms() {
    let mut limits = HostStorage::default_limits();
    narrow(&mut limits);
    for mut storage in [HostStorage::new(), HostStorage::with_limits(limits)] {
        let (mut queue, mut other) = (storage.queue(), storage.queue());
        Suite::new().run(&mut storage, &mut queue, &mut other).unwrap();
        assert_eq!(storage.probe().usage().held_bytes, 0);
    }
}

#[test]
fn the_back_end_without_bytes_conforms_only_as_such() {
    let mut limits = SimStorage::default_limits();
    narrow(&mut limits);
    for mut storage in [SimStorage::new(), SimStorage::with_limits(limits)] {
        let (mut queue, mut other) = (storage.queue(), storage.queue());
        Suite::new().without_bytes().run(&mut storage, &mut queue, &mut other).unwrap();
        assert_eq!(storage.probe().usage().held_allocations, 0);
        assert!(Suite::new().run(&mut storage, &mut queue, &mut other).is_err());
    }
}

#[test]
fn the_reordering_device_conforms_in_every_mode() {
    let seeded = Options::new().order(Order::Seeded(7)).steps_per_poll(1);
    for options in [Options::new(), seeded.non_coherent(), Options::new().limits(narrow).one_heap()]
    {
        let mut storage = ReorderStorage::with_options(options);
        let (device, mut queue, mut other) = (storage.device(), storage.queue(), storage.queue());
        Suite::new().run(&mut storage, &mut queue, &mut other).unwrap();
        // The suite's one misuse is its deliberate wait past the last value.
        assert!(matches!(device.take_violations()[..], [Violation::NeverSubmitted { .. }]));
        assert_eq!(device.probe().usage().held_bytes, 0);
    }
}

/// The suite's verdict on the reordering device behind the fault wrapper.
fn with_faults(faults: &Faults) -> Result<(), Failure> {
    let inner = ReorderStorage::new();
    let [mut queue, mut other] = [(); 2].map(|()| faults.queue(inner.queue()));
    Suite::new().run(&mut faults.storage(inner), &mut queue, &mut other)
}

#[test]
fn the_fault_wrapper_conforms_until_it_corrupts_a_byte() {
    with_faults(&Faults::new()).unwrap();
    let faults = Faults::new();
    faults.corrupt_copy(0);
    assert!(with_faults(&faults).unwrap_err().why.starts_with("byte 0 of page"));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    IgnoresRoom,
    RoundsSizesUp,
    NeverReleases,
    MapsFromThePageStart,
    GrowsByTheFirstPiece,
    IgnoresWaits,
    ReversesWaves,
    RunsGoodWavesOfABadList,
    DropsTheLastByte,
    ReturnsAStaleValue,
    PacksPastItsRoom,
    UnpacksAlignedOnly,
    PacksWithoutWaiting,
}

/// The reordering device with one flaw. Its queue goes through a recorder.
struct Flawed<T>(T, Flaw);

impl Storage for Flawed<ReorderStorage> {
    type Buffer = PageId;
    type Timeline = ReorderTimeline;
    type Mapping = <ReorderStorage as Storage>::Mapping;
    type MappingMut = <ReorderStorage as Storage>::MappingMut;

    fn limits(&self) -> &Limits {
        self.0.limits()
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        let mut request = *request;
        match self.1 {
            Flaw::IgnoresRoom => request.room = u64::MAX,
            Flaw::RoundsSizesUp => request.size = request.size.wrapping_add(255) & !255,
            _ => {}
        }
        self.0.allocate(&request)
    }

    fn release(&mut self, page: PageId) {
        if self.1 != Flaw::NeverReleases {
            self.0.release(page);
        }
    }

    fn buffer(&self, page: PageId) -> Option<PageId> {
        self.0.buffer(page)
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, mut range: StorageRange) -> Result<Self::Mapping, StorageError> {
        if self.1 == Flaw::MapsFromThePageStart && self.0.map(range).is_ok() {
            range.offset = 0;
        }
        self.0.map(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<Self::MappingMut, StorageError> {
        self.0.map_mut(range)
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        self.0.create_arena()
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.0.grow(arena, if self.1 == Flaw::GrowsByTheFirstPiece { &pieces[..1] } else { pieces })
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        self.0.shrink(arena, size)
    }
}

impl CopyQueue<Flawed<ReorderStorage>> for Flawed<ReorderQueue> {
    fn timeline(&self) -> &ReorderTimeline {
        self.0.timeline()
    }

    fn submit(
        &mut self,
        storage: &Flawed<ReorderStorage>,
        list: &CopyList,
        waits: &[Wait<ReorderTimeline>],
    ) -> Result<u64, StorageError> {
        let mut waves: Vec<_> = list.waves().map(<[_]>::to_vec).collect();
        if self.1 == Flaw::ReversesWaves {
            waves.reverse();
        }
        let mut commands = Commands::new();
        let signal =
            Wait { timeline: self.timeline().clone(), value: self.timeline().submitted() + 1 };
        for mut wave in waves {
            if self.1 == Flaw::DropsTheLastByte && wave[0].source.size % 2 == 1 {
                wave[0].source.size = (wave[0].source.size - 1).max(1);
                wave[0].target.size = wave[0].source.size;
            }
            if let Err(error) = commands.record(&storage.0, &wave.into_iter().collect(), &signal) {
                if self.1 == Flaw::RunsGoodWavesOfABadList {
                    self.0.execute(commands, waits, &signal)?;
                }
                return Err(error);
            }
        }
        self.0.execute(
            commands,
            if self.1 == Flaw::IgnoresWaits { &[] } else { waits },
            &signal,
        )?;
        Ok(signal.value - u64::from(self.1 == Flaw::ReturnsAStaleValue))
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        self.0.start_packing()
    }

    fn submit_packing(
        &mut self,
        storage: &Flawed<ReorderStorage>,
        jobs: &[PackJob],
        waits: &[Wait<ReorderTimeline>],
    ) -> Result<PackSubmission, StorageError> {
        let mut jobs = jobs.to_vec();
        for job in &mut jobs {
            match (job, self.1) {
                (PackJob::Pack { packed, .. }, Flaw::PacksPastItsRoom) if packed.size > 4096 => {
                    packed.size += 4;
                }
                (PackJob::Unpack { plain, .. }, Flaw::UnpacksAlignedOnly) => plain.offset &= !3,
                _ => {}
            }
        }
        let waits = if self.1 == Flaw::PacksWithoutWaiting { &[] } else { waits };
        self.0.submit_packing(&storage.0, &jobs, waits)
    }
}

#[test]
fn each_flaw_fails_the_check_that_is_meant_for_it() {
    for (flaw, check) in [
        (Flaw::None, None),
        (Flaw::IgnoresRoom, Some("no_more_than_the_room_is_taken")),
        (Flaw::RoundsSizesUp, Some("bad_sizes_are_refused")),
        (Flaw::NeverReleases, Some("ids_are_never_reused")),
        (Flaw::MapsFromThePageStart, Some("writes_reach_the_device")),
        (Flaw::GrowsByTheFirstPiece, Some("an_arena_keeps_its_bytes_as_it_grows_and_shrinks")),
        (Flaw::IgnoresWaits, Some("a_queue_waits_for_another")),
        (Flaw::ReversesWaves, Some("each_wave_sees_the_one_before")),
        (Flaw::RunsGoodWavesOfABadList, Some("a_bad_list_is_refused_whole")),
        (Flaw::DropsTheLastByte, Some("copies_move_their_bytes_and_no_others")),
        (Flaw::ReturnsAStaleValue, Some("ids_are_never_reused")),
        (Flaw::PacksPastItsRoom, Some("packing_stays_within_too_little_room")),
        (Flaw::UnpacksAlignedOnly, Some("kernels_agree_with_the_host")),
        (Flaw::PacksWithoutWaiting, Some("packing_waits_for_another_queue_and_keeps_its_sizes")),
    ] {
        let storage = ReorderStorage::new();
        let [mut queue, mut other] = [(); 2].map(|()| Flawed(storage.queue(), flaw));
        let failure = Suite::new().run(&mut Flawed(storage, flaw), &mut queue, &mut other).err();
        assert_eq!(failure.as_ref().map(|failure| failure.check), check, "{flaw:?}: {failure:?}");
    }
}
