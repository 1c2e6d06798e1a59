//! The form of PTX for snapshots stays the same where the kernel does.

use bittile::Target;
use bittile::prelude::*;

#[quant_kernel(grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)])]
fn gemm(x: Matrix<f16>, w: Weights, out: MatrixMut<f16>, relu: bool, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for k in range(0, x.cols(), t.k) {
        sum = dot_scaled(x.load([row, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
    }
    out.store([row, col], if relu { sum.max(0.0) } else { sum }.cast());
}

#[test]
fn a_relu_changes_only_its_own_lines_and_their_readers() {
    let matrix = QuantizedMatrix::placeholder("W4A16".parse::<Scheme>().unwrap().weights, 4096, 4096).unwrap();
    let (x, w) = (MatrixSpec::new(DType::F16, 4096, 16), DeviceWeights::spec_of(&[matrix], DType::F16).unwrap());
    for (major, tiling) in [(8, Tiling::default()), (9, Tiling::new(64, 128, 64)), (10, Tiling::new(64, 128, 64))] {
        let [before, after] = [false, true].map(|relu| {
            let traced = gemm::trace(Target::new(major, 0).unwrap(), tiling, x, w, x, relu).unwrap();
            traced.schedule().unwrap().ptx().unwrap().snapshot()
        });
        let others = |text: &str| {
            let is_of_relu = |line: &&str| line.contains("%max") || line.contains("cvt.rn.f16");
            Vec::from_iter(text.lines().filter(|line| !is_of_relu(line)).map(str::to_owned))
        };
        assert!(after.contains("max.f32 %max, ") && !before.contains("%max"), "{after}");
        assert_eq!(after.lines().count(), before.lines().count() + 1, "{after}");
        assert!(!after.contains("%undefined"), "{after}");
        assert_eq!(others(&before), others(&after), "sm_{major}0");
    }
}
