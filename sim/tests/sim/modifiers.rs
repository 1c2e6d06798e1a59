//! An instruction that lacks a modifier is refused wherever `ptxas` refuses it.

use std::collections::BTreeSet;

use bittile_sim::Module;
use bittile_test_ptxas::Cubin;

use crate::arithmetic;
use crate::kernel::kernel;

fn ptx(body: &str) -> String {
    kernel(1, body).with(|kernel| (kernel.target, kernel.version) = ("sm_120a", "8.8")).ptx()
}

/// Those of the instructions that `ptxas` complains of. It stops at a syntax error, so it may take several runs.
pub fn refused_by_ptxas(instructions: &BTreeSet<String>, ptx: impl Fn(&str) -> String) -> BTreeSet<String> {
    let mut refused = BTreeSet::new();
    loop {
        let text = ptx(&Vec::from_iter(instructions.difference(&refused).map(String::as_str)).join("\n"));
        let Err(report) = Cubin::assemble(&text) else { return refused };
        let numbers = report.lines().filter_map(|line| {
            let (number, complaint) = line.split_once(", line ")?.1.split_once(';')?;
            number.parse::<usize>().ok().filter(|_| !complaint.contains("warning"))
        });
        let (lines, known) = (Vec::from_iter(text.lines()), refused.len());
        refused.extend(numbers.map(|number| lines[number - 1].to_owned()));
        // What has no line comes from a later stage, after every instruction has passed.
        if refused.len() == known {
            return refused;
        }
    }
}

pub fn without_one_modifier(instruction: &str) -> Vec<String> {
    let (mnemonic, operands) = instruction.split_at(instruction.find([' ', ';']).unwrap());
    let words: Vec<&str> = mnemonic.split('.').collect();
    (1..words.len())
        .map(|left_out| [&words[..left_out], &words[left_out + 1..]].concat().join(".") + operands)
        .collect()
}

#[test]
fn a_missing_modifier_is_refused_as_ptxas_refuses_it() {
    let listed = include_str!("modifiers.txt").lines().filter(|line| !line.starts_with('#'));
    let mut whole: BTreeSet<String> = listed.map(str::to_owned).collect();
    for (kernel, _) in arithmetic::table().filter(|(kernel, _)| !kernel.body.contains(".reg")) {
        whole.extend(kernel.body.split_inclusive(';').map(|instruction| instruction.trim().to_owned()));
    }
    let legal = &whole - &refused_by_ptxas(&whole, ptx);
    for instruction in &legal {
        Module::parse(&ptx(instruction)).unwrap();
    }
    let refused =
        refused_by_ptxas(&legal.iter().flat_map(|instruction| without_one_modifier(instruction)).collect(), ptx);
    assert!(refused.contains("div.f32 %r0, %r1, %r2;") && refused.len() > 500, "{refused:#?}");
    let accepted: Vec<_> = refused.iter().filter(|instruction| Module::parse(&ptx(instruction)).is_ok()).collect();
    assert!(accepted.is_empty(), "{accepted:#?}");
}

#[test]
fn so_is_a_modifier_or_a_type_that_makes_no_sense() {
    let unary = ["neg.u32", "abs.u32", "neg.rn.f32", "abs.sat.f32"].map(|name| format!("{name} %r0, %r1;"));
    let binary = ["min.rn.f32", "max.rz.f32", "max.sat.f32"].map(|name| format!("{name} %r0, %r1, %r2;"));
    let all: BTreeSet<String> = unary.into_iter().chain(binary).collect();
    assert_eq!(refused_by_ptxas(&all, ptx), all);
    assert!(all.iter().all(|instruction| Module::parse(&ptx(instruction)).is_err()));
}
