//! A mistake in a kernel is reported with its numbers, at the line that made it.

use bittile::Target;
use bittile::prelude::*;

use crate::common::*;

/// Asserts that `result` is a refusal with `words`, at the line of this file that ends with the comment `marker`.
#[track_caller]
fn refused_at<T: std::fmt::Debug>(result: bittile::Result<T>, marker: &str, words: &[&str]) {
    let line =
        include_str!("messages.rs").lines().position(|line| line.ends_with(&format!("// {marker}"))).unwrap() + 1;
    let message = refused(result, words);
    assert!(message.starts_with(&format!("{}:{line}:", file!())), "expected line {line} in: {message}");
}

fn a100() -> Target {
    Target::new(8, 0).unwrap()
}

fn matrix(dtype: DType) -> MatrixSpec {
    MatrixSpec::new(dtype, 256, 16)
}

fn weights(scheme: &str) -> WeightsSpec {
    DeviceWeights::spec_of(&[random_weights(scheme, 256, 256, 0)], DType::F16).unwrap()
}

#[quant_kernel(grid = [1])]
fn faulty(x: Matrix<f16>, out: MatrixMut<Any>, mistake: String) {
    let (a, mut sum) = (x.load([0, 0], [16, 64]), Tile::<f32>::zeros([16, 16]));
    for k in range(0, x.cols(), 64) {
        if when(k.gt(0)) {
            match mistake.as_str() {
                "add" => _ = a + a.t(),                                        // add
                "inner" => _ = dot(a, a, sum),                                 // inner
                "sum" => _ = dot(a, x.load((k, 0), [64, 32]), sum),            // sum
                "row" => _ = dot(a.slice([0, 0], [1, 64]), a.t(), sum.sum(0)), // row
                "store" => out.store([0, 0], a.cast_to(DType::I8)),            // store
                "require" => require(false, "this kernel objects"),            // require
                _ => {}
            }
        }
    }
    let mut largest = f32::NEG_INFINITY.into_tile();
    #[rustfmt::skip]
    for _ in range(0, 4, 1) { // carried
        if mistake == "carried" {
            sum = sum.sum(1);
        } else if mistake == "grown" {
            largest = largest.max(sum.max_along(1));
        }
    };
    out.store([0, 0], (sum - largest).cast_to(out.dtype()));
}

#[test]
fn shapes_and_types_that_do_not_fit() {
    let trace = |mistake: &str| {
        faulty::trace(a100(), Tiling::default(), matrix(DType::F16), matrix(DType::F32), mistake.into())
    };
    trace("none").unwrap();
    refused_at(trace("add"), "add", &["16x64 and 64x16"]);
    refused_at(trace("row"), "row", &["1x64 by 64x16", "load larger tiles"]);
    refused_at(trace("grown"), "carried", &["from f32[1x1] to f32[16x1]", "`.repeat_to([16, 1])`"]);
    refused_at(trace("inner"), "inner", &["16x64 by 16x64", "64 and 16 differ"]);
    refused_at(trace("sum"), "sum", &["16x32", "accumulator is 16x16"]);
    refused_at(trace("store"), "store", &["`out` holds f32", "cast it"]);
    refused_at(trace("require"), "require", &["this kernel objects"]);
    refused_at(trace("carried"), "carried", &["16x16", "16x1]"]);
}

#[quant_kernel(bits = 2..=4, scales = [channel, group(128)], tune(stages = [16, 15]), grid = [1])]
fn restricted<T: Float>(
    x: Matrix<T>,
    w: Weights,        // weights
    out: MatrixMut<T>, // output
    t: Tiling,
) {
    let mut sum = Tile::zeros([t.m, t.n]);
    #[rustfmt::skip]
    for k in range(0, x.cols(), t.k) { // ring
        sum = dot_scaled(x.load((0, k), [t.m, t.k]), w.load((0, k), [t.n, t.k]).t(), sum);
    };
    out.store([0, 0], sum.cast());
}

#[test]
fn arguments_outside_the_attribute_or_the_signature() {
    let trace = |x, scheme, out| restricted::trace(a100(), Tiling::default(), matrix(x), weights(scheme), matrix(out));
    for scheme in ["w=int4:g128,a=f16", "w=int2:channel,a=f16", "w=int3:tensor,a=f16"] {
        trace(DType::F16, scheme, DType::F16).unwrap();
    }
    refused_at(
        trace(DType::F16, "w=int8:g128,a=f16", DType::F16),
        "weights",
        &["`w` has 8-bit weights", "`bits` are 2, 3 or 4"],
    );
    let words = ["`w` has scales per group of 32", "per channel or per group of 128"];
    refused_at(trace(DType::F16, "w=int4:g32,a=f16", DType::F16), "weights", &words);
    refused_at(trace(DType::F16, "W4A16", DType::F32), "output", &["`out` must hold f16", "holds f32"]);
    refused(trace(DType::U8, "W4A16", DType::F16), &[file!(), "`x` holds", "takes f32, f16 or bf16"]);
}

#[test]
fn too_much_shared_memory() {
    let (device, half) = (Gpu::open("sim:rtx4090").device, matrix(DType::F16));
    let built = restricted::build(&device, Tiling::new(64, 128, 128).stages(8), half, weights("W4A16"), half);
    refused_at(built, "ring", &["shared memory", "101376", "stages"]);
}

#[test]
fn a_space_in_which_nothing_fits_gives_the_compilers_reason() {
    let gpu = Gpu::open("sim:rtx4090");
    let (x, out) = (gpu.poisoned(DType::F16, [16, 4096]), gpu.poisoned(DType::F16, [16, 128]));
    let w = DeviceWeights::new(&gpu.device, &random_weights("W4A16", 128, 4096, 0), DType::F16).unwrap();
    refused(restricted::prepare(&gpu.device, &x, &w, &out), &["shared memory"]);
    refused(restricted::prepare_with(&gpu.device, Tiling::new(0, 128, 128), &x, &w, &out), &["m = 0"]);
}

#[quant_kernel(grid = [2])]
fn racy(out: MatrixMut<i32>) {
    let other = out.get((0, 1 - block_id(0)));
    out.store((0, block_id(0)), other + 1); // race
}

#[test]
fn a_hazard_names_the_rust_line() {
    let gpu = Gpu::open("sim:a100");
    let mut out = gpu.tensor(DType::I32, [1, 2], |_, _| 0.0);
    let line = include_str!("messages.rs").lines().position(|line| line.ends_with("// race")).unwrap() + 1;
    let message = refused(racy::prepare(&gpu.device, &out).unwrap().launch(&gpu.stream, &mut out), &["hazard"]);
    assert!([line - 1, line].iter().any(|line| message.contains(&format!("{}:{line}", file!()))), "{message}");
}

#[test]
fn ptx_needs_no_device_and_is_the_same_every_time() {
    let half = matrix(DType::F16);
    let ptx = || {
        restricted::trace(a100(), Tiling::default(), half, weights("W4A16"), half)
            .unwrap()
            .schedule()
            .unwrap()
            .ptx()
            .unwrap()
    };
    let first = ptx();
    assert_eq!(first, ptx());
    assert!(first.text.contains("mma.sync") && !first.text.contains("messages.rs"));
}

#[quant_kernel(grid = [1])]
fn panics(out: MatrixMut<i32>) {
    assert_eq!(out.width(), 0);
}

#[test]
fn a_panic_in_a_body_leaves_no_trace_open() {
    let attempt = std::panic::catch_unwind(|| {
        let gpu = Gpu::open("sim:a100");
        panics::prepare(&gpu.device, &gpu.poisoned(DType::I32, [1, 1])).is_ok()
    });
    assert!(attempt.is_err());
    let outside = std::panic::catch_unwind(|| block_id(0)).unwrap_err();
    assert!(outside.downcast_ref::<String>().unwrap().contains("only inside a #[quant_kernel]"));
}

#[quant_kernel(grid = [1])]
fn nibbles(x: Matrix<Any>, out: MatrixMut<f32>, picks: bool) {
    let picked = x.load((0, Tile::col_indices(8)), [8, 8]); // picked
    let shifted = x.load([0, 1], [8, 8]); // shifted
    out.store([0, 0], if picks { picked } else { shifted }.cast());
}

#[test]
fn half_a_byte_is_refused_for_its_own_reason() {
    let schedule = |picks| {
        Ok(nibbles::trace(a100(), Tiling::default(), matrix(DType::I4), matrix(DType::F32), picks)?.schedule()?)
    };
    refused_at(schedule(true), "picked", &["split a byte", "`Tile::gather`"]);
    refused_at(schedule(false), "shifted", &["split a byte", "its first column"]);
}
