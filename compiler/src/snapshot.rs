//! PTX in a form that a small edit changes little. LLVM numbers registers and labels through the whole kernel, so one
//! new instruction renames most of them.

use rustc_hash::FxHashMap;

use crate::Ptx;

impl Ptx {
    /// The text for a snapshot test, in which an edit changes only the instructions that it touches and their readers.
    ///
    /// Each register is named after the instruction that first writes it, as in `add.s32 %add, %shl, 16`. A label is
    /// `$loop` if a later branch leads back to it, and else `$on`. Equal lines in a row stand once, with
    /// their count. So this is for reading, and does not assemble.
    pub fn snapshot(&self) -> String {
        let lines = whole_lines(&self.text);
        let names = names(&lines);
        let rename = |line: &String| {
            let indent = if line.contains(';') && !line.starts_with('.') { "    " } else { "" };
            indent.to_owned() + &String::from_iter(words(line).map(|word| names.get(word).map_or(word, String::as_str)))
        };
        let once = |same: &[String]| match same.len() {
            1 => format!("{}\n", same[0]),
            count => format!("{} // {count} times\n", same[0]),
        };
        Vec::from_iter(lines.iter().map(rename)).chunk_by(PartialEq::eq).map(once).collect()
    }
}

/// With single spaces, each instruction on one line, and without the counts of registers.
fn whole_lines(text: &str) -> Vec<String> {
    let is_unfinished = |line: &str| line.starts_with(char::is_lowercase) && !line.ends_with([';', ':']);
    let mut lines = Vec::<String>::new();
    for line in text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")) {
        match lines.last_mut() {
            Some(last) if is_unfinished(last) => *last += &format!(" {line}"),
            _ if line.starts_with(".reg ") => {}
            _ => lines.push(line),
        }
    }
    lines
}

/// The line, cut wherever a name starts or ends.
fn words(mut line: &str) -> impl Iterator<Item = &str> {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "_$%".contains(c);
    std::iter::from_fn(move || {
        let kind = is_in_name(line.chars().next()?);
        let word;
        (word, line) = line.split_at(line.find(|c| is_in_name(c) != kind).unwrap_or(line.len()));
        Some(word)
    })
}

fn names(lines: &[String]) -> FxHashMap<&str, String> {
    let is_register = |word: &&str| word.starts_with('%') && word.ends_with(|c: char| c.is_ascii_digit());
    let mut names = FxHashMap::default();
    // A scope in braces may hold several statements.
    for statement in lines.iter().flat_map(|line| line.split(';')).map(|text| text.trim_start_matches(['{', ' '])) {
        if let Some(label) = statement.strip_suffix(':') {
            names.insert(label, "$on".to_owned());
            continue;
        }
        let unguarded =
            statement.strip_prefix('@').and_then(|text| text.split_once(' ')).map_or(statement, |(_, rest)| rest);
        let (mnemonic, operands) = unguarded.split_once(' ').unwrap_or_default();
        let opcode = mnemonic.split('.').next().unwrap_or_default();
        if opcode == "bra" {
            names.entry(operands).and_modify(|name| *name = "$loop".to_owned());
        }
        // The first operand is the result, except of instructions that only read registers.
        let ends = if operands.starts_with('{') { '}' } else { ',' };
        if !operands.starts_with('[') && !["bar", "barrier"].contains(&opcode) {
            for register in words(operands.split(ends).next().unwrap_or_default()).filter(is_register) {
                names.entry(register).or_insert_with(|| format!("%{opcode}"));
            }
        }
    }
    for register in lines.iter().flat_map(|line| words(line)).filter(is_register) {
        names.entry(register).or_insert_with(|| "%undefined".to_owned());
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_say_where_a_value_comes_from() {
        let text = ".reg .b32 \t%r<9>;\n$L__BB0_1:\n\tmov.u32 \t%r1, %tid.x;\n\t@%p1 bra \t$L__BB0_12;\n\
            \t@!%p1 ld.global.v2.u32 {%r12, %r2}, [%r1+4];\n\tst.shared.b32 [%r3], %r12;\n\telect.sync %r4|%p1, -1;\n\
            \tneg.s32 %r5, %r2;\n\tneg.s32 %r6, %r12;\n\tmma.sync\n\t\t{%r7},\n\t\t{%r5};\n\
            \t{ .reg .b16 tmp; mov.b32 {tmp, %rs1}, %r7; }\n\tbra.uni \t$L__BB0_1;\n$L__BB0_12:\n";
        let expected = "$loop:\n    mov.u32 %mov, %tid.x;\n    @%elect bra $on;\n    \
            @!%elect ld.global.v2.u32 {%ld, %ld}, [%mov+4];\n    st.shared.b32 [%undefined], %ld;\n    \
            elect.sync %elect|%elect, -1;\n    neg.s32 %neg, %ld; // 2 times\n    \
            mma.sync {%mma}, {%neg};\n    { .reg .b16 tmp; mov.b32 {tmp, %mov}, %mma; }\n    bra.uni $loop;\n$on:\n";
        assert_eq!(Ptx { text: text.into(), operations: Vec::new() }.snapshot(), expected);
    }
}
