//! `print`, `assert`, and a tile's `Debug`.

use std::process::Command;

use bittile::prelude::*;
use bittile_test_ptxas::Cubin;

use crate::common::*;

const AWKWARD: &str = "100%s \"é\"; } // \0";

#[quant_kernel(grid = [1, 2])]
fn chatty(x: Matrix<f16>, limit: Scalar<i32>) {
    let mut sum = Tile::<f32>::zeros([64, 64]);
    for k in range(0, 128, 64) {
        print("k", k);
        sum = dot(x.load((0, k), [64, 64]), x.load((0, k), [64, 64]).t(), sum);
    }
    if when(block_id(1).eq(1)) {
        print("sum", sum);
        print("corner", x.load([0, 0], [2, 3]) / 3.0);
        print("odd", Tile::col_indices(20) - 1);
        print(AWKWARD, Tile::<u32>::zeros([1, 2]) - 1);
        print("less", Tile::row_indices(2).lt(1));
        assert(Tile::col_indices(300).lt(limit), format_args!("below {AWKWARD}"));
    }
}

/// What the launch printed, and then how it ended. It runs in a process of its own, whose output can be read.
fn output_of(gpu: &str, limit: i32) -> Vec<String> {
    let arguments = ["debugging::launches_in_a_child", "--exact", "--nocapture", "--ignored", "--quiet"];
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(arguments).env("GPU", gpu).env("LIMIT", limit.to_string()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().filter(|line| line.starts_with(file!()) || line.starts_with("ended")).map(Into::into).collect()
}

#[test]
#[ignore = "the other tests start it"]
fn launches_in_a_child() {
    let (Ok(name), Ok(limit)) = (std::env::var("GPU"), std::env::var("LIMIT")) else { return };
    let gpu = Gpu::open(&name);
    let x = gpu.tensor(DType::F16, [64, 128], small(1));
    let kernel = chatty::prepare_with(&gpu.device, Tiling::new(64, 64, 64), &x, 0).unwrap();
    Cubin::assemble(kernel.ptx()).unwrap();
    let ended = kernel.launch(&gpu.stream, &x, limit.parse().unwrap());
    println!("ended: {}", ended.err().map_or("well".into(), |error| error.to_string()));
}

/// The line of this file that starts with `code`.
fn line_of(code: &str) -> String {
    let index = include_str!("debugging.rs").lines().position(|line| line.trim_start().starts_with(code));
    format!("{}:{}", file!(), index.unwrap() + 1)
}

#[test]
fn tiles_and_scalars_print_in_order_with_their_line() {
    let line = |code: &str, block: i32, text: String| format!("{}: block (0, {block}, 0): {text}", line_of(code));
    let spaced = |values: &mut dyn Iterator<Item = f32>| Vec::from_iter(values.map(|x| x.to_string())).join(" ");
    let x = table([64, 128], small(1));
    let mut expected = Vec::from_iter((0..4).map(|at| line("print(\"k", at / 2, format!("k = {}", at % 2 * 64))));
    for (row, first) in (0..256).map(|at| (at / 4, at % 4 * 16)) {
        let sum = |col: usize| (0..128).fold(0.0, |sum, k| sum + x[row * 128 + k] * x[col * 128 + k]);
        let sums = spaced(&mut (first..first + 16).map(sum));
        expected.push(line("print(\"sum", 1, format!("sum[{row}, {first}..] = {sums}")));
    }
    for row in 0..2 {
        let third = |x: &f32| format!("{:.6e}", DType::F16.round(x / 3.0)).parse().unwrap();
        let thirds = spaced(&mut x[128 * row..][..3].iter().map(third));
        expected.push(line("print(\"corner", 1, format!("corner[{row}] = {thirds}")));
    }
    for first in (0..20).step_by(4) {
        let values = spaced(&mut (first - 1..first + 3).map(|x| x as f32));
        expected.push(line("print(\"odd", 1, format!("odd[0, {first}..] = {values}")));
    }
    expected.push(line("print(AWK", 1, "100%s \"é\"; } // \\0[0] = 4294967295 4294967295".into()));
    expected.extend([0, 1].map(|row| line("print(\"less", 1, format!("less[{row}] = {}", 1 - row))));
    expected.push("ended: well".into());
    for gpu in ["sim:t4", "sim:a100", "sim:h100", "sim:b200"] {
        assert_eq!(output_of(gpu, 300), expected, "{gpu}");
    }
}

#[test]
fn one_false_element_stops_the_kernel_after_what_it_printed() {
    let lines = output_of("sim:h100", 299);
    let [.., printed, ended] = &lines[..] else { panic!("{lines:?}") };
    let report = format!("`below 100%s \"é\"; }} // \\0` at {} failed", line_of("assert(Tile"));
    assert!(printed.ends_with("less[1] = 0") && ended.contains(&report) && ended.contains("(0, 1, 0)"), "{ended}");
}

#[quant_kernel(grid = [1])]
fn described(x: Matrix<Any>) {
    let tile = x.load([0, 0], [8, 32]);
    let text = format!("{tile:?} {:?} {:?}", tile.cast::<f16>().t(), x.rows().lt(1));
    assert_eq!(text, "Tile<e4m3>[8x32] Tile<f16>[32x8] Tile<bool>[1x1]");
}

#[test]
fn debug_shows_the_type_and_the_shape() {
    let target = bittile::Target::new(9, 0).unwrap();
    described::trace(target, Tiling::default(), MatrixSpec::new(DType::E4m3, 32, 16)).unwrap();
}
