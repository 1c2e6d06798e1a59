//! Products of plain matrices, of packed weights, and of other products.

use bittile::formats::{ScaleLayout, reference};
use bittile::prelude::*;

use crate::common::*;

/// `out = a · b`. An operand that is `flipped` lies transposed in memory.
#[quant_kernel(grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)])]
fn matmul<A: Number>(
    a: Matrix<Any>,
    b: Matrix<Any>,
    out: MatrixMut<A>,
    depth: Scalar<i32>,
    flipped: [bool; 2],
    t: Tiling,
) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::zeros([t.m, t.n]);
    for k in range(0, depth, t.k) {
        let a = if flipped[0] { a.load([k, row], [t.k, t.m]).t() } else { a.load([row, k], [t.m, t.k]) };
        let b = if flipped[1] { b.load([col, k], [t.n, t.k]).t() } else { b.load([k, col], [t.k, t.n]) };
        sum = dot(a, b, sum);
    }
    out.store([row, col], sum);
}

fn check_matmul(gpu: &Gpu, [dtype, sums]: [DType; 2], [m, n, k]: [usize; 3], flipped: [bool; 2], tiling: Tiling) {
    eprintln!("{dtype} {m}x{n}x{k}, flipped {flipped:?}, {tiling}");
    let operand = |seed, [rows, cols]: [usize; 2], flipped| match flipped {
        true => gpu.tensor(dtype, [cols, rows], |row, col| small(seed)(col, row)),
        false => gpu.tensor(dtype, [rows, cols], small(seed)),
    };
    let (a, b, mut out) = (operand(1, [m, k], flipped[0]), operand(2, [k, n], flipped[1]), gpu.poisoned(sums, [m, n]));
    let kernel = matmul::prepare_with(&gpu.device, tiling, &a, &b, &out, 0, flipped).unwrap();
    kernel.launch(&gpu.stream, &a, &b, &mut out, k as i32).unwrap();
    let (a, b) = (table([m, k], small(1)), table([k, n], small(2)));
    gpu.expect(&out, |row, col| (0..k).map(|i| a[row * k + i] * b[i * n + col]).sum());
}

#[test]
fn either_operand_may_lie_either_way() {
    on_each_gpu(|gpu| {
        for flipped in [[false, true], [false, false], [true, true], [true, false]] {
            check_matmul(gpu, [DType::F16, DType::F32], [24, 80, 136], flipped, Tiling::new(16, 64, 64));
            check_matmul(gpu, [DType::F16, DType::F32], [72, 80, 200], flipped, Tiling::new(64, 64, 64));
        }
    });
}

#[test]
fn every_operand_type_of_a_gpu_multiplies() {
    on_each_gpu(|gpu| {
        let types = [
            [DType::Bf16, DType::F32],
            [DType::I8, DType::I32],
            [DType::I8, DType::F32],
            [DType::I4, DType::I32],
            [DType::E4m3, DType::F32],
        ];
        for types in types.into_iter().filter(|&[dtype, _]| gpu.device.info().target().unwrap().multiplies(dtype)) {
            check_matmul(gpu, types, [11, 48, 288], [false, true], Tiling::new(16, 64, 128));
        }
        check_matmul(gpu, [DType::I8, DType::I32], [11, 48, 160], [false, false], Tiling::new(16, 32, 64).warps(2));
    });
}

#[test]
fn odd_widths_and_empty_sums_multiply() {
    on_each_gpu(|gpu| {
        check_matmul(gpu, [DType::F16, DType::F32], [5, 19, 77], [false, true], Tiling::new(8, 32, 32).warps(1));
        // The right side has no rows, and the loop still reads it.
        let (a, b) = (gpu.tensor(DType::F16, [64, 64], small(1)), gpu.poisoned(DType::F16, [0, 64]));
        let mut out = gpu.poisoned(DType::F32, [64, 64]);
        let kernel =
            matmul::prepare_with(&gpu.device, Tiling::new(64, 64, 64), &a, &b, &out, 0, [false, true]).unwrap();
        for depth in [64, 0] {
            kernel.launch(&gpu.stream, &a, &b, &mut out, depth).unwrap();
            gpu.expect(&out, |_, _| 0.0);
        }
    });
}

/// `out = softmax(q · keysᵀ / 64) · values`, with a running maximum.
#[quant_kernel(grid = [q.rows().div_ceil(t.m)])]
fn attention(q: Matrix<f16>, keys: Matrix<f16>, values: Matrix<f16>, out: MatrixMut<f32>, t: Tiling) {
    let row = block_id(0) * t.m;
    let q = q.load((row, 0), [t.m, t.k]);
    let (mut largest, mut total) = (Tile::<f32>::full([t.m, 1], -1e30), Tile::<f32>::zeros([t.m, 1]));
    let mut sum = Tile::<f32>::zeros([t.m, t.k]);
    for key in range(0, keys.rows(), t.n) {
        let scores = dot(q, keys.load((key, 0), [t.n, t.k]).t(), Tile::<f32>::zeros([t.m, t.n])) / 64.0;
        let scores = (key + Tile::col_indices(t.n)).lt(keys.rows()).select(scores, -1e30);
        let now = largest.max(scores.max_along(1));
        let (weights, fade) = ((scores - now).exp(), (largest - now).exp());
        (largest, total) = (now, total * fade + weights.sum(1));
        sum = dot(weights.cast(), values.load((key, 0), [t.n, t.k]), sum * fade);
    }
    out.store((row, 0), sum / total);
}

#[test]
fn a_dot_feeds_a_dot() {
    let (m, length, width) = (21, 100, 64);
    let score = |row, key| ((0..width).map(|i| small(1)(row, i) * small(2)(key, i)).sum::<f32>() / 64.0).exp();
    let scores = table([m, length], score);
    on_each_gpu(|gpu| {
        let [q, keys, values] =
            [(1, m), (2, length), (3, length)].map(|(seed, rows)| gpu.tensor(DType::F16, [rows, width], small(seed)));
        for tiling in [Tiling::new(16, 32, 64).warps(2), Tiling::new(64, 64, 64).stages(2)] {
            let mut out = gpu.poisoned(DType::F32, [m, width]);
            let kernel = attention::prepare_with(&gpu.device, tiling, &q, &keys, &values, &out).unwrap();
            kernel.launch(&gpu.stream, &q, &keys, &values, &mut out).unwrap();
            gpu.expect_within(&out, 1e-3, |row, col| {
                let scores = &scores[row * length..][..length];
                (0..length).map(|key| scores[key] * small(3)(key, col)).sum::<f32>() / scores.iter().sum::<f32>()
            });
        }
    });
}

/// Writes the weights twice: decoded by hand, and then by the language.
#[quant_kernel(grid = [w.rows().div_ceil(32), w.cols().div_ceil(64)])]
fn decode(w: Weights, by_hand: MatrixMut<f32>, built_in: MatrixMut<f32>) {
    let at = [block_id(0) * 32, block_id(1) * 64];
    let tile = w.load(at, [32, 64]);
    by_hand.store(at, (tile.codes() - tile.zeros()).cast::<f32>() * tile.scales());
    built_in.store(at, Scaled::from(tile).dequantize());
}

#[test]
fn codes_zeros_and_scales_decode_to_the_checkpoints_weights() {
    on_each_gpu(|gpu| {
        for scheme in ["w=int4:g32,a=f16", "w=int3:g16:zp,a=f16", "w=int7:channel:zp,a=f16", "w=int8:b16x128:f32,a=f16"]
        {
            let (matrix, shape) = (random_weights(scheme, 40, 160, 1), [40, 160]);
            let (w, expected) =
                (DeviceWeights::new(&gpu.device, &matrix, DType::F16).unwrap(), matrix.dequantize().unwrap());
            let (mut by_hand, mut built_in) = (gpu.poisoned(DType::F32, shape), gpu.poisoned(DType::F32, shape));
            let kernel = decode::prepare(&gpu.device, &w, &by_hand, &built_in).unwrap();
            kernel.launch(&gpu.stream, &w, &mut by_hand, &mut built_in).unwrap();
            [by_hand, built_in].iter().for_each(|out| gpu.expect(out, |row, col| expected[row * 160 + col]));
        }
    });
}

/// The same for weights with offsets or multipliers.
#[quant_kernel(grid = [w.rows().div_ceil(32), w.cols().div_ceil(64)])]
fn decode_compound(w: Weights, by_hand: MatrixMut<f32>, built_in: MatrixMut<f32>) {
    let at = [block_id(0) * 32, block_id(1) * 64];
    let tile = w.load(at, [32, 64]);
    let codes = if w.spec().layout.offsets { tile.codes() } else { tile.codes() - tile.zeros() };
    by_hand.store(at, codes.cast::<f32>() * tile.scales() + tile.offsets());
    built_in.store(at, Scaled::from(tile).dequantize());
}

#[test]
fn offsets_and_multipliers_reach_a_users_kernel() {
    on_each_gpu(|gpu| {
        for scheme in ["Q4_1", "Q2_K", "Q4_K", "Q6_K"] {
            let (matrix, shape) = (random_weights(scheme, 40, 288, 1), [40, 288]);
            let (w, expected) =
                (DeviceWeights::new(&gpu.device, &matrix, DType::F16).unwrap(), matrix.dequantize().unwrap());
            let (mut by_hand, mut built_in) = (gpu.poisoned(DType::F32, shape), gpu.poisoned(DType::F32, shape));
            let kernel = decode_compound::prepare(&gpu.device, &w, &by_hand, &built_in).unwrap();
            kernel.launch(&gpu.stream, &w, &mut by_hand, &mut built_in).unwrap();
            gpu.expect(&by_hand, |row, col| expected[row * 288 + col]);
            gpu.expect_within(&built_in, 1e-3, |row, col| expected[row * 288 + col]);
            if matrix.scheme().offset {
                let refusal = decode::prepare(&gpu.device, &w, &by_hand, &built_in).unwrap_err().to_string();
                assert!(refusal.contains("offsets, not zero points"), "{refusal}");
            }
        }
    });
}

#[test]
fn every_entry_of_a_codebook_decodes_to_its_nearest_operand() {
    on_each_gpu(|gpu| {
        let cases = ["nf4", "iq4_nl", "bnb_fp4"].into_iter().flat_map(|code| [(code, DType::F16), (code, DType::Bf16)]);
        for (code, operand) in cases.filter(|&(_, operand)| gpu.device.info().target().unwrap().multiplies(operand)) {
            let (matrix, shape) = (random_weights(&format!("w={code}:channel:f32,a=f16"), 32, 64, 1), [32, 64]);
            let w = DeviceWeights::new(&gpu.device, &matrix, operand).unwrap();
            let (mut by_hand, mut built_in) = (gpu.poisoned(DType::F32, shape), gpu.poisoned(DType::F32, shape));
            let kernel = decode::prepare(&gpu.device, &w, &by_hand, &built_in).unwrap();
            kernel.launch(&gpu.stream, &w, &mut by_hand, &mut built_in).unwrap();
            let (codes, scales) = (matrix.codes(0..32).unwrap(), matrix.scales(0..32).unwrap());
            gpu.expect(&built_in, |row, col| {
                operand.round(matrix.scheme().code.value(codes[row * 64 + col])) * scales[row]
            });
        }
    });
}

#[quant_kernel(grid = [1])]
fn write_activations(values: Matrix<i8>, scales: Matrix<f32>, out: ActivationsMut) {
    out.store_values([0, 0], values.load([0, 0], [16, 256]).cast_to(DType::I8));
    out.store_scales([0, 0], scales.load([0, 0], [16, 4]));
    out.store_row_scales(0, (Tile::row_indices(16) + 1).cast());
}

#[test]
fn activations_pass_from_kernel_to_kernel_in_every_scale_layout() {
    let (m, n, k) = (10, 72, 192);
    let (matrix, scale) =
        (random_weights("w=int4:channel,a=int8:token", n, k, 1), |row, group| small(2)(row, group).exp2());
    let input = table([m, k], |row, col| small(1)(row, col) * scale(row, col / 64) * (row + 1) as f32);
    let expected = reference::matmul(&input.into_iter().map(f64::from).collect::<Vec<_>>(), &matrix).unwrap();
    on_each_gpu(|gpu| {
        let (values, scales) = (gpu.tensor(DType::I8, [m, k], small(1)), gpu.tensor(DType::F32, [m, 3], scale));
        let w = DeviceWeights::new(&gpu.device, &matrix, DType::I8).unwrap();
        for layout in ScaleLayout::ALL {
            let spec = ActivationsSpec::new(
                values.spec().unwrap(),
                Some(InputGroups::new(64, layout, DType::E8m0)),
                true,
                false,
            );
            let (mut x, mut out) =
                (QuantizedTensor::new(&gpu.device, spec, m).unwrap(), gpu.poisoned(DType::F32, [m, n]));
            let writer = write_activations::prepare(&gpu.device, &values, &scales, &x).unwrap();
            writer.launch(&gpu.stream, &values, &scales, &mut x).unwrap();
            product::prepare(&gpu.device, &x, &w, &out, 0).unwrap().launch(&gpu.stream, &x, &w, &mut out, 0).unwrap();
            let error = reference::relative_l2(&gpu.read(&out), &expected);
            assert!(error < 1e-6, "{layout:?}: {error}");
        }
    });
}

/// With a scale for each 128 columns, and few enough sums that warps would share K.
#[quant_kernel(grid = [1])]
fn deep(x: Matrix<f16>, scales: Matrix<f16>, out: MatrixMut<f32>, depth: i32, by_hand: bool) {
    let mut sum = Tile::<f32>::zeros([16, 16]);
    for k in range(0, x.cols(), depth) {
        let (x, scales) = (x.load((0, k), [16, depth]), scales.load((0, k / 128), [16, depth / 128]));
        sum = match by_hand {
            true => dot(x, (x * scales.repeat_to([16, depth])).t(), sum),
            false => dot_scaled(x, Scaled::new(x, scales).t(), sum),
        };
    }
    out.store([0, 0], sum);
}

#[test]
fn groups_keep_their_scales_at_any_depth() {
    let gpu = Gpu::open("sim:a100");
    let x = gpu.tensor(DType::F16, [16, 768], |_, _| 1.0);
    let scales = gpu.tensor(DType::F16, [16, 6], |_, group| (1 << group) as f32);
    for (depth, by_hand) in [(256, true), (384, true), (384, false)] {
        let (tiling, mut out) = (Tiling::default().stages(2), gpu.poisoned(DType::F32, [16, 16]));
        let kernel = deep::prepare_with(&gpu.device, tiling, &x, &scales, &out, depth, by_hand).unwrap();
        kernel.launch(&gpu.stream, &x, &scales, &mut out).unwrap();
        gpu.expect(&out, |_, _| 63.0 * 128.0);
    }
}
