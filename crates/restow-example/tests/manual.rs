//! The manual's programs on Vulkan are true copies of examples that the device tests run. Its other
//! examples are doctests.

/// Without indentation or blank lines.
fn bare(code: &str) -> String {
    code.lines().map(str::trim).filter(|line| !line.is_empty()).flat_map(|l| [l, "\n"]).collect()
}

/// Checks that the Rust blocks of a page, in order, are all of an example but its title and its test.
#[track_caller]
fn assert_shows_all_of(page: &str, example: &str) {
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("rust,"));
    let shown: String = blocks.map(|block| bare(block.split_once('\n').unwrap().1)).collect();
    let program = &example[example.find("\nuse ").unwrap()..example.find("#[test]").unwrap()];
    assert_eq!(shown, bare(program));
}

#[test]
fn the_tutorial_shows_a_whole_program() {
    let example = include_str!("../../restow-vulkan/examples/lanes.rs");
    assert_shows_all_of(include_str!("../../../docs/integrating.md"), example);
}

#[test]
fn the_page_on_pools_without_the_manager_shows_a_whole_program() {
    let example = include_str!("../../restow-vulkan/examples/pools.rs");
    assert_shows_all_of(include_str!("../../../docs/without-the-manager.md"), example);
}

#[test]
fn the_glue_for_two_streams_and_spilling_takes_at_most_25_lines() {
    let part = |source: &str, start: &str, end: &str| {
        let rest = &source[source.find(start).unwrap()..];
        bare(&rest[..rest.find(end).unwrap_or(rest.len())])
    };
    let glue = [
        part(include_str!("../src/memory.rs"), "pub(crate) ", "#[cfg(test)]"),
        part(include_str!("../src/commands.rs"), "impl Submit", "impl Drop"),
        part(include_str!("../src/tensor.rs"), "let mut operation", "// Every kernel"),
    ];
    let lines =
        glue.iter().flat_map(|part| part.lines()).filter(|it| !it.starts_with("//")).count();
    assert!(lines <= 25, "{lines} lines");
}
