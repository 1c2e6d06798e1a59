//! Reads and checks a case's `launch.json`. Every complaint names the line that it is about.

use std::collections::BTreeMap;

use bittile::{Result, TensorMapSpec};
use bittile_formats::DType;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::scalar::Float;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LaunchFile {
    pub case: String,
    pub entry: String,
    pub target: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: Option<[u32; 3]>,
    #[serde(default)]
    pub dynamic_shared_bytes: u32,
    pub params: Vec<Param>,
    pub buffers: BTreeMap<String, BufferSpec>,
    pub checks: Vec<CheckSpec>,
    #[serde(default)]
    pub deviations: Vec<String>,
    #[serde(skip)]
    pub lines: Lines,
    #[serde(default, rename = "computes")]
    _computes: IgnoredAny,
    #[serde(default, rename = "producer")]
    _producer: IgnoredAny,
    #[serde(default, rename = "ptx_version")]
    _ptx_version: IgnoredAny,
    #[serde(default, rename = "instructions")]
    _instructions: IgnoredAny,
    #[serde(default, rename = "note")]
    _note: IgnoredAny,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Param {
    pub kind: Kind,
    pub size: Option<usize>,
    pub buffer: Option<String>,
    pub value: Option<Value>,
    pub element: Option<Float>,
    pub encode_tiled: Option<EncodeTiled>,
    #[serde(default, rename = "name")]
    _name: IgnoredAny,
    #[serde(default, rename = "note")]
    _note: IgnoredAny,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Buffer,
    Scalar,
    Null,
    TensorMap,
}

impl Kind {
    /// Which keys go with it.
    pub fn rule(self) -> &'static str {
        match self {
            Self::Buffer => "a buffer takes `buffer` alone",
            Self::Scalar => "a scalar takes `value`, and may have `element`",
            Self::Null => "a null takes no value",
            Self::TensorMap => "a tensor map takes `buffer` and `encode_tiled`",
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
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
            return Err(crate::invalid(format!("globalDim and elementStrides need {rank} entries each")));
        }
        let mut spec = TensorMapSpec::new(*tensor_data_type, address, global_dim, global_strides, box_dim)?;
        spec.element_strides[..*rank].copy_from_slice(element_strides);
        spec.interleave = self.interleave;
        spec.swizzle = self.swizzle;
        spec.l2_promotion = self.l2_promotion;
        spec.fill = self.oob_fill;
        Ok(spec)
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BufferSpec {
    pub element: DType,
    pub shape: Vec<usize>,
    pub bytes: usize,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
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
    block: usize,
    cluster: usize,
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
            block: &'a RawValue,
            cluster: Option<&'a RawValue>,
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
            block: line(parts.block),
            cluster: parts.cluster.map_or(0, line),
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
        let file = parse().map_err(|error: serde_json::Error| error.to_string())?;
        for (key, sizes, line) in [("grid", file.grid, file.lines.grid), ("block", file.block, file.lines.block)] {
            if sizes.contains(&0) {
                return Err(format!("the {key} {sizes:?} is empty, and needs at least 1 on each axis at line {line}"));
            }
        }
        let divides = |cluster: &[u32; 3]| (0..3).all(|axis| file.grid[axis].is_multiple_of(cluster[axis]));
        if let Some(cluster) = file.cluster.filter(|cluster| !divides(cluster)) {
            let (grid, line) = (file.grid, file.lines.cluster);
            return Err(format!("a cluster of {cluster:?} blocks does not divide the grid {grid:?} at line {line}"));
        }
        Ok(file)
    }
}
