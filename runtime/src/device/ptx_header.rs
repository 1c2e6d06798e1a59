//! Reads the version, the target and the kernels' signatures out of PTX, without the simulator's parser, which a build may lack.
//! Bodies are not checked: the device that loads the PTX does that.

use std::ops::Range;

use super::Version;
use crate::{Error, Result};

/// What launching an `.entry` needs to know about it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub name: String,
    /// Each parameter's bytes, when they are packed from offset 0 at their declared alignments.
    pub params: Vec<Range<usize>>,
    pub waits_for_predecessor: bool,
}

/// The `.version` that the module opens with.
pub(crate) fn version(ptx: &str) -> Option<Version> {
    let mut tokens = Tokens(ptx);
    tokens.next().filter(|&token| token == ".version")?;
    let (major, minor) = tokens.next()?.split_once('.')?;
    Some(Version::new(major.parse().ok()?, minor.parse().ok()?))
}

/// The name after `.target`, such as `sm_90a`.
pub(crate) fn target(ptx: &str) -> Option<&str> {
    Tokens(ptx).skip_while(|&token| token != ".target").nth(1)
}

/// Whether the code suffers from being assembled for linking. ptxas then drops `setmaxnreg` (C7504), and serialises
/// `wgmma` in a kernel that divides, since the division becomes a call (C7509). tests/ptxas follows the same rule.
pub(crate) fn must_not_be_linked(ptx: &str) -> bool {
    ptx.contains("setmaxnreg") || ptx.contains("wgmma")
}

pub(super) fn entries(ptx: &str) -> Result<Vec<Entry>> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut in_entry = false;
    let mut tokens = Tokens(ptx);
    while let Some(token) = tokens.next() {
        match (token, entries.last_mut()) {
            (".entry", _) => {
                let line = || ptx[..ptx.len() - tokens.0.len()].lines().count();
                let entry = entry(tokens.clone()).ok_or_else(|| Error::InvalidPtx {
                    message: format!("line {}: cannot read the parameters of this kernel", line()),
                })?;
                entries.push(entry);
                in_entry = true;
            }
            (".func", _) => in_entry = false,
            ("griddepcontrol.wait", Some(entry)) if in_entry => entry.waits_for_predecessor = true,
            _ => {}
        }
    }
    Ok(entries)
}

/// The type of each of a kernel's parameters, such as `f32`.
pub fn param_types<'a>(ptx: &'a str, kernel: &str) -> Vec<&'a str> {
    let tokens: Vec<&str> = Tokens(ptx).collect();
    let start = tokens.windows(3).position(|three| three == [".entry", kernel, "("]).unwrap_or(tokens.len());
    let list = tokens[start..].iter().take_while(|&&token| token != ")").filter(|token| token.starts_with('.'));
    list.flat_map(|token| token.split('.')).filter(|word| type_bytes(word).is_some()).collect()
}

fn entry(mut tokens: Tokens) -> Option<Entry> {
    let name = tokens.next()?.to_owned();
    let mut params: Vec<Range<usize>> = Vec::new();
    if tokens.next()? == "(" {
        let list: Vec<&str> = tokens.take_while(|&token| token != ")").collect();
        for declaration in list.split(|&token| token == ",").filter(|declaration| !declaration.is_empty()) {
            let (size, align) = size_and_alignment(declaration)?;
            let start = params.last().map_or(0, |last| last.end).checked_next_multiple_of(align)?;
            params.push(start..start.checked_add(size)?);
        }
    }
    Some(Entry { name, params, waits_for_predecessor: false })
}

/// Reads `.param [.align N] .type [.ptr .space .align N] name [\[count\]]`. An alignment after `.ptr` is the target's.
fn size_and_alignment(declaration: &[&str]) -> Option<(usize, usize)> {
    let mut words = declaration.iter().flat_map(|token| token.split('.')).filter(|word| !word.is_empty());
    let element = words.clone().find_map(type_bytes)?;
    let count = match declaration {
        [.., "[", count, "]"] => count.parse().ok()?,
        _ => 1,
    };
    let align = match words.find(|&word| word == "align" || word == "ptr") {
        Some("align") => words.next()?.parse().ok()?,
        _ => element,
    };
    Some((element.checked_mul(count)?, align.max(element)))
}

fn type_bytes(word: &str) -> Option<usize> {
    let bits: usize = word.strip_prefix(['b', 'u', 's', 'f'])?.parse().ok()?;
    matches!(bits, 8 | 16 | 32 | 64 | 128).then_some(bits / 8)
}

/// Words and single punctuation marks, with comments and strings skipped.
#[derive(Clone)]
struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        loop {
            let text = self.0.trim_ascii_start();
            let skipped = match text.as_bytes() {
                [b'/', b'/', ..] => Some(text.split_once('\n')),
                [b'/', b'*', ..] => Some(text[2..].split_once("*/")),
                [b'"', ..] => Some(text[1..].split_once('"')),
                _ => None,
            };
            if let Some(parts) = skipped {
                self.0 = parts.map_or("", |(_, rest)| rest);
                continue;
            }
            let first = text.chars().next()?;
            let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.');
            let word = text.bytes().take_while(is_in_word).count();
            let (token, rest) = text.split_at(word.max(first.len_utf8()));
            self.0 = rest;
            return Some(token);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = r#"// .version 1.0
        .version 8.7 .target sm_90a
        .file 1 "/src/* .entry fake(.rs"
        .visible .entry first(
            .param .u32 b8, /* .param .u32 gone, */
            .param .align 64 .b8 map[128],
            .param .u16 small,
            .param .u64 .ptr .global .align 1 pointer,
            .param .u64 .ptr.global.align 256 aligned_target
        ) { // griddepcontrol.wait;
            ret;
        }
        .func helper() { griddepcontrol.wait; }
        .entry second() { griddepcontrol.wait; }"#;

    #[test]
    fn reads_signatures_past_comments_and_strings() {
        assert_eq!((version(PTX), target(PTX)), (Some(Version::new(8, 7)), Some("sm_90a")));
        let params = vec![0..4, 64..192, 192..194, 200..208, 208..216];
        assert_eq!(
            entries(PTX).unwrap(),
            [
                Entry { name: "first".into(), params, waits_for_predecessor: false },
                Entry { name: "second".into(), params: vec![], waits_for_predecessor: true },
            ]
        );
    }

    #[test]
    fn an_unreadable_signature_names_its_line() {
        let error = entries("\n\n.entry k(.param .texref t) {}").unwrap_err();
        assert!(error.to_string().contains("line 3"), "{error}");
    }
}
