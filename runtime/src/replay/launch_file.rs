//! Reads and checks a case's `launch.json`. Every complaint names the line that it is about.

use std::collections::BTreeMap;

use bittile_formats::DType;
use serde::Deserialize;
use serde_json::Number;
use serde_json::value::RawValue;

use crate::{Result, TensorMapSpec};

#[derive(Debug, Deserialize)]
pub(super) struct LaunchFile {
    pub case: String,
    pub entry: String,
    pub target: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    #[serde(default)]
    pub dynamic_shared_bytes: u32,
    pub params: Vec<Param>,
    pub buffers: BTreeMap<String, BufferSpec>,
    pub checks: Vec<CheckSpec>,
    #[serde(default)]
    pub deviations: Vec<String>,
    #[serde(skip)]
    pub lines: Lines,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Param {
    Buffer { buffer: String },
    Scalar { size: usize, value: Number },
    Null { size: usize },
    TensorMap { buffer: String, encode_tiled: EncodeTiled },
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EncodeTiled {
    tensor_data_type: u32,
    tensor_rank: usize,
    global_dim: Vec<u64>,
    global_strides: Vec<u64>,
    box_dim: Vec<u32>,
    element_strides: Vec<u32>,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    oob_fill: u32,
}

impl EncodeTiled {
    pub fn at(&self, address: u64) -> Result<TensorMapSpec> {
        let Self { tensor_data_type, tensor_rank: rank, global_dim, global_strides, box_dim, element_strides, .. } =
            self;
        if global_dim.len() != *rank || element_strides.len() != *rank {
            return Err(crate::Error::invalid(format!("globalDim and elementStrides need {rank} entries each")));
        }
        let mut spec = TensorMapSpec::new(*tensor_data_type, address, global_dim, global_strides, box_dim)?;
        spec.element_strides[..*rank].copy_from_slice(element_strides);
        let Self { interleave, swizzle, l2_promotion, oob_fill: fill, .. } = *self;
        Ok(TensorMapSpec { interleave, swizzle, l2_promotion, fill, ..spec })
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct BufferSpec {
    pub element: DType,
    pub shape: Vec<usize>,
    pub bytes: usize,
}

#[derive(Debug, Deserialize)]
pub(super) struct CheckSpec {
    pub buffer: String,
    pub expected: String,
    pub atol: f64,
    pub rtol: f64,
}

/// The line on which each part starts, for the mistakes that show only after parsing.
#[derive(Debug, Default)]
pub(super) struct Lines {
    pub entry: usize,
    pub target: usize,
    pub grid: usize,
    pub param_list: usize,
    pub params: Vec<usize>,
    pub buffers: Vec<usize>,
    pub checks: Vec<usize>,
}

impl Lines {
    fn of(text: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Parts<'a> {
            entry: &'a RawValue,
            target: &'a RawValue,
            grid: &'a RawValue,
            params: &'a RawValue,
            #[serde(borrow)]
            buffers: BTreeMap<String, &'a RawValue>,
            checks: Vec<&'a RawValue>,
        }
        let parts: Parts = serde_json::from_str(text)?;
        let newlines: Vec<usize> = text.match_indices('\n').map(|(at, _)| text.as_ptr().addr() + at).collect();
        let line = |part: &RawValue| 1 + newlines.partition_point(|&newline| newline < part.get().as_ptr().addr());
        Ok(Self {
            entry: line(parts.entry),
            target: line(parts.target),
            grid: line(parts.grid),
            param_list: line(parts.params),
            params: serde_json::from_str::<Vec<_>>(parts.params.get())?.into_iter().map(line).collect(),
            buffers: parts.buffers.into_values().map(line).collect(),
            checks: parts.checks.into_iter().map(line).collect(),
        })
    }
}

impl LaunchFile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        let parse = || Ok(Self { lines: Lines::of(text)?, ..serde_json::from_str(text)? });
        parse().map_err(|error: serde_json::Error| error.to_string())
    }
}

/// An integer of `size` bytes, which may be written as signed or as unsigned.
pub(super) fn scalar_bytes(value: &Number, size: usize) -> Result<Vec<u8>, String> {
    if !(1..=8).contains(&size) {
        return Err(format!("a scalar has 1 to 8 bytes, not {size}"));
    }
    let range = -(1i128 << (8 * size - 1))..1 << (8 * size);
    let integer = value.as_i128().filter(|integer| range.contains(integer));
    Ok(integer.ok_or_else(|| format!("{value} is not an integer of {size} bytes"))?.to_le_bytes()[..size].to_vec())
}
