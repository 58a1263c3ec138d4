//! The adaptive layout's outdated pages.

use restow::{Config, Handle, Layout, Location};

use crate::rig::{Backend, MIB, Rig};

const SIZE: u64 = 4 * MIB + 3;

fn bytes() -> Vec<u8> {
    (0..SIZE).map(|at| (at % 251) as u8).collect()
}

fn outdated<B: Backend>(rig: &Rig<B>) -> u64 {
    rig.manager.report().pools[0].outdated_pages
}

fn keep<B: Backend>(rig: &mut Rig<B>) -> (Handle, Location) {
    let kept = rig.manager.reserve(SIZE).unwrap();
    rig.manager.write(&kept, 0, &bytes(), &mut rig.queue).unwrap();
    let location = rig.manager.location(&kept).unwrap();
    (kept, location)
}

fn outdate_and_clean_up<B: Backend>(rig: &mut Rig<B>) {
    let page_size = rig.manager.report().pools[0].page_size.unwrap();
    let large = rig.manager.reserve(page_size + MIB).unwrap();
    assert_eq!(outdated(rig), 1);
    drop(large);
    rig.cleanup();
}

fn assert_moved<B: Backend>(rig: &mut Rig<B>, kept: &Handle, before: Location) {
    assert_eq!(outdated(rig), 0);
    assert_ne!(rig.manager.location(kept).unwrap(), before);
    assert!(rig.bytes(kept).unwrap() == bytes());
}

pub(crate) fn a_cleanup_empties_an_outdated_page<B: Backend>(device: &B::Device) {
    let mut rig = Rig::<B>::new(device, Config::new().layout(Layout::Adaptive));
    let (kept, before) = keep(&mut rig);
    outdate_and_clean_up(&mut rig);
    assert_moved(&mut rig, &kept, before);
}

pub(crate) fn a_read_back_in_place_keeps_its_page_outdated_until_it_is_dropped<B: Backend>(
    device: &B::Device,
) {
    read_back_in_place(Rig::<B>::new(device, Config::new().layout(Layout::Adaptive)));
}

pub(crate) fn read_back_in_place<B: Backend>(mut rig: Rig<B>) {
    let (kept, before) = keep(&mut rig);
    rig.manager.wait(&kept).unwrap();
    let mapped = rig.manager.map(&kept).unwrap();
    outdate_and_clean_up(&mut rig);
    assert_eq!((outdated(&rig), rig.manager.location(&kept).unwrap()), (1, before));
    assert!(*mapped == bytes());

    drop(mapped);
    drop(rig.manager.reserve(SIZE).unwrap());
    rig.cleanup();
    assert_moved(&mut rig, &kept, before);
}
