//! Failure marks: their ranges, their causes, and what clears them.

use std::error::Error as _;
use std::sync::Arc;
use std::{fmt, io};

use restow::{Access, Config, Error, Handle};
use restow_tests::Rng;

use crate::rig::{KIB, Rig};

fn cause(number: u64) -> Arc<io::Error> {
    Arc::new(io::Error::other(number.to_string()))
}

fn read(rig: &Rig, handle: &Handle, start: u64, end: u64) -> Result<(), Error> {
    rig.manager.read(handle, start, &mut vec![0; (end - start) as usize], &mut rig.queue.clone())
}

#[test]
fn a_read_of_marked_bytes_gets_the_very_error_that_marked_them() {
    let rig = Rig::new(Config::new());
    let handle = rig.filled(KIB);
    rig.manager.mark_failed_with(&handle, 256..512, Arc::new(fmt::Error)).unwrap();

    let error = read(&rig, &handle, 511, 600).unwrap_err();
    assert!(error.source().unwrap().is::<fmt::Error>());
    assert!(matches!(&error, Error::FailedWith(it) if it.range() == (256..512)));
    assert_eq!(rig.manager.map(&handle).unwrap_err(), error);
    assert_eq!(rig.manager.resolve_for(&handle, Access::Read), Err(error));
    assert_eq!((read(&rig, &handle, 0, 256), read(&rig, &handle, 512, KIB)), (Ok(()), Ok(())));

    let past_the_end = rig.manager.mark_failed_with(&handle, ..=KIB, cause(0));
    assert!(matches!(past_the_end, Err(Error::OutOfRange { .. })));
    rig.run(&rig.lane(), &handle, Access::Overwrite);
    assert_eq!(rig.manager.failures(&handle), Ok(vec![]));
    rig.assert_intact(&handle);
}

#[test]
fn each_byte_has_the_last_mark_that_nothing_has_cleared() {
    const SIZE: u64 = 64;
    let (rig, mut rng) = (Rig::new(Config::new()), Rng::new(1));
    let (handle, mut model) = (rig.filled(SIZE), [None; SIZE as usize]);
    for number in 0..2000 {
        let start = rng.below(SIZE + 1);
        let end = start + rng.below(SIZE + 1 - start);
        let bytes = &mut model[start as usize..end as usize];
        match rng.below(4) {
            0 => {
                rig.manager.mark_failed_with(&handle, start..end, cause(number)).unwrap();
                bytes.fill(Some(number));
            }
            1 => {
                rig.manager.clear_failure(&handle, start..end).unwrap();
                bytes.fill(None);
            }
            2 => {
                let zeros = vec![0; bytes.len()];
                rig.manager.write(&handle, start, &zeros, &mut rig.queue.clone()).unwrap();
                bytes.fill(None);
            }
            _ => assert_eq!(
                read(&rig, &handle, start, end).err().map(|it| it.source().unwrap().to_string()),
                bytes.iter().flatten().next().map(u64::to_string)
            ),
        }
        let mut marked = [None; SIZE as usize];
        for failure in rig.manager.failures(&handle).unwrap() {
            let number = failure.cause().to_string().parse().ok();
            failure.range().for_each(|at| marked[at as usize] = number);
        }
        assert_eq!(marked, model);
    }
}
