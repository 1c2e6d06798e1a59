//! The host time of a warm launch, against a driver whose launches do nothing: `cargo bench -p bittile-runtime`.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use bittile_runtime::{Buffer, Device, Launch, Module, Result, Stream};
use bittile_test_driver::TestDriver;

const TARGET_NANOSECONDS: u128 = 2000;
const LAUNCHES: u128 = 100_000;
const ROUNDS: usize = 15;

fn median_nanoseconds() -> Result<u128> {
    let device = Device::open("cuda")?;
    let (stream, values) = (Stream::new(&device)?, Buffer::new(&device, 128)?);
    let function = Module::load(&device, include_str!("../tests/runtime/kernels.ptx"))?.function("add")?;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        for _ in 0..LAUNCHES {
            let mut params = function.params();
            params.push(black_box(1u32))?.push(values.address())?;
            // SAFETY: the buffer has a word for each thread.
            unsafe { stream.launch(&function, &Launch::new([1; 3], [32, 1, 1]), params.as_bytes()) }?;
        }
        rounds.push(start.elapsed().as_nanos() / LAUNCHES);
    }
    rounds.sort();
    Ok(rounds[ROUNDS / 2])
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let met = if TestDriver::is_active() {
        let time = median_nanoseconds()?;
        println!("a raw launch takes {time} ns, with packing and a context switch (target: {TARGET_NANOSECONDS} ns)");
        time < TARGET_NANOSECONDS
    } else {
        TestDriver::new().null().command(std::env::current_exe()?).status()?.success()
    };
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
