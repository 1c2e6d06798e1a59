//! The simulator and `ptxas` accept the same forms on the same targets.

use std::collections::BTreeSet;

use bittile_sim::Module;

use crate::kernel::kernel;
use crate::modifiers::{refused_by_ptxas, without_one_modifier};

fn forms() -> BTreeSet<String> {
    include_str!("forms.txt").lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
}

fn ptx_for(target: &'static str) -> impl Fn(&str) -> String + Copy {
    move |body| kernel(32, body).with(|kernel| (kernel.target, kernel.version) = (target, "9.0")).ptx()
}

fn refused_by_simulator(instructions: &BTreeSet<String>, ptx: impl Fn(&str) -> String) -> BTreeSet<String> {
    instructions.iter().filter(|instruction| Module::parse(&ptx(instruction)).is_err()).cloned().collect()
}

#[test]
fn each_target_has_the_forms_that_ptxas_gives_it() {
    let mut differences = Vec::new();
    for target in ["sm_90a", "sm_100", "sm_100a", "sm_100f", "sm_103a", "sm_103f", "sm_110a", "sm_110f", "sm_121a"] {
        let (theirs, ours) =
            (refused_by_ptxas(&forms(), ptx_for(target)), refused_by_simulator(&forms(), ptx_for(target)));
        differences.extend(theirs.symmetric_difference(&ours).map(|form| (target, ours.contains(form), form.clone())));
    }
    assert!(differences.is_empty(), "the target, whether we refuse, and the form: {differences:#?}");
}

#[test]
fn a_missing_modifier_is_refused_as_ptxas_refuses_it() {
    let ptx = ptx_for("sm_100a");
    let legal = &forms() - &refused_by_simulator(&forms(), ptx);
    assert!(legal.len() > 35, "{legal:#?}");
    let shortened = legal.iter().flat_map(|form| without_one_modifier(form)).collect();
    let accepted = &shortened - &refused_by_simulator(&shortened, ptx);
    assert_eq!(refused_by_ptxas(&accepted, ptx), BTreeSet::new());
}
