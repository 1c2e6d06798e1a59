#![allow(unused)]
extern crate bittile_runtime as bittile;
use bittile::lang::*;
use bittile::device_fn;

#[device_fn]
fn breaks(end: Scalar<i32>) {
    for i in range(0, end, 1) {
        if when(i.gt(3)) {
            break;
        }
    }
}

#[device_fn]
fn continues_outside(test: Scalar<bool>) {
    'outer: for _ in 0..2 {
        if when(test) {
            for _ in 0..2 {
                continue 'outer;
            }
        }
    }
}

#[device_fn]
fn returns(test: Scalar<bool>, bias: Option<Matrix<f32>>) -> Option<()> {
    if when(test) {
        return None;
    } else {
        bias?;
    }
    Some(())
}

fn main() {}
