//! Reading and repacking 4-bit checkpoints from the page cache: `cargo bench -p bittile-formats`.
//!
//! Prints GB/s of packed codes: on one core by its CPU time, and on all by the clock. On Linux it adds the peak
//! resident memory. The models have 4 layers, and one has 40.

use std::path::Path;
use std::time::Instant;

use bittile_formats::{Checkpoint, DType, Error, HostTensor, PackedLayout, Result, TensorFile};
use cpu_time::ProcessTime;
use serde_json::{Value, json};

const N: usize = 4096;
const K: usize = 14336;
const GROUPS: usize = K / 128;

struct Case {
    name: &'static str,
    config: Value,
    tensors: Vec<(&'static str, HostTensor)>,
}

fn words(rows: usize, cols: usize) -> Result<HostTensor> {
    let mut bytes = vec![0; 4 * rows * cols];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    HostTensor::new(DType::I32, &[rows, cols], bytes)
}

fn ones(dtype: DType, shape: &[usize]) -> Result<HostTensor> {
    HostTensor::from_f32(dtype, shape, &vec![1.0; shape.iter().product()])
}

fn compressed_tensors() -> Result<Case> {
    let group = json!({"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}});
    let config =
        json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}});
    let shape = HostTensor::from_i32(&[2], &[N as i32, K as i32])?;
    let tensors = vec![
        ("weight_packed", words(N, K / 8)?),
        ("weight_scale", ones(DType::F16, &[N, GROUPS])?),
        ("weight_shape", shape),
    ];
    Ok(Case { name: "compressed-tensors", config, tensors })
}

fn gptq() -> Result<Case> {
    let config = json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": false});
    let tensors = vec![
        ("qweight", words(K / 8, N)?),
        ("qzeros", words(GROUPS, N / 8)?),
        ("scales", ones(DType::F16, &[GROUPS, N])?),
    ];
    Ok(Case { name: "gptq", config, tensors })
}

fn shuffled_groups() -> Result<HostTensor> {
    let mut g_idx: Vec<i32> = (0..K as i32).map(|col| col / 128).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut g_idx);
    HostTensor::from_i32(&[K], &g_idx)
}

fn gptq_act_order() -> Result<Case> {
    let mut case = gptq()?;
    case.tensors.push(("g_idx", shuffled_groups()?));
    Ok(Case { name: "gptq desc_act", ..case })
}

fn compressed_tensors_act_order() -> Result<Case> {
    let mut case = compressed_tensors()?;
    case.config["config_groups"]["0"]["weights"]["actorder"] = json!("group");
    case.tensors.push(("weight_g_idx", shuffled_groups()?));
    Ok(Case { name: "c.-tensors actorder", ..case })
}

fn awq() -> Result<Case> {
    let mut case = gptq()?;
    case.tensors[0].1 = words(K, N / 8)?;
    Ok(Case { name: "awq", config: json!({"quant_method": "awq", "bits": 4, "group_size": 128}), ..case })
}

fn nvfp4() -> Result<Case> {
    let codes = HostTensor::new(DType::U8, &[N, K / 2], words(N, K / 8)?.bytes().to_vec())?;
    let tensors = vec![
        ("weight", codes),
        ("weight_scale", ones(DType::E4m3, &[N, K / 16])?),
        ("weight_scale_2", ones(DType::F32, &[])?),
    ];
    Ok(Case { name: "nvfp4", config: json!({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}), tensors })
}

fn save(case: Case, layers: usize, folder: &Path) -> Result<&'static str> {
    std::fs::write(folder.join("config.json"), json!({"quantization_config": case.config}).to_string())?;
    let named = |layer| case.tensors.iter().map(move |(suffix, tensor)| (format!("layers.{layer}.{suffix}"), tensor));
    let tensors: Vec<(String, &HostTensor)> = (0..layers).flat_map(named).collect();
    let tensors: Vec<(&str, &HostTensor)> = tensors.iter().map(|(name, tensor)| (name.as_str(), *tensor)).collect();
    TensorFile::write(folder.join("model.safetensors"), &tensors)?;
    Ok(case.name)
}

/// The best of three loads, in GB/s of codes. `threads` of 0 means all cores.
fn speed(folder: &Path, threads: usize) -> Result<f64> {
    let load = || {
        let (clock, cpu) = (Instant::now(), ProcessTime::now());
        let checkpoint = Checkpoint::open(folder)?;
        for name in checkpoint.layer_names() {
            let matrix = checkpoint.layer(&name)?.weights.regularize(16)?.matrix;
            PackedLayout::for_matrix(&matrix, DType::F16)?.pack(&matrix, |chunk| {
                std::hint::black_box(chunk.bytes);
                Ok::<_, Error>(())
            })?;
        }
        let time = if threads == 1 { cpu.elapsed() } else { clock.elapsed() };
        Ok((checkpoint.layer_names().len() * N * K / 2) as f64 / time.as_secs_f64() / 1e9)
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(std::io::Error::other)?;
    (0..3).try_fold(0.0, |best: f64, _| pool.install(load).map(|speed| best.max(speed)))
}

fn peak_resident() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().to_owned())
}

fn main() -> Result<()> {
    println!("{N} x {K} layers, {} cores", rayon::current_num_threads());
    println!("{:<20} {:>6} {:>12} {:>14} {:>14}", "format", "layers", "GB/s, 1 core", "GB/s, all", "peak resident");
    let formats = [compressed_tensors, gptq, awq, nvfp4, gptq_act_order, compressed_tensors_act_order];
    // The large model goes first, before the allocator holds anything of the other formats.
    for (case, layers) in [(formats[0], 40)].into_iter().chain(formats.map(|case| (case, 4))) {
        let folder = tempfile::tempdir()?;
        let name = save(case()?, layers, folder.path())?;
        // Linux restarts its count of the peak, which so far includes making the files.
        std::fs::write("/proc/self/clear_refs", "5").ok();
        let (one, all) = (speed(folder.path(), 1)?, speed(folder.path(), 0)?);
        println!("{name:<20} {layers:>6} {one:>12.2} {all:>14.2} {:>14}", peak_resident().unwrap_or_default());
    }
    Ok(())
}
