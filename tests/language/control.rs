//! Device loops and branches. Each kernel has a twin in plain Rust.

use bittile::prelude::*;

use crate::common::*;

#[device_fn]
fn add_up_to(end: Scalar<i32>, total: &mut Scalar<i32>, steps: &mut [Scalar<i32>; 1]) {
    for i in range(0, end, 1) {
        *total += i;
        increment(steps);
    }
}

fn increment(steps: &mut [Scalar<i32>; 1]) {
    steps[0] += 1;
}

#[quant_kernel(grid = [1])]
fn carried(x: Matrix<i32>, out: MatrixMut<i32>, start: Scalar<i32>, end: Scalar<i32>) {
    let x = x.load([0, 0], [1, 64]);
    let (mut a, mut b) = (x, x + 1);
    let mut pair = (x, 0.into_tile());
    let mut array = [x, -x];
    let mut list = vec![x; 3];
    let mut maybe = Some(x);
    let (mut total, mut steps) = (0.into_tile(), [0.into_tile()]);
    let untouched = 5;
    for i in range(start, end, 2) {
        (a, b) = (b, a + b);
        pair.0 += i;
        pair.1 = i;
        array.swap(0, 1);
        for (factor, item) in (1..).zip(list.iter_mut()) {
            if factor == 2 {
                continue;
            }
            *item += i * factor;
        }
        if let Some(ref mut value) = maybe {
            *value -= 1;
        }
        // These names hide outer ones, and must not be carried in their place.
        let (mut x, mut untouched) = (x, untouched);
        untouched += 1;
        x += untouched;
        array[0] += x;
        add_up_to(i, &mut total, &mut steps);
    }
    let results =
        [a, b, pair.0, pair.1, array[0], array[1], list[0], list[1], list[2], maybe.unwrap(), total, steps[0]];
    (0..).zip(results).for_each(|(row, result)| out.store([row, 0], result.repeat_to([1, 64])));
}

fn carried_on_host(x: i32, start: i32, end: i32) -> [i32; 12] {
    let (mut a, mut b, mut array, mut last, mut sum, mut trips, mut total, mut steps) =
        (x, x + 1, [x, -x], 0, 0, 0, 0, 0);
    for i in (start..end).step_by(2) {
        (a, b, array) = (b, a + b, [array[1] + x + 6, array[0]]);
        (last, sum, trips, total, steps) = (i, sum + i, trips + 1, total + (0..i).sum::<i32>(), steps + i.max(0));
    }
    [a, b, x + sum, last, array[0], array[1], x + sum, x, x + 3 * sum, x - trips, total, steps]
}

#[test]
fn loops_carry_variables_tuples_arrays_vecs_and_references() {
    on_each_gpu(|gpu| {
        let (x, mut out) = (gpu.tensor(DType::I32, [1, 64], small(1)), gpu.poisoned(DType::I32, [12, 64]));
        let kernel = carried::prepare(&gpu.device, &x, &out, 0, 0).unwrap();
        for (start, end) in [(0, 9), (-3, 4), (5, 6), (4, 4), (7, 2)] {
            kernel.launch(&gpu.stream, &x, &mut out, start, end).unwrap();
            gpu.expect(&out, |row, col| carried_on_host(small(1)(0, col) as i32, start, end)[row] as f32);
        }
    });
}

#[quant_kernel(grid = [out.rows()])]
fn branches(x: Matrix<f32>, out: MatrixMut<f32>, doubled: bool) {
    let row = block_id(0);
    let mut value = x.load((row, 0), [1, 256]);
    for i in range(0, row, 1) {
        if when((i % 3).eq(0)) {
            value += 1.0;
        } else if when(value.sum(1).gt(260.0)) {
            value -= value.max_along(1);
            if when(i.eq(4)) {
                value *= 3.0;
            }
        } else if doubled {
            value *= 2.0;
        } else {
            value = -value;
        }
    }
    if when(row.ne(2)) {
        out.store((row, 0), value);
    }
}

fn branches_on_host(row: usize, doubled: bool) -> Vec<f32> {
    (0..row).fold(table([1, 256], |_, col| small(1)(row, col)), |values, i| {
        let (sum, max): (f32, f32) = (values.iter().sum(), values.iter().copied().fold(f32::MIN, f32::max));
        let step = |value: f32| match i % 3 {
            0 => value + 1.0,
            _ if sum > 260.0 => (value - max) * if i == 4 { 3.0 } else { 1.0 },
            _ => value * if doubled { 2.0 } else { -1.0 },
        };
        values.into_iter().map(step).collect()
    })
}

#[test]
fn branches_nest_and_mix_with_plain_rust() {
    on_each_gpu(|gpu| {
        for doubled in [true, false] {
            let (x, mut out) =
                (gpu.tensor(DType::F32, [9, 256], small(1)), gpu.tensor(DType::F32, [9, 256], |_, _| 77.0));
            branches::prepare(&gpu.device, &x, &out, doubled).unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
            let expected: Vec<_> = (0..9).map(|row| branches_on_host(row, doubled)).collect();
            gpu.expect(&out, |row, col| if row == 2 { 77.0 } else { expected[row][col] });
        }
    });
}

/// Its parameters have the names that the generated functions use for their own.
#[quant_kernel(grid = [2, 3, stream])]
fn three_axes(device: MatrixMut<i32>, stream: Scalar<i32>, target: i32, tiling: Tiling) {
    let index = (block_id(2) * 3 + block_id(1)) * 2 + block_id(0);
    device.store((0, index), index * target + tiling.warps);
}

#[test]
fn grids_have_three_axes_and_follow_scalars() {
    let gpu = Gpu::open("sim:a100");
    let mut out = gpu.tensor(DType::I32, [1, 30], |_, _| -1.0);
    let kernel = three_axes::prepare(&gpu.device, &out, 0, 10).unwrap();
    kernel.launch(&gpu.stream, &mut out, 4).unwrap();
    gpu.expect(&out, |_, col| if col < 24 { col as f32 * 10.0 + 4.0 } else { -1.0 });
    refused(kernel.launch(&gpu.stream, &mut out, -1), &["three_axes", "grid", "-1"]);
    refused(kernel.launch(&gpu.stream, &mut out, 70_000), &["three_axes", "grid", "65535"]);
}
