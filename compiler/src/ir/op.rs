//! The operations of the tile IR.

use bittile_formats::PackedLayout;

use super::{RegionId, Value, ViewId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Abs,
    Exp2,
    Log2,
    Sqrt,
    /// Within one unit in the last place, where a division is exact.
    Reciprocal,
    RoundEven,
    Floor,
    Rsqrt,
    /// Accurate within one turn.
    Sin,
    Cos,
    /// To the 10 bits of mantissa that a tf32 product reads, ties away from zero.
    RoundToTf32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    ShrUnsigned,
    DivUnsigned,
}

/// A text of the user's, and the line that the kernel names with it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Message {
    pub text: String,
    pub site: crate::error::Site,
}

/// What an atomic access does. All but `Add` see any element as an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Atomic {
    Add,
    Min,
    Max,
    MinUnsigned,
    MaxUnsigned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
    /// Less than, with negative integers counted as large: one test for both ends of a range.
    Below,
}

/// Ways to see the elements of a tile at other coordinates. None moves data: each is a map on layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reindex {
    Transpose,
    /// Each element becomes a run along each axis. Runs are powers of two, or span a whole axis.
    Repeat,
    /// Column `n` comes from column `bittile_formats::paired(n)`.
    Unpair,
    /// The same elements in row-major order, in rows of another width. Unlike the others, it has a home of its own.
    Reshape,
    /// A piece that starts here. Along each axis, that is a multiple of a power of two no smaller than the piece.
    Slice([u32; 2]),
    /// The whole tile over and over, along an axis on which its side is a power of two.
    Cycle,
    /// Every second element along an axis.
    Alternate {
        axis: usize,
        parity: u32,
    },
}

/// An integer in some bits of an element, which is worth those bits less `zero`. It lies within one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BitField {
    pub at: u32,
    pub bits: u32,
    pub zero: u32,
}

/// Where along one axis a tile lies in a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Position {
    /// Consecutive, from a scalar.
    From(Value),
    /// Wherever a tile of the same shape says, element by element.
    Each(Value),
}

impl Position {
    pub fn value(self) -> Value {
        let (Self::From(value) | Self::Each(value)) = self;
        value
    }
}

/// A tile's place in a window of a view's rows. Elements outside read as zero and are not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub view: ViewId,
    pub first_row: Value,
    pub rows: Value,
    pub at: [Position; 2],
    /// The rows and columns that count, if the tile has been padded. The rest is as if outside.
    pub unpadded: Option<super::Shape>,
}

impl Access {
    pub fn operands(&self) -> Vec<Value> {
        vec![self.first_row, self.rows, self.at[0].value(), self.at[1].value()]
    }
}

/// `acc + outer * sum over groups of a_scales * b_scales * ((a - a_zeros) . b)`, for `a` M x K and `b` K x N.
/// Scales and zeros have one column (for `b`, one row) per group of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dot {
    pub a: Value,
    pub b: Value,
    pub acc: Value,
    pub a_scales: Option<Value>,
    pub a_zeros: Option<Value>,
    pub b_scales: Option<Value>,
    /// M x N. Gone after `sink_scales`.
    pub outer: Option<Value>,
    /// 1 x N, where `a`'s zero points have left the loop. The dot's one `Result` is this plus each column's sum of
    /// `b_scales * b`.
    pub b_sums: Option<Value>,
    /// Whether an integer sum over all of K is known to fit 32 bits.
    pub sum_fits: bool,
}

impl Dot {
    /// Whether the columns of `b` are added up, for `a`'s zero points.
    pub fn sums_weights(&self) -> bool {
        self.a_zeros.is_some() || self.b_sums.is_some()
    }

    /// Everything but the accumulator and the outer scale.
    pub fn factors(&self) -> Vec<Value> {
        [Some(self.a), Some(self.b), self.a_scales, self.a_zeros, self.b_scales].into_iter().flatten().collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// The same bits in every element.
    Constant(u32),
    /// A scalar word of the call.
    Word(u32),
    /// The place in the grid of this block's cluster, which may be of one block.
    ClusterId(u32),
    /// The block's place in its cluster: all that tells a cluster's blocks apart.
    BlockInCluster(u32),
    /// Each element's coordinate along an axis.
    Iota(usize),
    Unary(Unary, Value),
    Binary(Binary, Value, Value),
    Compare(Compare, Value, Value),
    Select(Value, Value, Value),
    /// To the nearest value, ties to even; integers and floats under 16 bits saturate.
    Cast(Value),
    /// To a narrower type, it keeps the low bits; to a wider one, it adds zeros.
    Bitcast(Value),
    /// `a * b + c` in a float type, rounded once.
    Fma([Value; 3]),
    /// One instruction of the user's, on words.
    Inline(&'static str, Vec<Value>),
    /// The integer in each element of 8 or 16 bits, as f16.
    Unpack(BitField, Value),
    Reindex(Reindex, Value),
    /// The four bytes of each word, side by side, as elements of an 8-bit type.
    Bytes(Value),
    /// An entry of a table of up to 32 f32, given by their bits.
    Lookup(Vec<u32>, Value),
    /// The unsigned codes in packed words.
    Codes(PackedLayout, Value),
    /// Packed words, less zero points, as operands: the true values over `2^decode_exponent`. A folded layout has its
    /// group scales in the place of zero points. From nibbles to bf16 they are also [`RAISED_BY`] a constant.
    Decode(PackedLayout, Value, Option<Value>),
    /// From a view that the kernel does not write.
    Load(Access),
    /// A loop's index or one of its carried values.
    Parameter,
    /// One of the values that a loop or a branch ends with, or a dot's sums of weights.
    Result(Value, usize),

    /// From a view that the kernel writes.
    LoadPinned(Access),
    Store(Access, Value),
    Atomic(Atomic, Access, Value),
    /// Stops the kernel unless every element holds, and gives the message if there is one.
    Assert(Value, Option<Message>),
    /// Prints a tile of i32 or f32 with this conversion, after the block's three coordinates.
    Print(Message, &'static str, Value, [Value; 3]),
    /// Asks L2 for the line at each element of the access, which has the shape of the value.
    Prefetch(Access, Value),
    /// Counts this block at a counter that wraps at the given count, and says whether it was the last to come.
    /// It releases the block's stores and acquires those of the blocks before it.
    Arrive(Access, Value),
    /// Combines runs of elements; the result's shape gives their length.
    Reduce(Binary, Value),
    /// Inclusive running sums along an axis.
    Scan(usize, Value),
    /// The elements of a tile at these places, which count through its rows and lie inside it.
    Take(Value, Value),
    /// For each 32-bit element, the one whose coordinate differs in the bit `distance`. It is made where `like` lies.
    Partner {
        of: Value,
        like: Value,
        axis: usize,
        distance: u32,
    },
    /// Adds up the tiles of the blocks along an axis of the cluster. Each gets one strip, in the result's shape.
    ClusterSum(u32, Value),
    Dot(Dot),
    For {
        bounds: [Value; 3],
        initial: Vec<Value>,
        body: RegionId,
    },
    /// Runs while the first value that it carries holds. Its index means nothing.
    While {
        initial: Vec<Value>,
        body: RegionId,
    },
    If(Value, [RegionId; 2]),
}

impl Op {
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Self::Constant(_) | Self::Word(_) | Self::Iota(_) | Self::Parameter => vec![],
            Self::ClusterId(_) | Self::BlockInCluster(_) => vec![],
            Self::Unary(_, x) | Self::Cast(x) | Self::Bitcast(x) | Self::Reindex(_, x) | Self::Lookup(_, x) => vec![*x],
            Self::Codes(_, x) | Self::Result(x, _) | Self::Reduce(_, x) | Self::Scan(_, x) | Self::If(x, _) => vec![*x],
            Self::ClusterSum(_, x) | Self::Assert(x, _) => vec![*x],
            Self::Print(_, _, x, block) => [&[*x][..], block].concat(),
            Self::Take(a, b) | Self::Partner { of: a, like: b, .. } => vec![*a, *b],
            Self::Inline(_, operands) | Self::While { initial: operands, .. } => operands.clone(),
            Self::Binary(_, a, b) | Self::Compare(_, a, b) => vec![*a, *b],
            Self::Fma(terms) => terms.to_vec(),
            Self::Unpack(_, x) | Self::Bytes(x) => vec![*x],
            Self::Select(condition, a, b) => vec![*condition, *a, *b],
            Self::Decode(_, words, zeros) => std::iter::once(*words).chain(*zeros).collect(),
            Self::Load(access) | Self::LoadPinned(access) => access.operands(),
            Self::Store(access, x)
            | Self::Atomic(_, access, x)
            | Self::Arrive(access, x)
            | Self::Prefetch(access, x) => access.operands().into_iter().chain([*x]).collect(),
            Self::Dot(dot) => dot.factors().into_iter().chain([dot.acc]).chain(dot.outer).chain(dot.b_sums).collect(),
            Self::For { bounds, initial, .. } => bounds.iter().chain(initial).copied().collect(),
        }
    }

    pub fn regions(&self) -> Vec<RegionId> {
        match self {
            Self::For { body, .. } | Self::While { body, .. } => vec![*body],
            Self::If(_, branches) => branches.to_vec(),
            _ => vec![],
        }
    }

    /// Whether each element of the result needs only the same element of each operand.
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(self, Unary(..) | Binary(..) | Compare(..) | Select(..) | Cast(_) | Bitcast(_) | Lookup(..))
            || matches!(self, Fma(_) | Unpack(..) | Inline(..))
    }

    pub fn is_transpose(&self) -> bool {
        matches!(self, Self::Reindex(Reindex::Transpose, _))
    }

    /// Whether any thread can compute any element at any time, given the operands.
    pub fn is_pure(&self) -> bool {
        use Op::*;
        self.is_elementwise()
            || matches!(
                self,
                Constant(_) | Word(_) | ClusterId(_) | BlockInCluster(_) | Iota(_) | Reindex(..) | Load(_)
            )
            || matches!(self, Codes(..) | Decode(..) | Bytes(_))
    }

    /// Whether it changes memory, or what a cache holds, or prints, or may stop the kernel.
    pub fn writes_memory(&self) -> bool {
        matches!(self, Self::Store(..) | Self::Atomic(..) | Self::Arrive(..) | Self::Prefetch(..))
            || matches!(self, Self::Assert(..) | Self::Print(..))
    }
}

/// What bf16 operands that were decoded from nibbles have too much.
pub(crate) const RAISED_BY: f32 = 0.75;

/// The power of two by which decoded operands fall short of the true values. Bit tricks leave it; scales absorb it.
pub(crate) fn decode_exponent(layout: &PackedLayout) -> i32 {
    use bittile_formats::{Code, DType};
    let bias = |exponent_bits: u8| (1 << (exponent_bits - 1)) - 1;
    match (layout.code, layout.operand) {
        (_, DType::Bf16) if layout.nibbles => 5,
        _ if layout.folded || layout.nibbles => 0,
        (Code::Int { bits }, DType::I8 | DType::I4) if !layout.zero_points => {
            i32::from(bits) - layout.operand.bits() as i32
        }
        // The e4m3 patterns 0 to 15 are the multiples of 2^-9.
        (Code::Int { .. }, DType::E4m3) => 9,
        (Code::Float { exponent, .. }, DType::Bf16) => bias(8) - bias(exponent),
        (Code::Float { exponent, .. }, DType::F16 | DType::E5m2) => bias(5) - bias(exponent),
        (Code::Float { exponent, .. }, DType::E4m3) => bias(4) - bias(exponent),
        _ => 0,
    }
}
