//! The files of some folders must not import each other in a circle, so that each can be read and changed alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A crate's source folder, and the module within it whose files are checked.
const CHECKED: [(&str, &str); 2] = [("formats/src", "crate::checkpoint"), ("sim/src", "crate")];

/// The paths that one file names, made absolute.
#[derive(Default)]
struct Source {
    /// What it needs. A `pub use` only passes a name on, and is not among these.
    needs: Vec<String>,
    /// What each name that it imports or passes on stands for.
    names: BTreeMap<String, String>,
}

fn read_modules(folder: &Path, module: &str, texts: &mut BTreeMap<String, String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = match path.file_stem().unwrap().to_str().unwrap() {
            "lib" | "mod" => module.to_owned(),
            stem => format!("{module}::{stem}"),
        };
        if path.is_dir() {
            read_modules(&path, &name, texts);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            texts.insert(name, std::fs::read_to_string(path).unwrap());
        }
    }
}

/// The paths of a `use` tree, without any `as`.
fn flatten(tree: &str) -> Vec<String> {
    let (mut prefixes, mut paths) = (vec![String::new()], Vec::new());
    for piece in tree.split_inclusive(['{', '}', ',']) {
        let text = piece.trim_end_matches(['{', '}', ',']).split_whitespace().next().unwrap_or("");
        let path = format!("{}{text}", prefixes.last().unwrap());
        if piece.ends_with('{') {
            prefixes.push(path);
        } else if !text.is_empty() {
            paths.push(path.trim_end_matches("::self").to_owned());
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

fn absolute(module: &str, path: &str) -> String {
    match path.strip_prefix("super::") {
        Some(rest) => absolute(module.rsplit_once("::").map_or(module, |(parent, _)| parent), rest),
        None if path.starts_with("crate::") => path.to_owned(),
        None => format!("{module}::{}", path.trim_start_matches("self::")),
    }
}

fn parse(module: &str, text: &str) -> Source {
    let lines = text.lines().take_while(|line| !line.starts_with("mod tests {"));
    let mut lines = lines.map(|line| line.split("//").next().unwrap_or("").trim());
    let mut source = Source::default();
    while let Some(line) = lines.next() {
        let is_passed_on = line.starts_with("pub");
        let statement = if is_passed_on { line.split_once(' ').map_or("", |(_, rest)| rest) } else { line };
        let Some(tree) = statement.strip_prefix("use ") else {
            let line = if line.starts_with("pub(in ") { line.split_once(')').unwrap().1 } else { line };
            let words = line.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
            source.needs.extend(words.filter(|word| word.contains("::")).map(|path| absolute(module, path)));
            continue;
        };
        let mut tree = tree.to_owned();
        while !tree.ends_with(';') {
            tree += lines.next().unwrap();
        }
        for path in flatten(tree.trim_end_matches(';')).iter().map(|path| absolute(module, path)) {
            source.names.insert(path.rsplit("::").next().unwrap().to_owned(), path.clone());
            source.needs.extend((!is_passed_on).then_some(path));
        }
    }
    source
}

/// The innermost module on `path`.
fn innermost<'a>(sources: &'a BTreeMap<String, Source>, path: &str) -> &'a str {
    sources.keys().rfind(|module| path == *module || path.starts_with(&format!("{module}::"))).unwrap()
}

/// The module that defines what `path` names.
fn home<'a>(sources: &'a BTreeMap<String, Source>, path: &str) -> &'a str {
    let module = innermost(sources, path);
    let item = path[module.len()..].split("::").nth(1).unwrap_or("");
    // A name from another crate looks like a path below the module that imports it.
    let origin = sources[module].names.get(item).filter(|origin| innermost(sources, origin) != module);
    origin.map_or(module, |origin| home(sources, origin))
}

/// The modules under `root` that lie on a circle of imports, or between two, each with those of them that it imports.
fn tangled(texts: &BTreeMap<String, String>, root: &str) -> BTreeMap<String, BTreeSet<String>> {
    let sources: BTreeMap<_, _> = texts.iter().map(|(module, text)| (module.clone(), parse(module, text))).collect();
    let imports = |(module, source): (&String, &Source)| {
        let homes = source.needs.iter().map(|path| home(&sources, path).to_owned());
        (module.clone(), homes.filter(|home| home != module).collect())
    };
    let mut left: BTreeMap<String, BTreeSet<String>> =
        sources.iter().filter(|(module, _)| module.starts_with(root)).map(imports).collect();
    loop {
        let before = left.clone();
        left.values_mut().for_each(|imported| imported.retain(|module| before.contains_key(module)));
        left.retain(|module, imported| !imported.is_empty() && before.values().any(|others| others.contains(module)));
        if left == before {
            return left;
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for (folder, root) in CHECKED {
        let mut texts = BTreeMap::new();
        read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), "crate", &mut texts);
        assert!(texts.contains_key(root), "{folder} has no {root}");
        let tangled = tangled(&texts, root);
        assert!(tangled.is_empty(), "in {folder}: {tangled:#?}");
    }
}

#[test]
fn a_circle_is_found_through_groups_inline_paths_and_names_passed_on() {
    let count = |last: &str| {
        let files = [
            ("crate", "pub use a::A;\nuse other::Thing;"),
            ("crate::a", "use super::{\nb::{self, B},\nThing,\n};"),
            ("crate::b", "fn f() { crate::c::g(); }"),
            ("crate::c", last),
        ];
        tangled(&files.map(|(module, text)| (module.to_owned(), text.to_owned())).into(), "crate").len()
    };
    assert_eq!([count("use crate::A;"), count("// use crate::A;")], [3, 0]);
}
