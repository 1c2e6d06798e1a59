//! AWQ's gemm layout: 4-bit codes and zero points, both packed along N in an interleaved order.

use safetensors::Dtype;

use super::format::{Quantized, Reader};
use super::json::Object;
use super::module::{Module, grouping};
use super::patterns::Exclusions;
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::{Code, Error, Granularity, QuantizedMatrix, Result, WeightScheme};

#[derive(Debug)]
pub(super) struct Config {
    granularity: Granularity,
    excluded: Exclusions,
}

impl Config {
    pub fn new(config: &Object) -> Result<Self> {
        let bits: u32 = config.require(&["bits", "w_bit"])?;
        let layout = config.word(&["version", "checkpoint_format", "format"])?.unwrap_or("gemm".into());
        if bits != 4 || layout != "gemm" {
            return Err(Error::Unsupported(format!("AWQ version {layout:?} with {bits} bits")));
        }
        if config.word(&["backend"])?.is_some_and(|backend| backend == "llm-awq") {
            return Err(Error::Unsupported("the AWQ backend \"llm-awq\"".into()));
        }
        config.refuse(&[("dynamic", "AWQ with settings per layer"), ("adapter", "a low-rank adapter")])?;
        let granularity = grouping(config.require(&["group_size", "q_group_size"])?)?;
        Ok(Config { granularity, excluded: Exclusions::new(config, &["modules_to_not_convert"])? })
    }
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        let (codes, [k, words]) = module.matrix("qweight", Dtype::I32)?;
        let size = self.granularity.cols().map_or(k, |size| size as usize);
        ensure!(k.is_multiple_of(size), "K = {k} is no multiple of the group size {size} that {} gives", module.config);
        let (n, groups) = (8 * words, k / size);
        let along_n = |data| StoredCodes::in_rows(data, 4, Packing::Awq, Along::N, 4 * words);
        let scales = StoredScales { row_stride: 1, group_stride: n, ..module.scales("scales", [groups, n], false)? };
        // The gemm layout stores zero points, and its kernels use them, whatever the key `zero_point` says.
        let zeros = Some(along_n(module.shaped("qzeros", Dtype::I32, &[groups, words])?.data));
        let scheme = WeightScheme {
            zero_point: true,
            ..WeightScheme::new(Code::Int { bits: 4 }, self.granularity, scales.dtype)
        };
        let source = Source { codes: along_n(codes.data), scales, zeros, globals: Vec::new() };
        Ok(QuantizedMatrix::new(scheme, [n, k], source, None)?.into())
    }
}
