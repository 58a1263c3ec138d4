//! Searches for the cheapest steps that free some bytes of the device.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use crate::ahead::Fetch;
use crate::allocation::{Hold, Key, Standing, Status};
use crate::cost::Step;
use crate::forecast::{Candidate, Forecast};

/// A victim must be due this many times later than its [`Rival`].
/// Otherwise the two would soon have to change places again.
const FURTHER: u64 = 2;

/// What room is made for ahead of need: a fetch, or allocations that have not been made yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rival {
    pub(crate) key: Option<Key>,
    pub(crate) is_unpacking: bool,
    /// The number of uses until it is due.
    pub(crate) distance: u64,
}

impl From<Fetch> for Rival {
    fn from(Fetch { key, standing, distance, .. }: Fetch) -> Self {
        Self { key: Some(key), is_unpacking: standing == Standing::Unpacked, distance }
    }
}

/// The steps that free device memory. Take them in the order of the fields, since an allocation may be in
/// several. The first two are empty unless [packing is allowed](crate::Residency::allow_packing).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Victims {
    /// The [unpacked](Standing::Unpacked) allocations whose packed copies should be freed.
    pub to_keep_plain: Vec<Key>,
    /// The allocations that should stay on the device only [packed](Standing::Packed), coldest first.
    /// An unpacked one just loses its plain copy.
    pub to_pack: Vec<Key>,
    /// The allocations that should go to the host, coldest first. A packed one crosses packed.
    pub keys: Vec<Key>,
    /// The device memory that all this frees. It is less than was needed if no more may leave.
    pub bytes: u64,
}

/// Past the bytes that are needed, a decision stops at this many victims. Among a million small allocations
/// the margin holds thousands, and one request should not pay for restoring all of it.
const MOST_VICTIMS: usize = 512;

/// A search ranks afresh up to this many allocations that it finds written. After that it takes them as they
/// come, since a million may have been written unreported.
const MOST_CORRECTIONS: usize = 512;

/// The cheapest steps that free at least the start of `bytes`, and if they are few enough its end. If they make
/// room for a `rival`, none of them takes an allocation that would be missed about as soon.
pub(crate) fn choose(
    forecast: &mut Forecast,
    bytes: RangeInclusive<u64>,
    rival: Option<Rival>,
    mut status: impl FnMut(Key) -> Status,
) -> Victims {
    let mut victims = Victims::default();
    // The true standings of the allocations that were met. A victim that stays on the device is put back
    // as it would then be, since its next step may be the next cheapest.
    let (mut met, mut corrections) = (BTreeMap::new(), 0);
    while victims.bytes < *bytes.end()
        && (victims.bytes < *bytes.start() || met.len() < MOST_VICTIMS)
        && let Some(coldest) = forecast.take_coldest()
    {
        let Candidate { key, step, .. } = coldest;
        let Status { standing, hold } = status(key);
        if standing != coldest.standing && !met.contains_key(&key) {
            corrections += 1;
            let keeps_its_step = (coldest.standing, standing) == (Standing::Clean, Standing::Dirty);
            if corrections <= MOST_CORRECTIONS || !keeps_its_step {
                forecast.set_standing(key, standing);
                continue;
            }
        }
        met.extend((hold != Hold::UntilReleased).then_some((key, standing)));
        // Unpacking costs so much less than a fetch that it may be due sooner.
        let is_too_near = rival
            .filter(|it| step == Step::SendAway || it.is_unpacking)
            .is_some_and(|it| coldest.distance <= FURTHER * it.distance);
        match (hold, step) {
            // The next search need not meet it again.
            (Hold::Lasting, _) => forecast.expect_now(key),
            (_, Step::SendAway) if is_too_near => break,
            (Hold::Brief | Hold::UntilReleased, _) => {}
            (Hold::None, _) if is_too_near || rival.is_some_and(|it| it.key == Some(key)) => {}
            (Hold::None, _) => {
                let (list, stays_as) = match step {
                    Step::KeepPlain => (&mut victims.to_keep_plain, Some(Standing::Dirty)),
                    Step::Pack => (&mut victims.to_pack, Some(Standing::Packed)),
                    Step::SendAway => (&mut victims.keys, None),
                };
                list.push(key);
                stays_as.into_iter().for_each(|standing| forecast.put_back(key, standing));
                victims.bytes = victims.bytes.saturating_add(coldest.bytes);
            }
        }
    }
    met.into_iter().for_each(|(key, standing)| forecast.put_back(key, standing));
    victims
}
