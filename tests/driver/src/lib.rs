//! A stand-in for `libcuda.so` that runs kernels on the simulator, so that the real CUDA path is tested without a GPU.
//! It is for tests only, and never ships.
//!
//! It refuses what the driver API's documentation forbids: calls before `cuInit` or without a current context, handles
//! of another context, more than 48 KiB of shared memory without the opt-in, allocating or waiting during a capture,
//! and PTX newer than the driver. Queued work runs as late as is legal, so a missing wait gives wrong data. A kernel's
//! fault shows at the next wait, and ruins its context. Event times are planted, never measured.
//!
//! [`TestDriver`] starts a process, or reruns a test, with this driver. By hand, link the library into a folder as
//! `libcuda.so.1`, put the folder on `LD_LIBRARY_PATH`, and set any of these after the prefix `BITTILE_TEST_DRIVER_`:
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `GPU` | `a100` | The model, as in `sim:G` |
//! | `GPUS` | 1 | How many there are |
//! | `VERSION` | 13000 | What `cuDriverGetVersion` gives |
//! | `MEMORY` | the model's | Bytes of device memory |
//! | `MISSING` | | Names that `cuGetProcAddress` does not find, with commas between |
//! | `HAZARDS` | `true` | Whether a hazard fails the launch |
//! | `NULL` | `false` | Whether launches return at once and do nothing, for measuring the caller's time |
//! | `PLANTS` | | `PATTERN=MICROSECONDS`, `PATTERN=skip`, `PATTERN=fault` or `PATTERN=hang`, with `;` between; see [`Plant`] |

mod api;
mod harness;
mod settings;
mod state;
mod status;

pub use harness::{TestDriver, calls, live_objects, symbol};
pub use settings::Plant;
