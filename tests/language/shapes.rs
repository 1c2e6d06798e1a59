//! Slices, joins, reshapes and gathers of tiles, from each kind of layout.

use bittile::Target;
use bittile::prelude::*;
use serde::Serialize;

use crate::common::*;

#[derive(Clone, Copy, Debug, Serialize)]
enum Change {
    Slice([i32; 2], [i32; 2]),
    /// With the first so many of its own rows or columns, negated.
    Concat(usize, i32),
    Interleave(usize),
    /// Odd less twice even.
    Deinterleave(usize),
    Reshape([i32; 2]),
    /// Every third from -1 on.
    Gather(usize),
}

/// `source` says whether the tile is free of any layout, lies as memory likes, or is a product's sum.
#[quant_kernel(grid = [1])]
fn changed(x: Matrix<f16>, out: MatrixMut<f16>, shape: [i32; 2], source: u8, change: Change) {
    let loaded = x.load([0, 0], shape);
    let tile = match source {
        0 => loaded,
        1 => loaded.reshape(shape),
        _ => {
            let identity = Tile::row_indices(shape[1]).eq(Tile::col_indices(shape[1])).cast::<f16>();
            dot(loaded, identity, Tile::<f32>::zeros(shape)).cast()
        }
    };
    let result = match change {
        Change::Slice(at, shape) => tile.slice(at, shape),
        Change::Concat(axis, side) => tile.concat(-tile.slice([0, 0], with_side(shape, axis, side)), axis),
        Change::Interleave(axis) => tile.interleave(-tile, axis),
        Change::Deinterleave(axis) => {
            let (even, odd) = tile.deinterleave(axis);
            odd - even * 2.0
        }
        Change::Reshape(shape) => tile.reshape(shape),
        Change::Gather(axis) => tile.gather([Tile::row_indices(32), Tile::col_indices(32)][axis] * 3 - 1, axis),
    };
    out.store([0, 0], result);
}

fn with_side<T>(mut shape: [T; 2], axis: usize, side: T) -> [T; 2] {
    shape[axis] = side;
    shape
}

fn check(gpu: &Gpu, shape: [i32; 2], source: u8, change: Change) -> changed::Kernel {
    eprintln!("{shape:?} from {source}: {change:?}");
    let sides = shape.map(|side| side as usize);
    let value = |[row, col]: [usize; 2]| ((row * 67 + col) % 509) as f32;
    let to = match change {
        Change::Slice(_, to) | Change::Reshape(to) => to,
        Change::Concat(axis, side) => with_side(shape, axis, shape[axis] + side),
        Change::Interleave(axis) => with_side(shape, axis, shape[axis] * 2),
        Change::Deinterleave(axis) => with_side(shape, axis, shape[axis] / 2),
        Change::Gather(axis) => with_side(shape, axis, 32),
    };
    let x = gpu.tensor(DType::F16, sides, |row, col| value([row, col]));
    let mut out = gpu.poisoned(DType::F16, to.map(|side| side as usize));
    let kernel = changed::prepare(&gpu.device, &x, &out, shape, source, change).unwrap();
    kernel.launch(&gpu.stream, &x, &mut out).unwrap();
    gpu.expect(&out, |row, col| {
        let (at, flat) = ([row, col], row * to[1] as usize + col);
        let along = |axis, index| value(with_side(at, axis, index));
        match change {
            Change::Slice(start, _) => value([row + start[0] as usize, col + start[1] as usize]),
            Change::Concat(axis, _) => at[axis].checked_sub(sides[axis]).map_or(value(at), |index| -along(axis, index)),
            Change::Interleave(axis) => along(axis, at[axis] / 2) * [1.0, -1.0][at[axis] % 2],
            Change::Deinterleave(axis) => along(axis, 2 * at[axis] + 1) - 2.0 * along(axis, 2 * at[axis]),
            Change::Reshape(_) => value([flat / sides[1], flat % sides[1]]),
            Change::Gather(axis) if (1..=sides[axis]).contains(&(3 * at[axis])) => along(axis, 3 * at[axis] - 1),
            Change::Gather(_) => 0.0,
        }
    });
    kernel
}

#[test]
fn every_change_of_shape_from_every_layout() {
    use Change::*;
    let (gpus, mut turn) = (["sim:t4", "sim:a100", "sim:h100", "sim:b200"].map(Gpu::open), 0);
    for (shape @ [rows, cols], sources) in [([32, 64], 3), ([24, 48], 3), ([2, 6], 2)] {
        let halves = [Slice([0, cols / 2], [rows, cols / 2]), Slice([rows / 2, 0], [rows / 2, cols])];
        let pieces = [Slice([1, 3], [rows - 1, 3]), Slice([0, 4], [1, 2]), Slice([rows - 1, cols - 1], [1, 1])];
        let along =
            |axis| [Concat(axis, shape[axis]), Concat(axis, 1), Interleave(axis), Deinterleave(axis), Gather(axis)];
        let others = [Slice([0, 0], [rows, cols - 2]), Reshape([cols, rows]), Reshape([1, rows * cols])];
        for change in [&halves[..], &pieces, &along(0), &along(1), &others].concat() {
            for source in 0..sources {
                turn += 1;
                let kernel = check(&gpus[turn % 4], shape, source, change);
                if turn % 25 == 0 {
                    assembles(&kernel);
                }
            }
        }
    }
}

#[test]
fn halves_of_a_load_need_no_shared_memory() {
    let gpu = Gpu::open("sim:a100");
    for change in
        [Change::Slice([0, 32], [32, 32]), Change::Concat(1, 64), Change::Interleave(1), Change::Deinterleave(1)]
    {
        assert!(!check(&gpu, [32, 64], 0, change).ptx().contains(".shared"), "{change:?}");
    }
}

#[quant_kernel(grid = [1])]
fn pieces_of_weights(w: Weights, out: MatrixMut<f32>) {
    let codes = w.load([0, 0], [64, 128]).codes();
    let (even, odd) = codes.deinterleave(1);
    let pieces = [even, odd, codes.slice([0, 64], [64, 64]), codes.slice([0, 3], [64, 64])];
    (0..).zip(pieces).for_each(|(nth, piece)| out.store([0, nth * 64], piece.cast()));
    out.store([0, 256], codes.slice([40, 8], [8, 4]).cast());
    out.store([64, 0], codes.cast());
}

#[test]
fn packed_weights_come_apart_like_any_tile() {
    let gpu = Gpu::open("sim:a100");
    let w = DeviceWeights::new(&gpu.device, &random_weights("W4A16", 64, 128, 0), DType::F16).unwrap();
    let mut out = gpu.tensor(DType::F32, [128, 260], |_, _| -1.0);
    pieces_of_weights::prepare(&gpu.device, &w, &out).unwrap().launch(&gpu.stream, &w, &mut out).unwrap();
    let found = gpu.read(&out);
    let code = |row: usize, col: usize| found[(64 + row) * 260 + col];
    gpu.expect(&out, |row, col| match (row, col / 64, col % 64) {
        (..64, nth @ ..4, at) => code(row, [2 * at, 2 * at + 1, 64 + at, 3 + at][nth]),
        (..8, _, at) => code(40 + row, 8 + at),
        (64.., ..2, _) => code(row - 64, col).clamp(0.0, 15.0),
        _ => -1.0,
    });
}

#[test]
fn pieces_that_do_not_exist_are_refused() {
    let x = MatrixSpec::new(DType::F16, 64, 16);
    let trace = |change| changed::trace(Target::new(8, 0).unwrap(), Tiling::default(), x, x, [3, 64], 0, change);
    refused_here(trace(Change::Slice([0, 40], [3, 32])), &["3x64", "no piece of 3x32 at [0, 40]"]);
    refused_here(trace(Change::Slice([-1, 0], [1, 1])), &["no piece"]);
    refused_here(trace(Change::Deinterleave(0)), &["no pairs along axis 0"]);
    refused_here(trace(Change::Interleave(2)), &["axes 0 and 1, not 2"]);
    refused_here(trace(Change::Reshape([5, 5])), &["3x64", "5x5"]);
}
