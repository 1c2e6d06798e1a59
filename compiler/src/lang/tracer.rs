//! The kernel under construction. Handles in the language are plain numbers; this thread's tracer gives them meaning.
//!
//! A mistake does not unwind. The first one is kept, with the line that made it, and the body runs on to its end.

use std::cell::RefCell;
use std::panic::Location;

use bittile_formats::DType;

use crate::error::{Diagnostic, Result, Site};
use crate::ir::{Binary, Compare, Facts, Kernel, LARGEST_TILE, Op, RegionId, Reindex, SCALAR, Shape, Type, Value};

thread_local! {
    static TRACER: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

pub(crate) struct Tracer {
    pub kernel: Kernel,
    pub region: RegionId,
    pub site: Site,
    error: Option<Diagnostic>,
}

/// Runs `body`, and returns what it built.
#[track_caller]
pub(crate) fn record(kernel: Kernel, body: impl FnOnce()) -> Result<Kernel> {
    let own = Tracer { kernel, region: Kernel::ROOT, site: Location::caller(), error: None };
    let _outer = Interrupted(TRACER.replace(Some(own)));
    body();
    let tracer = TRACER.take().expect("nested traces restore the tracer");
    tracer.error.map_or(Ok(tracer.kernel), Err)
}

/// The trace that another one has interrupted, if any. It resumes when that one ends, even by a panic.
struct Interrupted(Option<Tracer>);

impl Drop for Interrupted {
    fn drop(&mut self) {
        TRACER.set(self.0.take());
    }
}

/// Gives `build` the tracer, set to the caller's line.
#[track_caller]
pub(crate) fn with<R>(build: impl FnOnce(&mut Tracer) -> R) -> R {
    let site = Location::caller();
    TRACER.with_borrow_mut(|tracer| {
        let Some(tracer) = tracer else { panic!("{site}: tiles exist only inside a #[quant_kernel] function") };
        tracer.site = site;
        build(tracer)
    })
}

/// The type of `value`, unless its trace has ended.
pub(crate) fn type_of(value: Value) -> Option<Type> {
    TRACER.with(|tracer| Some(tracer.try_borrow().ok()?.as_ref()?.kernel.nodes.get(usize::from(value))?.ty))
}

impl Tracer {
    pub fn fail(&mut self, message: impl Into<String>, help: &str) {
        let error = Diagnostic::at(self.site, message);
        self.error.get_or_insert(if help.is_empty() { error } else { error.help(help) });
    }

    /// Notes something that compiles but is likely a mistake, once for each place in the source.
    pub fn warn(&mut self, message: String, help: String) {
        let warning = Diagnostic::at(self.site, message).help(help);
        if !self.kernel.warnings.contains(&warning) {
            self.kernel.warnings.push(warning);
        }
    }

    pub fn check_visible(&mut self, values: &[Value]) {
        if values.iter().any(|&value| !self.kernel.encloses(self.kernel[value].region, self.region)) {
            self.fail("this uses a tile outside the loop or branch that made it", "assign it to an outer variable");
        }
    }

    pub fn pure(&mut self, op: Op, dtype: DType, shape: Shape) -> Value {
        self.check_visible(&op.operands());
        self.kernel.pure(op, Type { dtype, shape }, self.site)
    }

    pub fn pinned(&mut self, op: Op, ty: Type) -> Value {
        self.check_visible(&op.operands());
        let value = self.kernel.node(op, ty, self.region, self.site);
        self.kernel[self.region].body.push(value);
        value
    }

    pub fn next_word(&mut self) -> u32 {
        self.kernel.words += 1;
        self.kernel.words - 1
    }

    /// The next word, as a count that is a multiple of the given power of two.
    pub fn count_word(&mut self, multiple_of: u32) -> Value {
        let word = self.next_word();
        let value = self.pure(Op::Word(word), DType::I32, SCALAR);
        self.kernel[value].facts =
            Facts::new(0, super::MatrixSpec::LARGEST_EXTENT.into(), multiple_of.trailing_zeros());
        value
    }

    pub fn shape(&mut self, [rows, cols]: [i32; 2]) -> Shape {
        if rows < 1 || cols < 1 || i64::from(rows) * i64::from(cols) > LARGEST_TILE.into() {
            self.fail(format!("a tile cannot be {rows}x{cols}: it has from 1 to {LARGEST_TILE} elements"), "");
            return SCALAR;
        }
        [rows as u32, cols as u32]
    }

    pub fn int(&mut self, value: i32) -> Value {
        self.pure(Op::Constant(value as u32), DType::I32, SCALAR)
    }

    pub fn float(&mut self, value: f32, dtype: DType) -> Value {
        let bits = match dtype {
            DType::F16 => half::f16::from_f32(value).to_bits().into(),
            DType::Bf16 => half::bf16::from_f32(value).to_bits().into(),
            _ => value.to_bits(),
        };
        self.pure(Op::Constant(bits), dtype, SCALAR)
    }

    pub fn cast(&mut self, x: Value, dtype: DType) -> Value {
        self.convert(Op::Cast, x, dtype)
    }

    pub fn bitcast(&mut self, x: Value, dtype: DType) -> Value {
        self.convert(Op::Bitcast, x, dtype)
    }

    fn convert(&mut self, op: fn(Value) -> Op, x: Value, dtype: DType) -> Value {
        if [dtype, self.kernel.dtype(x)].contains(&DType::Bf16) && !self.kernel.target.multiplies(DType::Bf16) {
            self.fail(format!("{} has no bf16", self.kernel.target), "use f16 (--dtype f16)");
        }
        self.pure(op(x), dtype, self.kernel.shape(x))
    }

    pub fn transpose(&mut self, x: Value) -> Value {
        let Type { dtype, shape: [rows, cols] } = self.kernel[x].ty;
        self.pure(Op::Reindex(Reindex::Transpose, x), dtype, [cols, rows])
    }

    pub fn repeat(&mut self, x: Value, shape: Shape) -> Value {
        let from = self.kernel.shape(x);
        if !(0..2).all(|axis| is_run(from[axis], shape[axis])) {
            let message = format!("a {} tile cannot be repeated to {}", size(from), size(shape));
            self.fail(message, "each side must be 1, or grow by a power of two");
        }
        self.pure(Op::Reindex(Reindex::Repeat, x), self.kernel.dtype(x), shape)
    }

    /// Stretches sides of length 1, so that all `values` have one shape.
    pub fn broadcast<const N: usize>(&mut self, values: [Value; N]) -> [Value; N] {
        let shapes = values.map(|value| self.kernel.shape(value));
        let shape = [0, 1].map(|axis| shapes.iter().map(|shape| shape[axis]).max().unwrap_or(1));
        if shapes.iter().any(|own| (0..2).any(|axis| own[axis] != 1 && own[axis] != shape[axis])) {
            let message = format!("tiles of {} do not fit each other", shapes.map(size).join(" and "));
            self.fail(message, "each side must be equal or 1");
        }
        values.map(|value| self.repeat(value, shape))
    }

    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        let [a, b] = self.broadcast([a, b]);
        let Type { dtype, shape } = self.kernel[a].ty;
        if matches!(op, Binary::Div | Binary::DivUnsigned | Binary::Rem) && self.kernel.integer(b) == Some(0) {
            self.fail("this divides by zero", "");
        }
        if dtype.bits() == 16 && !matches!(op, Binary::Add | Binary::Sub | Binary::Mul) {
            let [a, b] = [a, b].map(|x| self.cast(x, DType::F32));
            let wide = self.binary(op, a, b);
            return self.cast(wide, dtype);
        }
        self.pure(Op::Binary(op, a, b), dtype, shape)
    }

    /// `a op b` for a constant integer `b`.
    pub fn binary_with(&mut self, op: Binary, a: Value, b: i32) -> Value {
        let b = self.int(b);
        self.binary(op, a, b)
    }

    pub fn compare(&mut self, op: Compare, a: Value, b: Value) -> Value {
        let widened = [a, b].map(|x| if self.kernel.dtype(x).is_float() { self.cast(x, DType::F32) } else { x });
        let [a, b] = self.broadcast(widened);
        self.pure(Op::Compare(op, a, b), DType::I32, self.kernel.shape(a))
    }

    pub fn select(&mut self, condition: Value, yes: Value, no: Value) -> Value {
        let [condition, yes, no] = self.broadcast([condition, yes, no]);
        let Type { dtype, shape } = self.kernel[yes].ty;
        if dtype != self.kernel.dtype(no) {
            self.fail(format!("this chooses between {dtype} and {}", self.kernel.dtype(no)), "cast one of them");
        }
        self.pure(Op::Select(condition, yes, no), dtype, shape)
    }

    /// `start`, `start + 1` and so on, along `axis` of a tile that is one element thick.
    pub fn indices(&mut self, start: Value, axis: usize, length: u32) -> Value {
        let mut shape = SCALAR;
        shape[axis] = length;
        let iota = self.pure(Op::Iota(axis), DType::I32, shape);
        self.binary(Binary::Add, start, iota)
    }

    pub fn scalar(&mut self, value: Value, role: &str) -> Value {
        let shape = self.kernel.shape(value);
        if shape == SCALAR {
            return value;
        }
        self.fail(format!("{role} must be a scalar, not a {} tile", size(shape)), "");
        self.int(0)
    }
}

/// Whether a side of `long` elements splits into `short` runs that a layout can follow.
pub(crate) fn is_run(short: u32, long: u32) -> bool {
    short == 1 || long.is_multiple_of(short) && (long / short).is_power_of_two()
}

pub(crate) fn size([rows, cols]: Shape) -> String {
    format!("{rows}x{cols}")
}
