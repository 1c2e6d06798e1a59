extern crate bittile_runtime as bittile;
use bittile::lang::*;
use bittile::quant_kernel;

#[quant_kernel(grid = [1])]
fn returns(x: Matrix<f32>) -> Scalar<i32> {
    x.rows()
}

#[quant_kernel(grid = [1])]
fn borrows(_x: &Matrix<f32>) {}

#[quant_kernel(grid = [1])]
fn narrow_scalar(_factor: Scalar<f16>) {}

#[quant_kernel(grid = [1])]
fn undecided<T: Float>(_x: Matrix<f32>) {}

#[quant_kernel(grid = [1])]
fn unbounded<T>(_x: Matrix<T>) {}

#[quant_kernel(grid = [1])]
fn constant<const N: usize>(_x: Matrix<f32>) {}

fn main() {}
