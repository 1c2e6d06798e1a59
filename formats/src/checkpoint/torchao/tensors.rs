//! The codes and scales of each of torchao's tensor subclasses.

use safetensors::Dtype;

use super::tagged::Tagged;
use crate::checkpoint::module::Module;
use crate::checkpoint::weights::{Codes, Parts, expect_whole_groups, f32_scales, float_codes};
use crate::error::ensure;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::{Code, DType, Error, GlobalScale, Granularity, Result};

const CODES: &str = "_weight_qdata";
const SCALES: &str = "_weight_scale";
const ZEROS: &str = "_weight_zero_point";
const GLOBAL: &str = "_weight_per_tensor_scale";

pub(super) fn read(module: &Module, weight: &Tagged) -> Result<Parts> {
    match weight.class.as_str() {
        "Float8Tensor" => {
            let code = if module.dtype(CODES) == Some(Dtype::F8_E5M2) { Code::E5M2 } else { Code::E4M3 };
            let codes = float_codes(module, CODES, code)?;
            Parts::scaled(module, code, granularity(module, weight, codes.1)?, codes, (SCALES, false))
        }
        "Int8Tensor" => bytes(module, weight, 8),
        "IntxUnpackedToInt8Tensor" => {
            let name = weight.word("target_dtype")?.unwrap_or_default();
            let bits =
                name.strip_prefix("int").and_then(|bits| bits.parse().ok()).filter(|bits| (1..=8).contains(bits));
            bytes(module, weight, bits.ok_or_else(|| Error::Unsupported(format!("the target_dtype {name:?}")))?)
        }
        "Int4Tensor" => nibbles(module, weight),
        "MXTensor" => match weight.word("elem_dtype")?.unwrap_or_default().as_str() {
            "float4_e2m1fn_x2" => microscaled(module, weight, Code::E2M1, DType::E8m0),
            "float8_e4m3fn" => microscaled(module, weight, Code::E4M3, DType::E8m0),
            "float8_e5m2" => microscaled(module, weight, Code::E5M2, DType::E8m0),
            other => Err(Error::Unsupported(format!("the elem_dtype {other:?}"))),
        },
        "NVFP4Tensor" => {
            let parts = microscaled(module, weight, Code::E2M1, DType::E4m3)?;
            match module.dtype(GLOBAL) {
                Some(_) => Ok(parts.with_global(GlobalScale::Multiply(module.scalar(GLOBAL)?))),
                None => Ok(parts),
            }
        }
        // The tiled ones lie as the kernels of the device that packed them want, and do not say which that was.
        other => Err(Error::Unsupported(format!("torchao's {other}"))),
    }
}

/// What the last two extents of `block_size` mean for an N × K weight.
fn granularity(module: &Module, weight: &Tagged, [n, k]: [usize; 2]) -> Result<Granularity> {
    let block: Vec<u32> = weight.fields.require(&["block_size"])?;
    let [rows, cols] = match block[..] {
        [.., cols, rows] if module.is_k_first() => [rows, cols],
        [.., rows, cols] => [rows, cols],
        _ => [0, 0],
    };
    ensure!(rows > 0 && cols > 0, "a block_size of {block:?} is no block of a matrix");
    Ok(match (rows, cols as usize >= k) {
        (1, true) => Granularity::Channel,
        (_, true) if rows as usize >= n => Granularity::Tensor,
        _ if cols == 1 => return Err(Error::Unsupported(format!("a scale for each input (block_size {block:?})"))),
        (1, false) => Granularity::Group(cols),
        _ => Granularity::Block { rows, cols },
    })
}

/// Signed integers of `bits`, one to a byte, and zero points like them.
fn bytes(module: &Module, weight: &Tagged, bits: u8) -> Result<Parts> {
    let codes = module.codes(CODES, Dtype::I8, bits.into(), Packing::Signed)?;
    let ([n, k], granularity) = (codes.1, granularity(module, weight, codes.1)?);
    let parts = Parts::scaled(module, Code::Int { bits }, granularity, codes, (SCALES, false))?;
    if module.is_zero(ZEROS)? {
        return Ok(parts);
    }
    let shape = granularity.scale_shape(n, k);
    let zeros = module.shaped(ZEROS, Dtype::I8, &shape)?.data;
    Ok(parts.with_zeros(StoredCodes::in_rows(zeros, bits.into(), Packing::Signed, Along::K, shape[1])))
}

/// Signed pairs, whose scales lie K first. A zero point is the weight that a code of 0 stands for.
fn nibbles(module: &Module, weight: &Tagged) -> Result<Parts> {
    let dtype = module.dtype(CODES).filter(|&dtype| dtype == Dtype::U8).unwrap_or(Dtype::I8);
    let (codes, [n, k]) = module.codes(CODES, dtype, 4, Packing::DenseSigned)?;
    let groups = match granularity(module, weight, [n, k])? {
        Granularity::Channel => Granularity::Group(k as u32),
        groups @ Granularity::Group(_) => groups,
        other => return Err(Error::Unsupported(format!("an Int4Tensor with scales by {other}"))),
    };
    expect_whole_groups(module, groups, k)?;
    let shape = [groups.scale_shape(n, k)[1], n];
    let parts = |scales: StoredScales| Parts::new(Code::Int { bits: 4 }, groups, (codes, [n, k]), scales.transposed());
    let stored = module.scales(SCALES, shape, false)?;
    if module.is_zero(ZEROS)? {
        return Ok(parts(stored));
    }
    module.scales(ZEROS, shape, false)?;
    let [scales, zeros] = [SCALES, ZEROS].map(|name| module.required(name)?.to_host().map(|tensor| tensor.to_f32()));
    let (scales, zeros) = (scales?, zeros?);
    let lowest = scales.iter().zip(zeros).map(|(scale, zero)| zero - 8.0 * scale);
    parts(f32_scales(scales.iter().copied(), n)).with_offsets(f32_scales(lowest, n).transposed())
}

/// Floats in groups with one byte of scale each.
fn microscaled(module: &Module, weight: &Tagged, code: Code, scale_type: DType) -> Result<Parts> {
    if module.is_k_first() {
        return Err(Error::Unsupported(format!("a K-first stack of {}", weight.class)));
    }
    let codes: Codes = float_codes(module, CODES, code)?;
    let ([n, k], size) = (codes.1, weight.fields.require::<u32>(&["block_size"])?);
    let granularity = Granularity::Group(size);
    if !weight.fields.is_set("is_swizzled_scales") {
        return Parts::scaled(module, code, granularity, codes, (SCALES, scale_type == DType::E8m0));
    }
    // cuBLAS's tiles of 128 rows by 4 groups, in which rows that are 32 apart are neighbours.
    expect_whole_groups(module, granularity, k)?;
    let (groups, stored) = (k / size as usize, module.required(SCALES)?);
    let tiles = [n.div_ceil(128), groups.div_ceil(4)];
    let is_typed = stored.known_dtype() == Some(scale_type) || stored.dtype == Dtype::U8;
    if !is_typed || stored.data.len() != 512 * tiles[0] * tiles[1] {
        return Err(module.contradiction(SCALES, &stored, format_args!("{tiles:?} swizzled tiles of {scale_type}")));
    }
    let at = |row: usize, group: usize| {
        512 * (row / 128 * tiles[1] + group / 4) + row % 32 * 16 + row % 128 / 32 * 4 + group % 4
    };
    let bytes = (0..n * groups).map(|index| stored.data[at(index / groups, index % groups)]).collect();
    Ok(Parts::new(code, granularity, codes, StoredScales::row_major(bytes, scale_type, groups)))
}
