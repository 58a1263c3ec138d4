//! The command's back end and verifier on a CUDA driver, real or stand-in.
//!
//! `cargo xtask test cuda` and `cargo xtask test-cuda` turn on the feature that builds these.

use clap::ValueEnum;
use restow::storage::Storage;
use restow::storage::packing::Contents;
use restow::{Config, Layout, Manager};
use restow_cuda::CudaStorage;
use restow_trace::{HostVerifier, Replay, ReplayError, Subject, Trace, Verifier, VerifyError};

use super::{find, open};
use crate::args::ContentsChoice;
use crate::backend::Device;
use crate::backend::adapter::Adapted;
use crate::backend::pager::Caps;
use crate::failure::Failure;

type Cuda = Adapted<CudaStorage>;

/// Many tiles, and an end within a word.
const SIZE: u64 = 300_003;

/// Fills on the host, flips a bit if asked to, and checks with the kernel.
struct FromHost {
    kernel: Box<dyn Verifier<Cuda>>,
    flip: Option<u64>,
}

impl Verifier<Cuda> for FromHost {
    fn fill(&mut self, subject: Subject<'_, Cuda>) -> Result<(), VerifyError> {
        HostVerifier::new().fill(subject)
    }

    fn check(&mut self, subject: Subject<'_, Cuda>) -> Result<(), VerifyError> {
        if let Some(offset) = self.flip {
            let mut byte = [0];
            subject.pattern.fill(offset, &mut byte);
            subject.manager.write(subject.handle, offset, &[byte[0] ^ 0x10], subject.queue)?;
        }
        self.kernel.check(subject)
    }

    fn finish(&mut self) -> Result<u64, VerifyError> {
        self.kernel.finish()
    }
}

fn device() -> Device<CudaStorage> {
    find(None).and_then(|gpu| open(&gpu, true)).unwrap()
}

#[test]
fn the_kernel_agrees_with_the_host_and_sees_any_wrong_byte() {
    let trace = Trace::read(format!("a 7 {SIZE}\n").as_bytes()).unwrap();
    let replay = |flip, contents| {
        let Device { storage, mut queue, verifier, .. } = device();
        let mut verifier = FromHost { kernel: verifier.unwrap(), flip };
        let manager = Manager::new(storage, Config::new()).unwrap();
        Replay::new(&trace).contents(contents).verifier(&mut verifier).run(&manager, queue.as_mut())
    };
    for &contents in ContentsChoice::value_variants() {
        assert_eq!(replay(None, contents.into()).unwrap().verified_bytes, SIZE);
    }
    for flip in [0, 16_383, 16_384, 200_001, SIZE - 1] {
        let error = replay(Some(flip), Contents::Random).unwrap_err();
        let is_found =
            matches!(error, ReplayError::WrongByte { id: 7, offset, .. } if offset == flip);
        assert!(is_found, "{error}");
    }
}

#[test]
fn a_verified_replay_checks_every_byte_across_moves() {
    let sizes = || (0..700u64).map(|id| (id, 1 + id * 7919 % 200_000));
    let made = sizes().map(|(id, size)| format!("a {id} {size}\n"));
    let freed = sizes().step_by(2).map(|(id, _)| format!("f {id}\n"));
    let text: String = made.chain(freed).chain(["c\n".into()]).collect();
    let trace = Trace::read(text.as_bytes()).unwrap();
    for layout in [Layout::Compact, Layout::best(device().storage.limits())] {
        let Device { storage, mut queue, verifier, .. } = device();
        let (manager, mut verifier) =
            (Manager::new(storage, Config::new().layout(layout)).unwrap(), verifier.unwrap());
        let replay = Replay::new(&trace).verifier(verifier.as_mut()).run(&manager, queue.as_mut());
        assert_eq!(replay.unwrap().verified_bytes, sizes().map(|(_, size)| size).sum::<u64>());
        assert!(manager.report().moves > 100, "{layout}");
    }
}

#[test]
fn a_device_is_found_by_its_number_or_its_name() {
    let first = find(None).unwrap();
    for wanted in ["0", &first.name().to_uppercase()] {
        assert_eq!(find(Some(wanted)).unwrap().raw(), first.raw());
    }
    let missing = find(Some("abacus"));
    assert!(matches!(missing, Err(Failure::Input(why)) if why.contains(first.name())));
}

#[test]
fn a_paged_replay_keeps_every_byte() {
    let made = (0..8).map(|id| format!("a {id} {}\n", (3 << 20) + id * SIZE));
    let used = (0..16).map(|turn| format!("o {} > {}\n", turn % 8, turn * 3 % 8));
    let text: String = made.chain(used).chain(["f 0\nc\n".into()]).collect();
    let trace = Trace::read(text.as_bytes()).unwrap();
    for (contents, packs) in [(Contents::Random, false), (Contents::Bf16, true)] {
        let Device { storage, mut queue, verifier, open_pager, .. } = device();
        let caps = Caps { device: 20 << 20, host: u64::MAX, packs };
        let (pager, mut verifier) =
            (open_pager.unwrap()(caps, storage.settle.clone()), verifier.unwrap());
        let manager = Manager::new(storage, Config::new().layout(Layout::Stable)).unwrap();
        let replay = Replay::new(&trace).contents(contents).pager(pager.unwrap());
        let outcome = replay.verifier(verifier.as_mut()).run(&manager, queue.as_mut()).unwrap();
        assert!(outcome.figures.peak_reserved_bytes <= 20 << 20, "{outcome:?}");
        assert!(outcome.figures.fetched_bytes > 20 << 20, "{outcome:?}");
        assert!(outcome.verified_bytes > 4 * outcome.figures.allocated_bytes, "{outcome:?}");
    }
}
