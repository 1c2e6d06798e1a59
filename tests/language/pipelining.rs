//! Loads that run ahead of their trips: those that others position, those of loops without a dot, and bytes of blocks.

use bittile::prelude::*;

use crate::common::*;

const GPUS: [&str; 4] = ["sim:t4", "sim:a100", "sim:h100", "sim:b200"];

/// Whether the last loop of the kernel waits for a load from global memory.
fn waits_in_loop(ptx: &str) -> bool {
    let lines: Vec<&str> = ptx.lines().collect();
    let back = |(end, line): (usize, &&str)| {
        let label = format!("{}:", line.split_once("bra")?.1.split_whitespace().last()?.trim_end_matches(';'));
        Some(lines[..end].iter().position(|line| line.starts_with(&label))?..end)
    };
    let main = lines.iter().enumerate().filter_map(back).max_by_key(|span| span.len()).expect("there is a loop");
    lines[main].iter().any(|line| line.contains("ld.global"))
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Route {
    /// `table` lists the rows of `w`.
    Rows,
    /// It lists places in itself, which list them.
    Twice,
    /// It lists first columns, which need not be aligned.
    Columns,
    /// As `Rows`, and the indices are also added to the sums.
    AlsoRead,
}

#[quant_kernel(grid = [1])]
fn routed(
    x: Matrix<f16>,
    w: Matrix<f16>,
    table: Matrix<i32>,
    out: MatrixMut<f32>,
    trips: Scalar<i32>,
    route: Route,
    t: Tiling,
) {
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for trip in range(0, trips, 1).pipelined() {
        let listed = table.load((trip * t.k, 0), [t.k, 1]);
        let rows = if route == Route::Twice { table.gather((listed, 0)) } else { listed };
        let (a, b) = match route {
            Route::Columns => (x.load((0, table.get((trip, 0))), [t.m, t.k]), w.load((trip * t.k, 0), [t.k, t.n])),
            _ => (x.load((0, trip * t.k), [t.m, t.k]), w.load((rows, 0), [t.k, t.n])),
        };
        sum = dot(a, b, if route == Route::AlsoRead { sum + listed.sum(0).cast::<f32>() } else { sum });
    }
    out.store([0, 0], sum);
}

#[test]
fn indices_run_ahead_of_the_loads_that_they_position() {
    let (n, k, length) = (128, 32, 224);
    let listed = |at: usize| if at.is_multiple_of(3) { at * 40 % 200 } else { at * 37 % length };
    let routes = [Route::Rows, Route::Twice, Route::Columns, Route::AlsoRead];
    for (index, (name, route)) in GPUS.into_iter().flat_map(|name| routes.map(|route| (name, route))).enumerate() {
        for m in if name < "sim:b" || name == "sim:t4" { vec![16] } else { vec![16, 64] } {
            let (gpu, tiling) = (Gpu::open(name), Tiling::new(m as i32, 128, 32).stages(2 + index as i32 % 3));
            eprintln!("{name} {route:?} {tiling}");
            let (x, w) = (gpu.tensor(DType::F16, [m, length], small(1)), gpu.tensor(DType::F16, [length, n], small(2)));
            let table = gpu.tensor(DType::I32, [length, 1], |row, _| listed(row) as f32);
            let mut out = gpu.poisoned(DType::F32, [m, n]);
            let kernel = routed::prepare_with(&gpu.device, tiling, &x, &w, &table, &out, 0, route).unwrap();
            let is_waited_for = name == "sim:t4" || m > 16 || route == Route::Columns;
            assert!(is_waited_for || !waits_in_loop(kernel.ptx()));
            assert!(name == "sim:t4" || !kernel.summary().instructions.contains(&"plain".into()));
            for trips in [7, 1] {
                kernel.launch(&gpu.stream, &x, &w, &table, &mut out, trips as i32).unwrap();
                let [x, w] =
                    [(1, [m, length]), (2, [length, n])].map(|(seed, shape)| crate::common::table(shape, small(seed)));
                let term = |row: usize, col: usize, at: usize| match route {
                    Route::Rows => x[row * length + at] * w[listed(at) * n + col],
                    Route::Twice => x[row * length + at] * w[listed(listed(at)) * n + col],
                    Route::Columns if listed(at / k) + at % k >= length => 0.0,
                    Route::Columns => x[row * length + listed(at / k) + at % k] * w[at * n + col],
                    Route::AlsoRead => x[row * length + at] * w[listed(at) * n + col] + listed(at) as f32,
                };
                gpu.expect(&out, |row, col| (0..trips * k).map(|at| term(row, col, at)).sum());
            }
        }
    }
}

/// `out = x · w`, where one position counts up and a column of others down.
#[quant_kernel(grid = [1])]
fn advancing(x: Matrix<f16>, w: Matrix<f16>, out: MatrixMut<f32>, first: Scalar<i32>, t: Tiling) {
    let (mut col, mut rows) = (0.into_tile(), w.rows() - 1 - Tile::row_indices(t.k));
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for _ in range(first, first + 15, 3).pipelined() {
        sum = dot(x.load((0, col), [t.m, t.k]), w.load((rows, 0), [t.k, t.n]), sum);
        col += t.k;
        rows -= t.k;
    }
    out.store([0, 0], sum + col.cast::<f32>());
}

#[test]
fn positions_that_advance_evenly_are_pipelined() {
    for gpu in GPUS.map(Gpu::open) {
        let (x, w) = (gpu.tensor(DType::F16, [32, 160], small(1)), gpu.tensor(DType::F16, [160, 128], small(2)));
        let mut out = gpu.poisoned(DType::F32, [32, 128]);
        let kernel = advancing::prepare_with(&gpu.device, Tiling::new(32, 128, 32), &x, &w, &out, 0).unwrap();
        assert!(gpu.device.info().sm() < 80 || !waits_in_loop(kernel.ptx()));
        kernel.launch(&gpu.stream, &x, &w, &mut out, -7).unwrap();
        gpu.expect(&out, |row, col| 160.0 + (0..160).map(|k| small(1)(row, k) * small(2)(159 - k, col)).sum::<f32>());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Asked {
    Nothing,
    Pipelined,
    PlainLoads,
}

/// The sum of the squares of each row, from every `step`th column on.
#[quant_kernel(grid = [x.rows().div_ceil(t.m)])]
fn squares(x: Matrix<f16>, out: MatrixMut<f32>, step: i32, asked: Asked, t: Tiling) {
    let (row, mut sum) = (block_id(0) * t.m, Tile::<f32>::zeros([t.m, t.n]));
    let add = |sum: Tile<f32>, col: Scalar<i32>| {
        let values = x.load([row, col], [t.m, t.n]).cast::<f32>();
        sum + values * values
    };
    match asked {
        Asked::Nothing => {
            for col in range(0, x.cols(), step) {
                sum = add(sum, col)
            }
        }
        Asked::Pipelined => {
            for col in range(0, x.cols(), step).pipelined() {
                sum = add(sum, col)
            }
        }
        Asked::PlainLoads => {
            for col in range(0, x.cols(), step).with_plain_loads() {
                sum = add(sum, col)
            }
        }
    }
    out.store((row, 0), sum.sum(1));
}

#[test]
fn a_loop_without_a_dot_is_pipelined_or_says_why_not() {
    let (usual, large) = (Tiling::new(4, 256, 64), Tiling::new(64, 256, 64).warps(8));
    for (index, (tiling, step, cause)) in
        [(usual, 256, None), (usual, 255, Some("aligned")), (large, 256, Some("slots"))].into_iter().enumerate()
    {
        let gpu = Gpu::open(GPUS[1 + index]);
        let (x, mut out) = (gpu.tensor(DType::F16, [7, 1200], small(1)), gpu.poisoned(DType::F32, [7, 1]));
        let prepare = |asked| squares::prepare_with(&gpu.device, tiling, &x, &out, step as i32, asked);
        match cause {
            Some(cause) => drop(refused(prepare(Asked::Pipelined), &[file!(), cause])),
            None => drop(prepare(Asked::Pipelined).unwrap()),
        }
        let [usual, plain] = [Asked::Nothing, Asked::PlainLoads].map(|asked| prepare(asked).unwrap());
        let warnings = &usual.summary().warnings;
        assert_eq!(warnings.len(), cause.iter().len());
        assert!(warnings.iter().zip(cause).all(|(own, cause)| own.starts_with(file!()) && own.contains(cause)));
        assert_eq!(waits_in_loop(usual.ptx()), cause.is_some());
        assert!(waits_in_loop(plain.ptx()) && plain.summary().warnings.is_empty());
        for kernel in [usual, plain] {
            kernel.launch(&gpu.stream, &x, &mut out).unwrap();
            let columns = || (0..1200).step_by(step).flat_map(|first| first..(first + 256).min(1200));
            gpu.expect(&out, |row, _| columns().map(|col| small(1)(row, col).powi(2)).sum());
        }
    }
}

/// Blocks of `size` bytes end in 16 of codes, two to a byte, and start with a factor. `order` picks the rows.
#[quant_kernel(grid = [1])]
fn blocks(x: Matrix<f16>, w: Matrix<u8>, order: Option<Matrix<i32>>, out: MatrixMut<f32>, size: i32, t: Tiling) {
    let rows = order.map_or(0.into_tile(), |order| order.load([0, 0], [t.n, 1]));
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for block in range(0, x.cols() / 32, 1).pipelined() {
        let (k, start) = (Tile::col_indices(32), block * size);
        let factors = w.load([rows, start], [t.n, 1]).cast::<i32>() & 3;
        let bytes = w.load([rows, start + (size - 16) + k % 16], [t.n, 32]).cast::<i32>();
        let codes = ((bytes >> (k / 16 * 4)) & 15) - 8;
        sum = dot(
            x.load((0, block * 32), [t.m, 32]),
            (codes.cast::<f32>() * factors.cast::<f32>()).cast::<f16>().t(),
            sum,
        );
    }
    out.store([0, 0], sum);
}

#[test]
fn bytes_of_blocks_of_any_size_are_copied_as_one_span() {
    let (n, count) = (60, 16);
    let byte = |row: usize, col: usize| (row * 89 + col * col / 3 + col * 7) % 256;
    for (index, size) in [17, 18, 20, 24, 32, 34, 48, 18].into_iter().enumerate() {
        let (name, m, gathers) = (GPUS[(index + 1) % 4], [16, 64][index / 2 % 2], index % 3 == 1);
        eprintln!("{name}: blocks of {size}, {m} rows");
        let gpu = Gpu::open(name);
        let x = gpu.tensor(DType::F16, [m, 32 * count], small(1));
        let w = gpu.tensor(DType::U8, [n, size * count], |row, col| byte(row, col) as f32);
        let order = gathers.then(|| gpu.tensor(DType::I32, [n, 1], |row, _| (n - 1 - row) as f32));
        let (tiling, mut out) = (Tiling::new(m as i32, 64, 32), gpu.poisoned(DType::F32, [m, n]));
        let kernel = blocks::prepare_with(&gpu.device, tiling, &x, &w, order.as_ref(), &out, size as i32).unwrap();
        assert!(name == "sim:t4" || !waits_in_loop(kernel.ptx()));
        kernel.launch(&gpu.stream, &x, &w, order.as_ref(), &mut out).unwrap();
        let weights = table([n, 32 * count], |row, k| {
            let (row, start) = (if gathers { n - 1 - row } else { row }, k / 32 * size);
            let code = byte(row, start + size - 16 + k % 16) >> (k % 32 / 16 * 4) & 15;
            (code as f32 - 8.0) * (byte(row, start) & 3) as f32
        });
        let x = table([m, 32 * count], small(1));
        gpu.expect(&out, |row, col| {
            (0..32 * count).map(|k| x[row * 32 * count + k] * weights[col * 32 * count + k]).sum()
        });
    }
}

/// Sums the rows that a table of pages of four rows picks.
#[quant_kernel(grid = [1])]
fn pages(x: Matrix<f16>, table: Matrix<i32>, out: MatrixMut<f32>, rows: i32, interleaves: bool) {
    let mut sum = Tile::<f32>::zeros([rows, 256]);
    for trip in range(0, table.cols(), 1).pipelined() {
        let listed = |count: i32| table.load((0, trip), [count, 1]) * 4;
        let picked = match interleaves {
            true => listed(rows / 2).interleave(listed(rows / 2) + 1, 0),
            false => listed(rows / 4).repeat_to([rows, 1]) + Tile::row_indices(rows) % 4,
        };
        sum += x.load((picked, 0), [rows, 256]).cast::<f32>();
    }
    out.store([0, 0], sum);
}

#[test]
fn repeated_indices_position_any_number_of_rows() {
    let (gpu, page) = (Gpu::open("sim:a100"), |row: usize, trip: usize| (row * 7 + trip * 13) % 25);
    let x = gpu.tensor(DType::F16, [100, 256], |row, _| row as f32);
    let table = gpu.tensor(DType::I32, [10, 5], |row, trip| page(row, trip) as f32);
    for (rows, run) in [(12, 4), (20, 4), (12, 2)] {
        let mut out = gpu.poisoned(DType::F32, [rows, 256]);
        let kernel = pages::prepare(&gpu.device, &x, &table, &out, rows as i32, run == 2).unwrap();
        kernel.launch(&gpu.stream, &x, &table, &mut out).unwrap();
        gpu.expect(&out, |row, _| (0..5).map(|trip| page(row / run, trip) * 4 + row % run).sum::<usize>() as f32);
    }
}

/// Each trip takes three blocks of 18 bytes, and reads each block's last 16 twice.
#[quant_kernel(grid = [1])]
fn three_blocks(w: Matrix<u8>, out: MatrixMut<f32>) {
    let (k, mut sum) = (Tile::col_indices(96), Tile::<f32>::zeros([8, 96]));
    for start in range(0, w.cols(), 64).pipelined() {
        sum += w.load((0, start + (k / 32 * 18 + 2 + k % 16)), [8, 96]).cast::<f32>();
    }
    out.store([0, 0], sum);
}

#[test]
fn a_span_may_have_a_width_that_is_no_power_of_two() {
    let (gpu, byte) = (Gpu::open("sim:a100"), |row: usize, col: usize| ((row * 89 + col * 7) % 256) as f32);
    let (w, mut out) = (gpu.tensor(DType::U8, [8, 320], byte), gpu.poisoned(DType::F32, [8, 96]));
    three_blocks::prepare(&gpu.device, &w, &out).unwrap().launch(&gpu.stream, &w, &mut out).unwrap();
    gpu.expect(&out, |row, k| (0..5).map(|trip| byte(row, trip * 64 + k / 32 * 18 + 2 + k % 16)).sum());
}

#[quant_kernel(grid = [1])]
fn two_rows(x: Matrix<bf16>, y: Matrix<bf16>, out: MatrixMut<f32>) {
    let mut sum = Tile::<f32>::zeros([1, 2880]);
    for row in range(0, x.rows(), 1).pipelined() {
        sum += x.load((row, 0), [1, 2880]).cast::<f32>() * y.load((row, 0), [1, 2880]).cast::<f32>();
    }
    out.store([0, 0], sum);
}

#[test]
fn the_room_for_slots_counts_their_padding() {
    let gpu = Gpu::open("sim:a100");
    let (x, out) = (gpu.poisoned(DType::Bf16, [8, 2880]), gpu.poisoned(DType::F32, [1, 2880]));
    let prepare = |stages| two_rows::prepare_with(&gpu.device, Tiling::default().warps(8).stages(stages), &x, &x, &out);
    assert!(!waits_in_loop(prepare(3).unwrap().ptx()));
    refused(prepare(4), &["not pipelined", "fewer stages"]);
}

/// Each round uses what came before twice, so that there are 2^40 paths through the columns' formula.
#[quant_kernel(grid = [1])]
fn shuffled(w: Matrix<u8>, out: MatrixMut<f32>, sums_scalars: bool) {
    let k = (0..40).fold(Tile::col_indices(64), |k, _| k ^ (k >> 1));
    let mut sum = Tile::<f32>::zeros([8, 64]);
    for start in range(0, w.cols(), 64).pipelined() {
        let none = [block_id(0), block_id(1)];
        let [_, none] = (0..if sums_scalars { 60 } else { 0 }).fold(none, |[a, b], _| [b, a + b]);
        sum += w.load((0, start + none + k), [8, 64]).cast::<f32>();
    }
    out.store([0, 0], sum);
}

#[test]
fn columns_may_come_from_a_formula_of_any_depth() {
    let (gpu, byte) = (Gpu::open("sim:a100"), |row: usize, col: usize| ((row * 89 + col * 7) % 256) as f32);
    let w = gpu.tensor(DType::U8, [8, 192], byte);
    for sums_scalars in [false, true] {
        let mut out = gpu.poisoned(DType::F32, [8, 64]);
        shuffled::prepare(&gpu.device, &w, &out, sums_scalars).unwrap().launch(&gpu.stream, &w, &mut out).unwrap();
        let col = |k: usize| (0..40).fold(k, |k, _| k ^ (k >> 1));
        gpu.expect(&out, |row, k| (0..3).map(|trip| byte(row, trip * 64 + col(k))).sum());
    }
}
