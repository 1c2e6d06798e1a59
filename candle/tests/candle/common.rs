use bittile::formats::{Checkpoint, Layer, MoeBlock, QuantizedMatrix, Routing, Scheme, reference};
use bittile::kernels::verify::Accuracy;
use bittile_candle::{Backend, Moe};
use candle_core::{DType, Device, Module, Tensor};

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

pub fn checkpoint(name: &str) -> Checkpoint {
    Checkpoint::open(format!("{}/../tests/data/checkpoints/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

pub fn layer(scheme: &str, n: usize, k: usize) -> Layer {
    let scheme: Scheme = scheme.parse().unwrap();
    let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, 1).unwrap()).unwrap();
    layer.with_bias((0..n).map(|i| i as f32 / 64.0).collect()).unwrap()
}

/// A CPU tensor whose values every float type holds.
pub fn input(shape: &[usize], dtype: DType) -> Tensor {
    let values = (0..shape.iter().product()).map(|i: usize| (i * i % 127) as f32 / 64.0 - 1.0);
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap().to_dtype(dtype).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    // candle counts on a copy to pageable memory waiting. CUDA only says that it might, and the test driver does not.
    let host = tensor.to_device(&Device::Cpu).unwrap();
    tensor.device().synchronize().unwrap();
    host.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn assert_computes(layer: &Layer, x: &Tensor, y: &Tensor) {
    let accuracy = Accuracy::of(&layer.scheme, &values(y), &reference::linear(layer, &values(x)).unwrap());
    assert!(accuracy.passed(), "{accuracy:?}");
}

#[track_caller]
pub fn assert_refused(result: candle_core::Result<Tensor>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

pub fn mixtral() -> MoeBlock {
    let checkpoint = checkpoint("ct-moe-mixtral-w5");
    checkpoint.moe(&checkpoint.moe_names()[0]).unwrap().with_types(bittile::DType::F16, bittile::DType::F16).unwrap()
}

/// A published block with its own router, and then with the caller's routing, where one id names no expert.
pub fn check_moe(device: &Device) -> Outcome {
    let block = mixtral();
    let (moe, x) = (Moe::new(&Backend::new(device)?, &block)?, input(&[1, 3, block.hidden()], DType::F16));
    let check = |y: Tensor, routing: &Routing| {
        let error = reference::relative_l2(&values(&y), &reference::moe(&block, &values(&x), routing).unwrap());
        assert!(y.dims() == x.dims() && error < 2e-3, "{y:?}: {error}");
    };
    let mut routing = reference::route(&block.router, &values(&x))?;
    check(moe.forward(&x.to_device(device)?)?, &routing);

    routing.ids.reverse();
    routing.ids[1] = -1;
    let ids = Tensor::from_iter(routing.ids.iter().map(|&id| id as u32), device)?.reshape((3, ()))?;
    let weights = Tensor::new(&routing.weights[..], device)?.reshape((3, ()))?;
    check(moe.forward_routed(&x.to_device(device)?, &ids, &weights)?, &routing);
    Ok(())
}
