//! How to launch a compiled kernel, as plain data.
//!
//! The host reduces a call's arguments to a list of 64-bit *words*, in the order that each parameter type documents.
//! Everything here is a function of those words, so a stored kernel can be launched without its source.
//!
//! Bundles hold these types. A field that is added later takes `#[serde(default)]` and is not written at its default.
//! A release that meets a field it does not know refuses the file, since it could not launch the kernel as meant.

use serde::{Deserialize, Serialize};

/// An integer operation that the host can evaluate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    Shr,
}

/// An integer computed from the words of a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Formula {
    /// A number.
    Constant(i64),
    /// The low half of a word, signed.
    Word(u32),
    /// An operation on two formulas.
    Apply(Arithmetic, Box<[Formula; 2]>),
}

impl Formula {
    /// The value, or `None` on a division by zero, a missing word, or any step that leaves 32 bits: the device would
    /// wrap there, and masks are dropped on the strength of what the device can compute.
    pub fn evaluate(&self, words: &[u64]) -> Option<i64> {
        match self {
            Self::Constant(value) => Some(*value),
            Self::Word(index) => words.get(*index as usize).map(|&word| i64::from(word as i32)),
            Self::Apply(operation, operands) => {
                let (a, b) = (operands[0].evaluate(words)?, operands[1].evaluate(words)?);
                let exact = match operation {
                    Arithmetic::Add => a.checked_add(b),
                    Arithmetic::Sub => a.checked_sub(b),
                    Arithmetic::Mul => a.checked_mul(b),
                    Arithmetic::Div => a.checked_div(b),
                    Arithmetic::Rem => a.checked_rem(b),
                    Arithmetic::Min => Some(a.min(b)),
                    Arithmetic::Max => Some(a.max(b)),
                    Arithmetic::Shr => (0..32).contains(&b).then(|| a >> b),
                };
                exact.filter(|&value| i32::try_from(value).is_ok())
            }
        }
    }
}

/// The arguments of `cuTensorMapEncodeTiled`, innermost dimension first. What lies outside reads as zero.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorMap {
    /// The word that holds the address.
    pub address: u32,
    /// 1, 2 or 4; elements are unsigned integers.
    pub element_bytes: u32,
    /// Sizes in elements.
    pub dims: Vec<Formula>,
    /// Strides in bytes, from the second dimension on.
    pub strides: Vec<Formula>,
    /// The tile that one copy moves.
    pub tile: Vec<u32>,
    /// 0, 32, 64 or 128.
    pub swizzle_bytes: u32,
}

/// One parameter of the PTX entry. Each is aligned to its size, a tensor map to 64 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parameter {
    /// All 8 bytes of a word.
    Address(u32),
    /// The low 4 bytes of a word.
    Scalar(u32),
    /// A 128-byte `CUtensorMap`.
    TensorMap(TensorMap),
}

/// All that a launch needs besides the code and the words.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    /// The name of the PTX entry.
    pub entry: String,
    /// Blocks along x, y and z. If one is zero there is nothing to launch.
    pub grid: [Formula; 3],
    /// Threads per block.
    pub threads: u32,
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
    /// How many words a call has.
    pub words: u32,
    /// The entry's parameters, in order.
    pub parameters: Vec<Parameter>,
    /// Whether the code waits for the previous kernel itself, and so may be launched before that one ends.
    #[serde(default)]
    pub dependent_launch: bool,
    /// The blocks of a cluster along each axis of `grid`, which they must divide. The hardware gets them all along x,
    /// where the tensor cores' pairs have to lie, and the PTX says how many those are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<[u32; 3]>,
}
