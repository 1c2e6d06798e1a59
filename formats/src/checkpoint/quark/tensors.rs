//! The weight of one Quark layer. Floats lie N first. Integers in groups lie K first, and their scales always do.

use safetensors::Dtype;

use super::spec::Spec;
use crate::checkpoint::awq;
use crate::checkpoint::module::{Module, grouping};
use crate::checkpoint::reader::{Declared, needs_tensors};
use crate::checkpoint::weights::{Codes, Parts, expect_whole_groups, floats};
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{Code, DType, Error, GlobalScale, Granularity, QuantizedMatrix, Result, WeightScheme};

/// The suffixes of the first stage's tensors, and of the second's.
const SCALES: [&str; 2] = ["weight_scale", "weight_scale_2"];
const ZEROS: [&str; 2] = ["weight_zero_point", "weight_zero_point_2"];

#[derive(Clone, Copy, Debug)]
pub(super) struct Weights {
    code: Code,
    is_signed: bool,
    is_symmetric: bool,
    granularity: Granularity,
    has_e8m0_scales: bool,
    /// The stage that makes the codes.
    stage: usize,
    /// Whether there is another stage, which leaves one scale for the whole weight.
    has_global: bool,
}

impl Weights {
    pub fn new(stages: &[Spec]) -> Result<Option<Weights>> {
        let refusal = || Spec::refusal("weights", stages);
        let (spec, stage) = match stages {
            [] => return Ok(None),
            [only] => (only, 0),
            [codes, scales] if codes.dtype == "fp4" && scales.is_of_scales && scales.is_static_fp8() => (codes, 0),
            [wide, codes] if wide.is_static_fp8() && codes.dtype == "int4" && !codes.is_of_scales => (codes, 1),
            _ => return Err(refusal()),
        };
        let code = match spec.dtype.trim_start_matches('u') {
            _ if spec.is_dynamic || spec.dtype == "int2" => return Err(refusal()),
            "int2" => Code::Int { bits: 2 },
            "int3" if spec.symmetric => Code::Int { bits: 3 },
            "int4" => Code::Int { bits: 4 },
            "int8" => Code::Int { bits: 8 },
            "fp4" => Code::E2M1,
            "fp6_e2m3" => Code::E2M3,
            "fp6_e3m2" => Code::E3M2,
            "fp8_e4m3" => Code::E4M3,
            "fp8_e5m2" => Code::E5M2,
            _ => return Err(refusal()),
        };
        let granularity = match (spec.qscheme.as_str(), spec.axis) {
            ("per_tensor", _) => Granularity::Tensor,
            ("per_channel", Some(0 | -2)) => Granularity::Channel,
            ("per_group", Some(1 | -1)) => {
                let whole_rows = Granularity::Group(u32::MAX);
                grouping(spec.keys.require(&["group_size"])?)?.cols().map_or(whole_rows, Granularity::Group)
            }
            ("per_block", _) if !matches!(code, Code::Int { .. }) => {
                spec.keys.require(&["block_size"]).map(|[rows, cols]: [u32; 2]| Granularity::Block { rows, cols })?
            }
            _ => return Err(refusal()),
        };
        let (is_signed, has_global) = (!spec.dtype.starts_with('u'), stages.len() > 1);
        let (is_symmetric, has_e8m0_scales) = (spec.symmetric, spec.has_e8m0_scales);
        Ok(Some(Weights { code, is_signed, is_symmetric, granularity, has_e8m0_scales, stage, has_global }))
    }

    /// Only where its tensors lie as in one of the layouts that devices repack, or as a variant of AWQ's.
    pub fn declared(self, dtype: DType, interleaved: bool) -> Result<Declared> {
        let is_grouped = matches!(self.granularity, Granularity::Group(_));
        let (layout, scale_type) = match self.code {
            Code::Int { bits: 4 } if is_grouped => (awq::layout(self.is_signed, interleaved), dtype),
            Code::Int { bits: 8 } if !is_grouped && self.is_signed && self.is_symmetric => {
                ("compressed-tensors", dtype)
            }
            Code::Int { .. } => return Err(needs_tensors("this packing of Quark's integers")),
            _ if self.has_global => ("modelopt", DType::E4m3),
            _ => ("compressed-tensors", if self.has_e8m0_scales { DType::E8m0 } else { DType::F32 }),
        };
        let weights = WeightScheme::new(self.code, self.whole_rows_as_channels(), scale_type);
        let zero_point = matches!(self.code, Code::Int { .. }) && !(self.is_signed && self.is_symmetric);
        let weights = WeightScheme { zero_point, global_scale: self.has_global, ..weights };
        Ok(Declared { weights, input: None, layout })
    }

    fn whole_rows_as_channels(self) -> Granularity {
        if self.granularity.cols() == Some(u32::MAX) { Granularity::Channel } else { self.granularity }
    }

    pub fn read(self, module: &Module, interleaved: bool) -> Result<QuantizedMatrix> {
        let is_grouped = matches!(self.granularity, Granularity::Group(_));
        let granularity = self.whole_rows_as_channels();
        let this = Weights { granularity, ..self };
        let parts = match self.code {
            Code::Int { .. } => this.integers(module, is_grouped, interleaved)?,
            code => {
                let scale = module.spelling(&[SCALES[0], "weight_scale_inv"]);
                floats(module, ["weight", scale], code, granularity, self.has_e8m0_scales)?
            }
        };
        if !self.has_global {
            return parts.build();
        }
        parts.with_global(GlobalScale::Multiply(module.scalar(SCALES[1 - self.stage])?)).build()
    }

    fn integers(self, module: &Module, is_grouped: bool, interleaved: bool) -> Result<Parts> {
        let bits = self.code.bits();
        let (dtype, packing) = match (bits, self.is_signed) {
            (2, _) => (Dtype::U8, Packing::HighFirst),
            (3, _) => (Dtype::U8, Packing::DenseSigned),
            (4, signed) => (Dtype::I32, Packing::Nibbles { interleaved, signed }),
            (_, true) => (Dtype::I8, Packing::Signed),
            (_, false) => (Dtype::U8, Packing::Unsigned),
        };
        if is_grouped && module.stack().is_some() {
            return Err(Error::Unsupported("a stack of Quark's integers in groups".into()));
        }
        let (stored, [rows, cols]): Codes = module.codes("weight", dtype, bits, packing)?;
        let (codes, [n, k]) = match is_grouped && bits != 3 {
            true => (StoredCodes { along: Along::N, ..stored }, [cols, rows]),
            false => (stored, [rows, cols]),
        };
        expect_whole_groups(module, self.granularity, k)?;
        let [scale_rows, groups] = self.granularity.scale_shape(n, k);
        let scales = module.scales(SCALES[self.stage], [groups, scale_rows], self.has_e8m0_scales)?.transposed();
        let parts = Parts::new(self.code, self.granularity, (codes, [n, k]), scales);

        let name = ZEROS[self.stage];
        if bits == 3 {
            module.expect_symmetric(name)?;
        }
        if self.is_signed && module.is_zero(name)? {
            return Ok(parts);
        }
        let items = (scale_rows * bits as usize).div_ceil(dtype.bitsize());
        let zeros = module.shaped(name, dtype, &[groups, items])?.data;
        Ok(parts.with_zeros(StoredCodes::in_rows(zeros, bits, packing, Along::N, items * dtype.bitsize() / 8)))
    }
}
