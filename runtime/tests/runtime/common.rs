//! Kernels, cases and checks that several test modules use.

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use bittile_runtime::{Buffer, Device, Function, Launch, Module, Result, Stream};

pub const KERNELS: &str = include_str!("kernels.ptx");

/// The number of `u32`s that [`add`] changes.
pub const WORDS: usize = 32;

pub fn kernel(device: &Device, name: &str) -> Function {
    Module::load(device, KERNELS).unwrap().function(name).unwrap()
}

pub fn one_warp() -> Launch {
    Launch::new([1; 3], [32, 1, 1])
}

pub fn launch(stream: &Stream, function: &Function, launch: Launch, step: u32, address: u64) -> Result<()> {
    unsafe { stream.launch(function, &launch, function.params().push(step)?.push(address)?.as_bytes()) }
}

pub fn add(stream: &Stream, function: &Function, step: u32, values: &Buffer) -> Result<()> {
    stream.keep_alive(values);
    launch(stream, function, one_warp(), step, values.address())
}

pub fn words(stream: &Stream, buffer: &Buffer) -> Vec<u32> {
    buffer.to_vec(stream).unwrap().as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
}

pub fn corpus() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/ptx-corpus")
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "expected `{words}` in: {message}");
}
