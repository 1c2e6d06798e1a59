//! The table of GPUs: what each can do, how much it has, and how fast it is. Nothing else compares compute
//! capabilities. The simulator keeps a table of its own, and a test holds the two together.

use crate::pins::Engine;

pub(crate) const OLDEST: u32 = TURING.capability;
/// Of every GPU.
pub(crate) const REGISTERS_PER_SM: u32 = 65536;
/// The shared memory that the driver keeps for each block, from sm_80 on.
pub(crate) const RESERVED_SHARED_BYTES: u32 = 1024;

/// One row of the table: an architecture, or a model whose rates stand out from its architecture's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpu {
    /// The compute capability that code is generated for, times ten. The row also serves those up to the next one's.
    pub capability: u32,
    /// A word of the product's name.
    pub(crate) model: Option<&'static str>,
    /// The lowest PTX version, times ten, that has the instructions every kernel may use.
    pub(crate) ptx: u32,

    /// The most shared memory that a block can have, in KiB.
    pub shared_kib_per_block: u32,
    /// The shared memory of a multiprocessor, in KiB.
    pub shared_kib_per_sm: u32,

    /// The best copy engine. TMA comes with the mbarriers that loader roles need.
    pub best_copy: Engine,
    /// Whether a kernel can start before the previous one ends.
    pub dependent_launch: bool,
    /// Whether blocks can form clusters, and reach each other's shared memory.
    pub clusters: bool,
    /// Whether one TMA copy fills several blocks of a cluster at full speed.
    pub multicast: bool,
    pub(crate) redux: bool,
    pub(crate) stmatrix: bool,
    pub(crate) fp8_convert: bool,
    /// Whether `mma.sync` takes 16 rows by 32 bytes at once.
    pub(crate) full_mma: bool,
    pub(crate) bf16_mma: bool,
    pub(crate) int4_mma: bool,
    pub(crate) fp8_mma: bool,
    /// Whether its fastest fp8 products add up with about 14 bits instead of 24.
    pub(crate) short_fp8_sums: bool,
    /// Whether activations' e8m0 scales are stored four to a word, as its tensor cores take them.
    pub packs_e8m0: bool,
    /// These three exist at this very capability alone, and make code for its `a` target.
    pub wgmma: bool,
    pub(crate) setmaxnreg: bool,
    pub(crate) block_scales: bool,
    /// Whether it has `tcgen05`, and whether that multiplies integers, which makes code for the `a` target.
    pub tensor_memory: bool,
    pub(crate) tensor_int8: bool,

    /// How fast it is.
    pub rates: Rates,
}

impl Gpu {
    /// Whether it has `cvt` from and to e2m1, which takes the target of its fp4 products.
    pub fn converts_fp4(&self) -> bool {
        self.tensor_memory || self.block_scales
    }
}

/// For one multiprocessor and one cycle. Two 8-bit products count as one of 16 bits.
///
/// Those of sm_80, sm_89 and sm_90 are what published timings sustain, as docs/performance.md says. The others come
/// from data sheets.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// Multiply-adds by the plain `mma.sync` with f32 sums.
    pub float_mma: f64,
    /// By the integer and the block-scaled `mma.sync`.
    pub other_mma: f64,
    /// By the fastest instruction.
    pub best_mma: f64,
    /// Bytes from device memory.
    pub memory: f64,
}

const fn rates(mma: f64, memory: f64) -> Rates {
    Rates { float_mma: mma, other_mma: mma, best_mma: mma, memory }
}

const TURING: Gpu = Gpu {
    capability: 75,
    model: None,
    ptx: 65,
    shared_kib_per_block: 64,
    shared_kib_per_sm: 64,
    best_copy: Engine::Plain,
    dependent_launch: false,
    clusters: false,
    multicast: false,
    redux: false,
    stmatrix: false,
    fp8_convert: false,
    full_mma: false,
    bf16_mma: false,
    int4_mma: true,
    fp8_mma: false,
    short_fp8_sums: false,
    packs_e8m0: false,
    wgmma: false,
    setmaxnreg: false,
    block_scales: false,
    tensor_memory: false,
    tensor_int8: false,
    rates: rates(512.0, 5.0),
};
const AMPERE: Gpu = Gpu {
    capability: 80,
    ptx: 70,
    shared_kib_per_block: 163,
    shared_kib_per_sm: 164,
    best_copy: Engine::CpAsync,
    redux: true,
    full_mma: true,
    bf16_mma: true,
    rates: rates(798.0, 9.3),
    ..TURING
};
const AMPERE_SMALL: Gpu = Gpu {
    capability: 86,
    ptx: 71,
    shared_kib_per_block: 99,
    shared_kib_per_sm: 100,
    rates: rates(512.0, 4.0),
    ..AMPERE
};
const ORIN: Gpu = Gpu { shared_kib_per_block: 163, shared_kib_per_sm: 164, rates: rates(1024.0, 9.8), ..AMPERE_SMALL };
const ADA: Gpu = Gpu {
    capability: 89,
    ptx: 78,
    fp8_mma: true,
    short_fp8_sums: true,
    fp8_convert: true,
    rates: rates(512.0, 2.4),
    ..AMPERE_SMALL
};
const HOPPER: Gpu = Gpu {
    capability: 90,
    shared_kib_per_block: 227,
    shared_kib_per_sm: 228,
    best_copy: Engine::Tma,
    dependent_launch: true,
    clusters: true,
    multicast: true,
    stmatrix: true,
    int4_mma: false,
    wgmma: true,
    setmaxnreg: true,
    rates: Rates { best_mma: 1476.0, ..rates(920.0, 13.0) },
    ..ADA
};
const H200: Gpu = Gpu { model: Some("H200"), rates: Rates { memory: 18.6, ..HOPPER.rates }, ..HOPPER };
const BLACKWELL: Gpu = Gpu {
    capability: 100,
    ptx: 86,
    tensor_memory: true,
    tensor_int8: true,
    short_fp8_sums: false,
    packs_e8m0: true,
    wgmma: false,
    setmaxnreg: false,
    // 1444 TFLOPS in f16, by Triton's Gluon tutorial.
    rates: Rates { best_mma: 2620.0, ..rates(1280.0, 27.0) },
    ..HOPPER
};
/// The B300 has about a thirtieth of the B200's integer rate.
const BLACKWELL_ULTRA: Gpu =
    Gpu { tensor_int8: false, rates: Rates { other_mma: 130.0, ..BLACKWELL.rates }, ..BLACKWELL };
const THOR: Gpu = Gpu { capability: 110, ptx: 90, rates: Rates { memory: 8.7, ..BLACKWELL.rates }, ..BLACKWELL };
const BLACKWELL_SMALL: Gpu = Gpu {
    capability: 120,
    ptx: 87,
    shared_kib_per_block: 99,
    shared_kib_per_sm: 100,
    multicast: false,
    setmaxnreg: true,
    block_scales: true,
    tensor_memory: false,
    tensor_int8: false,
    rates: AMPERE_SMALL.rates,
    ..BLACKWELL
};
const GB10: Gpu =
    Gpu { capability: 121, ptx: 88, rates: Rates { memory: 2.3, ..BLACKWELL_SMALL.rates }, ..BLACKWELL_SMALL };

/// GeForce cards add up in f32 at half the rate.
const fn geforce(gpu: Gpu) -> Gpu {
    Gpu { model: Some("GeForce"), rates: Rates { float_mma: gpu.rates.float_mma / 2.0, ..gpu.rates }, ..gpu }
}

/// A model that differs from its architecture in its bandwidth alone.
const fn with_memory(gpu: Gpu, model: &'static str, memory: f64) -> Gpu {
    Gpu { model: Some(model), rates: Rates { memory, ..gpu.rates }, ..gpu }
}

/// What a GPU can do whose capability has no `a` or `f` target here: it runs the plain code of `gpu`.
const fn plain(gpu: Gpu) -> Gpu {
    Gpu { wgmma: false, setmaxnreg: false, block_scales: false, tensor_memory: false, tensor_int8: false, ..gpu }
}

/// Each row follows the first capability that it serves. Models come after their architecture.
const GPUS: &[(u32, Gpu)] = &[
    (75, TURING),
    (75, geforce(TURING)),
    (80, AMPERE),
    (86, AMPERE_SMALL),
    (86, geforce(AMPERE_SMALL)),
    (86, with_memory(geforce(AMPERE_SMALL), "3090", 6.7)),
    (86, with_memory(AMPERE_SMALL, "A10", 4.9)),
    (87, ORIN),
    (88, AMPERE_SMALL),
    (89, ADA),
    (89, geforce(ADA)),
    (89, with_memory(ADA, "L4", 2.0)),
    (89, with_memory(ADA, "L40S", 1.9)),
    (90, HOPPER),
    (90, H200),
    (90, with_memory(HOPPER, "GH200", 15.5)),
    // The GH200 that has the H200's memory.
    (90, Gpu { model: Some("144G"), ..H200 }),
    (90, Gpu { model: Some("H20"), rates: rates(457.0, 26.8), ..HOPPER }),
    (91, plain(HOPPER)),
    (100, BLACKWELL),
    (100, with_memory(BLACKWELL, "GB200", 25.5)),
    (101, plain(BLACKWELL)),
    (103, BLACKWELL_ULTRA),
    (104, Gpu { tensor_int8: false, ..BLACKWELL }),
    (110, THOR),
    (111, Gpu { tensor_int8: false, ..THOR }),
    (120, BLACKWELL_SMALL),
    (120, geforce(BLACKWELL_SMALL)),
    (120, with_memory(BLACKWELL_SMALL, "6000", 3.6)),
    (121, GB10),
    (122, plain(BLACKWELL_SMALL)),
];

/// The row of the GPU with this capability and product name, unless it is too old.
pub(crate) fn find(capability: u32, name: &str) -> Option<&'static Gpu> {
    // Whole words, because an H200 is no H20. The cost model asks without a name, for every tiling that it rates.
    let is_named = |model: &str| !name.is_empty() && name.split([' ', '-']).any(|word| word == model);
    GPUS.iter().rfind(|(first, gpu)| *first <= capability && gpu.model.is_none_or(is_named)).map(|(_, gpu)| gpu)
}
