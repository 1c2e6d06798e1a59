//! Reshaping, and the hints to L2.

use bittile::prelude::*;
use bittile_test_ptxas::Cubin;

use crate::common::*;

/// Transposes one row as a matrix of `rows` rows, after asking L2 for more than there is.
#[quant_kernel(grid = [1])]
fn deal(x: Matrix<f16>, out: MatrixMut<f16>, rows: i32) {
    x.prefetch([0, 0], [3, 1000]);
    out.store([0, 0], x.load([0, 0], [1, x.width()]).reshape([rows, x.width() / rows]).t());
}

#[test]
fn a_row_is_reshaped_in_row_major_order() {
    on_each_gpu(|gpu| {
        for [rows, cols] in [[24, 32], [3, 2], [2, 6]] {
            let x = gpu.tensor(DType::F16, [1, rows * cols], |_, col| col as f32);
            let mut out = gpu.poisoned(DType::F16, [cols, rows]);
            deal::prepare(&gpu.device, &x, &out, rows as i32).unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
            gpu.expect(&out, |row, col| (col * cols + row) as f32);
        }
    });
    let gpu = Gpu::open("sim:a100");
    let [x, out] = [[1, 12], [6, 2]].map(|shape| gpu.poisoned(DType::F16, shape));
    refused(deal::prepare(&gpu.device, &x, &out, 5), &["1x12", "5x2", "number of elements"]);
}

#[test]
fn only_the_weights_are_evicted_first() {
    on_each_gpu(|gpu| {
        let w = DeviceWeights::new(&gpu.device, &random_weights("w=int4:g64,a=f16", 64, 256, 1), DType::F16).unwrap();
        let x = QuantizedTensor::from(gpu.tensor(DType::F16, [40, 256], small(1)));
        let [(plain, _), (hinted, ptx)] = [false, true].map(|evict_first| {
            let (mut out, t) = (gpu.poisoned(DType::F32, [40, 64]), Tiling::new(64, 64, 64).evict_first(evict_first));
            let kernel = product::prepare_with(&gpu.device, t, &x, &w, &out, 0).unwrap();
            kernel.launch(&gpu.stream, &x, &w, &mut out, 0).unwrap();
            (gpu.read(&out), kernel.ptx().to_owned())
        });
        assert_eq!(plain, hinted);
        Cubin::assemble(&ptx).unwrap();
        let copies = ptx.lines().filter(|line| line.contains("cp.async") && line.contains(".global"));
        let (with, without): (Vec<_>, Vec<_>) = copies.partition(|line| line.contains("L2::cache_hint"));
        assert_eq!([with.is_empty(), without.is_empty()], [gpu.device.info().sm() < 80; 2]);
    });
}
