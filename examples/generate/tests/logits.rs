//! A real W4A16 model against transformers. `make check-logits` makes the model and runs this.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bittile::formats::TensorFile;
use bittile::formats::reference::relative_l2;
use bittile_candle::Backend;
use candle_core::Device;
use generate::{Model, Text, Weights};

#[test]
fn logits_are_about_as_close_as_bf16_and_greedy_tokens_match() -> Result<()> {
    let folder = PathBuf::from(std::env::var_os("BITTILE_MODEL").context("BITTILE_MODEL names no folder")?);
    let expected = TensorFile::open(folder.join("expected.safetensors"))?;
    let ids = |name| anyhow::Ok(expected.get(name)?.to_i32()?.into_iter().map(|id| id as u32).collect::<Vec<_>>());
    let prompt = Text::read(&folder)?.encode("What is the capital of France?", false)?;
    assert_eq!(prompt, ids("input_ids")?);

    let backend = Backend::new(&Device::cuda_if_available(0)?)?;
    let mut model = Model::load(&Weights::open(&folder, &backend)?)?;
    let (logits, exact) = (model.logits(&prompt)?, expected.get("logits")?.to_f64());
    let ours = relative_l2(&logits.flatten_all()?.to_vec1::<f32>()?, &exact);
    let theirs = relative_l2(&expected.get("logits_bf16")?.to_f32(), &exact);
    println!("relative L2 from the f32 logits: {ours:.4} on {}, {theirs:.4} in transformers' bf16", backend.device());
    assert!(ours <= 1.5 * theirs);

    let (wanted, mut greedy) = (ids("greedy_ids")?, vec![logits.get(prompt.len() - 1)?.argmax(0)?.to_scalar()?]);
    while greedy.len() < wanted.len() {
        greedy.push(model.next_token(&greedy[greedy.len() - 1..])?);
    }
    println!("greedy tokens: {greedy:?}");
    assert_eq!(greedy, wanted);
    Ok(())
}
