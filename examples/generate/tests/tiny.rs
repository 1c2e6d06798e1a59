//! Tiny random models of each family, against the logits of transformers and through the command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use bittile::formats::TensorFile;
use bittile::formats::reference::relative_l2;
use bittile_candle::Backend;
use candle_core::Tensor;
use generate::{Model, Text, Weights};
use serde_json::{Value, json};
use tempfile::TempDir;

/// It holds the models' weights exactly, so only the inputs of each layer are rounded.
const SCHEME: &str = "w=e4m3:g32:e8m0,a=f16";
const TOLERANCE: f64 = 4e-3;

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/models").join(name)
}

/// A copy of a model with `changes` to its config, and a tokenizer whose words are `w0` to `w23`.
fn copy_of(kind: &str, changes: Value) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    fs::copy(data(kind).join("model.safetensors"), folder.path().join("model.safetensors"))?;
    let mut config: Value = serde_json::from_slice(&fs::read(data(kind).join("config.json"))?)?;
    changes.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    fs::write(folder.path().join("config.json"), config.to_string())?;
    let vocab: serde_json::Map<_, _> = (0..24).map(|id| (format!("w{id}"), json!(id))).collect();
    let tokenizer = json!({
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"},
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    Ok(folder)
}

fn load(folder: &Path, backend: &Backend) -> Result<Model> {
    let mut weights = Weights::open(folder, backend)?;
    weights.quantize(SCHEME.parse()?)?;
    Model::load(&weights)
}

fn error(kind: &str, changes: Value) -> Result<f64> {
    let backend = Backend::simulated("a100")?;
    distance(load(copy_of(kind, changes)?.path(), &backend)?, &backend, kind, 2 * 7)
}

/// From transformers' logits, with the tokens given in three parts. Each of the `quantized` layers is a launch.
fn distance(mut model: Model, backend: &Backend, name: &str, quantized: usize) -> Result<f64> {
    let expected = TensorFile::open(data(&format!("{name}.safetensors")))?;
    let ids: Vec<u32> = expected.get("input_ids")?.to_i32()?.into_iter().map(|id| id as u32).collect();
    backend.device().start_profile()?;
    let parts = [model.logits(&ids[..7])?, model.logits(&ids[7..8])?, model.logits(&ids[8..])?];
    assert_eq!(backend.device().take_profile().len(), 3 * quantized);
    Ok(relative_l2(&Tensor::cat(&parts, 0)?.flatten_all()?.to_vec1::<f32>()?, &expected.get("logits")?.to_f64()))
}

#[test]
fn each_family_agrees_with_transformers_and_would_not_without_its_own_part() -> Result<()> {
    let plain_rope = json!({"rope_parameters": {"rope_theta": 50.0}});
    for (kind, without) in [
        ("llama", plain_rope.clone()),
        ("mistral", json!({"sliding_window": 6})),
        ("qwen2", plain_rope),
        ("qwen3", json!({"model_type": "llama"})),
    ] {
        let (right, wrong) = (error(kind, json!({}))?, error(kind, without)?);
        println!("{kind}: {right:.4}, and {wrong:.4} without");
        assert!(right < TOLERANCE && wrong > 0.1, "{kind}: {right}, and {wrong} without");
    }
    Ok(())
}

/// Its down projections, of 48 columns, are not quantized, and its head is.
#[test]
fn each_gguf_file_agrees_with_transformers() -> Result<()> {
    let backend = Backend::simulated("a100")?;
    for kind in ["llama", "qwen2", "qwen3"] {
        let model = Model::load(&Weights::open(&data(&format!("{kind}.gguf")), &backend)?)?;
        let error = distance(model, &backend, &format!("{kind}.gguf"), 2 * 6 + 1)?;
        println!("{kind}: {error:.4}");
        assert!(error < TOLERANCE, "{kind}: {error}");
    }
    Ok(())
}

#[test]
fn a_gguf_header_gives_the_tokenizer_the_template_and_the_ends() -> Result<()> {
    let text = |name| Text::of(&Weights::open(&data(name), &Backend::simulated("a100")?)?);
    let spelled = |text: &Text, ids: &[u32]| ids.iter().copied().map(text.decoder()).collect::<Result<String>>();
    // `bc` outscores `ab`, and a line break has only a byte's token.
    let pieces = text("llama.gguf")?;
    assert_eq!(pieces.encode("abc ab\n", true)?, [1, 9, 8, 11, 3]);
    assert_eq!(spelled(&pieces, &[1, 9, 8, 11, 3])?, "abc ab\n");
    assert_eq!(pieces.encode("b", false)?, [1, 4, 6, 2]);
    // Qwen's rule keeps digits apart, though `12` is a token.
    let bytes = text("qwen2.gguf")?;
    assert_eq!(bytes.encode("ab ab12<|im_end|>", true)?, [8, 3, 8, 6, 7, 10]);
    assert_eq!(spelled(&bytes, &[8, 3, 8, 6, 7, 10])?, "ab ab12");
    assert_eq!(Vec::from_iter((0..24).filter(|&token| bytes.is_end(token))), [2, 10]);
    Ok(())
}

#[test]
fn configs_of_older_releases_mean_the_same() -> Result<()> {
    let older = json!({"rope_parameters": null, "rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2}});
    assert_eq!(error("qwen2", older)?, error("qwen2", json!({}))?);
    Ok(())
}

#[test]
fn the_chat_template_wraps_the_prompt_and_does_not_read_it() -> Result<()> {
    let folder = copy_of("llama", json!({}))?;
    let template = "{{ bos_token }} {% for m in messages %}{{ m.content.strip() }}{% endfor %} w9";
    let settings = json!({"bos_token": {"content": "w1"}, "chat_template": template});
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string())?;
    let text = Text::read(folder.path())?;
    assert_eq!(text.encode("w5 {{bos_token}} w6", false)?, [1, 5, 0, 6, 9]);
    assert_eq!(text.encode("w5 w6 w7", true)?, [5, 6, 7]);
    Ok(())
}

fn generate(model: &Path, args: &[&str]) -> Result<(Option<i32>, String, String)> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_generate")).arg(model).args(args).arg("--device=sim:a100").output()?;
    Ok((output.status.code(), String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}

#[test]
fn the_command_prints_the_greedy_tokens_up_to_an_end() -> Result<()> {
    let folder = copy_of("mistral", json!({"eos_token_id": null}))?;
    let mut model = load(folder.path(), &Backend::simulated("a100")?)?;
    let first = model.next_token(&[3, 4, 5])?;
    let second = model.next_token(&[first])?;
    assert_ne!(first, second);
    let args = ["w3 w4 w5", "--scheme", SCHEME, "--max-tokens", "2"];
    assert_eq!(generate(folder.path(), &args)?, (Some(0), format!("w{first} w{second}\n"), String::new()));
    fs::write(folder.path().join("generation_config.json"), json!({"eos_token_id": [99, second]}).to_string())?;
    assert_eq!(generate(folder.path(), &args)?.1, format!("w{first}\n"));
    Ok(())
}

#[test]
fn the_command_runs_a_gguf_file_and_names_what_it_cannot_run() -> Result<()> {
    let (path, folder) = (data("qwen3.gguf"), tempfile::tempdir()?);
    let weights = Weights::open(&path, &Backend::simulated("a100")?)?;
    let wanted = Text::of(&weights)?.decoder()(Model::load(&weights)?.next_token(&[8, 3, 8])?)?;
    assert_ne!(wanted, "");
    let args = ["ab ab", "--raw", "--max-tokens", "1"];
    assert_eq!(generate(&path, &args)?, (Some(0), format!("{wanted}\n"), String::new()));
    for (old, new, words) in [
        ("qwen3", "gemma", "general.architecture is \"gemma\""),
        ("qwen2", "novel", "tokenizer.ggml.pre is \"novel\""),
        ("gpt2", "bert", "tokenizer.ggml.model is \"bert\""),
        ("block_count", "block_cover", "qwen3.block_count is missing"),
        ("blk.1.ffn_up", "blk.7.ffn_up", "blk.1.ffn_up"),
    ] {
        let mut bytes = fs::read(&path)?;
        let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
        fs::write(folder.path().join("model.gguf"), bytes)?;
        let (status, stdout, stderr) = generate(folder.path(), &args)?;
        assert!(status == Some(1) && stdout.is_empty() && stderr.contains(words), "{words}: {stderr}");
    }
    Ok(())
}

#[test]
fn what_cannot_run_is_refused_by_name() -> Result<()> {
    let too_long = "w1 ".repeat(33);
    for (changes, args, words) in [
        (json!({"model_type": "gemma"}), &["w1"][..], "model_type is \"gemma\""),
        (json!({"rope_parameters": {"rope_type": "yarn"}}), &["w1"], "yarn"),
        (json!({"hidden_act": "gelu"}), &["w1"], "gelu"),
        (json!({"num_attention_heads": 0}), &["w1"], "config.json"),
        (json!({"num_hidden_layers": 3}), &["w1"], "model.layers.2"),
        (json!({}), &["w1", "--scheme", "FP8"], "calibration"),
        (json!({}), &[""], "no tokens"),
        (json!({}), &[&too_long], "room for 32"),
    ] {
        let (status, stdout, stderr) = generate(copy_of("llama", changes)?.path(), args)?;
        assert!(status == Some(1) && stdout.is_empty() && stderr.contains(words), "{words}: {stderr}");
    }
    assert!(generate(Path::new("./no/such/folder"), &["w1"])?.2.contains("does not exist"));
    assert!(
        generate(&data("../checkpoints/awq-w4-g64"), &["w1", "--scheme", "W4A16"])?.2.contains("quantized already")
    );
    Ok(())
}
