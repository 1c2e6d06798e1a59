//! Fuses `code * scale + offset` in f32 where the product is exact, so that the result keeps its bits. A code is a small
//! integer, and a scale that came from a 16-bit float leaves room for its digits. Only a product that would overflow differs.

use bittile_formats::DType;

use crate::ir::{Binary, Kernel, Op, Type, Value};

pub(super) fn run(kernel: &mut Kernel) {
    let (uses, known) = (kernel.use_counts(), Known::of(kernel));
    for sum in (0..uses.len() as u32).map(Value) {
        let (ty, site) = (kernel[sum].ty, kernel[sum].site);
        let (DType::F32, Op::Binary(how @ (Binary::Add | Binary::Sub), a, b)) = (ty.dtype, kernel[sum].op.clone())
        else {
            continue;
        };
        let is_free = |product: Value| uses[usize::from(product)] == 1 && kernel[product].region == kernel[sum].region;
        let factors = |product| known.exact_factors(kernel, product).filter(|_| is_free(product));
        let (code, mut scale, mut offset, is_first) = match (factors(a), factors(b)) {
            (Some([code, scale]), _) => (code, scale, b, true),
            (_, Some([code, scale])) => (code, scale, a, false),
            _ => continue,
        };
        if how == Binary::Sub {
            let taken = if is_first { &mut offset } else { &mut scale };
            let minus_one = kernel.pure(Op::Constant((-1f32).to_bits()), ty, site);
            *taken = kernel.pure(Op::Binary(Binary::Mul, *taken, minus_one), ty, site);
        }
        kernel[sum].op = Op::Fma([code, scale, offset]);
    }
}

/// What holds for each element of a node.
#[derive(Clone, Copy)]
struct Bits {
    /// Of an integer: those that may be set.
    set: u32,
    /// The most binary digits that it has, from its first 1 to its last. For an integer, down to the units.
    digits: u32,
}

impl Bits {
    const ANY: Self = Self { set: !0, digits: 32 };

    fn within(set: u32) -> Self {
        Self { set, digits: 32 - set.leading_zeros() }
    }

    fn with_digits(digits: u32) -> Self {
        Self { digits: digits.min(32), ..Self::ANY }
    }

    fn of_float(set: u32) -> Self {
        Self::with_digits(f32::MANTISSA_DIGITS - set.trailing_zeros().min(f32::MANTISSA_DIGITS - 1))
    }
}

struct Known(Vec<Bits>);

impl Known {
    fn of(kernel: &Kernel) -> Self {
        let mut known = Self(Vec::new());
        for node in &kernel.nodes {
            known.0.push(known.after(kernel, &node.op, node.ty));
        }
        known
    }

    fn get(&self, value: Value) -> Bits {
        self.0.get(usize::from(value)).copied().unwrap_or(Bits::ANY)
    }

    fn after(&self, kernel: &Kernel, op: &Op, Type { dtype, .. }: Type) -> Bits {
        match (dtype, op) {
            (_, &Op::Reindex(_, x)) => self.get(x),
            (DType::U8, _) => Bits::within(0xff),
            (DType::I8 | DType::I4 | DType::Bf16 | DType::E4m3 | DType::E5m2 | DType::E2m1 | DType::E8m0, _) => {
                Bits::with_digits(8)
            }
            (DType::F16, _) => Bits::with_digits(11),
            (_, &Op::Select(_, a, b)) => {
                let (a, b) = (self.get(a), self.get(b));
                Bits { set: a.set | b.set, digits: a.digits.max(b.digits) }
            }
            (DType::I32, &Op::Constant(bits)) => Bits::within(bits),
            (DType::I32, &Op::Cast(x)) if !kernel.dtype(x).is_float() => self.get(x),
            (DType::I32, &Op::Binary(how, a, b)) => {
                let (by, a, b) = (kernel.integer(b).filter(|by| (0..32).contains(by)), self.get(a), self.get(b));
                match (how, by) {
                    (Binary::And, _) => Bits::within(a.set & b.set),
                    (Binary::Or | Binary::Xor, _) => Bits::within(a.set | b.set),
                    (Binary::Shl, Some(by)) => Bits::within(a.set << by),
                    (Binary::Shr, Some(by)) => Bits::within((a.set as i32 >> by) as u32),
                    (Binary::Add | Binary::Sub, _) => Bits::with_digits(a.digits.max(b.digits) + 1),
                    _ => Bits::ANY,
                }
            }
            (DType::F32, &Op::Constant(bits)) => Bits::of_float(bits),
            (DType::F32, &Op::Bitcast(x)) if kernel.dtype(x) == DType::I32 => Bits::of_float(self.get(x).set),
            (DType::F32, &Op::Cast(x)) => Bits::with_digits(self.get(x).digits),
            (DType::F32, &Op::Binary(Binary::Mul, a, b)) => Bits::with_digits(self.get(a).digits + self.get(b).digits),
            _ => Bits::ANY,
        }
    }

    /// The integer and the other factor of an exact product. With an integer, it cannot underflow.
    fn exact_factors(&self, kernel: &Kernel, product: Value) -> Option<[Value; 2]> {
        let Op::Binary(Binary::Mul, a, b) = kernel[product].op else { return None };
        let is_exact = self.get(product).digits <= f32::MANTISSA_DIGITS;
        [[a, b], [b, a]].into_iter().find(|&[code, _]| is_exact && is_integer(kernel, code))
    }
}

fn is_integer(kernel: &Kernel, float: Value) -> bool {
    match kernel[float].op {
        Op::Reindex(_, source) => is_integer(kernel, source),
        Op::Cast(source) => !kernel.dtype(source).is_float(),
        _ => false,
    }
}
