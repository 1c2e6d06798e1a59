extern crate bittile_runtime as bittile;
use bittile::lang::*;
use bittile::{Stream, Tensor, quant_kernel};

#[quant_kernel(grid = [1])]
fn forgets_a_cast(x: Matrix<f16>, out: MatrixMut<f32>) {
    for row in range(0, x.rows(), 1) {
        out.store((row, 0), x.load((row, 0), [1, 64]));
    }
}

#[quant_kernel(grid = [1])]
fn writes_an_input(x: Matrix<f32>) {
    x.store([0, 0], Tile::zeros([1, 1]));
}

#[quant_kernel(grid = [1])]
fn branches_on_the_host(x: Matrix<f32>) {
    if x.rows().gt(0) {}
}

#[quant_kernel(grid = [1])]
fn counts_on_the_host(x: Matrix<f32>) {
    let mut count = 0usize;
    for _ in range(0, x.rows(), 1) {
        count += 1;
    }
}

fn shares_an_output(kernel: &forgets_a_cast::Kernel, stream: &Stream, x: &Tensor) {
    let _ = kernel.launch(stream, x, x);
}

fn main() {}
