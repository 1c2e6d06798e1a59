//! The device layout of quantized weights. It depends on the scheme and the GPU's architecture, never on a tiling.
//!
//! One matrix is up to four row-major arrays. A stack of experts repeats each array, one expert after the other.
//!
//! | Array | Element | Rows | Columns |
//! |---|---|---|---|
//! | codes | 32-bit word | one per 64 of K | per panel of 16 of N: `bits` runs of 32 words, one word per lane |
//! | group scales | their own type | one per group | N, paired (see [`paired`]); or one per panel |
//! | zero points | u8 | one per group, else one | N, paired |
//! | row scales | f32 | one | N |
//!
//! A weight is `(value(code) - zero) * group scale * row scale`. Padding in N and K holds codes that decode to zero
//! where the code type has a zero; scales of padding rows are zero bits.

use serde::{Deserialize, Serialize};

use super::Placement;
use crate::{Code, DType};

/// Scales that change along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupScales {
    /// Columns per scale: a power of two, at least 16.
    pub size: u32,
    /// The checkpoint's own scale type.
    pub dtype: DType,
    /// Whether the 16 rows of each panel share a scale, as in 2-D blocks, so that it is stored once.
    pub per_panel: bool,
}

/// What a kernel has to know to read packed weights, apart from their shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PackedLayout {
    /// The type of the codes.
    pub code: Code,
    /// The tensor-core type that they decode to.
    pub operand: DType,
    /// Group and block scales.
    pub groups: Option<GroupScales>,
    /// Whether integer codes have stored zero points, held unsigned like the codes.
    pub zero_points: bool,
    /// Whether there is an f32 scale per row: the product of tensor, channel and global scales.
    pub row_scales: bool,
}

/// The shape of one array of one matrix. Rows follow each other directly and start on 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedArray {
    /// The element type.
    pub dtype: DType,
    /// The number of rows.
    pub rows: usize,
    /// Elements per row, padding included.
    pub cols: usize,
}

impl PackedArray {
    /// The array's size.
    pub fn bytes(&self) -> usize {
        self.rows * self.cols * self.dtype.bits() as usize / 8
    }
}

impl PackedLayout {
    /// The version of this layout and of the bit placement. Whatever stores kernels that read it records the number.
    pub const VERSION: u32 = 1;
    /// The code that compiled kernels take their addresses and bit positions from, for keys that must change with it.
    #[doc(hidden)]
    pub const SOURCE: &str = concat!(include_str!("layout.rs"), include_str!("placement.rs"));
    /// Rows of N in a panel: the A side of one MMA.
    #[doc(hidden)]
    pub const PANEL: u32 = 16;
    /// Columns of K in a unit, which gives each lane 32 codes of a panel.
    #[doc(hidden)]
    pub const UNIT: u32 = 64;

    /// The bit-placement table.
    #[doc(hidden)]
    pub fn placement(&self) -> Placement {
        Placement::new(self.code, self.operand, self.zero_points)
    }

    /// The codes, group scales, zero points and row scales of an `n` x `k` matrix, where the layout has them.
    #[doc(hidden)]
    pub fn arrays(&self, n: usize, k: usize) -> [Option<PackedArray>; 4] {
        let panels = n.div_ceil(Self::PANEL as usize);
        let padded = panels * Self::PANEL as usize;
        let groups = self.groups.map_or(1, |groups| k.div_ceil(groups.size as usize));
        let array = |dtype: DType, rows, cols: usize| PackedArray {
            dtype,
            rows,
            cols: cols.next_multiple_of(128 / dtype.bits() as usize),
        };
        [
            Some(array(DType::I32, k.div_ceil(Self::UNIT as usize), panels * 32 * self.code.bits() as usize)),
            self.groups.map(|scales| array(scales.dtype, groups, if scales.per_panel { panels } else { padded })),
            self.zero_points.then(|| array(DType::U8, groups, padded)),
            self.row_scales.then(|| array(DType::F32, 1, padded)),
        ]
    }
}

/// The column that holds the scale or zero point of row `n`. A lane works on rows `g` and `g + 8` of a panel, so
/// those two lie side by side and take one load.
pub fn paired(n: usize) -> usize {
    n / 16 * 16 + n % 8 * 2 + n / 8 % 2
}
