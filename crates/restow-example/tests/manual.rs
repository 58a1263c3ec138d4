//! The manual's tutorial is a true copy of the runtime. Its other examples are doctests.

const MANUAL: &str = include_str!("../../../docs/integrating.md");
const GLUE: &str = include_str!("../src/memory.rs");
const OTHERS: [&str; 3] = [
    include_str!("../src/commands.rs"),
    include_str!("../src/device.rs"),
    include_str!("../src/tensor.rs"),
];

/// Without indentation or blank lines.
fn bare(code: &str) -> String {
    code.lines().map(str::trim).filter(|line| !line.is_empty()).flat_map(|l| [l, "\n"]).collect()
}

fn quotations() -> impl Iterator<Item = String> {
    MANUAL.split("```").filter_map(|block| block.strip_prefix("rust,ignore")).map(bare)
}

#[test]
fn every_block_that_is_no_doctest_is_in_the_source() {
    let sources = [GLUE, OTHERS[0], OTHERS[1], OTHERS[2]].map(bare);
    for quotation in quotations() {
        let found = sources.iter().any(|source| source.contains(&quotation));
        assert!(found, "docs/integrating.md has this, and the source does not:\n{quotation}");
    }
}

#[test]
fn the_tutorial_shows_all_of_the_glue_after_its_imports() {
    let glue = bare(&GLUE[GLUE.find("\npub(crate) ").expect("it has an item")..]);
    let shown: String = quotations().filter(|quotation| glue.contains(quotation)).collect();
    assert_eq!(shown, glue);
}

#[test]
fn the_glue_for_two_streams_and_spilling_takes_at_most_25_lines() {
    let is_glue = |block: &String| {
        ["Lanes::new", "impl Submit", "memory.prepare"].iter().any(|call| block.contains(call))
    };
    let blocks: Vec<_> = quotations().filter(is_glue).collect();
    let lines = blocks.iter().flat_map(|block| block.lines()).filter(|it| !it.starts_with("//"));
    assert!(blocks.len() == 3 && lines.clone().count() <= 25, "{} lines", lines.count());
}

#[test]
fn the_example_without_the_manager_is_the_one_that_the_vulkan_tests_run() {
    let page = include_str!("../../../docs/without-the-manager.md");
    let shown = page.split("```").find_map(|block| block.strip_prefix("rust,no_run")).unwrap();
    assert!(bare(include_str!("../../restow-vulkan/examples/pools.rs")).contains(&bare(shown)));
}
