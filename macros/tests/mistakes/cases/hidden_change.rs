extern crate bittile_runtime as bittile;
use bittile::lang::*;
use bittile::device_fn;

#[device_fn]
fn changes_host_state(end: Scalar<i32>) {
    let mut log = String::new();
    for _ in range(0, end, 1) {
        log.push_str("once, however often the loop runs");
    }
}

fn main() {}
