//! Everything that stops a parse, a memory operation or a launch. Ordering mistakes do not stop a launch; they are
//! [`Hazard`]s in its report.

use crate::{Hazard, Thread};

/// The result type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was refused or a kernel was stopped.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The PTX is malformed, or uses what its target, its version or the simulator does not have.
    #[error("PTX line {line}: {message}")]
    Parse {
        /// The PTX line, from 1.
        line: u32,
        /// What is wrong there.
        message: String,
    },
    /// The module has no kernel of this name.
    #[error("the module has no entry named `{name}`; it has: {}", available.join(", "))]
    NoSuchEntry {
        /// The name asked for.
        name: String,
        /// The names that exist.
        available: Vec<String>,
    },
    /// The module's target does not run on this GPU.
    #[error("PTX for {target} does not run on {gpu}")]
    WrongTarget {
        /// The module's `.target`.
        target: String,
        /// The GPU's name.
        gpu: &'static str,
    },
    /// The allocation does not fit in what is left of the device's memory.
    #[error("out of device memory: {requested} bytes requested, {available} available")]
    OutOfMemory {
        /// Bytes asked for.
        requested: u64,
        /// Bytes left.
        available: u64,
    },
    /// The host named memory that is not inside one allocation, or freed what is not the start of one.
    #[error("{len} bytes at {address:#x} are not a valid range of one allocation")]
    InvalidAddress {
        /// The first byte.
        address: u64,
        /// The length in bytes.
        len: u64,
    },
    /// The grid, block, shared memory or parameters break a limit of the GPU or of the kernel.
    #[error("invalid launch: {0}")]
    InvalidLaunch(String),
    /// The arguments break a rule of `cuTensorMapEncodeTiled`.
    #[error("invalid tensor map: {0}")]
    InvalidTensorMap(String),
    /// The kernel was stopped.
    #[error("PTX line {line}, {thread}: {message}{}", hazards.iter().map(|h| format!("\n  after {h}")).collect::<String>())]
    #[non_exhaustive]
    Fault {
        /// The kind of fault.
        kind: FaultKind,
        /// The PTX line, from 1.
        line: u32,
        /// The thread at fault.
        thread: Thread,
        /// What happened.
        message: String,
        /// The hazards found until then, which are often the cause.
        hazards: Vec<Hazard>,
        /// What the kernel had printed.
        printed: String,
    },
}

impl Error {
    /// The PTX line that the error points at, if any.
    pub fn line(&self) -> Option<u32> {
        match self {
            Error::Parse { line, .. } | Error::Fault { line, .. } => Some(*line),
            _ => None,
        }
    }
}

/// What stopped a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// An access outside every allocation, or outside the block's shared, local or parameter memory.
    OutOfBounds,
    /// An address that is not a multiple of what the instruction needs.
    Misaligned,
    /// An operand value that the instruction does not allow.
    IllegalOperand,
    /// The kernel ran `trap`, or an assertion failed.
    Trap,
    /// No thread can advance.
    Deadlock,
    /// A block ran more than [`Launch::instruction_limit`](crate::Launch::instruction_limit) instructions.
    InstructionLimit,
}
