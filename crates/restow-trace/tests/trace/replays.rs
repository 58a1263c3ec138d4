//! Replaying, verifying and recording, on host memory.

use restow::storage::faults::Faults;
use restow::storage::host::{HostQueue, HostStorage};
use restow::{Config, Manager, Request};
use restow_trace::{
    Event, HostVerifier, Journal, Recorder, Replay, ReplayError, Subject, Trace, Verifier,
    VerifyError, record,
};

use crate::support::{Disk, records, written};

fn manager() -> (Manager<HostStorage>, HostQueue) {
    let storage = HostStorage::new();
    let queue = storage.queue();
    (Manager::new(storage, Config::new()).unwrap(), queue)
}

/// Flips one bit of the first allocation just before it is checked.
struct Flipping(HostVerifier, Option<u64>);

impl Verifier<HostStorage> for Flipping {
    fn fill(&mut self, subject: Subject<'_, HostStorage>) -> Result<(), VerifyError> {
        self.0.fill(subject)
    }

    fn check(&mut self, subject: Subject<'_, HostStorage>) -> Result<(), VerifyError> {
        if let Some(offset) = self.1.take() {
            let mut byte = [0];
            subject.pattern.fill(offset, &mut byte);
            subject.manager.write(subject.handle, offset, &[!byte[0]], subject.queue)?;
        }
        self.0.check(subject)
    }

    fn finish(&mut self) -> Result<u64, VerifyError> {
        Verifier::<HostStorage>::finish(&mut self.0)
    }
}

#[test]
fn one_wrong_byte_is_found_at_a_free_and_at_the_end() {
    for text in ["a 7 600001\nf 7\n", "a 7 600001\n"] {
        for wrong in [0, 262_144, 600_000] {
            let ((manager, mut queue), trace) = (manager(), Trace::read(text.as_bytes()).unwrap());
            let mut verifier = Flipping(HostVerifier::new(), Some(wrong));
            let error =
                Replay::new(&trace).verifier(&mut verifier).run(&manager, &mut queue).unwrap_err();
            assert!(
                matches!(error, ReplayError::WrongByte { id: 7, offset, .. } if offset == wrong),
                "{error}"
            );
        }
    }
}

#[test]
fn a_copy_that_corrupts_one_byte_is_found() {
    let made = (0..64).map(|id| format!("a {id} 500000\n"));
    let freed = (0..64).step_by(2).map(|id| format!("f {id}\n"));
    let trace = Trace::read((made.chain(freed).collect::<String>() + "c\n").as_bytes()).unwrap();
    let replay = |corrupt| {
        let (faults, storage) = (Faults::new(), HostStorage::new());
        let mut queue = faults.queue(storage.queue());
        let manager = Manager::new(faults.storage(storage), Config::new()).unwrap();
        let mut before_the_cleanup = |done| {
            if corrupt && done + 1 == trace.events().len() {
                faults.corrupt_copy(0);
            }
        };
        let mut verifier = HostVerifier::new();
        Replay::new(&trace)
            .verifier(&mut verifier)
            .progress(&mut before_the_cleanup)
            .run(&manager, &mut queue)
    };
    assert_eq!(replay(false).unwrap().verified_bytes, 64 * 500_000);
    assert!(matches!(replay(true), Err(ReplayError::WrongByte { .. })));
}

#[test]
fn a_journal_that_cannot_be_written_stops_the_replay() {
    let ((manager, mut queue), trace) =
        (manager(), Trace::read("a 1 5\ns\na 2 5\n".as_bytes()).unwrap());
    let error =
        Replay::new(&trace).journal(Disk::with_capacity(4)).run(&manager, &mut queue).unwrap_err();
    assert!(matches!(error, ReplayError::Journal(_)), "{error}");
    assert_eq!(manager.report().allocations, 1);
}

#[test]
fn one_line_records_a_program_until_its_manager_is_dropped() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("one-line.journal");
    let (manager, _) = manager();
    record(&manager, &path).unwrap();
    let handle = manager.reserve(Request::new(100).label("kept")).unwrap();
    drop(manager);
    let journal = Journal::read(std::fs::File::open(path).unwrap()).unwrap();
    assert_eq!(written(journal.trace()), format!("a {} 100 # kept\n", handle.id().get()));
}

#[test]
fn a_recording_begun_mid_run_starts_with_what_is_held() {
    let ((manager, mut queue), disk) = (manager(), Disk::new());
    let handle = manager.reserve(100).unwrap();
    let (binding, id) = (manager.bind(&handle).unwrap(), handle.id().get());
    let recording = Recorder::start(&manager, disk.clone());
    manager.mark_step();
    assert_eq!(records(disk.text()), format!("a {id} 100\np {id}\ns\n"), "a step flushes");
    drop((binding, handle));
    manager.cleanup(&mut queue).unwrap();
    recording.finish().unwrap();
    manager.mark_step();
    let journal = Journal::read(disk.text().as_bytes()).unwrap();
    assert_eq!(written(journal.trace()), format!("a {id} 100\np {id}\ns\nu {id}\nf {id}\nc\n"));
    assert_eq!(journal.figures().final_reserved_bytes, 0);
}

#[test]
fn a_full_disk_ends_the_recording_and_not_the_program() {
    let (manager, _) = manager();
    let recording = Recorder::start(&manager, Disk::with_capacity(30));
    assert!(!recording.has_failed());
    for _ in 0..10 {
        manager.reserve(100).unwrap();
        manager.mark_step();
    }
    assert!(recording.has_failed());
    assert_eq!(recording.finish().unwrap_err().kind(), std::io::ErrorKind::StorageFull);
}

#[test]
fn a_live_manager_is_a_journal_with_its_figures_labels_and_bindings() {
    let (manager, _) = manager();
    let label = "two\nlines </script> ";
    let held =
        [manager.reserve(Request::new(5 << 20).label(label)).unwrap(), manager.reserve(0).unwrap()];
    let _binding = manager.bind(&held[0]).unwrap();
    manager.reserve(1000).unwrap();
    let journal = Journal::of(&manager).unwrap();
    let (figures, report) = (journal.figures(), manager.report());
    assert_eq!(
        (figures.final_live_bytes, figures.final_reserved_bytes),
        (5 << 20, report.reserved_bytes)
    );
    assert!(
        journal
            .trace()
            .events()
            .any(|event| matches!(event, Event::Bind(bound) if bound.label == Some(label)))
    );
    let mut page = Vec::new();
    journal.write_map("</title>", &mut page).unwrap();
    let page = String::from_utf8(page).unwrap();
    assert!(page.contains(r"two\nlines \u003c/script> ") && page.matches("</title>").count() == 1);
}

#[test]
fn a_journal_keeps_the_notes_of_its_replay_and_of_its_trace() {
    let trace = Trace::read("id,start,end,size\n1,0,1,64\n".as_bytes()).unwrap();
    let ((manager, mut queue), disk) = (manager(), Disk::new());
    let note = "lower,upper,size\na 9 9 # restow trace 9 ";
    Replay::new(&trace).journal(disk.clone()).note(note).run(&manager, &mut queue).unwrap();
    assert!(disk.text().starts_with("# restow journal 2\n"));
    let journal = Journal::read(disk.text().as_bytes()).unwrap();
    assert_eq!(journal.trace().notes(), [note, &trace.notes()[0]]);
    assert_eq!(journal.figures().allocations, 1);
}
