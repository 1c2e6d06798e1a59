use bittile::formats::reference;
use bittile::{LinearOptions, Stream};
use bittile_candle::{Backend, Linear, Moe};
use candle_core::{DType, Device, Module};

use crate::common::*;

#[test]
fn outer_axes_and_views_keep_their_meaning() -> Outcome {
    let layer = layer("W4A16", 40, 256);
    let linear = Linear::new(&Backend::new(&Device::Cpu)?, &layer)?;
    let (transposed, narrowed) = (input(&[256, 3], DType::F16).t()?, input(&[4, 300], DType::F16).narrow(1, 7, 256)?);
    for x in [input(&[256], DType::F16), input(&[2, 3, 256], DType::F16), transposed, narrowed] {
        let y = linear.forward(&x)?;
        assert_eq!((y.dims(), y.dtype()), (&[&x.dims()[..x.rank() - 1], &[40]].concat()[..], DType::F16));
        assert_computes(&layer, &x, &y);
    }
    assert_eq!(linear.forward(&input(&[2, 0, 256], DType::F16))?.dims(), [2, 0, 40]);
    Ok(())
}

#[test]
fn f32_comes_back_as_f32_with_no_rounding_of_the_sums() -> Outcome {
    let (layer, x) = (layer("w=int8:channel,a=bf16", 32, 128), input(&[3, 128], DType::F32));
    let y = Linear::new(&Backend::simulated("h100")?, &layer)?.forward(&x)?;
    assert_eq!(y.dtype(), DType::F32);
    assert!(reference::relative_l2(&values(&y), &reference::linear(&layer, &values(&x))?) < 1e-5);
    Ok(())
}

#[test]
fn a_published_layer_runs_and_follows_a_reload() -> Outcome {
    let (checkpoint, backend) = (checkpoint("ct-w8a8-static-asym"), Backend::new(&Device::Cpu)?);
    let mut layer = checkpoint.layer(&checkpoint.layer_names()[0])?;
    let linear = Linear::with_options(&backend, &layer, LinearOptions::default().batch_invariant(true))?;
    let x = input(&[2, layer.weights.cols()], DType::BF16);
    assert_computes(&layer, &x, &linear.forward(&x)?);
    layer.weights = layer.weights.scrambled(5)?;
    linear.inner().reload(&Stream::new(backend.device())?, &layer)?;
    assert_computes(&layer, &x, &linear.clone().forward(&x)?);
    Ok(())
}

#[test]
fn wrong_inputs_are_refused_by_name() -> Outcome {
    let linear = Linear::new(&Backend::new(&Device::Cpu)?, &layer("W4A16", 16, 128))?;
    assert_refused(linear.forward(&input(&[128, 2], DType::F16)), "must be 128, but its shape is [128, 2]");
    assert_refused(linear.forward(&input(&[], DType::F16)), "must be 128");
    assert_refused(linear.forward(&input(&[128], DType::BF16)), "the input is bf16, but the layer takes f16 or f32");
    assert_refused(linear.forward(&input(&[128], DType::U32)), "the input is u32");
    assert!(Backend::simulated("v100").unwrap_err().to_string().contains("a100"));
    Ok(())
}

#[test]
fn an_moe_block_routes_itself_or_takes_the_callers_routing() -> Outcome {
    check_moe(&Device::Cpu)
}

#[test]
fn routing_that_does_not_fit_the_tokens_is_refused() -> Outcome {
    let block = mixtral();
    let (moe, x) = (Moe::new(&Backend::new(&Device::Cpu)?, &block)?, input(&[3, block.hidden()], DType::F16));
    let routed = |ids: &[usize], dtype, weights: &[usize]| {
        moe.forward_routed(&x, &input(ids, dtype), &input(weights, DType::F32))
    };
    assert_refused(routed(&[2, 3], DType::U32, &[2, 3]), "3 tokens need a row each");
    assert_refused(routed(&[3, 2], DType::U32, &[3, 1]), "not [3, 2] and [3, 1]");
    assert_refused(routed(&[3, 2], DType::F32, &[3, 2]), "u32 or i32, not f32");
    Ok(())
}
