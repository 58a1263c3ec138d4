//! Any plan's copies keep the rules of waves, and leave every byte at its target.

use proptest::prelude::*;
use restow_relocation::{Move, Relocation};
use restow_storage::{CopyList, Limits, PageId, StorageError, StorageRange};

const PAGE: u64 = 4096;
const SCRATCH: PageId = PageId(2);

fn limits(copies_within_page: bool) -> Limits {
    let mut limits = Limits::new(4, PAGE);
    (limits.copy_alignment, limits.copies_within_page) = (4, copies_within_page);
    limits
}

fn bytes(range: StorageRange) -> std::ops::Range<usize> {
    let start = (range.page.0 * PAGE + range.offset) as usize;
    start..start + range.size as usize
}

/// Runs a list on three pages in which each cell holds its own address.
fn run(list: &CopyList) -> Vec<usize> {
    let mut memory: Vec<usize> = (0..3 * PAGE as usize).collect();
    for copy in list.waves().flat_map(|wave| wave.iter().rev()) {
        memory.copy_within(bytes(copy.source), bytes(copy.target).start);
    }
    memory
}

/// Blocks of these sizes, with these gaps before them, packed to the start of `page`.
fn packing(page: u64, blocks: &[(u64, u64)]) -> Vec<Move> {
    let (mut from, mut to) = (4, 0);
    let step = |&(gap, size): &(u64, u64)| {
        let range = |offset| StorageRange::new(PageId(page), offset, 4 * size);
        let step = Move { owner: 0, source: range(from + 4 * gap), target: range(to) };
        (from, to) = (step.source.end(), step.target.end());
        step
    };
    blocks.iter().map(step).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn a_slide_moves_every_byte_and_touches_no_other(
        pages in [0, 1].map(|_| prop::collection::vec((0..12u64, 1..60u64), 0..14)),
        scratch in 0..100u64,
        within: bool,
    ) {
        let moves = [packing(0, &pages[0]), packing(1, &pages[1])].concat();
        let scratch = StorageRange::new(SCRATCH, 8, 4 * scratch + if within { 0 } else { 8 });
        let list = Relocation::slide(moves.clone()).with_scratch(scratch).copy_list(&limits(within))?;
        list.check(&limits(within), |_| Some(PAGE))?;

        let mut expected: Vec<usize> = (0..3 * PAGE as usize).collect();
        for step in &moves {
            expected.splice(bytes(step.target), bytes(step.source));
        }
        let mut memory = run(&list);
        memory.splice(bytes(scratch), bytes(scratch));
        prop_assert_eq!(memory, expected);
    }
}

#[test]
fn a_move_within_a_page_goes_through_scratch_where_it_must() {
    let range = |page, offset| StorageRange::new(PageId(page), offset, 1000);
    let moves = vec![
        Move { owner: 0, source: range(0, 0), target: range(0, 2000) },
        Move { owner: 1, source: range(0, 1000), target: range(1, 0) },
    ];
    let bare = Relocation::new(moves.clone()).copy_list(&limits(false));
    assert!(matches!(bare, Err(StorageError::Invalid(_))));

    let plan = Relocation::new(moves.clone()).with_scratch(StorageRange::new(SCRATCH, 0, 256));
    let list = plan.copy_list(&limits(false)).unwrap();
    list.check(&limits(false), |_| Some(PAGE)).unwrap();
    let memory = run(&list);
    for step in moves {
        assert!(memory[bytes(step.target)].iter().copied().eq(bytes(step.source)));
    }
}

#[test]
fn scratch_spares_a_short_slide_most_of_its_waves() {
    let waves = |scratch| {
        let plan = Relocation::slide(packing(0, &[(0, 1000)]));
        let plan = plan.with_scratch(StorageRange::new(SCRATCH, 0, scratch));
        plan.copy_list(&limits(true)).unwrap().waves().count()
    };
    assert_eq!((waves(0), waves(792)), (1000, 11));
}

#[test]
fn a_slide_that_is_out_of_order_is_refused() {
    let moves = packing(0, &[(1, 8), (1, 8)]);
    let upward = Move { owner: 0, source: moves[0].target, target: moves[0].source };
    for bad in
        [vec![moves[1], moves[0]], vec![upward], vec![moves[0], packing(1, &[(1, 8)])[0], moves[1]]]
    {
        let list = Relocation::slide(bad).copy_list(&limits(true));
        assert!(matches!(list, Err(StorageError::Invalid(_))));
    }
}
