//! Takes line information out of PTX and into a table beside it.
//!
//! Each instruction goes through LLVM with the number of its tile operation as its "line". So the table outlives
//! edits that move a kernel in its file, and the PTX holds no trace of either.

use crate::Ptx;

pub(super) fn separate(assembly: &str) -> Ptx {
    let mut ptx = Ptx { text: String::with_capacity(assembly.len()), operations: Vec::new() };
    let mut number = 1;
    for line in assembly.lines().take_while(|line| !line.trim_start().starts_with(".section")) {
        let code = line.split("//").next().unwrap_or_default().trim_end();
        let mut words = code.split_whitespace();
        match words.next() {
            Some(".loc") => {
                let operation = words.nth(1).and_then(|line| line.parse::<u32>().ok()?.checked_sub(1));
                ptx.operations.extend(operation.map(|operation| (number, operation)));
            }
            None | Some(".file") => {}
            Some(label) if label.starts_with("$L__tmp") || label.starts_with("$L__func_") => {}
            Some(_) => {
                ptx.text.extend([code.trim_end_matches(", debug"), "\n"]);
                number += 1;
            }
        }
    }
    ptx.operations.dedup_by_key(|(_, operation)| *operation);
    ptx
}
