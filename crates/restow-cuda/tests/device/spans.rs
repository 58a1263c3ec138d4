//! Spans and views: one piece at several addresses.

use restow::storage::paging::{FINGERPRINT_CHUNK, FrameSide, Paging};
use restow::storage::{Memory, Storage, StorageError, StorageRange};
use restow_cuda::CudaPaging;

use crate::rig::{devices, one_copy, page, part, run};

#[test]
fn a_view_shows_its_pieces_and_loses_those_that_are_removed() {
    for device in devices() {
        let mut queue = device.copy_queue().unwrap();
        for mut storage in [device.storage(), device.storage_on_host()] {
            let Some(unit) = storage.limits().span.map(|span| span.block_size) else {
                assert!(matches!(storage.create_span(), Err(StorageError::Unsupported(_))));
                continue;
            };
            let span = storage.create_span().unwrap().id;
            let low = StorageRange::new(span, unit, 2 * unit);
            let high = StorageRange::new(span, 5 * unit, unit);
            [low, high].into_iter().for_each(|piece| storage.add_piece(piece).unwrap());
            let view =
                StorageRange::new(storage.create_view(&[high, low]).unwrap().id, 0, 3 * unit);

            let host = page(&mut storage, 3 * unit, Memory::Readback);
            let bytes = restow_tests::pattern(1, 3 * unit);
            storage.map_mut(host).unwrap().copy_from_slice(&bytes);
            run(&storage, &mut queue, &one_copy(host, view)).unwrap();
            storage.remove_piece(high).unwrap();
            for source in [low, part(view, unit, 2 * unit)] {
                let target = part(host, 0, 2 * unit);
                storage.map_mut(target).unwrap().fill(0);
                run(&storage, &mut queue, &one_copy(source, target)).unwrap();
                assert!(*storage.map(target).unwrap() == bytes[unit as usize..]);
            }

            for refused in [
                run(&storage, &mut queue, &one_copy(view, host)),
                storage.add_piece(part(low, unit, unit)),
                storage.add_piece(part(high, 1, unit)),
                storage.add_piece(part(view, 0, unit)),
                storage.remove_piece(part(low, 0, unit)),
                storage.create_view(&[high]).map(drop),
                storage.create_view(&[]).map(drop),
            ] {
                assert!(matches!(refused, Err(StorageError::Invalid(_))), "{refused:?}");
            }
        }
    }
}

#[test]
fn a_pager_gets_no_frame_on_the_host_that_the_machine_cannot_spare() {
    const SPARE: u64 = 4 << 20;
    for device in devices().filter(|it| it.storage_on_host().limits().span.is_some()) {
        let (map, key) = (device.storage().span_map().unwrap(), [1; FINGERPRINT_CHUNK as usize]);
        let paging = CudaPaging::new(&map, &key).unwrap().with_spare_host_bytes(|| SPARE);
        let create = |size| paging.create_frame(size, FrameSide::Host).map(drop);
        assert_eq!([create(SPARE), create(2 * SPARE)], [Ok(()), Err(StorageError::OutOfMemory)]);
    }
}
