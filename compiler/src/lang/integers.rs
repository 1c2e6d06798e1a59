//! The integers that the IR lacks. A `u32` is an i32 with the same bits, whose operations are chosen here. An `i64` is
//! two i32 in memory, and the nearest i32 once it is loaded.

use bittile_formats::DType;

use super::matrix::Window;
use super::tracer::Tracer;
use crate::ir::{Binary, Compare, Shape, Value};

const TWO_TO_THE_31: f32 = 2_147_483_648.0;

impl Tracer {
    /// Between unsigned integers and signed ones in the same order.
    pub fn flip_sign(&mut self, x: Value) -> Value {
        self.binary_with(Binary::Xor, x, i32::MIN)
    }

    pub fn unsigned_binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        match op {
            _ if [a, b].iter().all(|&x| self.kernel[x].facts.low >= 0) => self.binary(op, a, b),
            Binary::Shr => self.binary(Binary::ShrUnsigned, a, b),
            Binary::Div => self.binary(Binary::DivUnsigned, a, b),
            Binary::Rem => {
                let quotient = self.binary(Binary::DivUnsigned, a, b);
                let whole = self.binary(Binary::Mul, quotient, b);
                self.binary(Binary::Sub, a, whole)
            }
            Binary::Min | Binary::Max => {
                let is_below = self.compare(Compare::Below, a, b);
                if op == Binary::Min { self.select(is_below, a, b) } else { self.select(is_below, b, a) }
            }
            _ => self.binary(op, a, b),
        }
    }

    pub fn unsigned_compare(&mut self, op: Compare, a: Value, b: Value) -> Value {
        match op {
            Compare::Lt => self.compare(Compare::Below, a, b),
            Compare::Le => {
                let is_above = self.compare(Compare::Below, b, a);
                self.binary_with(Binary::Xor, is_above, 1)
            }
            _ => self.compare(op, a, b),
        }
    }

    pub fn cast_unsigned(&mut self, x: Value, to: DType) -> Value {
        if to == DType::I32 {
            return x;
        }
        // Both halves are exact in f32, so their sum is rounded once.
        let halves = [(Binary::ShrUnsigned, 16), (Binary::And, 0xffff)].map(|(op, by)| self.binary_with(op, x, by));
        let ([high, low], scale) = (halves.map(|half| self.cast(half, DType::F32)), self.float(65536.0, DType::F32));
        let high = self.binary(Binary::Mul, high, scale);
        let sum = self.binary(Binary::Add, high, low);
        self.cast(sum, to)
    }

    pub fn cast_to_unsigned(&mut self, x: Value) -> Value {
        if !self.kernel.dtype(x).is_float() {
            return self.cast(x, DType::I32);
        }
        let (x, border) = (self.cast(x, DType::F32), self.float(TWO_TO_THE_31, DType::F32));
        let (is_large, excess) = (self.compare(Compare::Le, border, x), self.binary(Binary::Sub, x, border));
        let [small, excess] = [x, excess].map(|float| self.cast(float, DType::I32));
        let (small, large) = (self.binary_with(Binary::Max, small, 0), self.flip_sign(excess));
        self.select(is_large, large, small)
    }

    /// From a window that has two columns for each element, the low half first.
    pub fn load_i64(&mut self, window: Window, [row, col]: [Value; 2], shape: Shape) -> Value {
        let cols = self.each_index(col, 1, shape);
        // So that doubling cannot wrap back into the matrix.
        let cols = self.binary_with(Binary::Min, cols, i32::MAX / 2);
        let cols = self.binary_with(Binary::Max, cols, -1);
        let (rows, pairs) = (self.each_index(row, 0, shape), self.binary_with(Binary::Mul, cols, 2));
        let [low, high] = [0, 1].map(|half| {
            let cols = self.binary_with(Binary::Add, pairs, half);
            let cols = self.repeat(cols, shape);
            self.load(window, [rows, cols], shape)
        });
        let [low_sign, sign] = [low, high].map(|half| self.binary_with(Binary::Shr, half, 31));
        let (fits, limit) = (self.compare(Compare::Eq, high, low_sign), self.binary_with(Binary::Xor, sign, i32::MAX));
        self.select(fits, low, limit)
    }
}
