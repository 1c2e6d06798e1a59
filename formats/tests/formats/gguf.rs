//! GGUF files: their types against the `gguf` package, their paths and parts, their MoE blocks, and their damage.

use std::fs;
use std::path::{Path, PathBuf};

use bittile_formats::check::{Options, WeightSource, compare};
use bittile_formats::*;
use tempfile::TempDir;

use crate::packing::round_trip;
use crate::support::{assert_refused, case, noise, scheme};

const F32: u32 = 0;
const Q8_0: u32 = 8;

fn data(name: &str) -> PathBuf {
    case("../gguf").join(name)
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A file in the making.
#[derive(Clone, Default)]
struct File {
    /// Each whole, with its type and value.
    keys: Vec<Vec<u8>>,
    /// The name, the shape, the type and the bytes.
    tensors: Vec<(String, Vec<u64>, u32, Vec<u8>)>,
}

impl File {
    fn of(architecture: &str) -> Self {
        Self::default().key("general.architecture", 8, &text(architecture))
    }

    fn key(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.push([&text(key), &kind.to_le_bytes()[..], value].concat());
        self
    }

    fn number(self, key: &str, value: u32) -> Self {
        self.key(key, 4, &value.to_le_bytes())
    }

    fn floats(self, key: &str, values: &[f32]) -> Self {
        let head = [&6u32.to_le_bytes()[..], &(values.len() as u64).to_le_bytes()].concat();
        self.key(key, 9, &[head, values.iter().flat_map(|value| value.to_le_bytes()).collect()].concat())
    }

    /// Random values. Any type but f32 gets the bytes of Q8_0.
    fn tensor(mut self, name: &str, shape: &[u64], kind: u32) -> Self {
        let seed = name.bytes().map(u64::from).sum();
        let values = noise(shape.iter().product::<u64>() as usize, seed);
        let block =
            |run: &[f32]| [vec![0, 0x18], run.iter().map(|value| (127.0 * value) as i8 as u8).collect()].concat();
        let bytes = match kind {
            F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            _ => values.chunks(32).flat_map(block).collect(),
        };
        self.tensors.push((name.into(), shape.to_vec(), kind, bytes));
        self
    }

    /// Four experts, of which each token takes two.
    fn block(architecture: &str, kind: u32) -> Self {
        let file = Self::of(architecture).number(&format!("{architecture}.expert_count"), 4);
        let file =
            file.number(&format!("{architecture}.expert_used_count"), 2).tensor("blk.0.attn_q.weight", &[8, 64], Q8_0);
        let file = file.tensor("blk.0.ffn_norm.weight", &[64], F32).tensor("blk.0.ffn_gate_inp.weight", &[4, 64], F32);
        let file = file.tensor("blk.0.ffn_gate_exps.weight", &[4, 32, 64], kind);
        file.tensor("blk.0.ffn_up_exps.weight", &[4, 32, 64], kind).tensor(
            "blk.0.ffn_down_exps.weight",
            &[4, 64, 32],
            kind,
        )
    }

    fn with_shared(self, kind: u32) -> Self {
        let file = self.tensor("blk.0.ffn_gate_shexp.weight", &[32, 64], kind);
        file.tensor("blk.0.ffn_up_shexp.weight", &[32, 64], kind).tensor("blk.0.ffn_down_shexp.weight", &[64, 32], kind)
    }

    fn without(mut self, word: &str) -> Self {
        self.tensors.retain(|(name, ..)| !name.contains(word));
        self
    }

    fn bytes(&self) -> Vec<u8> {
        let counts = [self.tensors.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes());
        let (mut header, mut data) =
            ([&b"GGUF\x03\0\0\0"[..], counts.as_flattened(), &self.keys.concat()].concat(), vec![]);
        for (name, shape, kind, bytes) in &self.tensors {
            header.extend(text(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            header.extend(shape.iter().rev().flat_map(|side| side.to_le_bytes()).chain(kind.to_le_bytes()));
            data.resize(data.len().next_multiple_of(32), 0);
            header.extend((data.len() as u64).to_le_bytes());
            data.extend(bytes);
        }
        header.resize(header.len().next_multiple_of(32), 0);
        [header, data].concat()
    }

    fn save(&self, path: &Path) {
        fs::write(path, self.bytes()).unwrap();
    }

    fn open(&self) -> Result<Checkpoint> {
        open(&self.bytes())
    }

    fn moe(&self) -> Result<MoeBlock> {
        self.open()?.moe("blk.0")
    }
}

fn open(bytes: &[u8]) -> Result<Checkpoint> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    Checkpoint::open(folder.path())
}

#[test]
fn every_type_decodes_as_the_gguf_package_does() {
    let (checkpoint, expected) =
        (Checkpoint::open(data("types.gguf")).unwrap(), TensorFile::open(data("expected.safetensors")).unwrap());
    assert_eq!((checkpoint.format(), checkpoint.layer_names().len(), expected.names().len()), (Format::Gguf, 14, 13));
    for tensor in expected.names() {
        let (layer, values) = (checkpoint.layer(&tensor).unwrap(), expected.get(&tensor).unwrap().to_f32());
        assert_eq!(layer.scheme, scheme(&layer.name.replace("MXFP4", "MXFP4A16,a=f16")));
        assert_eq!(layer.weights.dequantize().unwrap(), values, "{tensor}");
        let own = QuantizedMatrix::from_gguf(layer.scheme.weights, &checkpoint.tensor(&tensor).unwrap()).unwrap();
        for cols in [0..512, 256..512, 48..300, 77..511] {
            let cut = round_trip(&own.slice_rows(1..2).unwrap().slice_cols(cols.clone()).unwrap(), DType::F16, 16);
            assert_eq!(cut.dequantize().unwrap(), values[512..][cols], "{tensor}");
        }
    }
    assert_refused(checkpoint.layer("IQ2_XS"), &["types.gguf", "GGUF type IQ2_XS", "not supported", "Q4_K"]);
    let blocks = checkpoint.tensor("Q4_K.weight").unwrap();
    assert_refused(QuantizedMatrix::from_gguf(scheme("Q6_K").weights, &blocks), &["288 bytes", "210"]);
    assert_refused(QuantizedMatrix::from_gguf(scheme("W4A16").weights, &blocks), &["no type for int4:g128"]);
}

#[test]
fn a_type_from_the_future_and_an_old_header_leave_the_rest_usable() {
    let file = File::of("gpt-oss").tensor("new.weight", &[2, 32], 777).tensor("old.weight", &[2, 32], Q8_0);
    let tokens = [&8u32.to_le_bytes()[..], &2u64.to_le_bytes(), &text("a"), &1u64.to_le_bytes(), &[0xE2]].concat();
    let mut bytes = file.key("Tokens", 9, &tokens).key("gpt-oss.shift", 3, &(-2i16).to_le_bytes()).bytes();
    bytes[4] = 2;
    let checkpoint = open(&bytes).unwrap();
    assert_eq!(checkpoint.dtype(), DType::Bf16);
    assert_refused(checkpoint.layer("new"), &["number 777"]);
    assert_eq!(checkpoint.layer("old").unwrap().weights.cols(), 32);
    assert_eq!(checkpoint.gguf_value::<Vec<String>>("Tokens").unwrap().unwrap(), ["a", "\u{fffd}"]);
    assert_eq!(checkpoint.gguf_value("gpt-oss.shift").unwrap(), Some(-2));
    assert_eq!(checkpoint.gguf_value::<u32>("absent").unwrap(), None);
    assert_refused(checkpoint.gguf_value::<u32>("gpt-oss.shift"), &["model.gguf", "gpt-oss.shift"]);
}

#[test]
fn a_layer_uses_its_bias_and_refuses_any_other_tensor() {
    let file = File::of("qwen2").tensor("q.weight", &[2, 32], Q8_0).tensor("q_norm.weight", &[2], F32);
    let checkpoint = file.clone().tensor("q.bias", &[2], F32).open().unwrap();
    assert_eq!(checkpoint.layer("q").unwrap().bias.unwrap(), checkpoint.tensor("q.bias").unwrap().to_f32());
    assert_eq!(checkpoint.names(), ["q.bias", "q.weight", "q_norm.weight"]);
    assert_refused(file.clone().tensor("q.scale", &[1], F32).open().unwrap().layer("q"), &["q.scale"]);
    assert_refused(file.tensor("lora_a", &[2, 32], Q8_0).open().unwrap().layer("lora_a"), &["layout is not supported"]);
}

#[test]
fn a_file_a_folder_or_any_part_is_the_model() {
    let (folder, whole) = (TempDir::new().unwrap(), File::block("qwen3moe", Q8_0));
    let path = |name: &str| folder.path().join(name);
    let part = |index: u16, count: u16| {
        let own = if index == 0 { whole.clone() } else { File::default() };
        let own = File { tensors: whole.tensors.chunks(2).nth(index.into()).unwrap().to_vec(), ..own };
        own.key("split.no", 2, &index.to_le_bytes())
            .key("split.count", 2, &count.to_le_bytes())
            .number("split.tensors.count", 6)
    };
    let names = [1, 2, 3].map(|number| format!("m-Q8_0-0000{number}-of-00003.gguf"));
    (0..).zip(&names).for_each(|(index, name)| part(index, 3).save(&path(name)));
    File::of("clip").save(&path("mmproj-F16.gguf"));
    fs::write(path("config.json"), "{}").unwrap();
    for given in ["", "config.json", &names[0], &names[2]] {
        let split = Checkpoint::open(path(given)).unwrap();
        assert!(compare(&split, &whole.open().unwrap(), &Options::default()).success, "{given}");
        assert_eq!(split.moe("blk.0").unwrap().experts.len(), 4);
        assert_refused(split.dequantize_to(path(&names[1])), &["part of the checkpoint"]);
    }

    whole.save(&path("sha256-0123"));
    assert_eq!(Checkpoint::open(path("sha256-0123")).unwrap().layer_names().len(), 13);
    whole.save(&path("m-Q4_0.GGUF"));
    assert_refused(Checkpoint::open(path("")), &["m-Q4_0.GGUF", &names[0]]);
    part(1, 3).save(&path("renamed.gguf"));
    assert_refused(Checkpoint::open(path("renamed.gguf")), &["one of 3 parts"]);
    part(1, 3).save(&path(&names[2]));
    assert_refused(Checkpoint::open(path(&names[0])), &[&names[2], "part 2 of 3"]);
    part(2, 3).without("down").save(&path(&names[2]));
    assert_refused(Checkpoint::open(path(&names[0])), &["5 tensors", "should have 6"]);
    fs::remove_file(path(&names[1])).unwrap();
    assert_refused(Checkpoint::open(path(&names[0])), &[&names[1], "missing"]);
}

#[test]
fn an_expert_is_its_slice_of_the_stack_in_any_spelling() {
    let file = File::block("llama", Q8_0);
    let (checkpoint, block) = (file.open().unwrap(), file.moe().unwrap());
    assert_eq!(
        (checkpoint.moe_names(), block.router.kind),
        (vec!["blk.0".into()], RouterKind::SoftmaxThenTopK { renormalize: true })
    );
    let third = checkpoint.tensor("blk.0.ffn_up_exps.weight").unwrap().index(2).unwrap();
    let third = QuantizedMatrix::from_gguf(scheme("Q8_0").weights, &third).unwrap();
    assert_eq!(block.experts[2].up.weights.dequantize().unwrap(), third.dequantize().unwrap());

    let stacks = &file.tensors[3..];
    let share = |at: usize, expert: usize| stacks[at].3.chunks(stacks[at].3.len() / 4).nth(expert).unwrap().to_vec();
    let mut apart = file.clone().without("_exps");
    for (at, projection) in ["gate", "up", "down"].into_iter().enumerate() {
        let own = |expert| {
            (format!("blk.0.ffn_{projection}.{expert}.weight"), stacks[at].1[1..].to_vec(), Q8_0, share(at, expert))
        };
        apart.tensors.extend((0..4).map(own));
    }
    let mut fused = file.clone().without("gate_exps").without("up_exps");
    let both = (0..4).flat_map(|expert| [share(0, expert), share(1, expert)].concat()).collect();
    fused.tensors.push(("blk.0.ffn_gate_up_exps.weight".into(), vec![4, 64, 64], Q8_0, both));
    let x = noise(3 * 64, 1);
    let output = |block: MoeBlock| reference::moe(&block, &x, &reference::route(&block.router, &x).unwrap()).unwrap();
    let expected = output(block);
    assert_eq!([apart, fused].map(|file| output(file.moe().unwrap())), [expected.clone(), expected]);
}

#[test]
fn a_blocks_settings_come_from_its_header_and_its_parts_from_its_tensors() {
    let plain = File::block("deepseek2", Q8_0).with_shared(Q8_0).tensor("blk.0.exp_probs_b.bias", &[4], F32);
    assert_refused(plain.moe(), &["model.gguf", "expert_gating_func"]);
    let file = plain.number("deepseek2.expert_gating_func", 2).key("deepseek2.expert_weights_norm", 7, &[1]);
    let file = file.number("deepseek2.expert_group_count", 2).number("deepseek2.expert_group_used_count", 1);
    let file = file.key("deepseek2.expert_weights_scale", 6, &2.5f32.to_le_bytes());
    let MoeBlock { router, shared, .. } = file.moe().unwrap();
    assert_eq!(
        (router.kind, router.scale),
        (RouterKind::GroupedSigmoid { groups: 2, kept_groups: 1, renormalize: true }, 2.5)
    );
    assert_eq!(shared.unwrap().down.name, "blk.0.ffn_down_shexp");
    assert!(file.open().unwrap().routed_moe("blk.0").unwrap().shared.is_none());
    assert_refused(file.tensor("blk.0.ffn_norm_exps.weight", &[64], F32).moe(), &["ffn_norm_exps", "no part"]);

    let unquantized =
        File::block("qwen2moe", F32).with_shared(F32).tensor("blk.0.ffn_gate_inp_shexp.weight", &[64], F32);
    let (checkpoint, block) = (unquantized.open().unwrap(), unquantized.moe().unwrap());
    let stack = checkpoint.tensor("blk.0.ffn_down_exps.weight").unwrap();
    assert_eq!(block.experts[1].down.weights.dequantize().unwrap(), stack.index(1).unwrap().to_f32());
    assert!(block.shared_gate.is_some() && block.shared.is_some());

    let oss = File::block("gpt-oss", Q8_0).tensor("blk.0.ffn_gate_inp.bias", &[4], F32);
    let oss = oss.tensor("blk.0.ffn_down_exps.bias", &[4, 64], F32).moe().unwrap();
    assert!(matches!(oss.activation, Activation::ClampedSwiglu { .. }) && oss.experts[3].down.bias.is_some());

    let gemma = File::block("gemma4", Q8_0).tensor("blk.0.ffn_gate_inp.scale", &[64], F32);
    let gemma = gemma.tensor("blk.0.ffn_down_exps.scale", &[4], F32).tensor("blk.0.pre_ffw_norm_2.weight", &[64], F32);
    assert!(gemma.moe().unwrap().router.expert_scales.is_some());
    assert_refused(File::block("llama", Q8_0).tensor("blk.0.ffn_down_exps.scale", &[4], F32).moe(), &["exps.scale"]);

    let latent = File::block("nemotron_h_moe", Q8_0).with_shared(Q8_0).without("gate_exps").without("gate_shexp");
    let latent = ["down", "up"]
        .iter()
        .fold(latent, |file, way| file.tensor(&format!("blk.0.ffn_latent_{way}.weight"), &[64, 64], Q8_0));
    assert!(latent.moe().unwrap().latent.is_some());

    let unknown = File::block("novel", Q8_0);
    assert_refused(unknown.moe(), &["\"novel\"", "without a description"]);
    for (json, renormalize) in [(r#"{"normalize": false}"#, false), (r#"{"like": "mixtral"}"#, true)] {
        let block = unknown.open().unwrap().moe_as("blk.0", &json.parse().unwrap()).unwrap();
        assert_eq!(block.router.kind, RouterKind::SoftmaxThenTopK { renormalize });
    }
}

#[test]
fn a_description_passes_over_no_key_of_the_header_that_it_does_not_settle() {
    let read = |file: &File, json: &str| file.open()?.moe_as("blk.0", &json.parse()?);
    let file = File::block("novel", Q8_0).with_shared(Q8_0).number("novel.expert_feed_forward_length", 32);
    let clamped = |limits| file.clone().floats("novel.swiglu_clamp_exp", limits);
    assert_refused(read(&clamped(&[7.0, 0.0]), "{}"), &["novel.swiglu_clamp_exp"]);
    assert_eq!(read(&clamped(&[0.0, 7.0]), "{}").unwrap().activation, Activation::Silu);
    assert_eq!(read(&clamped(&[7.0]), r#"{"limit": 7}"#).unwrap().activation, Activation::ClampedSilu { limit: 7.0 });
    let unlike = clamped(&[7.0]).floats("novel.swiglu_clamp_shexp", &[16.0]);
    assert_refused(read(&unlike, r#"{"limit": 7}"#), &["novel.swiglu_clamp_shexp"]);
    for key in ["novel.expert_group_scale", "novel.router_logit_softcapping", "novel.experts_per_group"] {
        let file = file.clone().number(key, 2);
        assert_refused(read(&file, "{}"), &[key]);
        assert!(read(&file, &format!(r#"{{"ignore": ["{key}"]}}"#)).unwrap().shared.is_some());
    }
    for file in [file.clone().number("novel.expert_gating_func", 9), file.tensor("blk.0.exp_probs_b.bias", &[4], F32)] {
        assert_refused(read(&file, r#"{"normalize": true}"#), &["novel.expert_gating_func"]);
        assert!(read(&file, r#"{"score": "sigmoid"}"#).is_ok());
    }
}

#[test]
fn deepseek_v4_and_minimax_m3_have_their_clamps() {
    let block = |name| File::block(name, Q8_0).with_shared(Q8_0).tensor("blk.0.exp_probs_b.bias", &[4], F32);
    let MoeBlock { router, activation, .. } = block("minimax-m3").moe().unwrap();
    assert_eq!(router.kind, RouterKind::GroupedSigmoid { groups: 1, kept_groups: 1, renormalize: true });
    assert_eq!(activation, Activation::ClampedSwiglu { limit: 7.0, alpha: 1.702 });

    assert_refused(block("deepseek4").moe(), &["deepseek4.swiglu_clamp_exp", "missing"]);
    let file = block("deepseek4").floats("deepseek4.swiglu_clamp_exp", &[10.0, 3.0]);
    let shared = |limits| file.clone().floats("deepseek4.swiglu_clamp_shexp", limits).moe();
    let MoeBlock { router, activation, .. } = shared(&[10.0, 5.0]).unwrap();
    assert_eq!(router.kind, RouterKind::Scored(Scoring::new(Score::SqrtSoftplus, true)));
    assert_eq!(activation, Activation::ClampedSilu { limit: 10.0 });
    assert_refused(shared(&[0.0, 3.0]), &["swiglu_clamp_shexp"]);

    const I32: u32 = 26;
    let mut hashed = file.without("exp_probs_b").number("deepseek4.embedding_length", 64);
    hashed.tensors.push(("blk.0.ffn_gate_tid2eid.weight".into(), vec![8, 2], I32, vec![0; 64]));
    assert_refused(hashed.moe(), &["hash routing", "ffn_gate_tid2eid"]);
    let external = hashed.open().unwrap().moe_as("blk.0", &r#"{"score": "external"}"#.parse().unwrap());
    assert_eq!(external.unwrap().router.kind, RouterKind::External);
}

#[test]
fn damage_is_named() {
    let file = File::of("llama").tensor("a.weight", &[2, 32], Q8_0).tensor("b.weight", &[4], F32);
    let edited = |at: usize, new: &[u8]| {
        let mut bytes = file.bytes();
        bytes[at..at + new.len()].copy_from_slice(new);
        open(&bytes)
    };
    let reshaped = |shape: &[u64]| {
        let mut file = file.clone();
        file.tensors[0].1 = shape.to_vec();
        file.open()
    };
    let array = |kind: u32, count: u64| [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat();
    let whole = file.bytes();
    let cases = [
        (open(b""), "not a GGUF file"),
        (open(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (open(&whole[..40]), "truncated"),
        (open(&whole[..whole.len() - 1]), "b.weight: the file is truncated"),
        (edited(4, &[1]), "version 1"),
        (edited(4, &[0, 0, 0, 3]), "big-endian"),
        (edited(8, &[0xFF; 8]), "tensors are past the limit"),
        (edited(24, &[0xFF; 8]), "truncated or damaged"),
        (reshaped(&[2, 48]), "not whole Q8_0 blocks"),
        (reshaped(&[3, 32]), "overlaps b.weight"),
        (reshaped(&[1 << 40, 1 << 40, 32]), "too large"),
        (reshaped(&[1; 5]), "5 axes"),
        (file.clone().key("x", 9, &array(8, u64::MAX)).open(), "truncated or damaged"),
        (file.clone().key("x", 9, &array(9, 1).repeat(20)).open(), "nested"),
        (file.clone().key("x", 13, &[]).open(), "the type 13"),
        (file.clone().number("general.alignment", 0).open(), "alignment 0"),
        (file.clone().number("general.quantization_version", 3).open(), "quantization_version 3"),
        (file.clone().number("general.architecture", 0).open(), "twice"),
        (file.clone().tensor("a.weight", &[1], F32).open(), "twice"),
    ];
    for (result, words) in cases {
        assert_refused(result, &["model.gguf", words]);
    }
}

#[test]
fn no_change_to_a_header_panics() {
    let (whole, mut rng) = (File::block("qwen3moe", Q8_0).bytes(), fastrand::Rng::with_seed(0));
    let header = whole.windows(13).rposition(|bytes| bytes == b"ffn_down_exps").unwrap() + 64;
    let mut opened = 0;
    for _ in 0..1500 {
        let mut bytes = whole.clone();
        (0..rng.usize(1..3)).for_each(|_| bytes[rng.usize(..header)] = [0, 1, 0xFF, rng.u8(..)][rng.usize(..4)]);
        let Ok(checkpoint) = open(&bytes) else { continue };
        checkpoint.names().iter().for_each(|name| drop(checkpoint.entry(name)));
        checkpoint
            .layer_names()
            .iter()
            .for_each(|name| drop(checkpoint.layer(name).and_then(|layer| layer.weights.dequantize())));
        opened += usize::from(checkpoint.moe("blk.0").is_ok());
    }
    assert!((50..1400).contains(&opened), "{opened}");
}
