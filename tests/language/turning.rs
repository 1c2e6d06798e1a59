//! Products that the compiler turns round, chains, and operands that are read the other way than they are stored.

use bittile::prelude::*;
use bittile::{Summary, Target};

use crate::common::*;

const GPUS: [&str; 3] = ["sim:a100", "sim:h100", "sim:b200"];

/// The kinds of tensor-core instruction.
fn products(summary: &Summary) -> Vec<&str> {
    let kinds = summary.instructions.iter().filter_map(|own| own.split_once(".m")).map(|(kind, _)| kind);
    let mut kinds = Vec::from_iter(kinds.filter(|&kind| kind != "tma"));
    kinds.dedup();
    kinds
}

/// `out = a · b` in `operand`, for sides of any type. One that is `flipped` lies transposed in memory.
#[quant_kernel(grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)])]
fn matmul(
    a: Matrix<Any>,
    b: Matrix<Any>,
    out: MatrixMut<f32>,
    depth: i32,
    flipped: [bool; 2],
    operand: DType,
    t: Tiling,
) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let step = |k: Scalar<i32>, sum| {
        let a = if flipped[0] { a.load([k, row], [t.k, t.m]).t() } else { a.load([row, k], [t.m, t.k]) };
        let b = if flipped[1] { b.load([col, k], [t.n, t.k]).t() } else { b.load([k, col], [t.k, t.n]) };
        dot(a.cast_to(operand), b.cast_to(operand), sum)
    };
    let mut sum = Tile::<f32>::zeros([t.m, t.n]) + 1.0;
    if depth <= t.k {
        sum = step(0.into_tile(), sum);
    } else {
        for k in range(0, depth, t.k) {
            sum = step(k, sum);
        }
    }
    out.store([row, col], sum);
}

/// Checks a product of `depth` columns with ragged edges.
fn multiply(gpu: &Gpu, types: [DType; 3], flipped: [bool; 2], depth: usize, tiling: Tiling) -> matmul::Kernel {
    eprintln!("{} {types:?}, flipped {flipped:?}, {tiling}", gpu.device);
    let [m, n, k] = [tiling.m as usize + 32, tiling.n as usize + 32, depth];
    let operand = |side: usize, [rows, cols]: [usize; 2]| match flipped[side] {
        true => gpu.tensor(types[side], [cols, rows], |row, col| small(side as u64)(col, row)),
        false => gpu.tensor(types[side], [rows, cols], small(side as u64)),
    };
    let (a, b, mut out) = (operand(0, [m, k]), operand(1, [k, n]), gpu.poisoned(DType::F32, [m, n]));
    let kernel = matmul::prepare_with(&gpu.device, tiling, &a, &b, &out, k as i32, flipped, types[2]).unwrap();
    kernel.launch(&gpu.stream, &a, &b, &mut out).unwrap();
    let (a, b) = (table([m, k], small(0)), table([k, n], small(1)));
    gpu.expect(&out, |row, col| 1.0 + (0..k).map(|i| a[row * k + i] * b[i * n + col]).sum::<f32>());
    kernel
}

const WAYS: [[bool; 2]; 4] = [[false, true], [false, false], [true, true], [true, false]];

#[test]
fn asynchronous_instructions_read_either_side_either_way() {
    for (name, kind, dtype) in
        [("sim:h100", "wgmma", DType::F16), ("sim:b200", "tcgen05", DType::Bf16), ("sim:b200", "tcgen05", DType::E4m3)]
    {
        let gpu = Gpu::open(name);
        for (flipped, m) in WAYS.into_iter().zip([64, 32, 128, 96]) {
            let kernel = multiply(&gpu, [dtype; 3], flipped, 160, Tiling::new(m, 128, 64).stages(2));
            assert_eq!(products(kernel.summary()), [kind]);
        }
    }
}

#[test]
fn a_product_is_turned_where_only_that_has_wgmma() {
    let gpu = Gpu::open("sim:h100");
    for (types, flipped, tiling) in [
        ([DType::F16; 3], [false, true], Tiling::new(128, 32, 64).warps(8)),
        ([DType::I4, DType::F16, DType::F16], [false, false], Tiling::new(64, 64, 64)),
        ([DType::E4m3; 3], [true, true], Tiling::new(64, 64, 64)),
        ([DType::F16; 3], [false, true], Tiling::new(64, 40, 64)),
    ] {
        assert_eq!(products(multiply(&gpu, types, flipped, 160, tiling).summary()), ["wgmma"]);
    }
}

#[test]
fn narrow_sides_are_read_by_ldmatrix_either_way() {
    let narrow = [DType::I4, DType::E4m3, DType::E2m1, DType::I8];
    for (index, name) in ["sim:t4"].into_iter().chain(GPUS).enumerate() {
        let gpu = Gpu::open(name);
        for (turn, flipped) in WAYS.into_iter().enumerate() {
            let types = [narrow[(index + turn) % 4], narrow[index], DType::F16];
            let ptx = multiply(&gpu, types, flipped, 160, Tiling::new(32, 64, 64)).ptx().to_string();
            let main_loop = &ptx[ptx.find("ldmatrix").unwrap()..ptx.rfind("mma.").unwrap()];
            assert!(!main_loop.contains("ld.shared"), "{main_loop}");
        }
    }
    let gpu = Gpu::open("sim:a100");
    for (dtype, flipped) in [DType::I8, DType::I4].into_iter().flat_map(|dtype| WAYS.map(|way| (dtype, way))) {
        multiply(&gpu, [dtype; 3], flipped, 160, Tiling::new(32, 64, 64));
    }
}

#[test]
fn four_bit_sides_work_in_tiles_too_small_for_that_and_outside_loops() {
    let gpu = Gpu::open("sim:a100");
    for (depth, tiling) in [(96, Tiling::new(8, 16, 32).warps(1)), (64, Tiling::new(16, 128, 64))] {
        multiply(&gpu, [DType::I4, DType::I4, DType::F16], [true, false], depth, tiling);
    }
}

/// `out = (q · kᵀ rounded to the type of v) · v`, in which only the compiler knows the layouts.
#[quant_kernel(grid = [q.rows().div_ceil(t.m)])]
fn two_products(q: Matrix<f16>, k: Matrix<Any>, v: Matrix<Any>, out: MatrixMut<f32>, operand: DType, t: Tiling) {
    let (row, d) = (block_id(0) * t.m, q.width());
    let queries = q.load((row, 0), [t.m, d]);
    let mut sum = Tile::<f32>::zeros([t.m, d]);
    for key in range(0, k.rows(), t.n) {
        let scores = dot(queries, k.load((key, 0), [t.n, d]).cast::<f16>().t(), Tile::<f32>::zeros([t.m, t.n]));
        let scores = (scores - scores.max_along(1)).max(-8.0);
        sum = dot(scores.cast_to(operand), v.load((key, 0), [t.n, d]).cast_to(operand), sum);
    }
    out.store((row, 0), sum);
}

#[test]
fn sums_are_the_next_operand_without_leaving_their_registers() {
    let (m, length) = (70, 128);
    for (name, stored, operand, d, tiling) in [
        ("sim:a100", DType::F16, DType::F16, 80, Tiling::new(64, 32, 64)),
        ("sim:a100", DType::I4, DType::F16, 64, Tiling::new(128, 64, 64)),
        ("sim:a100", DType::I8, DType::I8, 64, Tiling::new(64, 64, 64)),
        ("sim:h100", DType::F16, DType::F16, 96, Tiling::new(64, 128, 64)),
        ("sim:h100", DType::E4m3, DType::F16, 64, Tiling::new(64, 64, 64)),
        ("sim:b200", DType::F16, DType::F16, 64, Tiling::new(128, 64, 64).warps(8)),
        ("sim:t4", DType::F16, DType::F16, 32, Tiling::new(32, 32, 64).warps(2)),
    ] {
        eprintln!("{name} {stored} as {operand}, {tiling}");
        let gpu = Gpu::open(name);
        let [k, v] = [2, 3].map(|seed| gpu.tensor(stored, [length, d], small(seed)));
        let (q, mut out) = (gpu.tensor(DType::F16, [m, d], small(1)), gpu.poisoned(DType::F32, [m, d]));
        let kernel = two_products::prepare_with(&gpu.device, tiling.stages(2), &q, &k, &v, &out, operand).unwrap();
        kernel.launch(&gpu.stream, &q, &k, &v, &mut out).unwrap();

        let (q, k, v) = (table([m, d], small(1)), table([length, d], small(2)), table([length, d], small(3)));
        let mut scores = table([m, length], |row, key| (0..d).map(|i| q[row * d + i] * k[key * d + i]).sum());
        for run in scores.chunks_mut(tiling.n as usize) {
            let top = run.iter().copied().fold(f32::MIN, f32::max);
            run.iter_mut().for_each(|score| *score = (*score - top).max(-8.0));
        }
        gpu.expect(&out, |row, col| (0..length).map(|key| scores[row * length + key] * v[key * d + col]).sum());
        let writes_shared = kernel.ptx().contains("st.shared") || kernel.ptx().contains("stmatrix");
        assert!(name == "sim:t4" || stored != DType::F16 || !writes_shared);
        let main_loop = &kernel.ptx()[kernel.ptx().find("mma").unwrap()..kernel.ptx().rfind("mma").unwrap()];
        assert!(name == "sim:t4" || !main_loop.contains("st.shared") && !main_loop.contains("stmatrix"));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Chain {
    Accumulated,
    /// Each product starts from zero, and is scaled and added.
    Added,
    Packed,
}

/// `out = x · wᵀ`, with `parts` dots in each trip.
#[quant_kernel(grid = [1])]
fn chained(x: Matrix<f16>, w: Matrix<f16>, packed: Weights, out: MatrixMut<f32>, how: Chain, parts: i32, t: Tiling) {
    let (mut sum, depth) = (Tile::<f32>::zeros([t.m, t.n]), t.k / parts);
    for start in range(0, x.cols(), t.k) {
        for part in 0..parts {
            let k = start + part * depth;
            let (x, w) = (x.load((0, k), [t.m, depth]), w.load((0, k), [t.n, depth]).t());
            sum = match how {
                Chain::Accumulated => dot(x, w, sum),
                Chain::Added => sum + dot(x + x, w, Tile::<f32>::zeros([t.m, t.n])) * 0.5,
                Chain::Packed => dot_scaled(x, packed.load((0, k), [t.n, depth]).t(), sum),
            };
        }
    }
    out.store([0, 0], sum);
}

#[test]
fn a_chain_of_dots_has_one_accumulator() {
    let (m, n, k) = (64, 128, 512);
    let matrix = random_weights("w=int4:channel,a=f16", n, k, 1);
    let (input, weights) = (table([m, k], small(1)), matrix.dequantize().unwrap());
    for name in GPUS {
        let gpu = Gpu::open(name);
        let (x, packed) =
            (gpu.upload(DType::F16, [m, k], &input), DeviceWeights::new(&gpu.device, &matrix, DType::F16));
        let (plain, packed) = (table([n, k], small(2)), packed.unwrap());
        let w = gpu.upload(DType::F16, [n, k], &plain);
        for (how, parts, depth) in [(Chain::Accumulated, 8, 128), (Chain::Added, 8, 128), (Chain::Packed, 4, 256)] {
            eprintln!("{name} {how:?}");
            let (tiling, mut out) = (Tiling::new(64, 128, depth).stages(2), gpu.poisoned(DType::F32, [m, n]));
            let prepare =
                |parts| chained::prepare_with(&gpu.device, tiling, &x, &w, &packed, &out, how, parts).unwrap();
            let (whole, kernel) = (prepare(1), prepare(parts));
            assert!(
                kernel.summary().least_registers
                    <= whole.summary().least_registers + 64 * u32::from(how == Chain::Added)
            );
            assert_eq!(products(kernel.summary()), products(whole.summary()));
            kernel.launch(&gpu.stream, &x, &w, &packed, &mut out).unwrap();
            let (w, tolerance) = if how == Chain::Packed { (&weights, 1e-4) } else { (&plain, 0.0) };
            gpu.expect_within(&out, tolerance, |row, col| (0..k).map(|i| input[row * k + i] * w[col * k + i]).sum());
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Weighted {
    /// `dy · w`.
    Scaled,
    Dequantized,
    ByHand,
    /// `(wᵀ · dyᵀ)ᵀ`.
    OnTheLeft,
    /// The same as the first in one step, with no loop.
    AtOnce,
}

/// `dx = dy · w`. The tiles reach past the weights.
#[quant_kernel(grid = [dx.rows().div_ceil(t.m), dx.cols().div_ceil(t.n)])]
fn backward(dy: Matrix<f16>, w: Weights, dx: MatrixMut<f32>, how: Weighted, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    if how == Weighted::AtOnce {
        sum = dot_scaled(dy.load((row, 0), [t.m, 128]), w.load((0, col), [128, t.n]), sum);
    } else {
        for n in range(0, dy.cols(), t.k) {
            let (dy, w) = (dy.load([row, n], [t.m, t.k]), w.load([n, col], [t.k, t.n]));
            sum = match how {
                Weighted::Dequantized => dot(dy, Scaled::from(w).dequantize().cast(), sum),
                Weighted::ByHand => dot(dy, ((w.codes() - w.zeros()).cast::<f32>() * w.scales()).cast(), sum),
                Weighted::OnTheLeft => dot_scaled(w.t(), dy.t(), sum.t()).t(),
                _ => dot_scaled(dy, w, sum),
            };
        }
    }
    dx.store([row, col], sum);
}

#[test]
fn packed_weights_are_multiplied_down_their_columns() {
    let (m, n, k) = (20, 104, 160);
    let dy = table([m, n], small(1));
    let tilings = [Tiling::new(32, 128, 64), Tiling::new(32, 64, 32), Tiling::new(32, 128, 32).warps(8)];
    let ways = [Weighted::Scaled, Weighted::ByHand, Weighted::OnTheLeft, Weighted::Dequantized, Weighted::AtOnce];
    let packings = [
        ("w=int4:g32:zp,a=f16", DType::F16),
        ("w=int3:g16:zp,a=f16", DType::F16),
        ("w=int2:g32,a=f16", DType::F16),
        ("w=int6:g32,a=f16", DType::I8),
        ("w=int3:g32:zp,a=f16", DType::I4),
        ("w=int7:channel:zp,a=f16", DType::Bf16),
        ("w=int5:g32:zp,a=f16", DType::I8),
    ];
    for (index, (scheme, operand)) in packings.into_iter().cycle().take(15).enumerate() {
        let (how, tiling) = (ways[index % 5], tilings[index / 2 % 3]);
        let gpu = Gpu::open(if operand == DType::I4 { "sim:a100" } else { GPUS[index % 3] });
        eprintln!("{} {scheme} for {operand}, {how:?}, {tiling}", gpu.device);
        let matrix = random_weights(scheme, n, k, 1);
        let (w, weights) = (DeviceWeights::new(&gpu.device, &matrix, operand).unwrap(), matrix.dequantize().unwrap());
        let (gradient, mut dx) = (gpu.upload(DType::F16, [m, n], &dy), gpu.poisoned(DType::F32, [m, 256]));
        let kernel = backward::prepare_with(&gpu.device, tiling, &gradient, &w, &dx, how).unwrap();
        kernel.launch(&gpu.stream, &gradient, &w, &mut dx).unwrap();
        let weight = |row: usize, col: usize| if col < k { weights[row * k + col] } else { 0.0 };
        let expected = table([m, 256], |row, col| (0..n).map(|i| dy[row * n + i] * weight(i, col)).sum());
        let error = bittile::formats::reference::relative_l2(&gpu.read(&dx), &expected);
        assert!(error < 5e-4, "{error}");
        let main_loop = &kernel.ptx()[kernel.ptx().find("mma").unwrap()..kernel.ptx().rfind("mma").unwrap()];
        assert!(how == Weighted::AtOnce || !main_loop.contains("st.shared") && !main_loop.contains("stmatrix"));
    }
}

/// `out = (w · xᵀ)ᵀ`, or the same with the weights on the right.
#[quant_kernel(grid = [1])]
fn forward(x: Activations, w: Weights, out: MatrixMut<f32>, on_the_left: bool, t: Tiling) {
    let mut sum = Tile::<f32>::zeros(if on_the_left { [t.n, t.m] } else { [t.m, t.n] });
    for k in range(0, x.cols(), t.k) {
        let (x, w) = (x.load((0, k), [t.m, t.k]), w.load((0, k), [t.n, t.k]));
        sum = if on_the_left { dot_scaled(w, x.t(), sum) } else { dot_scaled(x, w.t(), sum) };
    }
    out.store([0, 0], if on_the_left { sum.t() } else { sum });
}

#[test]
fn weights_on_the_left_compile_to_the_same_code() {
    let w = DeviceWeights::spec_of(&[random_weights("w=int4:channel,a=f16", 128, 256, 1)], DType::F16).unwrap();
    let x = ActivationsSpec::new(MatrixSpec::new(DType::F16, 256, 16), None, false, false);
    for major in [8, 9, 10] {
        let [left, right] = [true, false].map(|on_the_left| {
            let (target, out) = (Target::new(major, 0).unwrap(), MatrixSpec::new(DType::F32, 128, 16));
            let traced = forward::trace(target, Tiling::new(40, 128, 64), x, w, out, on_the_left).unwrap();
            traced.schedule().unwrap().summary().clone()
        });
        assert_eq!(left, right);
    }
}
