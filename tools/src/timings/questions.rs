//! The table of what is timed. To have a GPU decide another question, add a row.

use bittile::launch::Launch;
use bittile::planning::StoreEngine;

use crate::choice::Choice;
use crate::subject::Subject;

/// One decision, the calls that it matters for, and its alternatives.
pub(super) struct Question {
    pub name: &'static str,
    schemes: &'static [&'static str],
    /// N and K of layers, each timed at all of `rows`. Hints to L2 are timed in MLPs whose gate has that shape.
    layers: &'static [[usize; 2]],
    rows: &'static [usize],
    /// Tokens of an MoE block, which always takes its default tilings.
    block_tokens: &'static [usize],
    /// The first is what the others are compared with.
    pub arms: &'static [Arm],
}

/// One alternative.
pub(super) struct Arm {
    pub name: &'static str,
    pub choice: Choice,
    /// Changes every compiled kernel of the call, and says whether there was anything to change. The result must have
    /// the bits of the first arm's. An edit may not add accesses to memory, nor move any.
    pub edit: Option<fn(&mut String, &mut Launch) -> bool>,
}

const fn tiled(name: &'static str, choice: Choice) -> Arm {
    Arm { name, choice, edit: None }
}

const DEFAULT: Arm = tiled("default", Choice::Default);
const INT4_AND_FP8: &[&str] = &["W4A16", "FP8_BLOCK"];

/// Choices that were made without a timing, the most valuable first.
pub(super) const CHOICES: &[Question] = &[
    Question {
        name: "tile heights",
        schemes: &["W4A16"],
        layers: &[[8192, 8192], [28672, 4096], [4096, 14336]],
        rows: &[72, 136, 264],
        block_tokens: &[],
        arms: &[
            DEFAULT,
            tiled("even tiles of up to 256 rows", Choice::EvenHeight(256)),
            tiled("even tiles of up to 128 rows", Choice::EvenHeight(128)),
        ],
    },
    Question {
        name: "short K",
        schemes: INT4_AND_FP8,
        layers: &[[32768, 512], [8192, 1024]],
        rows: &[4096],
        block_tokens: &[],
        arms: &[
            tiled("plain grid", Choice::PlainGrid),
            tiled("persistent", Choice::StreamK),
            tiled("whole tiles, stored by TMA", Choice::WholeTiles(Some(StoreEngine::Tma))),
            tiled("whole tiles, stored by threads", Choice::WholeTiles(Some(StoreEngine::Plain))),
        ],
    },
    Question {
        name: "cutting K",
        schemes: INT4_AND_FP8,
        layers: &[[4096, 14336], [1280, 8192]],
        rows: &[256, 64, 128],
        block_tokens: &[],
        arms: &[
            tiled("split-K", Choice::SplitK),
            tiled("split-K in a cluster", Choice::ClusterSplitK),
            tiled("stream-K", Choice::StreamK),
            tiled("uncut", Choice::PlainGrid),
        ],
    },
    Question {
        name: "multicast",
        schemes: INT4_AND_FP8,
        layers: &[[8192, 8192]],
        rows: &[4096, 512],
        block_tokens: &[],
        arms: &[tiled("on", Choice::Multicast(true)), tiled("off", Choice::Multicast(false))],
    },
    Question {
        name: "ping-pong",
        schemes: INT4_AND_FP8,
        layers: &[[32768, 512], [8192, 1024]],
        rows: &[4096],
        block_tokens: &[],
        arms: &[DEFAULT, tiled("ping-pong", Choice::PingPong)],
    },
    Question {
        name: "dependent launch",
        schemes: INT4_AND_FP8,
        layers: &[[6144, 4096], [4096, 14336]],
        rows: &[1, 16, 256],
        block_tokens: &[1, 16],
        arms: &[DEFAULT, Arm { name: "off", choice: Choice::Default, edit: Some(launch_in_order) }],
    },
    Question {
        name: "hints to L2",
        schemes: INT4_AND_FP8,
        layers: &[[3584, 8192], [14336, 4096]],
        rows: &[1, 8],
        block_tokens: &[],
        arms: &[
            DEFAULT,
            tiled("evict-first", Choice::Hinted { evict_first: true, prefetch: false }),
            tiled("prefetch", Choice::Hinted { evict_first: false, prefetch: true }),
            tiled("both", Choice::Hinted { evict_first: true, prefetch: true }),
        ],
    },
    Question {
        name: "proxy fences",
        schemes: INT4_AND_FP8,
        layers: &[[8192, 8192]],
        rows: &[4096, 64],
        block_tokens: &[4096, 256],
        arms: &[DEFAULT, Arm { name: "off", choice: Choice::Default, edit: Some(remove_proxy_fences) }],
    },
];

/// Good and bad tilings of layers that launch only their GEMM, to which the cost model's constants are fitted.
pub(super) const COST_MODEL: &[Question] = &[Question {
    name: "ranking",
    schemes: &["W4A16", "w=int8:channel,a=f16"],
    layers: &[[8192, 8192], [1280, 8192], [8192, 1024]],
    rows: &[16, 4096, 1, 64, 256, 1024],
    block_tokens: &[],
    arms: &[
        DEFAULT,
        tiled("3% down", Choice::Percentile(3)),
        tiled("10% down", Choice::Percentile(10)),
        tiled("25% down", Choice::Percentile(25)),
        tiled("50% down", Choice::Percentile(50)),
    ],
}];

fn launch_in_order(_: &mut String, launch: &mut Launch) -> bool {
    std::mem::take(&mut launch.dependent_launch)
}

/// Comments them out, which leaves every line its number.
fn remove_proxy_fences(ptx: &mut String, _: &mut Launch) -> bool {
    let before = ptx.len();
    *ptx = ptx.replace("fence.proxy.async", "// removed: fence.proxy.async");
    ptx.len() != before
}

impl Question {
    /// The first few already cover every scheme, and both layers and blocks.
    pub fn subjects(&self) -> Vec<Subject> {
        let shapes = self.layers.iter().flat_map(|&[n, k]| self.rows.iter().map(move |&m| [m, n, k]));
        let has_hints = self.arms.iter().any(|arm| matches!(arm.choice, Choice::Hinted { .. }));
        let subject = if has_hints { Subject::mlp } else { Subject::layer };
        let layers = shapes.flat_map(|shape| self.schemes.iter().map(move |scheme| subject(scheme, shape)));
        let blocks = self.block_tokens.iter().flat_map(|&m| self.schemes.iter().map(move |s| Subject::block(s, m)));
        in_turns([layers.collect(), blocks.collect()])
    }
}

/// The first of each list, then the second of each, and so on.
pub(super) fn in_turns<T>(lists: impl IntoIterator<Item = Vec<T>>) -> Vec<T> {
    let mut all: Vec<_> = lists.into_iter().flat_map(|list| list.into_iter().enumerate()).collect();
    all.sort_by_key(|&(place, _)| place);
    all.into_iter().map(|(_, item)| item).collect()
}
