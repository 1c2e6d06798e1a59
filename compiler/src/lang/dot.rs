//! Matrix products. Scales that `plan::scales` puts on the weights are applied here; the others stay in the `Dot`.

use bittile_formats::{Code, DType};

use super::tracer::{Tracer, is_run, size, with};
use super::{Element, Number, Tile};
use crate::ir::{Binary, Dot, Op, Position, RAISED_BY, SCALAR, Unary, Value};
use crate::plan::scales::{Group, LONGEST_INTEGER_SUM, Scales};

/// Where a tile of weights lies along K. Past `k` its decoded values are finite, but need not be zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub start: Value,
    pub k: u32,
    pub inside: bool,
}

/// An operand of [`dot_scaled`]: values, with their scales kept apart. A plain tile converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Scaled {
    pub(super) values: Value,
    /// Per group of K.
    pub(super) scales: Option<Value>,
    pub(super) zeros: Option<Value>,
    /// The same for all of K, in f32.
    pub(super) outer: Option<Value>,
    /// A power of two that is still to be applied.
    pub(super) exponent: i32,
    /// Whether [`RAISED_BY`] is still to be taken off the values.
    pub(super) is_raised: bool,
    pub(super) code: Option<Code>,
    pub(super) edge: Option<Edge>,
    pub(super) k_axis: Option<usize>,
}

impl Scaled {
    pub(super) fn plain(values: Value) -> Self {
        Self {
            values,
            scales: None,
            zeros: None,
            outer: None,
            exponent: 0,
            is_raised: false,
            code: None,
            edge: None,
            k_axis: None,
        }
    }

    /// Rows x K `values` with rows x groups `scales`. The groups are equal, and a power of two long.
    #[track_caller]
    pub fn new(values: Tile<impl Element>, scales: Tile<impl Element>) -> Self {
        with(|t| {
            let (long, short) = (t.kernel.shape(values.value), t.kernel.shape(scales.value));
            if short[0] != long[0] || !is_run(short[1], long[1]) {
                t.fail(format!("{} scales do not fit {} values", size(short), size(long)), "give each row its groups");
            }
            Self { scales: Some(scales.value), k_axis: Some(1), ..Self::plain(values.value) }
        })
    }

    /// The transpose.
    #[track_caller]
    pub fn t(self) -> Self {
        with(|t| self.transposed(t))
    }

    fn transposed(self, t: &mut Tracer) -> Self {
        let [scales, zeros, outer] = [self.scales, self.zeros, self.outer].map(|part| Some(t.transpose(part?)));
        Self { values: t.transpose(self.values), scales, zeros, outer, k_axis: self.k_axis.map(|k| 1 - k), ..self }
    }

    /// Every element with its scales applied, in f32.
    #[track_caller]
    pub fn dequantize(self) -> Tile<f32> {
        Tile::build(|t| {
            let mut this = self;
            this.lower(t, false);
            this.mask(t);
            this.values = t.cast(this.values, DType::F32);
            this.subtract_zeros(t);
            this.restore_exponent(t);
            let levels = [this.scales, this.outer].map(|level| level.map(|scales| t.cast(scales, DType::F32)));
            let scales = product(t, levels);
            product(t, [Some(this.values), scales]).unwrap_or(this.values)
        })
    }

    /// With every scale applied, in the 16-bit `operand`. A product that runs across the groups can do no better: its
    /// scales change with every step of K.
    fn applied(mut self, t: &mut Tracer, operand: DType) -> Self {
        self.lower(t, false);
        let own = t.kernel.dtype(self.values);
        let is_as_stored = self.outer.is_none()
            && self.exponent == 0
            && self.scales.is_none_or(|scales| t.kernel.dtype(scales) == operand);
        // Only f16 is narrow enough to gain from values near 1, whose scale is then as large as the largest weight.
        let largest = match self.code.filter(|_| own != DType::E5m2) {
            Some(code) => code.max_magnitude().log2() - self.exponent as f32,
            None if own.bits() < 16 => own.max_value().log2(),
            None => 0.0,
        };
        let near = if operand == DType::F16 { 4.0 } else { 32.0 };
        let power = if is_as_stored || largest.abs() <= near { 0 } else { (largest.round() as i32).min(8) };

        self.values = t.cast(
            self.values,
            if self.zeros.is_some() || own == DType::F32 {
                DType::F32
            } else if own.bits() == 16 {
                own
            } else {
                operand
            },
        );
        self.subtract_zeros(t);
        let left = self.exponent + power;
        self.exponent = -power;
        self.restore_exponent(t);
        self.values = t.cast(self.values, operand);
        let left = (left != 0).then(|| t.float(2f32.powi(left), DType::F32));
        let levels = [self.outer, left, self.scales].map(|level| level.map(|scales| t.cast(scales, DType::F32)));
        if let Some(scales) = product(t, levels) {
            self.apply(t, Binary::Mul, scales);
        }
        // What lies past the matrix's width gives whole rows or columns of the sums, and is cleared there.
        let outer = self.edge.zip(self.k_axis).filter(|(edge, _)| !edge.inside).map(|(edge, axis)| {
            let mut shape = SCALAR;
            shape[axis] = t.kernel.shape(self.values)[axis];
            let ones = t.pure(Op::Constant(1f32.to_bits()), DType::F32, shape);
            edge.mask(t, ones, axis)
        });
        Self { outer, code: self.code, ..Self::plain(self.values) }
    }

    fn mask(&mut self, t: &mut Tracer) {
        if let Some((edge, axis)) = self.edge.zip(self.k_axis) {
            self.values = edge.mask(t, self.values, axis);
        }
    }

    /// Applies a per-group tile to the values themselves.
    fn apply(&mut self, t: &mut Tracer, op: Binary, groups: Value) {
        let ty = t.kernel[self.values].ty;
        let groups = t.cast(groups, ty.dtype);
        let each = t.repeat(groups, ty.shape);
        self.values = t.binary(op, self.values, each);
    }

    /// Takes off what the decoder has added. `with_scales`, those of 8 bits share that instruction: it is exact for them.
    fn lower(&mut self, t: &mut Tracer, with_scales: bool) {
        if !std::mem::take(&mut self.is_raised) {
            return;
        }
        let ty = t.kernel[self.values].ty;
        let less = t.float(-RAISED_BY, ty.dtype);
        let Some(scales) = self.scales.take_if(|scales| with_scales && t.kernel.dtype(*scales).bits() == 8) else {
            return self.apply(t, Binary::Add, less);
        };
        let scales = t.cast(scales, ty.dtype);
        let less = t.repeat(less, t.kernel.shape(scales));
        let offsets = t.binary(Binary::Mul, scales, less);
        let [scales, offsets] = [scales, offsets].map(|groups| t.repeat(groups, ty.shape));
        self.values = t.pure(Op::Fma([self.values, scales, offsets]), ty.dtype, ty.shape);
    }

    fn subtract_zeros(&mut self, t: &mut Tracer) {
        if let Some(zeros) = self.zeros.take() {
            self.apply(t, Binary::Sub, zeros);
        }
    }

    fn restore_exponent(&mut self, t: &mut Tracer) {
        if self.exponent != 0 {
            let factor = t.float(2f32.powi(std::mem::take(&mut self.exponent)), t.kernel.dtype(self.values));
            self.apply(t, Binary::Mul, factor);
        }
    }

    /// Whether the values are known to be zero wherever `edge` says that the other operand ends.
    fn ends_at(&self, t: &Tracer, edge: &Edge) -> bool {
        let Op::Load(access) = t.kernel[self.values].op else { return false };
        let width = t.kernel.integer(t.kernel[access.view].cols);
        self.zeros.is_none() && access.at[1] == Position::From(edge.start) && width.is_some_and(|w| w as u32 <= edge.k)
    }
}

impl<T: Element> From<Tile<T>> for Scaled {
    fn from(tile: Tile<T>) -> Self {
        Self::plain(tile.value)
    }
}

/// The product of the factors that are there, each repeated to the largest shape.
pub(super) fn product<const N: usize>(t: &mut Tracer, factors: [Option<Value>; N]) -> Option<Value> {
    factors.into_iter().flatten().reduce(|a, b| {
        let shape = [0, 1].map(|axis| t.kernel.shape(a)[axis].max(t.kernel.shape(b)[axis]));
        let [a, b] = [a, b].map(|factor| t.repeat(factor, shape));
        t.binary(Binary::Mul, a, b)
    })
}

/// `acc + a * b` on the tensor cores, for `a` of M x K and `b` of K x N.
///
/// One of M and N is a multiple of 16, the other of 8, and K of 32 bytes. Floats add up in f32, and integers in i32 or f32.
#[track_caller]
pub fn dot<T: Element, A: Number>(a: Tile<T>, b: Tile<T>, acc: Tile<A>) -> Tile<A> {
    Tile::build(|t| multiply(t, a.into(), b.into(), acc.value))
}

/// As [`dot`], for f32 operands, which are first rounded to tf32's 10 bits of mantissa. It needs sm_80 or later.
#[track_caller]
pub fn dot_tf32(a: Tile<f32>, b: Tile<f32>, acc: Tile<f32>) -> Tile<f32> {
    Tile::build(|t| {
        let rounded =
            |x: Tile<f32>| t.pure(Op::Unary(Unary::RoundToTf32, x.value), DType::F32, t.kernel.shape(x.value));
        let [a, b] = [a, b].map(rounded).map(Scaled::plain);
        multiply(t, a, b, acc.value)
    })
}

/// As [`dot`], for operands with scales. The compiler applies each scale where it costs least, and widens `a`
/// exactly if the weights are packed for a wider type.
///
/// Weights may be on either side, and either way round. Where the product runs down their columns, as in `dy · W`,
/// each weight is first rounded with its scales to the 16-bit type of the other side.
#[track_caller]
pub fn dot_scaled(a: impl Into<Scaled>, b: impl Into<Scaled>, acc: Tile<f32>) -> Tile<f32> {
    let (a, b) = (a.into(), b.into());
    Tile::build(|t| multiply(t, a, b, acc.value))
}

/// Weights go on the right, where their scales have a place. So does a side that only the right has a shape or type for.
fn multiply(t: &mut Tracer, mut a: Scaled, mut b: Scaled, acc: Value) -> Value {
    let is_across = [a.k_axis == Some(0), b.k_axis == Some(1)];
    let types = if is_across[1] { [a, b] } else { [b, a] }.map(|side| t.kernel.dtype(side.values));
    let operand = types.into_iter().find(|dtype| dtype.bits() == 16).unwrap_or(DType::F16);
    for (side, _) in [&mut a, &mut b].into_iter().zip(is_across).filter(|(_, is_across)| *is_across) {
        *side = side.applied(t, operand);
    }
    let written = check(t, &a, &b, acc);
    if written.is_err() || a.code.is_some() && b.code.is_none() {
        let (left, right, sums) = (b.transposed(t), a.transposed(t), t.transpose(acc));
        if check(t, &left, &right, sums).is_ok() {
            let sums = multiply_as_given(t, left, right, sums);
            return t.transpose(sums);
        }
    }
    if let Err((message, help)) = written {
        t.fail(message, help);
        return acc;
    }
    multiply_as_given(t, a, b, acc)
}

fn multiply_as_given(t: &mut Tracer, mut a: Scaled, mut b: Scaled, acc: Value) -> Value {
    // So small a power of two can wait for the sums.
    let deferred = if b.is_raised { std::mem::take(&mut b.exponent) } else { 0 };
    let with_scales = scales_go_on_weights(t, &a, &b);
    a.lower(t, false);
    b.lower(t, with_scales);
    if !b.edge.is_some_and(|edge| a.ends_at(t, &edge)) {
        b.mask(t);
    }
    a.mask(t);
    let operand = t.kernel.dtype(b.values);
    if !is_fp8(operand) || !is_fp8(t.kernel.dtype(a.values)) {
        a.values = t.cast(a.values, operand);
    }
    if operand.bits() == 16 {
        a.subtract_zeros(t);
        b.subtract_zeros(t);
        let on_weights = scales_go_on_weights(t, &a, &b);
        // In bf16 the factor is near 2^127, and products without it would underflow f32.
        if on_weights || operand == DType::Bf16 {
            a.restore_exponent(t);
            b.restore_exponent(t);
        }
        if let Some(scales) = b.scales.take_if(|_| on_weights) {
            b.apply(t, Binary::Mul, scales);
        }
    }
    let exponent = a.exponent + b.exponent + deferred;
    let factor = (exponent != 0).then(|| t.float(2f32.powi(exponent), DType::F32));
    let ty = t.kernel[acc].ty;
    let outer = product(t, [factor, b.outer, a.outer]).map(|outer| t.repeat(outer, ty.shape));
    let sum_fits = b.edge.is_some_and(|edge| edge.k <= LONGEST_INTEGER_SUM);
    let (a_scales, a_zeros, b_scales) = (a.scales, a.zeros, b.scales);
    let dot = Dot { a: a.values, b: b.values, acc, a_scales, a_zeros, b_scales, outer, b_sums: None, sum_fits };
    t.pinned(Op::Dot(dot), ty)
}

fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::E4m3 | DType::E5m2)
}

fn scales_go_on_weights(t: &Tracer, a: &Scaled, b: &Scaled) -> bool {
    let [rows, k] = t.kernel.shape(a.values);
    let group = |scales: Option<Value>, axis| Some(Group::of(&t.kernel, scales?, axis, k));
    let operand = t.kernel.dtype(b.values);
    let scales = Scales { operand, tokens: group(a.scales, 1), token_zeros: None, weights: group(b.scales, 0) };
    scales.go_on_weights(b.code, rows, t.kernel.tiling.batch_invariant)
}

fn check(t: &Tracer, a: &Scaled, b: &Scaled, acc: Value) -> Result<(), (String, &'static str)> {
    let kernel = &t.kernel;
    let (left, right, sum) = (kernel[a.values].ty, kernel[b.values].ty, kernel[acc].ty);
    let ([m, k], [depth, n], operand) = (left.shape, right.shape, right.dtype);
    let operands = format!("{} by {}", size(left.shape), size(right.shape));
    if k != depth {
        let help = if k == n { "the right side is K x N: `.t()` transposes it" } else { "" };
        return Err((format!("cannot multiply {operands}: the inner sizes {k} and {depth} differ"), help));
    }
    if sum.shape != [m, n] {
        return Err((format!("the product of {operands} is {m}x{n}, but the accumulator is {}", size(sum.shape)), ""));
    }
    // The two came with the same generation.
    let has_tf32 = kernel.target.multiplies(DType::Bf16);
    let is_tf32 = has_tf32 && matches!(kernel[kernel.untransposed(b.values).0].op, Op::Unary(Unary::RoundToTf32, _));
    if !kernel.target.multiplies(operand) && !is_tf32 {
        let help = match operand {
            DType::Bf16 => "use f16 (--dtype f16)",
            DType::F32 if has_tf32 => "cast the operands to f16, or use `dot_tf32`",
            _ => "cast the operands to f16",
        };
        return Err((format!("{} has no tensor-core instruction for {operand}", kernel.target), help));
    }
    let widens = match left.dtype {
        DType::I4 => matches!(operand, DType::I8 | DType::F16 | DType::Bf16),
        DType::I8 | DType::E2m1 => operand.bits() == 16,
        narrow => is_fp8(narrow) && (is_fp8(operand) || operand.bits() == 16),
    };
    if left.dtype != operand && !widens {
        let message = format!("cannot multiply {} by {operand} without rounding", left.dtype);
        return Err((message, "cast the left side, or pack the weights for its type"));
    }
    let step = 256 / operand.bits();
    if !m.is_multiple_of(8) || !n.is_multiple_of(16) || !k.is_multiple_of(step) {
        return Err((
            format!("{operands} is no whole number of {operand} instructions of 8x{step} by {step}x16"),
            "load larger tiles: what lies outside a matrix is zero, and is not stored",
        ));
    }
    if sum.dtype != DType::F32 && (sum.dtype != DType::I32 || operand.is_float()) {
        return Err((format!("products of {operand} cannot add up in {}", sum.dtype), "use an f32 accumulator"));
    }
    if operand.bits() < 16 && (b.zeros.is_some() || a.zeros.is_some() && operand.is_float()) {
        return Err(("zero points are for integers on the left side".into(), ""));
    }
    Ok(())
}
