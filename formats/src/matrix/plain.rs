//! Weights that are not quantized, among those that are. Each is a group of its own, whose scale it is and whose code
//! is 1. That is exact and copies nothing, and such a layer is cut, fused and refereed like any other.

use bytes::Bytes;

use super::storage::{Along, Packing, StoredCodes, StoredScales};
use super::{QuantizedMatrix, Source};
use crate::error::ensure;
use crate::{Code, DType, Granularity, HostTensor, Layer, Result, Scheme, WeightScheme};

const CODE: Code = Code::Int { bits: 2 };
/// The code of 1.
const ONE: u8 = 3;

impl Layer {
    /// A projection of an MoE block whose N × K `weight` is f32, f16 or bf16. It runs rounded to the model's `dtype`.
    pub fn unquantized(weight: &HostTensor, dtype: DType) -> Result<Self> {
        Self::of_plain(weight, false, dtype)
    }

    /// `weight` is K × N if `is_transposed`.
    pub(crate) fn of_plain(weight: &HostTensor, is_transposed: bool, dtype: DType) -> Result<Self> {
        let is_float = matches!(weight.dtype(), DType::F32 | DType::F16 | DType::Bf16);
        ensure!(is_float && weight.shape().len() == 2, "{weight:?} is not a matrix of f32, f16 or bf16");
        let (rows, cols) = (weight.shape()[0], weight.shape()[1]);
        let ([n, k], [row_stride, group_stride]) =
            if is_transposed { ([cols, rows], [1, cols]) } else { ([rows, cols], [cols, 1]) };
        QuantizedMatrix::check_shape(n, k)?;
        let ones = StoredCodes::in_rows(Bytes::from(vec![ONE; k]), CODE.bits(), Packing::Unsigned, Along::K, k);
        let source = Source {
            codes: StoredCodes { line_stride: 0, ..ones },
            scales: StoredScales { bytes: weight.shared_bytes(), dtype: weight.dtype(), row_stride, group_stride },
            zeros: None,
            globals: Vec::new(),
        };
        let weights = WeightScheme::new(CODE, Granularity::Group(1), weight.dtype());
        Layer::new(
            Scheme { weights, input: None, dtype, out: dtype },
            QuantizedMatrix::new(weights, [n, k], source, None)?,
        )
    }

    /// False for a layer from [`Layer::unquantized`], or a part of one.
    pub fn is_quantized(&self) -> bool {
        let is_all_ones = |codes: &StoredCodes| codes.line_stride == 0 && codes.bytes.first() == Some(&ONE);
        let scheme = self.weights.scheme();
        (scheme.code, scheme.granularity) != (CODE, Granularity::Group(1))
            || !self.weights.parts.iter().all(|part| is_all_ones(&part.source.codes))
    }

    /// The weights' values as N × K of `dtype`.
    #[doc(hidden)]
    pub fn weights_as(&self, dtype: DType) -> Result<HostTensor> {
        HostTensor::from_f32(dtype, &[self.weights.rows(), self.weights.cols()], &self.weights.dequantize()?)
    }
}
