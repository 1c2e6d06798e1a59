//! The PTX of a dozen small variants, in its form for snapshots. Each must also assemble without spills, so that
//! accepting a new snapshot cannot hide one.

use bittile_kernels::{LinearOptions, LinearPlan, RowRange};
use bittile_runtime::{Family, Tiling};

use crate::common::{assembly_fault, device, scheme};

fn plan(gpu: &str, text: &str) -> LinearPlan {
    LinearPlan::for_shape(device(gpu).info(), scheme(text), [256, 1024], LinearOptions::default()).unwrap()
}

#[track_caller]
fn check(name: &str, plan: &LinearPlan, family: &Family, tiling: Tiling, instruction: &str) {
    let compile = || family.trace(plan.arithmetic().target, tiling).unwrap().schedule().unwrap().ptx().unwrap();
    let ptx = compile();
    assert!(ptx == compile(), "two compilations differ");
    assert!(ptx.text.contains(instruction), "{name} has no {instruction}");
    assert_eq!(assembly_fault(&ptx.text), None);
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, ptx.snapshot());
    });
}

macro_rules! gemms {
    ($($name:ident: $gpu:literal, $scheme:literal, $tiling:expr, $instruction:literal;)*) => {$(
        #[test]
        fn $name() {
            let plan = plan($gpu, $scheme);
            check(stringify!($name), &plan, &plan.gemm($tiling), $tiling, $instruction);
        }
    )*};
}

fn small(k: i32) -> Tiling {
    Tiling::new(8, 32, k).warps(1).stages(2)
}

fn warpgroup(m: i32, k: i32) -> Tiling {
    Tiling::new(m, 64, k).stages(2)
}

gemms! {
    sm75_int4_f16: "t4", "W4A16", small(64), "mma.sync.aligned.m16n8k8";
    sm80_int4_f16_split: "a100", "W4A16", small(64).split(2), "cp.async";
    sm80_int3_zeros_bf16: "a100", "w=int3:g32:zp,a=bf16", small(64), "f32.bf16.bf16.f32";
    sm80_mxfp4_bf16_stream_k: "a100", "MXFP4A16", small(64).persistent(4), "ldmatrix";
    sm80_int4_int8: "a100", "W4A8", small(128), "s32.s8.s8.s32";
    sm80_int4_int4: "a100", "W4A4", small(128), "s32.s4.s4.s32";
    sm89_fp8_block: "rtx4090", "FP8_BLOCK", small(128), "f32.e4m3.e4m3.f32";
    sm90_int4_f16: "h100", "W4A16", warpgroup(64, 64), "wgmma.mma_async";
    sm90_fp8_block: "h100", "FP8_BLOCK", warpgroup(8, 128), "cp.async.bulk.tensor";
    sm120_nvfp4: "rtx5090", "NVFP4", small(128), "block_scale";
    sm120_mxfp8: "rtx5090", "MXFP8", small(128), "block_scale";
}

#[test]
fn sm90_quantize_fp8_groups() {
    let plan = plan("h100", "FP8_BLOCK");
    let (family, tiling) = plan.input_kernels(RowRange::of(1)).remove(0);
    check("sm90_quantize_fp8_groups", &plan, &family, tiling, "e4m3x2");
}

#[test]
fn integers_are_decoded_without_conversion_instructions() {
    for (bits, dtype) in
        [(1, "f16"), (2, "bf16"), (3, "f16"), (4, "bf16"), (5, "f16"), (6, "bf16"), (7, "f16"), (8, "bf16")]
    {
        let plan = plan("a100", &format!("w=int{bits}:g64{},a={dtype}", if bits % 3 == 0 { ":zp" } else { "" }));
        let ptx = plan.gemm(small(64)).build(&device("a100"), small(64)).unwrap().ptx().to_owned();
        let from_integer =
            |word: &&str| word.starts_with("cvt.rn.") && [".s", ".u"].iter().any(|kind| word[7..].contains(kind));
        assert_eq!(ptx.split_whitespace().find(from_integer), None, "int{bits} to {dtype}");
    }
}
