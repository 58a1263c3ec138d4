//! Any bytes are refused with a printable message, or read as a trace that reads back the same.
//!
//! The readers have no `unsafe`, so they need no sanitizer, and stable Rust will do:
//!
//!     mkdir -p fuzz/corpus/readers
//!     cargo fuzz run --sanitizer none readers fuzz/corpus/readers fuzz/seeds/readers

#![no_main]

use restow_trace::{Journal, Trace};

fn records(trace: &Trace) -> String {
    let mut bytes = Vec::new();
    trace.write(&mut bytes).unwrap();
    let text = String::from_utf8(bytes).unwrap();
    text.split_inclusive('\n').skip_while(|line| line.starts_with('#')).collect()
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    match (Trace::read(file), Journal::read(file)) {
        (Ok(trace), journal) => {
            let written = records(&trace);
            let again = Trace::read(format!("#\n{written}").as_bytes()).unwrap();
            assert_eq!(records(&again), written);
            if let Ok(journal) = journal {
                assert_eq!(records(journal.trace()), written);
                assert_eq!(journal.figures().peak_live_bytes, trace.peak_live_bytes());
                journal.write_map("", std::io::sink()).unwrap();
            }
        }
        (Err(error), journal) => {
            assert!(journal.is_err());
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
    }
});
