//! Quick, seeded properties of the readers and the replayer. fuzz/ searches far longer.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use restow::storage::host::HostStorage;
use restow::{Config, Layout, Manager};
use restow_trace::{Event, HostVerifier, Journal, Replay, Trace};

use crate::support::{Disk, input, real, records, written};

/// A consistent trace made of arbitrary choices. Its few ids are reused often.
fn any_trace() -> impl Strategy<Value = String> {
    let size = prop_oneof![Just(0), 1..600u64, 1..200_000u64];
    prop::collection::vec((0..12usize, 0..10u8, size), 1..120).prop_map(|choices| {
        let mut bindings = [None; 12];
        let line = |(id, choice, size): (usize, u8, u64)| {
            let (line, now) = match (choice, bindings[id]) {
                (0, same) => ("c".into(), same),
                (1, same) => ("s".into(), same),
                (_, None) => (format!("a {id} {size}"), Some(0)),
                (2 | 3, Some(count)) => (format!("p {id}"), Some(count + 1)),
                (_, Some(0)) => (format!("f {id}"), None),
                (_, Some(count)) => (format!("u {id}"), Some(count - 1)),
            };
            bindings[id] = now;
            line + "\n"
        };
        choices.into_iter().map(line).collect()
    })
}

fn samples() -> Vec<Vec<u8>> {
    let snapshot = std::fs::read(real("transformer-snapshot.pickle")).unwrap();
    let journal = "# restow journal 1\n+ 1 0 4096\na 1 100 1 0 # \\u{a}é\np 1\nu 1\nm 1 1 256\nf 1\n- 1 0 4096\n";
    let table = "Title\nid;lower;upper;size;label\nx;0;5;1.048.576;\"é\n\"\"\"\n2;-1;3;7;\n";
    let gaps = "buffer,start,end,size,gaps\n1,0,9,64,2-3 5-6@0:8\n";
    let profile = r#"[{"ph":"i","name":"[memory]","ts":1,"args":{"Device Type":1,"Device Id":0,"Addr":8,"Bytes":-5,"Total Allocated":9}}]"#;
    let [pool, failed] = ["graph-pool.pickle", "out-of-memory.pickle"]
        .map(|name| std::fs::read(input(name)).unwrap());
    let texts = [journal, table, gaps, profile].map(Vec::from);
    [snapshot[..3000].to_vec(), pool, failed].into_iter().chain(texts).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_trace_replays_into_a_journal_with_the_same_events_and_figures(
        text in any_trace(),
        layout in prop::sample::select(vec![Layout::Compact, Layout::Adaptive, Layout::Exclusive]),
    ) {
        let (trace, disk) = (Trace::read(text.as_bytes()).unwrap(), Disk::new());
        let mut limits = HostStorage::default_limits();
        limits.min_page_size = 4096;
        let storage = HostStorage::with_limits(limits.clone());
        let (mut queue, mut verifier) = (storage.queue(), HostVerifier::new());
        let manager = Manager::new(storage, Config::new().layout(layout)).unwrap();
        let outcome = Replay::new(&trace).journal(disk.clone()).verifier(&mut verifier).run(&manager, &mut queue)?;
        let journal = Journal::read(disk.text().as_bytes())?;
        journal.audit(&trace, &limits)?;
        prop_assert_eq!(written(journal.trace()), text);
        prop_assert_eq!((outcome.figures, outcome.verified_bytes), (journal.figures(), trace.allocated_bytes()));
    }

    #[test]
    fn any_label_survives_being_written_and_read(label in r##"(?s)([ "#\\,;\n\x00\x1a]|\\u\{a\}|.){1,12}"##) {
        let first = Trace::read(format!("a 1 1 # {}", label.escape_unicode()).as_bytes())?;
        let second = Trace::read(written(&first).as_bytes())?;
        prop_assert!(matches!(second.events().next(), Some(Event::Allocate(made)) if made.label == Some(&label)));
    }

    #[test]
    fn a_damaged_file_is_refused_or_read_as_a_trace_that_reads_back(
        mut file in prop::sample::select(samples()),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>(), any::<bool>()), 1..4),
    ) {
        for (at, byte, replaces) in damage {
            let at = at.index(file.len());
            file.splice(at..at + usize::from(replaces), [byte]);
        }
        let journal = Journal::read(&file[..]);
        match Trace::read(&file[..]) {
            Ok(trace) => prop_assert_eq!(records(format!("#\n{}", written(&trace))), written(&trace)),
            Err(error) => prop_assert!(journal.is_err() && !error.to_string().contains(char::is_control)),
        }
    }
}
