//! Which combinations of a scheme's fields have a meaning. Whether a GPU can run one is the planner's question.

use super::{Granularity, InputGranularity, InputScheme, Rounding, Scheme, WeightScheme};
use crate::{Code, DType, Error, Result};

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Scheme(otherwise())) }
}

impl Scheme {
    /// Refuses a scheme whose parts do not go together. Parsed schemes and those of checkpoints have passed this.
    pub fn validate(&self) -> Result<()> {
        self.weights.validate()?;
        self.input.iter().try_for_each(InputScheme::validate)?;
        require(matches!(self.dtype, DType::F16 | DType::Bf16), || {
            format!("the model's type must be f16 or bf16, not {}", self.dtype)
        })?;
        require(matches!(self.out, DType::F16 | DType::Bf16 | DType::F32), || {
            format!("the output type must be f16, bf16 or f32, not {}", self.out)
        })
    }
}

impl WeightScheme {
    /// Refuses a weight scheme whose parts do not go together.
    pub fn validate(&self) -> Result<()> {
        let code = self.code;
        match code {
            Code::Int { bits } => require((1..=8).contains(&bits), || format!("{code}: integers have 1 to 8 bits")),
            Code::Float { exponent, .. } => require(exponent >= 1 && (3..=8).contains(&code.bits()), || {
                format!("{code}: floats have 3 to 8 bits with the sign, and at least one exponent bit")
            }),
            Code::Codebook(table) => require(table.values().iter().all(|value| value.is_finite()), || {
                format!("{code}: a codebook's values must be finite")
            }),
        }?;
        require(self.granularity.rows() != Some(0) && self.granularity.cols() != Some(0), || {
            format!("{}: a group or block cannot be empty", self.granularity)
        })?;
        require(matches!(self.scale_type, DType::F32 | DType::F16 | DType::Bf16 | DType::E4m3 | DType::E8m0), || {
            format!("scales must be f32, f16, bf16, e4m3 or e8m0, not {}", self.scale_type)
        })?;
        require(!self.zero_point || matches!(code, Code::Int { .. }), || {
            format!("only integer weights have zero points, not {code}")
        })?;
        if self.is_compound() { self.validate_compound() } else { Ok(()) }
    }

    fn validate_compound(&self) -> Result<()> {
        let Granularity::Group(size) = self.granularity else {
            return Err(Error::Scheme(format!("{self}: offsets and multipliers need groups along K, such as g32")));
        };
        require(!self.zero_point && !self.global_scale, || {
            format!("{self}: offsets and multipliers go with neither zero points nor a global scale")
        })?;
        require(!self.offset || matches!(self.code, Code::Int { .. }), || {
            format!("only integer weights have offsets, not {}", self.code)
        })?;
        require(self.scale_type.bits() >= 16, || format!("{self}: offsets and multipliers need 16 bits or more"))?;
        let Some(levels) = self.multipliers else { return Ok(()) };
        require(!matches!(self.code, Code::Float { .. }) && self.scale_type == DType::F16, || {
            format!("{self}: multipliers are for integers and codebooks with f16 scales (add :f16)")
        })?;
        require((2..=8).contains(&levels.bits), || format!("{self}: multipliers have 2 to 8 bits"))?;
        require(size >= 16 && size.is_power_of_two() && levels.span >= size && levels.span.is_power_of_two(), || {
            format!("{self}: groups with multipliers are a power of two from 16 up, and so is their longer span")
        })
    }
}

impl InputScheme {
    /// Refuses an input scheme whose parts do not go together.
    pub fn validate(&self) -> Result<()> {
        let InputScheme { dtype, granularity, dynamic, symmetric, rounding } = *self;
        require(matches!(dtype, DType::I8 | DType::I4 | DType::E4m3 | DType::E5m2 | DType::E2m1), || {
            format!("inputs can be quantized to int8, int4, e4m3, e5m2 or e2m1, not {dtype}")
        })?;
        require(granularity != InputGranularity::Group(0), || "an input group cannot be empty".into())?;
        require(symmetric || !dtype.is_float(), || format!("only integer inputs have zero points, not {dtype}"))?;
        require(dynamic || (granularity == InputGranularity::Tensor && rounding == Rounding::Standard), || {
            format!("{self}: a static input scale is per tensor, with the standard rounding")
        })?;
        let grouped = matches!(granularity, InputGranularity::Group(_));
        let (fits, needs) = match rounding {
            Rounding::Standard => (true, ""),
            Rounding::Vllm => (dtype == DType::I8, "int8"),
            Rounding::DeepGemm | Rounding::DeepGemmUe8m0 => (dtype.is_float(), "a float type"),
            Rounding::Mx | Rounding::MxFloor | Rounding::MxEven => {
                (dtype.is_float() && grouped, "a float type in groups")
            }
            Rounding::Nvfp4 | Rounding::ModelOptNvfp4 => (dtype == DType::E2m1 && grouped, "e2m1 in groups"),
        };
        require(fits, || format!("{self}: the {rounding} rounding is for {needs}"))
    }
}
