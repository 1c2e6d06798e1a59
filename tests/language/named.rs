//! Tuning parameters with the kernel's own names.

use bittile::prelude::*;

use crate::common::*;

#[quant_kernel(tune(block_kv = [32, 64], heads = [2, 4], warps = [1]), grid = [out.cols().div_ceil(block_kv)])]
fn marked(out: MatrixMut<i32>, block_kv: i32, heads: i32) {
    out.store((0, block_id(0) * block_kv), Tile::<i32>::full([1, block_kv], block_kv + heads));
}

#[test]
fn own_parameters_reach_the_body_the_grid_and_stored_tilings() {
    let gpu = Gpu::open("sim:a100");
    let mut out = gpu.poisoned(DType::I32, [1, 100]);
    let space = marked::family(out.spec().unwrap()).space();
    assert_eq!(space.len(), 4);
    assert_eq!(space[3].to_string(), "16x128x128 warps=1 stages=3 block_kv=64 heads=4");
    let json = serde_json::to_string(&space[3]).unwrap();
    assert!(json.ends_with(r#""parameters":{"block_kv":64,"heads":4}}"#), "{json}");
    assert_eq!(serde_json::from_str::<Tiling>(&json).unwrap(), space[3]);

    let plain = Tiling::default();
    for (tiling, mark) in
        space.iter().copied().chain([plain, plain.with_parameter("block_kv", 8)]).zip([34, 36, 66, 68, 34, 10])
    {
        marked::prepare_with(&gpu.device, tiling, &out).unwrap().launch(&gpu.stream, &mut out).unwrap();
        gpu.expect(&out, |_, _| mark as f32);
    }
    assert!(space.contains(&marked::prepare(&gpu.device, &out).unwrap().tiling()));
    refused(marked::prepare_with(&gpu.device, plain.with_parameter("blok_kv", 8), &out), &["blok_kv", "`marked`"]);
}
