//! Lets `inspect` plan each kind of layer and block once, and without reading its scales. A large model has tens of
//! thousands of layers, and a handful of kinds.

use std::hash::Hash;

use bittile_formats::{Expert, Layer, MoeBlock, Rotation};

/// Equal for layers that get the same plan.
pub fn of_layer(layer: &Layer) -> impl Eq + Hash + use<> {
    (layer.scheme, layer.bias.is_some(), layer.weights.outline(), of_transforms(layer))
}

/// Equal for layers that launch the same passes around their GEMM.
pub fn of_transforms(layer: &Layer) -> impl Eq + Hash + use<> {
    let rotations = [&layer.input_rotation, &layer.output_rotation];
    (layer.input_factors.is_some(), rotations.map(|rotation| rotation.as_ref().map(Rotation::size)))
}

/// Equal for blocks of one checkpoint that get the same plan. Its config gives them all one rule and one activation.
pub fn of_block(block: &MoeBlock) -> impl Eq + Hash + use<> {
    let of_expert = |Expert { gate, up, down, .. }: &Expert| {
        let share_input = (gate.input == up.input, gate.weights.column_groups() == up.weights.column_groups());
        ([gate, up, down].map(of_layer), share_input)
    };
    let experts: Vec<_> = block.experts.iter().chain(&block.shared).map(of_expert).collect();
    let plain = block.plain_shared.as_ref().map(|expert| expert.inner());
    let latent = block.latent.as_ref().map(|latent| [&latent.to, &latent.from].map(of_layer));
    (experts, plain, latent, block.router.weight.dtype(), block.router.bias.is_some())
}

/// The layer with scales that take no reading. Only one near the top of f16's range would change the plan.
pub fn blank_layer(mut layer: Layer) -> Layer {
    layer.weights = layer.weights.with_blank_scales();
    layer
}

/// As [`blank_layer`], for each layer of a block.
pub fn blank_block(mut block: MoeBlock) -> MoeBlock {
    block.layers_mut().for_each(|layer| layer.weights = layer.weights.with_blank_scales());
    block
}
