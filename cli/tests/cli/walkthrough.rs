//! The excerpts in docs/walkthrough.md are what the compiler prints today.

use crate::common::*;

const PAGE: &str = include_str!("../../../docs/walkthrough.md");

/// The fenced blocks, each with the words after its fence.
fn blocks() -> impl Iterator<Item = (&'static str, &'static str)> {
    PAGE.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

/// Lines must follow each other as in `whole`, except across a line of `...`. One that ends so is cut short.
#[track_caller]
fn assert_excerpt(excerpt: &str, whole: &str, title: &str) {
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let whole: Vec<String> = whole.lines().map(squeezed).filter(|line| !line.is_empty()).collect();
    let excerpt: Vec<String> = excerpt.lines().map(squeezed).collect();
    let mut rest = whole.as_slice();
    for piece in excerpt.split(|line| line == "...").filter(|piece| !piece.is_empty()) {
        let is_same = |(shown, line): (&String, &String)| {
            shown.strip_suffix("...").map_or(shown == line, |start| line.starts_with(start))
        };
        let at = rest.windows(piece.len()).position(|lines| piece.iter().zip(lines).all(is_same));
        rest = &rest[at.unwrap_or_else(|| panic!("`{title}` no longer has:\n{}", piece.join("\n"))) + piece.len()..];
    }
}

#[test]
fn every_excerpt_is_current() {
    let command = blocks().find(|(title, _)| *title == "sh").unwrap().1.replace("\\\n", "");
    let (before, rest) = command.split_once('"').unwrap();
    let (tile, _) = rest.split_once('"').unwrap();
    let scratch = Scratch::new();
    let mut stages = Vec::new();
    for (title, excerpt) in blocks().filter(|(title, _)| *title != "sh") {
        let stage = title.split(' ').next_back().unwrap();
        let path = if stage.ends_with(".rs") {
            format!("{}/../{stage}", env!("CARGO_MANIFEST_DIR"))
        } else {
            let output = scratch.path(stage);
            let words = before.split_whitespace().skip(1).chain([tile, "--emit", stage, "--output", &output]);
            bittile(&words.collect::<Vec<_>>()).succeeds();
            stages.push(stage);
            output
        };
        assert_excerpt(excerpt, &std::fs::read_to_string(path).unwrap(), title);
    }
    stages.dedup();
    assert_eq!(stages, ["ir", "schedule", "thread", "llvm", "ptx"]);
}
