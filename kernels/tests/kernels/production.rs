//! Snapshots of the kernels that real models run. Their PTX is too long to read, so each keeps how often it has every
//! instruction, and a hash of its text that register names do not change.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use bittile::tune::{Search, Tunable};
use bittile::{Family, RowRange, Target, Tiling};
use bittile_formats::{Activation, Expert, Layer, MoeBlock, QuantizedMatrix, Router, RouterKind};
use bittile_kernels::moe::MoeTuning;
use bittile_kernels::{LinearOptions, LinearPlan, MoeOptions};

use crate::common::*;

/// Numbers registers and labels in the order in which they appear.
fn canonical(ptx: &str) -> String {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "%$_".contains(c);
    let mut numbers = HashMap::new();
    let mut text = String::new();
    for piece in
        ptx.lines().filter(|line| !line.contains(".reg ")).flat_map(|line| line.split_inclusive(|c| !is_name(c)))
    {
        let name = piece.trim_end_matches(|c| !is_name(c));
        if name.starts_with(['%', '$']) && name.ends_with(|c: char| c.is_ascii_digit()) {
            let next = numbers.len();
            write!(text, "%{}{}", numbers.entry(name).or_insert(next), &piece[name.len()..]).unwrap();
        } else {
            text += piece;
        }
    }
    text
}

fn digest(title: &str, family: &Family, target: Target, tiling: Tiling) -> String {
    let scheduled = family.trace(target, tiling).unwrap().schedule().unwrap();
    let ptx = scheduled.ptx().unwrap().text;
    let mut counts = BTreeMap::new();
    for line in ptx.lines().filter(|line| line.starts_with('\t')) {
        let mnemonic = line.split([' ', '\t', ';']).find(|word| !word.is_empty() && !word.starts_with('@'));
        if let Some(mnemonic) = mnemonic.filter(|word| word.starts_with(char::is_alphabetic)) {
            *counts.entry(mnemonic.split('.').next().unwrap()).or_insert(0) += 1;
        }
    }
    let counts: Vec<String> = counts.iter().map(|(mnemonic, count)| format!("{mnemonic} {count}")).collect();
    let (hash, launch) = (blake3::hash(canonical(&ptx).as_bytes()).to_hex(), scheduled.launch());
    format!(
        "{title}: {} {tiling}\n  {} threads, {} bytes, hash {}\n  {}\n",
        family.name(),
        launch.threads,
        launch.shared_bytes,
        &hash[..16],
        counts.join(", ")
    )
}

fn assert_digests(name: &str, digests: String) {
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, digests);
    });
}

fn tile(m: i32, n: i32, k: i32, warps: i32) -> Tiling {
    Tiling::new(m, n, k).warps(warps).stages(4)
}

#[test]
fn dense_gemms() {
    let cases = [
        ("t4", "W4A16", tile(64, 128, 64, 4).stages(2)),
        ("a100", "W4A16", tile(16, 128, 128, 4).blocks(3).split(5)),
        ("a100", "W4A16", tile(128, 256, 64, 8).persistent(108)),
        ("a100", "W4A8", tile(64, 128, 128, 8).batch_invariant(true)),
        ("rtx4090", "FP8_BLOCK", tile(64, 128, 128, 8).stages(3)),
        ("h100", "W4A16", tile(16, 64, 512, 8)),
        ("h100", "W4A16", tile(176, 256, 64, 8).persistent(132)),
        ("h100", "FP8_BLOCK", tile(16, 64, 256, 4).split(2)),
        ("h100", "FP8_BLOCK", tile(128, 128, 128, 8)),
        ("h100", "W8A8", tile(128, 256, 128, 8)),
        ("h100", "MXFP4XFP8", tile(128, 128, 128, 8)),
        ("b200", "NVFP4", tile(8, 128, 256, 8).blocks(2)),
        ("rtx5090", "NVFP4", tile(64, 128, 256, 4).stages(3)),
    ];
    let digests = cases.map(|(gpu, text, tiling)| {
        let plan =
            LinearPlan::for_shape(device(gpu).info(), scheme(text), [8192; 2], LinearOptions::default()).unwrap();
        digest(&format!("{text} on {gpu}"), &plan.gemm(tiling), plan.arithmetic().target, tiling)
    });
    assert_digests("production_dense", digests.concat());
}

#[test]
fn mixtures_of_experts() {
    let mut digests = String::new();
    for (gpu, text, tokens, tiling) in [
        ("a100", "w=int4:g128,a=bf16", 1, tile(8, 64, 128, 4).split(2)),
        ("a100", "w=int4:g128,a=bf16", 4096, tile(128, 128, 64, 8)),
        ("h100", "w=int4:g128,a=bf16", 4096, tile(128, 128, 64, 8).persistent(132)),
        ("h100", "FP8_BLOCK", 1, tile(8, 64, 128, 4).split(3)),
        ("h100", "FP8_BLOCK", 4096, tile(64, 64, 128, 4)),
    ] {
        let (device, scheme) = (device(gpu), scheme(text));
        let (experts, hidden, inner) = (128, 2048, 768);
        let layer = |n, k| Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k).unwrap()).unwrap();
        let expert = Expert::new(layer(inner, hidden), layer(inner, hidden), layer(hidden, inner)).unwrap();
        let logits = Router::external(experts, hidden, 8).unwrap().weight;
        let router = Router::new(logits, RouterKind::SoftmaxThenTopK { renormalize: true }, 8);
        let block = MoeBlock::new(router, Activation::Silu, vec![expert; experts], None).unwrap();
        let jobs = MoeTuning::new(device.info(), &block, MoeOptions::default(), [RowRange::of(tokens)]).unwrap();
        for (family, tiling) in jobs.iter().filter(|job| job.size().rows == tokens).flat_map(|job| job.variants(tiling))
        {
            let title = format!("{text} on {gpu}, {tokens} tokens");
            digests += &digest(&title, &family, device.info().target().unwrap(), tiling);
        }
    }
    assert_digests("production_moe", digests);
}
