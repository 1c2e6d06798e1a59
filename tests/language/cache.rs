//! What hits and what misses, and caches that are damaged, shared or cannot be written.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering};

use bittile::prelude::*;
use bittile::{Cache, EntryKind};
use bittile_test_driver::{TestDriver, calls};

use crate::common::*;

/// Starts as a new process would, and gives how many variants it compiled and how many it found.
fn start(device: &str, directory: &Path) -> (usize, usize) {
    let cache = Cache::in_directory(directory);
    run_affine(&Gpu::with_cache(device, cache.clone()));
    (cache.counts().compiled, cache.counts().cached)
}

#[test]
fn a_warm_start_compiles_nothing_even_from_a_moved_cache() {
    let folder = tempfile::tempdir().unwrap();
    let (here, there) = (folder.path().join("new/cache"), folder.path().join("moved"));
    assert_eq!(start("sim:a100", &here), (1, 0));
    assert_eq!(start("sim:a100", &here), (0, 1));
    fs::rename(&here, &there).unwrap();
    assert_eq!(start("sim:a100", &there), (0, 1));
    assert_eq!(start("sim:h100", &there), (1, 0));
    assert_eq!(start("sim:h200", &there), (0, 1));
    for entry in Cache::in_directory(&there).entries().unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(entry.path).unwrap()).contains("common.rs"));
    }
}

/// Stands for the text of a function that the kernel calls.
static HELPER: AtomicI32 = AtomicI32::new(1);

#[quant_kernel(grid = [1])]
fn calls_a_helper(out: MatrixMut<i32>) {
    out.store([0, 0], HELPER.load(Ordering::Relaxed).into_tile());
}

#[test]
fn a_change_to_any_code_that_the_kernel_runs_misses() {
    let folder = tempfile::tempdir().unwrap();
    for (value, compiled) in [(1, 1), (2, 1), (1, 0)] {
        HELPER.store(value, Ordering::Relaxed);
        let gpu = Gpu::with_cache("sim:a100", Cache::in_directory(folder.path()));
        let mut out = gpu.poisoned(DType::I32, [1, 1]);
        calls_a_helper::prepare(&gpu.device, &out).unwrap().launch(&gpu.stream, &mut out).unwrap();
        assert_eq!((gpu.read(&out), gpu.device.cache().counts().compiled), (vec![value as f32], compiled));
    }
}

#[quant_kernel(grid = [1])]
fn constant(out: MatrixMut<f32>, value: f32) {
    out.store([0, 0], value.into_tile());
}

#[test]
fn the_two_infinities_are_different_kernels() {
    let gpu = Gpu::open("sim:a100");
    let (mut out, values) = (gpu.poisoned(DType::F32, [1, 1]), [f32::INFINITY, f32::NEG_INFINITY]);
    let kernels = values.map(|value| constant::prepare(&gpu.device, &out, value).unwrap());
    for (kernel, value) in kernels.iter().zip(values) {
        kernel.launch(&gpu.stream, &mut out).unwrap();
        assert_eq!(gpu.read(&out), [value]);
    }
}

#[test]
fn a_damaged_entry_is_a_miss_and_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::in_directory(folder.path());
    start("sim:t4", folder.path());
    let another_kernel = fs::read(&cache.entries().unwrap()[0].path).unwrap();
    cache.prune(0).unwrap();
    start("sim:a100", folder.path());
    let path = cache.entries().unwrap().remove(0).path;
    let intact = fs::read(&path).unwrap();
    let mut flipped = intact.clone();
    flipped[intact.len() / 2] ^= 1;
    for damaged in [Vec::new(), intact[..intact.len() / 2].to_vec(), flipped, another_kernel] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(cache.entries().unwrap()[0].describe(), None);
        assert_eq!(start("sim:a100", folder.path()), (1, 0));
        assert_eq!(fs::read(&path).unwrap(), intact);
    }
}

#[test]
fn a_cache_that_cannot_be_written_works_from_memory() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let gpu = Gpu::with_cache("sim:a100", Cache::in_directory(file.path().join("under a file")));
    (0..2).for_each(|_| drop(run_affine(&gpu)));
    assert_eq!(gpu.device.cache().counts().compiled, 1);
}

#[test]
fn threads_and_devices_share_one_compilation() {
    let cache = Cache::in_memory();
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| run_affine(&Gpu::with_cache("sim:a100", cache.clone()))))
    });
    assert_eq!(cache.counts().compiled, 1);
}

#[test]
fn on_a_gpu_a_warm_start_does_not_assemble_either() {
    TestDriver::new().run(|| {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!((start("cuda", folder.path()), calls("cuLinkComplete")), ((1, 0), 1));
        assert_eq!((start("cuda", folder.path()), calls("cuLinkComplete")), ((0, 1), 1));
        let cubin = Cache::in_directory(folder.path()).entries().unwrap().pop().unwrap();
        assert_eq!(cubin.kind, EntryKind::Cubin);
        fs::write(cubin.path, b"torn").unwrap();
        assert_eq!((start("cuda", folder.path()), calls("cuLinkComplete")), ((0, 1), 2));
    });
}

#[test]
fn pruning_drops_the_least_recently_used_and_nothing_foreign() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::in_directory(folder.path());
    ["sim:t4", "sim:a100"].into_iter().for_each(|device| _ = start(device, folder.path()));
    let entries = cache.entries().unwrap();
    entries.iter().for_each(|entry| fs::File::open(&entry.path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap());
    let foreign = [folder.path().join("notes.txt"), entries[0].path.with_file_name("mine.entry")];
    foreign.iter().for_each(|path| fs::write(path, "keep").unwrap());

    start("sim:t4", folder.path());
    let removed = cache.prune(entries.iter().map(|entry| entry.bytes).max().unwrap()).unwrap();
    assert_eq!((removed.len(), start("sim:t4", folder.path())), (1, (0, 1)));
    assert_eq!(cache.prune(0).unwrap().len(), 1);
    assert!(cache.entries().unwrap().is_empty() && foreign.iter().all(|path| path.exists()));
}

#[test]
fn a_stored_persistent_grid_has_stream_k_unless_it_says_otherwise() {
    let streamed = Tiling::default().persistent(4);
    assert_eq!(serde_json::from_str::<Tiling>(r#"{"persistent": 4}"#).unwrap(), streamed);
    for (tiling, stream_k) in [(streamed, true), (streamed.stream_k(false), false), (Tiling::default(), false)] {
        let written = serde_json::to_value(tiling).unwrap();
        assert_eq!(written["stream_k"], stream_k);
        assert_eq!(serde_json::from_value::<Tiling>(written).unwrap(), tiling);
    }
}
