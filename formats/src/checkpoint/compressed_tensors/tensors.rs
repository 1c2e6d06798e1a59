//! The tensors of one compressed-tensors layer, checked against its group.

use safetensors::Dtype;

use super::arguments::{Group, Storage};
use crate::checkpoint::module::Module;
use crate::checkpoint::reader::Quantized;
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{Code, Error, GlobalScale, Granularity, InputScheme, QuantizedMatrix, Result, StaticInput, WeightScheme};

pub(super) fn read(module: &Module, group: &Group, dense_release: bool) -> Result<Quantized> {
    let WeightScheme { code, granularity, zero_point, global_scale, .. } = group.weights;
    let (codes, [n, k]) = match group.storage {
        Storage::Words => words(module, code.bits(), dense_release)?,
        Storage::Plain => plain(module, code)?,
        Storage::Stream => stream(module, code.bits())?,
    };
    if let Granularity::Group(size) = granularity {
        let whole = k < size as usize || k.is_multiple_of(size as usize);
        ensure!(whole, "K = {k} is no multiple of the group size {size} that {} gives", module.config);
    }
    let scale_shape = granularity.scale_shape(n, k);
    let scales = module.scales("weight_scale", scale_shape, group.e8m0_scales)?;
    let zeros = zero_point.then(|| zeros(module, &codes, scale_shape)).transpose()?;
    if !zero_point {
        module.expect_symmetric("weight_zero_point")?;
    }
    let global = global_scale.then(|| module.scalar("weight_global_scale")).transpose()?;
    let globals = Vec::from_iter(global.map(GlobalScale::Divide));

    // The library starts a g_idx at -1 throughout, and some releases save it untouched.
    let g_idx = module.integers("weight_g_idx")?.filter(|g_idx| g_idx.iter().any(|&group| group != -1));
    let needs_g_idx = group.act_order && matches!(granularity, Granularity::Group(_));
    ensure!(g_idx.is_some() || !needs_g_idx, "{} says actorder \"group\", but there is no weight_g_idx", module.config);

    let scheme = WeightScheme { scale_type: scales.dtype, ..group.weights };
    let weights = QuantizedMatrix::new(scheme, [n, k], Source { codes, scales, zeros, globals }, g_idx.as_deref())?;
    let fixed = group.input.map(|input| static_input(module, input)).transpose()?.unwrap_or_default();
    Ok(Quantized { input: group.input, fixed, ..weights.into() })
}

fn word_count(codes: usize, bits: u32, packing: Packing) -> usize {
    if packing == Packing::Padded { codes.div_ceil(32 / bits as usize) } else { (codes * bits as usize).div_ceil(32) }
}

fn words(module: &Module, bits: u32, dense_release: bool) -> Result<(StoredCodes, [usize; 2])> {
    let (codes, [rows, _]) = module.codes("weight_packed", Dtype::I32, bits, Packing::Dense)?;
    let stored = [rows, codes.line_bytes / 4];
    module.required("weight_shape")?;
    let [n, k] = match module.integers("weight_shape")?.unwrap_or_default()[..] {
        [n, k] if n > 0 && k > 0 => [n as usize, k as usize],
        [_, n, k] if n > 0 && k > 0 && module.stack().is_some() => [n as usize, k as usize],
        ref other => {
            return Err(Error::Invalid(format!("weight_shape holds {:?}, not N and K", &other[..other.len().min(4)])));
        }
    };
    // One format name covers two packings. The width tells them apart; where it cannot, the writer's release does.
    let mut packings = [Packing::Dense, Packing::Padded];
    if !dense_release && !bits.is_power_of_two() {
        packings.reverse();
    }
    let Some(packing) = packings.into_iter().find(|&packing| stored == [n, word_count(k, bits, packing)]) else {
        let expected = [n, word_count(k, bits, packings[0])];
        return Err(module.contradiction(
            "weight_packed",
            &module.required("weight_packed")?,
            format_args!("{expected:?} for {n} x {k} codes of {bits} bits"),
        ));
    };
    Ok((StoredCodes { packing, ..codes }, [n, k]))
}

fn plain(module: &Module, code: Code) -> Result<(StoredCodes, [usize; 2])> {
    let (dtype, packing) =
        if code == Code::E4M3 { (Dtype::F8_E4M3, Packing::Unsigned) } else { (Dtype::I8, Packing::Signed) };
    module.codes("weight", dtype, code.bits(), packing)
}

fn stream(module: &Module, bits: u32) -> Result<(StoredCodes, [usize; 2])> {
    let (codes, shape) = module.codes("weight_packed", Dtype::U8, bits, Packing::Dense)?;
    if !(8 * codes.line_bytes).is_multiple_of(bits as usize) {
        let packed = module.required("weight_packed")?;
        return Err(module.contradiction("weight_packed", &packed, format_args!("rows of whole {bits}-bit codes")));
    }
    Ok((codes, shape))
}

/// Zero points are signed bytes, or packed down each column in the packing of the codes.
fn zeros(module: &Module, codes: &StoredCodes, [rows, groups]: [usize; 2]) -> Result<StoredCodes> {
    const NAME: &str = "weight_zero_point";
    let (bits, packing) = (codes.bits, codes.packing);
    if packing == Packing::Signed || module.required(NAME)?.dtype != Dtype::I32 {
        let zeros = module.shaped(NAME, Dtype::I8, &[rows, groups])?;
        return Ok(StoredCodes::in_rows(zeros.data, bits, Packing::Signed, Along::K, groups));
    }
    let zeros = module.shaped(NAME, Dtype::I32, &[word_count(rows, bits, packing), groups])?;
    Ok(StoredCodes::in_columns(zeros.data, bits, packing, Along::N, groups))
}

fn static_input(module: &Module, scheme: InputScheme) -> Result<StaticInput> {
    let mut fixed = StaticInput::default();
    if scheme.rounding.has_global_scale() {
        fixed.global = module.scalar("input_global_scale")?;
    }
    if !scheme.dynamic {
        fixed.scale = module.scalar("input_scale")?;
        if scheme.symmetric {
            module.expect_symmetric("input_zero_point")?;
        } else {
            fixed.zero = module.scalar("input_zero_point")? as i32;
        }
    }
    Ok(fixed)
}
