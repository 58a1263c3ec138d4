//! The shaders against the host's own pattern, and against one wrong byte anywhere.

use clap::ValueEnum;
use restow::storage::Storage;
use restow::storage::packing::Contents;
use restow::{Config, Manager};
use restow_trace::{HostVerifier, Replay, ReplayError, Subject, Trace, Verifier, VerifyError};

use super::ShaderVerifier;
use super::vulkan::VulkanEngine;
use crate::args::{ContentsChoice, Copier};
use crate::backend::adapter::Adapted;
use crate::backend::{Device, vulkan};

/// The second allocation spans many workgroups and ends within a word.
const SIZE: u64 = 300_003;
const TOTAL: u64 = 1 + SIZE + 8192;

/// Fills with one verifier and checks with another, flipping a bit of the large allocation between.
struct Tampering<S: Storage> {
    verifiers: [Box<dyn Verifier<S>>; 2],
    filler: usize,
    checker: usize,
    flip: Option<u64>,
}

impl<S: Storage> Verifier<S> for Tampering<S> {
    fn fill(&mut self, subject: Subject<'_, S>) -> Result<(), VerifyError> {
        self.verifiers[self.filler].fill(subject)
    }

    fn check(&mut self, subject: Subject<'_, S>) -> Result<(), VerifyError> {
        if let Some(offset) = self.flip.filter(|_| subject.pattern.size() == SIZE) {
            let mut byte = [0];
            subject.manager.read(subject.handle, offset, &mut byte, subject.queue)?;
            subject.manager.write(subject.handle, offset, &[byte[0] ^ 0x10], subject.queue)?;
        }
        self.verifiers[self.checker].check(subject)
    }

    fn finish(&mut self) -> Result<u64, VerifyError> {
        self.verifiers[self.filler].finish()?;
        self.verifiers[self.checker].finish()
    }
}

fn shader_agrees_with_the_host_and_sees_any_wrong_byte<S: Storage>(open: impl Fn() -> Device<S>) {
    const SHADER: usize = 0;
    const HOST: usize = 1;
    let trace =
        Trace::read(format!("a 1 1\na 7 {SIZE}\na 2 0\na 3 8192\nf 7\n").as_bytes()).unwrap();
    let replay = |filler, checker, flip, contents| {
        let Device { storage, mut queue, verifier, .. } = open();
        let verifiers: [Box<dyn Verifier<Adapted<S>>>; 2] =
            [verifier.unwrap(), Box::new(HostVerifier::new())];
        let mut verifier = Tampering { verifiers, filler, checker, flip };
        let manager = Manager::new(storage, Config::new()).unwrap();
        Replay::new(&trace).contents(contents).verifier(&mut verifier).run(&manager, queue.as_mut())
    };
    for (filler, checker) in [(SHADER, SHADER), (SHADER, HOST), (HOST, SHADER)] {
        assert_eq!(replay(filler, checker, None, Contents::Random).unwrap().verified_bytes, TOTAL);
    }
    for &contents in ContentsChoice::value_variants() {
        assert_eq!(replay(SHADER, HOST, None, contents.into()).unwrap().verified_bytes, TOTAL);
    }
    for flip in [0, 8191, 65_536, 200_001, SIZE - 1] {
        let error = replay(SHADER, SHADER, Some(flip), Contents::Random).unwrap_err();
        assert!(
            matches!(error, ReplayError::WrongByte { id: 7, offset, .. } if offset == flip),
            "{error}"
        );
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_vulkan_shader_is_right() {
    let gpu = vulkan::find(None).unwrap();
    shader_agrees_with_the_host_and_sees_any_wrong_byte(|| {
        vulkan::open(&gpu, Copier::Auto, true).unwrap()
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_vulkan_shader_is_right_where_a_binding_is_smaller_than_the_allocation() {
    let gpu = vulkan::find(None).unwrap();
    shader_agrees_with_the_host_and_sees_any_wrong_byte(|| {
        let mut device = vulkan::open(&gpu, Copier::Transfer, false).unwrap();
        // So small that the allocation also takes more than one batch.
        device.storage.limits.max_binding_size = 700;
        let verifier = ShaderVerifier::new(VulkanEngine::new(&gpu).unwrap(), &mut device.storage);
        Device { verifier: Some(Box::new(verifier)), ..device }
    });
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a Vulkan device"]
fn the_wgpu_shader_is_right() {
    shader_agrees_with_the_host_and_sees_any_wrong_byte(|| {
        crate::backend::wgpu::open(true).unwrap()
    });
}
