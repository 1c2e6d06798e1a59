//! What a layer costs on the host: `cargo bench -p bittile --bench startup`. It needs `make tools`, and no GPU.
//!
//! Times are CPU time. The driver is the test driver with launches that do nothing, so a launch and a warm start leave
//! out what the real driver adds. A cold start has `ptxas` do the driver's assembling.

#[path = "instructions/cpu.rs"]
mod cpu;

use std::collections::HashSet;
use std::hint::black_box;
use std::path::Path;
use std::process::ExitCode;

use bittile::kernels::LinearTuning;
use bittile::prelude::*;
use bittile::tune::Search;
use bittile::{Buffer, Cache, LinearOptions, RowRange, Variant};
use bittile_test_driver::{TestDriver, cu};
use bittile_test_ptxas::Cubin;
use cpu_time::ProcessTime;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SIDE: usize = 8192;

fn median(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut samples = (0..15).map(|_| sample()).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

/// The number of default variants, and the seconds that it takes to make PTX of them, and cubins of that.
fn cold_start(device: &Device, layer: &Layer) -> Result<(usize, [f64; 2])> {
    let (before, mut modules) = (cpu::seconds()?, HashSet::new());
    for job in LinearTuning::new(device.info(), layer, LinearOptions::default(), RowRange::all())? {
        let build =
            |tiling| job.variants(tiling).iter().map(|(family, tiling)| family.build(device, *tiling)).collect();
        let variants: Vec<Variant> = device.cache().choose(device.info(), &job, build)?;
        modules.extend(variants.iter().map(|variant| variant.ptx().to_owned()));
    }
    let compiled = cpu::seconds()?;
    for ptx in &modules {
        Cubin::assemble(ptx)?;
    }
    Ok((modules.len(), [compiled - before, cpu::seconds()? - compiled]))
}

/// Milliseconds to prepare a loaded layer for every M, with the cache that a new process would find.
fn warm_start(device: &Device, layer: &Layer, folder: &Path) -> Result<f64> {
    median(|| {
        device.set_cache(Cache::in_directory(folder));
        let linear = Linear::new(device, layer)?;
        let start = ProcessTime::now();
        linear.prepare(1..=usize::MAX)?;
        let time = start.elapsed();
        assert_eq!(device.cache().counts().compiled, 0);
        Ok(time.as_secs_f64() * 1e3)
    })
}

/// As an engine leaves it. Otherwise every call to the driver is wrapped in two more.
fn make_context_current() {
    let mut context = 0usize;
    // SAFETY: these are the signatures in cuda.h.
    let statuses = unsafe { [cu!(cuDevicePrimaryCtxRetain(&raw mut context, 0i32)), cu!(cuCtxSetCurrent(context))] };
    assert_eq!(statuses, [0, 0]);
}

fn launch_nanoseconds(linear: &Linear, rows: usize) -> Result<f64> {
    let device = linear.device();
    let (stream, workspace) = (Stream::new(device)?, Buffer::new(device, linear.workspace_bytes(rows))?);
    let (x, mut out) = (Tensor::new(device, DType::F16, [rows, SIDE])?, Tensor::new(device, DType::F16, [rows, SIDE])?);
    median(|| {
        let start = ProcessTime::now();
        (0..10_000).try_for_each(|_| linear.forward(&stream, black_box(&x), &mut out, &workspace))?;
        Ok(start.elapsed().as_secs_f64() * 1e9 / 10_000.0)
    })
}

fn report(what: &str, figure: f64, target: f64, unit: &str) -> bool {
    println!("{what}: {figure:.2} {unit} (target: under {target})");
    figure < target
}

fn measure() -> Result<bool> {
    let (device, folder, scheme) = (Device::open("cuda")?, tempfile::tempdir()?, "W4A16".parse::<Scheme>()?);
    let layer = Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, SIDE, SIDE)?)?;
    println!("one {SIDE} x {SIDE} W4A16 layer on {}", device.info().name);

    device.set_cache(Cache::in_directory(folder.path()));
    let (count, [ours, assembler]) = cold_start(&device, &layer)?;
    let mut met = report(&format!("its {count} default variants, to cubins"), ours + assembler, 12.0, "s of CPU");
    met &= report("from their trace to PTX", ours / assembler, 1.5, "of the time that ptxas takes");

    let warm = warm_start(&device, &layer, folder.path())? / RowRange::all().count() as f64;
    met &= report("a warm start from the disk, for each range of M", warm, 1.0, "ms");

    let linear = Linear::new(&device, &layer)?;
    linear.prepare(1..=4096)?;
    make_context_current();
    for rows in [16, 4096] {
        met &= report(&format!("a launch with M = {rows}"), launch_nanoseconds(&linear, rows)?, 2000.0, "ns");
    }
    Ok(met)
}

fn main() -> Result<ExitCode> {
    let met = match TestDriver::is_active() {
        true => measure()?,
        false => TestDriver::new().gpu("h100").null().command(std::env::current_exe()?).status()?.success(),
    };
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
