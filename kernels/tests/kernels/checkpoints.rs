//! Every quantized layer of the published checkpoints, on every GPU, against its own library's output.

use bittile_formats::{DType, reference};
use bittile_kernels::Linear;
use bittile_runtime::{Error, Refusal};
use bittile_tools::verify;

use crate::common::{Case, assert_no_faults, device, forward};

fn runs_every_layer(gpu: &str) {
    let (device, mut faults, mut ran) = (device(gpu), Vec::new(), 0);
    for case in Case::all() {
        for layer in case.layers() {
            let loaded = Linear::new(&device, &layer);
            if gpu == "t4" && layer.scheme.dtype == DType::Bf16 {
                assert!(matches!(loaded, Err(Error::Refused(Refusal::NoBf16 { .. }))), "{}", case.name);
                continue;
            }
            let (x, expected) = (case.tensor(&layer, "input").to_f32(), case.tensor(&layer, "output").to_f32());
            match loaded.and_then(|linear| forward(&linear, &x)).map(|y| reference::relative_l2(&y, &expected)) {
                Ok(error) if error <= verify::tolerance(&layer.scheme) => ran += 1,
                other => faults.push(format!("{} {} ({}): {other:?}", case.name, layer.name, layer.scheme)),
            }
        }
    }
    assert_no_faults(faults);
    assert!(ran >= 4, "only {ran} layers ran");
}

macro_rules! on_gpus {
    ($($gpu:ident)*) => {$(
        #[test]
        fn $gpu() {
            runs_every_layer(stringify!($gpu));
        }
    )*};
}

on_gpus!(t4 a100 rtx4090 h100 b200 rtx5090);

#[test]
fn bf16_checkpoints_run_on_a_t4_in_f16() {
    for name in ["ct-w4-sym-g128", "ct-w3-asym-g64-actorder", "ct-w4a4-int", "ct-mxfp4-a4", "modelopt-nvfp4"] {
        let case = Case::named(name);
        let layer = case.layers().remove(0).with_types(DType::F16, DType::F16).unwrap();
        let y = forward(&Linear::new(&device("t4"), &layer).unwrap(), &case.tensor(&layer, "input").to_f32()).unwrap();
        let error = reference::relative_l2(&y, &case.tensor(&layer, "output").to_f32());
        assert!(error <= 1e-3, "{name}: {error}");
    }
}
