//! Short names for schemes. They follow compressed-tensors' presets, with f16 as the type of integer weight-only
//! schemes so that every GPU runs them, and bf16 elsewhere.

use super::Scheme;

const NAMED: &[(&str, &str)] = &[
    ("W8A8", "w=int8:channel,a=int8:token,out=bf16"),
    ("INT8", "w=int8:channel,a=int8:token,out=bf16"),
    ("W4A16_ASYM", "w=int4:g128:zp,a=f16"),
    ("W4AFP8", "w=int4:g128,a=e4m3:token,out=bf16"),
    ("FP8", "w=e4m3:tensor,a=e4m3:tensor:static,out=bf16"),
    ("FP8_DYNAMIC", "w=e4m3:channel,a=e4m3:token,out=bf16"),
    ("FP8_BLOCK", "w=e4m3:b128x128:f32,a=e4m3:g128,out=bf16"),
    ("FP8A16", "w=e4m3:channel,a=bf16"),
    ("MXFP4", "w=e2m1:g32:e8m0,a=e2m1:g32:mx,out=bf16"),
    ("MXFP4A16", "w=e2m1:g32:e8m0,a=bf16"),
    ("MXFP4XFP8", "w=e2m1:g32:e8m0,a=e4m3:g128,out=bf16"),
    ("MXFP6A8", "w=e2m3:g32:e8m0,a=e4m3:g32:mx,out=bf16"),
    ("MXFP6A16", "w=e2m3:g32:e8m0,a=bf16"),
    ("MXFP8", "w=e4m3:g32:e8m0,a=e4m3:g32:mx,out=bf16"),
    ("MXFP8A16", "w=e4m3:g32:e8m0,a=bf16"),
    ("NVFP4", "w=e2m1:g16:e4m3:global,a=e2m1:g16:nvfp4,out=bf16"),
    ("NVFP4A16", "w=e2m1:g16:e4m3:global,a=bf16"),
    ("NF4", "w=nf4:g64,a=bf16"),
];

/// GGUF's types, which parse like presets. Its MXFP4 is `MXFP4A16`.
const GGUF: &[(&str, &str)] = &[
    ("Q4_0", "int4:g32"),
    ("Q4_1", "int4:g32:offset"),
    ("Q5_0", "int5:g32"),
    ("Q5_1", "int5:g32:offset"),
    ("Q8_0", "int8:g32"),
    ("Q2_K", "int2:g16:offset:u4x256"),
    ("Q3_K", "int3:g16:i6x256"),
    ("Q4_K", "int4:g32:offset:u6x256"),
    ("Q5_K", "int5:g32:offset:u6x256"),
    ("Q6_K", "int6:g16:i8x256"),
    ("IQ4_NL", "iq4_nl:g32"),
    ("IQ4_XS", "iq4_nl:g32:i6x256"),
];

/// Every name that stands for a scheme, and its text.
pub(super) fn all_names() -> impl Iterator<Item = (String, String)> {
    spelled_out().chain(GGUF.iter().map(|&(name, weights)| (name.to_owned(), format!("w={weights}:f16,a=f16"))))
}

/// Each preset's name and text.
fn spelled_out() -> impl Iterator<Item = (String, String)> {
    let weight_only = (1..=8).map(|w| (format!("W{w}A16"), format!("w=int{w}:g128,a=f16")));
    let integer = |a: u8, widest: u8| {
        (2..=widest).map(move |w| (format!("W{w}A{a}"), format!("w=int{w}:g128,a=int{a}:token,out=bf16")))
    };
    let named = NAMED.iter().map(|&(name, text)| (name.to_owned(), text.to_owned()));
    weight_only.chain(integer(8, 7)).chain(integer(4, 4)).chain(named)
}

impl Scheme {
    /// Every preset with its name, such as `W4A16` or `FP8_BLOCK`.
    pub fn presets() -> Vec<(String, Scheme)> {
        spelled_out().map(|(name, text)| (name, text.parse().expect("presets are valid schemes"))).collect()
    }
}
