//! The CPU time that the simulator takes for our own GEMM: `cargo bench -p bittile --bench simulator`.

use std::process::ExitCode;

use bittile::prelude::*;
use cpu_time::ProcessTime;

const SIDE: usize = 4096;
const ROWS: usize = 16;
const TARGET_SECONDS: f64 = 2.0;

fn main() -> bittile::Result<ExitCode> {
    let scheme: Scheme = "w=int4:g128,a=f16".parse()?;
    let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, SIDE, SIDE, 1)?)?;
    let (values, mut met) = (bittile::kernels::verify::random_input(&layer, ROWS, 2), true);
    println!("{ROWS} x {SIDE} x {SIDE}, {scheme}: median seconds of CPU (target: under {TARGET_SECONDS})");
    for name in ["sim:a100", "sim:h100"] {
        let device = Device::open(name)?;
        let (linear, stream) = (Linear::new(&device, &layer)?, Stream::new(&device)?);
        let x = Tensor::from_f32(&device, DType::F16, [ROWS, SIDE], &values)?;
        linear.prepare(ROWS..=ROWS)?;
        for (checks, hazards) in [("with hazard checks", true), ("values only", false)] {
            device.set_hazard_checks(hazards);
            let time = |_| {
                let start = ProcessTime::now();
                linear.run(&stream, &x).map(|_| start.elapsed().as_secs_f64())
            };
            let mut seconds = (0..5).map(time).collect::<bittile::Result<Vec<_>>>()?;
            seconds.sort_by(f64::total_cmp);
            println!("{name}, {checks}: {:.2}", seconds[2]);
            met &= seconds[2] < TARGET_SECONDS;
        }
    }
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
