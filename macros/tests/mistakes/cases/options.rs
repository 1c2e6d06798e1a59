extern crate bittile_runtime as bittile;
use bittile::lang::*;
use bittile::quant_kernel;

#[quant_kernel]
fn no_grid(_out: MatrixMut<f32>) {}

#[quant_kernel(grid = [1], stages = 3)]
fn unknown_option(_out: MatrixMut<f32>) {}

#[quant_kernel(grid = [1], tune(m = [8], threads = [128]))]
fn unknown_axis(_out: MatrixMut<f32>) {}

#[quant_kernel(grid = [1], tune(m = [8], m = [16]))]
fn repeated_axis(_out: MatrixMut<f32>) {}

#[quant_kernel(grid = [1], tune(m = []))]
fn empty_axis(_out: MatrixMut<f32>) {}

#[quant_kernel(grid = [1, 2, 3, 4])]
fn four_axes(_out: MatrixMut<f32>) {}

#[quant_kernel(grid = [1], scales = [channel, row])]
fn unknown_scales(_w: Weights) {}

#[quant_kernel(grid = [1], bits = 4)]
fn no_weights(_out: MatrixMut<f32>) {}

// The functions survive their attributes' errors.
fn main() {
    let _ = [no_grid, unknown_option, four_axes];
}
