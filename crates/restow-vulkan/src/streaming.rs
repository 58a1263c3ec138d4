//! Copies into memory that only the device will read, without passing it through the host's caches.
//!
//! The C library does this by itself only for copies of many MiB, which an upload's chunks are not.

/// Makes `to` equal to `from`, which is as long.
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    let head = to.as_ptr().align_offset(LINE).min(to.len());
    let end = head + stream(&mut to[head..], &from[head..]);
    to[..head].copy_from_slice(&from[..head]);
    to[end..].copy_from_slice(&from[end..]);
}

const LINE: usize = 64;

/// Copies as much as suits it from the start of `from`, and says how much that was. That is nothing
/// unless `to` starts on a cache line.
#[cfg(target_arch = "x86_64")]
fn stream(to: &mut [u8], from: &[u8]) -> usize {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    // Prefetchers follow each 4 KiB page apart, so four pages at once keep more loads in flight. On
    // a Xeon that was 17% faster than going in order.
    const PAGE: usize = 4096;
    const BLOCK: usize = 4 * PAGE;
    if !to.as_ptr().addr().is_multiple_of(LINE) {
        return 0;
    }
    let size = to.len().min(from.len()) / BLOCK * BLOCK;
    let (to, from) = (to.as_mut_ptr(), from.as_ptr());
    // SAFETY: `to` is aligned, both slices hold `size` bytes, and every offset is a multiple of 16
    // below that. x86-64 always has SSE2. The fence orders the stores before any other use of them.
    unsafe {
        for block in (0..size).step_by(BLOCK) {
            for line in (block..block + PAGE).step_by(LINE) {
                for page in 0..BLOCK / PAGE {
                    let offsets = [0, 16, 32, 48].map(|at| line + page * PAGE + at);
                    let vectors = offsets.map(|at| _mm_loadu_si128(from.add(at).cast()));
                    for (at, vector) in offsets.into_iter().zip(vectors) {
                        _mm_stream_si128(to.add(at).cast(), vector);
                    }
                }
            }
        }
        _mm_sfence();
    }
    size
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(_: &mut [u8], _: &[u8]) -> usize {
    0
}

#[cfg(test)]
mod tests {
    #[test]
    fn nothing_is_streamed_off_a_cache_line_or_past_the_source() {
        let (mut to, from) = (vec![0; 70_000], vec![1; 70_000]);
        let line = to.as_ptr().align_offset(super::LINE);
        assert_eq!(super::stream(&mut to[line + 1..], &from), 0);
        assert_eq!(super::stream(&mut to[line..], &from[..100]), 0);
        assert!(!to.contains(&1));
    }

    #[test]
    fn every_length_and_alignment_is_copied_exactly() {
        let from: Vec<_> = (0..60_000u32).map(|at| (at % 251) as u8 + 1).collect();
        for start in 0..70 {
            for size in [0, 1, 63, 16_383, 16_384, 16_384 + 64, 50_001] {
                let mut to = vec![0; 60_000];
                super::copy(&mut to[start..][..size], &from[3..][..size]);
                let after = vec![0; 60_000 - start - size];
                assert!(to == [&vec![0; start], &from[3..][..size], &after].concat());
            }
        }
    }
}
