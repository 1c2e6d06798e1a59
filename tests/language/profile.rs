//! The simulator's counts, by line of the kernel.

use bittile::prelude::*;

use crate::common::*;

const FIRST_LINE: u32 = line!() + 3;
#[quant_kernel(grid = [1])]
fn careless(x: Matrix<f32>, out: MatrixMut<f32>) {
    let row = x.load([0, 0], [1, 1024]);
    let strided = x.gather((0, Tile::col_indices(128) * 8));
    let picked = row.gather(Tile::col_indices(128) % 32 * 32, 1);
    out.store([0, 0], strided + picked);
}

#[test]
fn each_cost_is_at_the_line_that_causes_it() {
    let gpu = Gpu::open("sim:a100");
    let (x, mut out) = (gpu.tensor(DType::F32, [1, 1024], small(1)), gpu.poisoned(DType::F32, [1, 128]));
    let kernel = careless::prepare(&gpu.device, &x, &out).unwrap();
    gpu.device.start_profile().unwrap();
    kernel.launch(&gpu.stream, &x, &mut out).unwrap();
    let profile = gpu.device.take_profile().remove(0);
    let at = |nth: u32| {
        let location = format!("{}:{}", file!(), FIRST_LINE + nth);
        assert!(profile.to_string().contains(&location), "{profile}");
        let line = profile.source_lines.iter().find(|line| line.location.as_ref() == Some(&location)).unwrap();
        (line.global_bytes, line.sector_efficiency(), line.bank_conflicts)
    };
    let expected = [(4096, Some(1.0), 0), (512, Some(0.125), 0), (0, None, 4 * 31), (512, Some(1.0), 0)];
    assert_eq!([0, 1, 2, 3].map(at), expected, "{profile}");
    let instructions: u64 = profile.source_lines.iter().map(|line| line.instructions).sum();
    assert_eq!(instructions, profile.counters.warp_instructions);
}
