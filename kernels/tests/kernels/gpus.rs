//! Every GPU that has a name runs layers, and a bundle serves each one that can run its code.

use bittile_kernels::{LinearOptions, LinearPlan, LinearTuning, RowRange};
use bittile_runtime::tune::Search;
use bittile_runtime::{Bundle, Cache, Device, DeviceSpec, Result};
use bittile_tools::verify;

use crate::common::*;

const SHAPE: [usize; 2] = [128, 256];

/// The PTX of the default GEMM for `m` rows.
fn ptx(gpu: &str, text: &str, m: usize) -> String {
    let plan = LinearPlan::for_shape(device(gpu).info(), scheme(text), SHAPE, LinearOptions::default()).unwrap();
    plan.untuned(RowRange::of(m)).unwrap().1.schedule().unwrap().ptx().unwrap().text
}

#[test]
fn every_gpu_runs_a_layer_whose_code_assembles() {
    let unnamed = ["sm_87", "sm_88", "sm_95", "sm_101", "sm_103", "sm_110", "sm_115"];
    let others = DeviceSpec::simulated_gpus().into_iter().filter(|gpu| !GPUS.contains(gpu));
    let cases = others.chain(unnamed).map(|gpu| (gpu, "W4A16", 8));
    let tall = [
        ("b300", "W8A8", 130),
        ("b300", "NVFP4", 40),
        ("gb10", "NVFP4", 40),
        ("sm_95", "FP8_BLOCK", 70),
        ("sm_101", "FP8_BLOCK", 40),
        ("sm_107", "MXFP8", 40),
        ("sm_110", "NVFP4", 40),
    ];
    for (gpu, text, m) in cases.chain(tall) {
        assert_no_faults(fault(gpu, &random_layer(scheme(text), SHAPE, 1), LinearOptions::default(), m));
        assert_eq!(assembly_fault(&ptx(gpu, text, m)), None, "{gpu} {text}");
    }
}

#[test]
fn both_members_of_the_sm_120_family_scale_fp4_in_the_tensor_core() {
    for (gpu, target) in [("rtxpro6000", ".target sm_120a"), ("gb10", ".target sm_121a")] {
        let ptx = ptx(gpu, "NVFP4", 40);
        assert!(ptx.contains("kind::mxf4nvf4") && ptx.contains(target), "{gpu}");
    }
}

#[test]
fn capabilities_outside_the_range_are_refused() {
    for name in ["sim:sm_74", "sim:sm_122", "sim:sm_080", "sim:sm_"] {
        assert_refused(Device::open(name), "sm_75 to sm_121");
    }
}

/// Runs a layer on `gpu` from bundles that were exported for `makers`.
fn serve(makers: &[&str], gpu: &str, text: &str, m: usize) -> Result<u32> {
    let (server, cache) = (Device::open(&format!("sim:{gpu}"))?, Cache::in_memory());
    let layer = random_layer(scheme(text), SHAPE, 1);
    for &maker in makers {
        let (mut bundle, maker_device) = (Bundle::new(), device(maker));
        let jobs = LinearTuning::new(maker_device.info(), &layer, LinearOptions::default(), [RowRange::of(m)])?;
        bundle.add(&maker_device.cache(), maker_device.info(), &[&jobs[0] as &dyn Search])?;
        cache.add_bundle(bundle);
    }
    cache.forbid_compiling();
    server.set_cache(cache);
    let accuracy = verify::layer(&server, &layer, LinearOptions::default(), m, 7)?;
    assert!(accuracy.passed(), "{makers:?} on {gpu}: {accuracy:?}");
    Ok(server.info().target()?.capability())
}

#[test]
fn a_bundle_serves_every_gpu_that_can_run_its_code() {
    for (makers, gpu, text, lender) in [
        (&["a100"][..], "a10", "W4A16", 80),
        (&["a100"], "b200", "FP8_BLOCK", 80),
        (&["a100", "a10", "h100"], "l4", "W4A16", 86),
        (&["a100", "l4"], "l40s", "W4A16", 89),
        (&["b200"], "b300", "NVFP4", 100),
        (&["b200"], "b300", "W4A16", 100),
        (&["rtx5090"], "gb10", "NVFP4", 120),
        (&["gb10"], "rtx5090", "NVFP4", 121),
    ] {
        assert_eq!(serve(makers, gpu, text, 8).unwrap(), lender, "{makers:?} on {gpu}");
    }
    assert_refused(serve(&["b200"], "rtx5090", "NVFP4", 8), "bittile cache export");
    assert_refused(serve(&["l4"], "a10", "W4A16", 8), "bittile cache export");
}
