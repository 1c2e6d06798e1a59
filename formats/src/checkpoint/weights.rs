//! Puts a weight together from its stored parts, and reads the layouts that several formats share.

use safetensors::Dtype;

use super::module::Module;
use crate::error::ensure;
use crate::matrix::storage::{Packing, StoredCodes, StoredScales};
use crate::matrix::{Compound, Source};
use crate::{Code, DType, GlobalScale, Granularity, QuantizedMatrix, Result, WeightScheme};

/// Codes, with N and K.
pub(super) type Codes = (StoredCodes, [usize; 2]);

/// The tensors of a weight, checked against its shape. Those that it has make its scheme.
pub(super) struct Parts {
    scheme: WeightScheme,
    shape: [usize; 2],
    source: Source,
    offsets: Option<StoredScales>,
}

impl Parts {
    pub fn new(code: Code, granularity: Granularity, (codes, shape): Codes, scales: StoredScales) -> Self {
        let scheme = WeightScheme::new(code, granularity, scales.dtype);
        Parts { scheme, shape, source: Source { codes, scales, zeros: None, globals: Vec::new() }, offsets: None }
    }

    /// With row-major scales from the tensor `scale`, in which `U8` is E8M0 where `bytes_are_e8m0`.
    pub fn scaled(
        module: &Module,
        code: Code,
        granularity: Granularity,
        codes: Codes,
        (scale, bytes_are_e8m0): (&str, bool),
    ) -> Result<Self> {
        let [n, k] = codes.1;
        expect_whole_groups(module, granularity, k)?;
        let scales = module.scales(scale, granularity.scale_shape(n, k), bytes_are_e8m0)?;
        Ok(Self::new(code, granularity, codes, scales))
    }

    pub fn with_global(mut self, global: GlobalScale) -> Self {
        (self.scheme.global_scale, self.source.globals) = (true, vec![global]);
        self
    }

    /// With unsigned zero points, indexed like the scales.
    pub fn with_zeros(mut self, zeros: StoredCodes) -> Self {
        (self.scheme.zero_point, self.source.zeros) = (true, Some(zeros));
        self
    }

    /// With a float that is added to each group's weights, whose codes then count from 0.
    pub fn with_offsets(mut self, offsets: StoredScales) -> Result<Self> {
        let (scales, own) = (self.scheme.scale_type, offsets.dtype);
        ensure!(scales == own, "its scales are {scales}, but their offsets are {own}");
        (self.scheme.offset, self.offsets) = (true, Some(offsets));
        Ok(self)
    }

    pub fn build(self) -> Result<QuantizedMatrix> {
        self.scheme.validate()?;
        let compound = Compound::new(self.scheme, self.offsets, [None, None]);
        QuantizedMatrix::compound(self.scheme, self.shape, self.source, compound, None)
    }
}

/// Row-major scales that a reader has worked out, with `groups` in a row.
pub(super) fn f32_scales(values: impl IntoIterator<Item = f32>, groups: usize) -> StoredScales {
    StoredScales::row_major(
        values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>().into(),
        DType::F32,
        groups,
    )
}

/// Refuses a short last group, which a format's own library would not write.
pub(super) fn expect_whole_groups(module: &Module, granularity: Granularity, k: usize) -> Result<()> {
    if let Granularity::Group(size) = granularity {
        let config = module.config;
        ensure!(k.is_multiple_of(size as usize), "K = {k} is no multiple of the group size {size} that {config} gives");
    }
    Ok(())
}

/// Floats along K: fp8 in its own type, and narrower ones as a dense stream in bytes.
pub(super) fn float_codes(module: &Module, suffix: &str, code: Code) -> Result<Codes> {
    let (dtype, packing) = match (code, module.dtype(suffix)) {
        (Code::E4M3, _) => (Dtype::F8_E4M3, Packing::Unsigned),
        (Code::E5M2, _) => (Dtype::F8_E5M2, Packing::Unsigned),
        (Code::E2M1, Some(own @ (Dtype::I8 | Dtype::F4))) => (own, Packing::Dense),
        _ => (Dtype::U8, Packing::Dense),
    };
    module.codes(suffix, dtype, code.bits(), packing)
}

/// [Float codes](float_codes) and their row-major scales, from the tensors of these suffixes.
pub(super) fn floats(
    module: &Module,
    [codes, scale]: [&str; 2],
    code: Code,
    granularity: Granularity,
    bytes_are_e8m0: bool,
) -> Result<Parts> {
    Parts::scaled(module, code, granularity, float_codes(module, codes, code)?, (scale, bytes_are_e8m0))
}
