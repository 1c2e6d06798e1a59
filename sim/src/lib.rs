//! A PTX simulator that checks values, ordering and hardware limits.
//!
//! It runs the PTX that a GPU would get, 32 lanes at a time, with blocks spread over the host's threads. Hazards are
//! found from the ordering that the kernel establishes, so they are reported even when the values come out right.
//!
//! ```
//! use bittile_sim::{Gpu, Launch, Machine, Module};
//!
//! let module = Module::parse(
//!     ".version 7.0 .target sm_80 .address_size 64
//!      .visible .entry count(.param .u64 total) {
//!          .reg .b64 %address;
//!          ld.param.u64 %address, [total];
//!          red.global.add.u32 [%address], 1;
//!      }",
//! )?;
//! let machine = Machine::new(Gpu::named("a100").unwrap());
//! let total = machine.alloc(4)?;
//! machine.fill(total, 4, 0)?;
//! let report = machine.launch(&module.entry("count")?, &Launch::new([3, 1, 1], [64, 1, 1]), &total.to_le_bytes())?;
//! assert!(report.hazards.is_empty());
//!
//! let mut bytes = [0; 4];
//! machine.read(total, &mut bytes)?;
//! assert_eq!(u32::from_le_bytes(bytes), 192);
//! # Ok::<(), bittile_sim::Error>(())
//! ```

mod bytes;
mod check;
mod context;
mod decode;
mod error;
mod exec;
mod gpu;
mod lanes;
mod launch;
mod machine;
mod memory;
mod module;
mod number;
mod order;
mod program;
mod ptx;
mod report;
mod shape;
mod swizzle;
mod tensor_map;

pub use error::{Error, FaultKind, Result};
pub use gpu::Gpu;
pub use launch::Launch;
pub use machine::{Machine, MemoryUsage};
pub use module::{Entry, Module};
pub use program::Param;
pub use report::{AllocationTraffic, Hazard, HazardKind, LineProfile, Profile, Report, Site, Thread};
pub use tensor_map::TensorMap;
