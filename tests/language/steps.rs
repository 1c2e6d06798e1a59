//! `while` loops, and loops whose step has any sign.

use bittile::prelude::*;

use crate::common::*;

#[quant_kernel(grid = [1])]
fn walk(out: MatrixMut<i32>, start: Scalar<i32>, end: Scalar<i32>, step: Scalar<i32>, fixed: Option<[i32; 3]>) {
    let [start, end, step] = fixed.map_or([start, end, step], |bounds| bounds.map(IntoTile::into_tile));
    let mut hash = 1.into_tile();
    for i in range(start, end, step) {
        hash = hash * 31 + i;
    }
    out.store([0, 0], hash);
}

#[test]
fn steps_of_either_sign_reach_the_ends_of_i32() {
    let gpu = Gpu::open("sim:a100");
    let mut out = gpu.poisoned(DType::I32, [1, 1]);
    let free = walk::prepare(&gpu.device, &out, 0, 0, 0, None).unwrap();
    assembles(&free);
    let (min, max) = (i32::MIN, i32::MAX);
    let small = [[192, -1, -64], [192, 0, -64], [5, 5, -1], [0, 9, -2], [9, 0, 2], [-3, 8, 3], [0, 9, 0], [9, 0, 0]];
    let large = [[max, min, min], [max, min, -(1 << 30)], [min, max, max], [min + 5, min, -4], [max - 5, max, 4]];
    for bounds @ [start, end, step] in small.into_iter().chain(large) {
        let indices = (0..).map(|trip| i64::from(start) + trip * i64::from(step));
        let indices = indices.take_while(|&i| step > 0 && i < end.into() || step < 0 && i > end.into());
        let hash = indices.fold(1u32, |hash, i| hash.wrapping_mul(31).wrapping_add(i as u32));
        let fixed = walk::prepare(&gpu.device, &out, 0, 0, 0, Some(bounds));
        let fixed = if step == 0 {
            refused_here(fixed, &["step", "zero"]);
            None
        } else {
            Some(fixed.unwrap())
        };
        for kernel in fixed.iter().chain([&free]) {
            kernel.launch(&gpu.stream, &mut out, start, end, step).unwrap();
            assert_eq!(gpu.read_words(&out), [hash], "{bounds:?}");
        }
    }
}

#[quant_kernel(grid = [1])]
fn squared(x: Matrix<f16>, out: MatrixMut<f32>, last: Scalar<i32>, form: u8) {
    let (mut sum, tile) = (Tile::<f32>::zeros([64, 64]), |k: Scalar<i32>| x.load((0, k), [64, 64]));
    let mut left = last;
    if form == 0 {
        for k in range(last * 64, -1, -64) {
            sum = dot(tile(k), tile(k).t(), sum);
        }
    } else if form == 1 {
        while when(left.ge(0)) {
            sum = dot(tile(left * 64), tile(left * 64).t(), sum);
            left -= 1;
        }
    } else {
        while when(left.ge(0)) {
            for k in range(left * 64, left * 64 + 64, 64) {
                sum = dot(tile(k), tile(k).t(), sum);
            }
            left -= 1;
        }
    }
    out.store([0, 0], sum);
}

#[test]
fn products_run_backwards_and_in_while_loops() {
    for gpu in ["sim:a100", "sim:h100", "sim:b200"].map(Gpu::open) {
        let (x, mut out) = (gpu.tensor(DType::F16, [64, 320], small(1)), gpu.poisoned(DType::F32, [64, 64]));
        let values = table([64, 320], small(1));
        for form in 0..3 {
            let kernel = squared::prepare(&gpu.device, &x, &out, 0, form).unwrap();
            let copies = |name: &String| name == "cp.async" || name == "tma";
            assert_eq!(kernel.summary().instructions.iter().any(copies), form != 1);
            let traced = squared::trace(
                gpu.device.info().target().unwrap(),
                kernel.tiling(),
                x.spec().unwrap(),
                out.spec().unwrap(),
                form,
            );
            assert_eq!(traced.unwrap().warnings().len(), usize::from(form == 1));
            for last in [3, -1] {
                kernel.launch(&gpu.stream, &x, &mut out, last).unwrap();
                let depth = 64 * (last + 1) as usize;
                gpu.expect(&out, |row, col| (0..depth).map(|k| values[row * 320 + k] * values[col * 320 + k]).sum());
            }
        }
    }
}

/// Each `form` hides one side or both from the pipeline.
#[quant_kernel(grid = [1])]
fn unpipelined(x: Matrix<f16>, cache: MatrixMut<f16>, out: MatrixMut<f32>, form: usize) {
    let (mut sum, mut counted) = (Tile::<f32>::zeros([64, 128]), 0.into_tile());
    for k in range(0, 256, 64) {
        let a = match form {
            0 | 1 => x.load((0, counted), [64, 64]),
            2 => cache.load((0, k), [64, 64]),
            _ => x.load((0, k), [64, 64]),
        };
        let b = match form {
            0 | 3 => x.load((0, counted), [128, 64]),
            4 => cache.load((0, k), [128, 64]),
            5 => x.load((0, k - 8), [128, 128]).slice([0, 8], [128, 64]),
            _ => x.load((0, k), [128, 64]),
        };
        sum = dot(a, b.t(), sum);
        counted = k + 64;
    }
    out.store([0, 0], sum);
}

#[test]
fn loads_that_cannot_be_pipelined_run_with_a_warning() {
    let (carried, written) = ("what the loop computes", "may write `cache`");
    let values = table([128, 256], small(1));
    let sums = table([64, 128], |row, col| (0..256).map(|k| values[row * 256 + k] * values[col * 256 + k]).sum());
    for gpu in ["sim:a100", "sim:h100", "sim:b200"].map(Gpu::open) {
        let [x, mut cache] = [(); 2].map(|()| gpu.upload(DType::F16, [128, 256], &values));
        for (form, cause) in [carried, carried, written, carried, written, "slots"].into_iter().enumerate() {
            let mut out = gpu.poisoned(DType::F32, [64, 128]);
            let kernel = unpipelined::prepare(&gpu.device, &x, &cache, &out, form).unwrap();
            kernel.launch(&gpu.stream, &x, &mut cache, &mut out).unwrap();
            gpu.expect(&out, |row, col| sums[row * 128 + col]);
            let traced = kernel.family().trace(gpu.device.info().target().unwrap(), kernel.tiling()).unwrap();
            let warnings = Vec::from_iter(traced.warnings().iter().map(ToString::to_string));
            assert!(warnings.iter().all(|own| own.starts_with(file!()) && own.contains(cause)), "{warnings:?}");
            assert!(!warnings.is_empty() && warnings == kernel.summary().warnings);
        }
    }
}

#[quant_kernel(grid = [out.rows()])]
fn collatz(out: MatrixMut<i32>) {
    let row = block_id(0);
    let (mut values, mut steps) = (Tile::col_indices(256) % (row * 4 + 1) + 1, Tile::<i32>::zeros([1, 256]));
    out.store((row, 256), 0.into_tile());
    while when(values.max_along(1).gt(1)) {
        steps += values.gt(1).cast::<i32>();
        values = values.eq(1).select(values, (values % 2).eq(0).select(values / 2, values * 3 + 1));
    }
    // Carries nothing but what it stores.
    while when(out.get((row, 256)).lt(row)) {
        out.store((row, 256), out.get((row, 256)) + 2);
    }
    out.store((row, 0), steps);
}

#[test]
fn while_loops_test_reductions_and_memory() {
    let next = |&x: &usize| (x > 1).then_some(if x.is_multiple_of(2) { x / 2 } else { 3 * x + 1 });
    on_each_gpu(|gpu| {
        let mut out = gpu.poisoned(DType::I32, [3, 257]);
        let kernel = collatz::prepare(&gpu.device, &out).unwrap();
        kernel.launch(&gpu.stream, &mut out).unwrap();
        assembles(&kernel);
        gpu.expect(&out, |row, col| match col {
            256 => row.next_multiple_of(2) as f32,
            _ => std::iter::successors(Some(col % (row * 4 + 1) + 1), next).count() as f32 - 1.0,
        });
    });
}
