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
//!
//! Offsets and multipliers take the place of zero points. Their columns are paired too.
//!
//! | With | The second array holds | The third holds, for each group |
//! |---|---|---|
//! | offsets | group scales | the offset, in the scales' type |
//! | multipliers | an f16 scale for each span | the unsigned multiplier, in a byte |
//! | both | a word for each span: the scale below the offset | the scale's multiplier below the offset's, in 4 or 8 bits each |

use serde::{Deserialize, Serialize};

use super::Placement;
use crate::{Code, DType, Multipliers};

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
    /// Whether each group has a float offset.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offsets: bool,
    /// The second level of scale. Its span is shorter than the scheme's where a shard starts inside one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub multipliers: Option<Multipliers>,
    /// Whether MXFP4 group scales are folded into the decoded weights, which are then e5m2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub folded: bool,
    /// Whether e2m1 codes for 16-bit operands lie two to a byte, as the conversion instruction takes them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nibbles: bool,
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
    pub const SOURCE: &str =
        concat!(include_str!("layout.rs"), include_str!("placement.rs"), include_str!("folded.rs"));
    /// Rows of N in a panel: the A side of one MMA.
    #[doc(hidden)]
    pub const PANEL: u32 = 16;
    /// Columns of K in a unit, which gives each lane 32 codes of a panel.
    #[doc(hidden)]
    pub const UNIT: u32 = 64;

    /// The bit-placement table.
    #[doc(hidden)]
    pub fn placement(&self) -> Placement {
        match (self.folded, self.nibbles) {
            (true, _) => Placement::folded(),
            (_, true) => Placement::nibbles(),
            _ => Placement::new(self.code, self.operand, self.zero_points),
        }
    }

    /// Whether it has offsets or multipliers. Such weights are decoded whole, and leave no scale for the sums.
    #[doc(hidden)]
    pub fn is_compound(&self) -> bool {
        self.offsets || self.multipliers.is_some()
    }

    /// The bits that each multiplier takes in its array.
    #[doc(hidden)]
    pub fn multiplier_bits(&self) -> u32 {
        if self.offsets && self.multipliers.is_some_and(|levels| levels.bits <= 4) { 4 } else { 8 }
    }

    /// The names of the [arrays](Self::arrays).
    #[doc(hidden)]
    pub fn array_names(&self) -> [&'static str; 4] {
        let third = match (self.multipliers, self.offsets) {
            (Some(_), _) => "multipliers",
            (None, true) => "offsets",
            (None, false) => "zeros",
        };
        ["codes", "scales", third, "row_scales"]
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
        let scales = self.groups.map(|scales| match self.multipliers {
            Some(Multipliers { span, .. }) => {
                array(if self.offsets { DType::I32 } else { scales.dtype }, k.div_ceil(span as usize), padded)
            }
            None if self.folded => array(DType::U8, groups, padded),
            None => array(scales.dtype, groups, if scales.per_panel { panels } else { padded }),
        });
        let third = match (self.multipliers, self.offsets) {
            (None, false) => self.zero_points.then_some(DType::U8),
            (None, true) => self.groups.map(|scales| scales.dtype),
            // f16 stands for any two bytes.
            (Some(_), true) if self.multiplier_bits() == 8 => Some(DType::F16),
            (Some(_), _) => Some(DType::U8),
        };
        [
            Some(array(DType::I32, k.div_ceil(Self::UNIT as usize), panels * 32 * self.code.bits() as usize)),
            scales,
            third.map(|dtype| array(dtype, groups, padded)),
            self.row_scales.then(|| array(DType::F32, 1, padded)),
        ]
    }
}

/// The column that holds the scale or zero point of row `n`. A lane works on rows `g` and `g + 8` of a panel, so
/// those two lie side by side and take one load.
pub fn paired(n: usize) -> usize {
    n / 16 * 16 + n % 8 * 2 + n / 8 % 2
}
