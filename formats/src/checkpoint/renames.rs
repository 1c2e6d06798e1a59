//! The names that transformers gives a checkpoint's modules in memory. A quantizer sees those, and writes them into its
//! config, while the tensors are saved under their original names. The facts are from transformers 5.27's
//! `conversion_mapping.py`.

use std::borrow::Cow;

use super::json::Object;
use super::store::Store;

/// Replaces text in a name that is written between dots. A rule that starts with `^` applies only at the start, where
/// the first such rule of a list that fits is the only one to apply.
type Rule = (&'static str, &'static str);

/// Multimodal wrappers, whose parts move below `model`.
const WRAPPERS: &[Rule] = &[
    ("^.language_model.model.", ".model.language_model."),
    ("^.language_model.lm_head.", ".lm_head."),
    ("^.model.language_model.model.", ".model.language_model."),
    ("^.model.language_model.lm_head.", ".lm_head."),
    ("^.llm.model.", ".model.language_model."),
    ("^.llm.lm_head.", ".lm_head."),
    ("^.model.llm.", ".model.language_model."),
    ("^.text_model.model.", ".model.text_model."),
    ("^.text_model.lm_head.", ".lm_head."),
    ("^.thinker.model.", ".model.language_model."),
    ("^.thinker.lm_head.", ".lm_head."),
    ("^.thinker.", ".model."),
    ("^.backbone.", ".model."),
    ("^.audio_tower.", ".model.audio_tower."),
    ("^.image_tower.", ".model.image_tower."),
    ("^.multi_modal_projector.", ".model.multi_modal_projector."),
    ("^.video_tower.", ".model.video_tower."),
    ("^.vision_model.", ".model.vision_model."),
    ("^.vision_tower.", ".model.vision_tower."),
    ("^.visual.", ".model.visual."),
    ("^.vit.", ".model.vision_tower."),
];
/// A multimodal model that saves its text layers as a text model does.
const FLAT_TEXT: &[Rule] = &[("^.model.layers.", ".model.language_model.layers.")];
const FLAT_TEXT_TYPES: [&str; 6] =
    ["qwen2_vl", "qwen2_5_vl", "hunyuan_vl", "paddleocr_vl", "ernie4_5_vl_moe", "step3p7"];
/// What release 5 renames in many families.
const BLOCKS: &[Rule] = &[(".block_sparse_moe.", ".mlp."), (".vision_tower.vision_model.", ".vision_tower.")];
/// Experts, once they have been stacked on loading and split again to be quantized.
const EXPERTS: &[Rule] = &[(".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")];
/// From a wrapper's names in memory to those of its text model alone, and to those of earlier releases.
const TEXT_ALONE: &[Rule] = &[("^.model.language_model.", ".model."), ("^.thinker.", ".")];
const EARLIER: &[Rule] = &[
    ("^.model.language_model.", ".language_model.model."),
    ("^.model.vision_tower.", ".vision_tower."),
    ("^.model.visual.", ".visual."),
    ("^.model.multi_modal_projector.", ".multi_modal_projector."),
];

/// The renamings of single families, by `model_type`.
const FAMILIES: &[(&[&str], &[Rule])] = &[
    (&["axk2"], &[(".q_b_proj.", ".q_gate_proj."), (".W_down.", ".mlp.fc1."), (".W_up.", ".mlp.fc2.")]),
    (
        &["bailing_hybrid", "sarvam_moe", "param2moe"],
        &[(".attention.", ".self_attn."), (".dense.", ".o_proj."), (".f_proj.", ".forget_gate.f_proj.")],
    ),
    (
        &["deepseek_v4"],
        &[
            ("^.layers.", ".model.layers."),
            ("^.head.", ".lm_head."),
            (".attn.", ".self_attn."),
            (".ffn.", ".mlp."),
            (".indexer.compressor.", ".compressor.indexer."),
            (".indexer.wq_b.", ".compressor.indexer.q_b_proj."),
            (".wq_a.", ".q_a_proj."),
            (".wq_b.", ".q_b_proj."),
            (".wkv.", ".kv_proj."),
            (".wgate.", ".gate_proj."),
            (".wo_a.", ".o_a_proj."),
            (".wo_b.", ".o_b_proj."),
        ],
    ),
    (&["dory"], &[(".g_proj.", ".gate_proj.")]),
    (
        &["exaone"],
        &[
            ("^.transformer.h.", ".model.layers."),
            (".attn.attention.", ".self_attn."),
            (".out_proj.", ".o_proj."),
            (".c_fc_0.", ".gate_proj."),
            (".c_fc_1.", ".up_proj."),
            (".c_proj.", ".down_proj."),
        ],
    ),
    (
        &["glm5_next", "glm5_next_text"],
        &[(".f_a_proj.", ".forget_gate.f_a_proj."), (".f_b_proj.", ".forget_gate.f_b_proj.")],
    ),
    (&["gpt_neox"], &[("^.embed_out.", ".lm_head.")]),
    (&["hy_v4", "hy_v4_vl_text"], &[(".linear_gate.", ".gate_proj.")]),
    (&["lfm3"], &[(".self_attn.gate_proj.", ".self_attn.g_proj.")]),
    (&["minicpm5_moe"], &[(".q_proj.", ".q_gate_proj.")]),
    (&["minimax_m3_vl"], &[(".index_q_proj.", ".indexer.q_proj."), (".index_k_proj.", ".indexer.k_proj.")]),
    (
        &["molmo2", "molmo3"],
        &[
            ("^.model.transformer.blocks.", ".model.language_model.layers."),
            (".self_attn.attn_out.", ".self_attn.o_proj."),
            (".mlp.ff_out.", ".mlp.down_proj."),
        ],
    ),
    (&["phimoe"], &[(".mlp.gate.", ".mlp.router.")]),
    (&["step3p7"], &[(".moe.gate.", ".mlp.gate."), (".share_expert.", ".mlp.shared_experts.")]),
];

/// How many ways there are to name a model's modules. The first is the files' own.
pub(super) const NAMINGS: usize = 8;

/// A module's name under each naming.
pub(super) type Names<'a> = [Cow<'a, str>; NAMINGS];

/// The renamings of one model.
#[derive(Debug)]
pub(super) struct Renames {
    flat_text: &'static [Rule],
    family: &'static [Rule],
}

impl Renames {
    /// `model` is the whole of `config.json`, and `text` its language model's part.
    pub fn new(model: &Object, text: &Object) -> Renames {
        let types = [model, text].map(|config| config.word(&["model_type"]).ok().flatten().unwrap_or_default());
        let is_among = |known: &[&str]| types.iter().any(|own| known.contains(&own.as_str()));
        Renames {
            flat_text: if model.is_set("vision_config") || is_among(&FLAT_TEXT_TYPES) { FLAT_TEXT } else { &[] },
            family: FAMILIES.iter().find(|(known, _)| is_among(known)).map_or(&[], |(_, rules)| rules),
        }
    }

    /// A name that another of the checkpoint's modules has is not this one's.
    pub fn names<'a>(&self, name: &'a str, store: &Store) -> Names<'a> {
        let own = format!(".{name}.");
        let wrapped = apply(self.flat_text, apply(WRAPPERS, own.as_str().into()));
        let renamed = apply(self.family, apply(BLOCKS, wrapped.as_ref().into()));
        let split = apply(EXPERTS, renamed.as_ref().into());
        let text_alone = [apply(TEXT_ALONE, own.as_str().into()), apply(TEXT_ALONE, wrapped.as_ref().into())];
        let split_alone = apply(TEXT_ALONE, split.as_ref().into());
        let earlier = apply(EARLIER, own.as_str().into());
        let all: [&str; NAMINGS] =
            [&own, &wrapped, &renamed, &split, &text_alone[0], &text_alone[1], &split_alone, &earlier];
        all.map(|dotted| match &dotted[1..dotted.len() - 1] {
            other if other == name || store.has_module(other) => name.into(),
            other => other.to_owned().into(),
        })
    }
}

fn apply<'a>(rules: &[Rule], mut name: Cow<'a, str>) -> Cow<'a, str> {
    let at_start = |&(from, to): &Rule| Some(format!("{to}{}", name.strip_prefix(from.strip_prefix('^')?)?));
    // A bare prefix has no module below it to rename.
    if let Some(moved) = rules.iter().find_map(at_start).filter(|moved| moved.len() > 1) {
        name = moved.into();
    }
    for (from, to) in rules.iter().filter(|(from, _)| !from.starts_with('^')) {
        if name.contains(from) {
            name = name.replacen(from, to, 1).into();
        }
    }
    name
}
