//! Which GPU runs which target, and the lowest target and PTX version of each instruction newer than sm_70.

use std::ops::RangeInclusive;

/// A `.target`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub name: &'static str,
    sm: u32,
    /// The lowest PTX version that has it, times ten.
    version: u32,
}

#[rustfmt::skip]
const TARGETS: &[(&str, u32)] = &[
    ("sm_50", 40), ("sm_52", 41), ("sm_53", 42), ("sm_60", 50), ("sm_61", 50), ("sm_62", 50), ("sm_70", 60),
    ("sm_72", 61), ("sm_75", 63), ("sm_80", 70), ("sm_86", 71), ("sm_87", 74), ("sm_89", 78), ("sm_90", 78),
    ("sm_90a", 80), ("sm_100", 86), ("sm_100a", 86), ("sm_100f", 88), ("sm_103", 88), ("sm_103a", 88),
    ("sm_103f", 88), ("sm_120", 87), ("sm_120a", 87), ("sm_120f", 88), ("sm_121", 88), ("sm_121a", 88),
    ("sm_121f", 88), ("sm_88", 90), ("sm_110", 90), ("sm_110a", 90), ("sm_110f", 90),
];

impl Target {
    pub fn parse(name: &str) -> Option<Target> {
        let &(name, version) = TARGETS.iter().find(|target| target.0 == name)?;
        Some(Target { name, sm: name[3..].trim_end_matches(['a', 'f']).parse().ok()?, version })
    }

    pub fn runs_on(self, sm: u32) -> bool {
        match self.name.as_bytes() {
            [.., b'a'] => sm == self.sm,
            [.., b'f'] => sm >= self.sm && sm / 10 == self.sm / 10,
            _ => sm >= self.sm,
        }
    }

    pub fn has_clusters(self) -> bool {
        self.sm >= 90
    }

    pub fn check_version(self, version: (u32, u32)) -> Result<(), String> {
        need_version(self.name, self.version, version)
    }
}

fn need_version(what: &str, needed: u32, (major, minor): (u32, u32)) -> Result<(), String> {
    let needed = (needed / 10, needed % 10);
    if (major, minor) >= needed {
        return Ok(());
    }
    Err(format!("{what} needs PTX version {}.{}, but the module is version {major}.{minor}", needed.0, needed.1))
}

enum Needs {
    /// This architecture or a later one.
    Sm(u32),
    /// An `a` or `f` target in this range, and how to say so.
    Specific(RangeInclusive<u32>, &'static str),
    /// One of these targets.
    Only(&'static [&'static str]),
}
use Needs::{Only, Sm, Specific};

const HOPPER: Needs = Specific(90..=90, "sm_90a");
const FROM_HOPPER: Needs = Specific(90..=129, "an `a` or `f` target from sm_90 on");
const BLACKWELL: Needs = Specific(100..=129, "an `a` or `f` target from sm_100 on");
const TENSOR_MEMORY: Needs = Specific(100..=119, "an `a` or `f` target of the sm_100 or sm_110 family");
const SM_120: Needs = Specific(120..=129, "an `a` or `f` target of the sm_120 family");

/// Each pattern lists words that must all occur, with `|` between alternatives. The first is the opcode, or `*`.
const RULES: &[(&str, Needs, u32)] = &[
    ("ldmatrix", Sm(75), 65),
    ("movmatrix", Sm(75), 78),
    ("stmatrix", Sm(90), 78),
    ("ldmatrix|stmatrix b8|b8x16", BLACKWELL, 86),
    ("mma m16n8k8|m8n8k16|m8n8k32", Sm(75), 65),
    ("mma m8n8k128", Sm(75), 70),
    ("mma m16n8k4|m16n8k16|m16n8k32|m16n8k64|m16n8k128|m16n8k256|tf32|f64", Sm(80), 70),
    ("mma and", Sm(80), 71),
    ("mma f64 m16n8k4|m16n8k8|m16n8k16", Sm(90), 78),
    ("mma e4m3|e5m2", Sm(89), 84),
    ("mma e4m3|e5m2 m16n8k16|f16", Sm(89), 87),
    ("mma kind::f8f6f4|block_scale", SM_120, 87),
    ("wgmma", HOPPER, 80),
    ("wgmma s8 u8", HOPPER, 84),
    ("tcgen05", TENSOR_MEMORY, 86),
    ("tcgen05 kind::i8", Only(&["sm_100a", "sm_110a"]), 86),
    ("tcgen05 kind::mxf4nvf4", TENSOR_MEMORY, 87),
    ("tcgen05 scale_vec::1X|scale_vec::2X|scale_vec::4X", Only(&["sm_100a", "sm_103a", "sm_110a"]), 86),
    ("tcgen05 block16|block32", TENSOR_MEMORY, 88),
    ("tcgen05 shift", Only(&["sm_100a", "sm_103a", "sm_110a"]), 86),
    ("tcgen05 red", Specific(103..=119, "an `a` or `f` target of sm_103 or sm_110"), 88),
    ("clusterlaunchcontrol", Sm(100), 86),
    ("clusterlaunchcontrol multicast::cluster::all", BLACKWELL, 86),
    ("st bulk", Sm(100), 86),
    ("ld|st|mov b128", Sm(70), 83),
    ("setmaxnreg", FROM_HOPPER, 80),
    ("* bf16|bf16x2|tf32", Sm(80), 70),
    ("add|sub|mul|setp|set|tanh|ex2|atom|red bf16|bf16x2", Sm(90), 78),
    ("add|min|max s16x2|u16x2|relu", Sm(90), 80),
    ("add|sub|mul|fma f32x2", Sm(100), 86),
    ("add|sub|fma f32 f16|bf16", Sm(100), 86),
    ("fma|cvt relu", Sm(80), 70),
    ("min|max NaN|f16|f16x2", Sm(80), 70),
    ("min|max xorsign", Sm(86), 72),
    ("tanh", Sm(75), 70),
    ("ex2 f16|f16x2", Sm(75), 70),
    ("bmsk|szext", Sm(70), 76),
    ("lop3 and|or", Sm(70), 82),
    ("cvt pack", Sm(72), 65),
    ("cvt f16x2 f32", Sm(80), 70),
    ("cvt bf16 f16|f64|s8|s16|s32|s64|u8|u16|u32|u64", Sm(90), 78),
    ("cvt tf32 rn|rz", Sm(90), 78),
    ("cvt satfinite f16|bf16|tf32|bf16x2", Sm(80), 81),
    ("cvt e4m3x2|e5m2x2", Sm(89), 78),
    ("cvt e2m1x2|e2m3x2|e3m2x2|ue8m0x2", BLACKWELL, 86),
    ("cvt bf16x2 e4m3x2|e5m2x2|e2m1x2|e2m3x2|e3m2x2", BLACKWELL, 91),
    ("cvta|isspacep param", Sm(70), 77),
    ("redux", Sm(80), 70),
    ("redux f32", Specific(100..=109, "an `a` or `f` target of the sm_100 family"), 86),
    ("elect", Sm(90), 80),
    ("cp|mbarrier", Sm(80), 70),
    ("cp bulk", Sm(90), 80),
    ("cp bulk shared::cta mbarrier::complete_tx::bytes", Sm(90), 86),
    ("cp tile::gather4|tile::scatter4", Sm(100), 86),
    ("cp tile::gather4 shared::cluster", TENSOR_MEMORY, 86),
    ("cp tile::scatter4|cta_group::1|cta_group::2", TENSOR_MEMORY, 86),
    ("st|red async", Sm(90), 81),
    ("mbarrier parity", Sm(80), 71),
    ("mbarrier try_wait", Sm(90), 78),
    ("mbarrier expect_tx|complete_tx|relaxed", Sm(90), 80),
    ("mbarrier release|acquire|cta", Sm(80), 80),
    ("fence async|mbarrier_init", Sm(90), 80),
    ("fence acquire|release", Sm(90), 80),
    ("fence tensormap::generic", Sm(90), 83),
    ("fence sync_restrict::shared::cta|sync_restrict::shared::cluster", Sm(90), 86),
    ("prefetch tensormap", Sm(90), 80),
    ("tensormap", Sm(90), 83),
    ("tensormap replace", FROM_HOPPER, 83),
    ("griddepcontrol|mapa|getctarank", Sm(90), 78),
    ("* cluster|shared::cluster", Sm(90), 78),
    ("* shared::cta", Sm(50), 78),
    ("bar|barrier cta", Sm(50), 78),
    ("atom|red v2|v4|v8", Sm(90), 81),
    ("ld|st v8", Sm(100), 88),
    ("ld|st v4 b64|u64|s64|f64", Sm(100), 88),
    ("createpolicy|applypriority|discard", Sm(80), 74),
    ("* L2::cache_hint|L2::256B", Sm(80), 74),
    ("* L2::64B|L2::128B", Sm(75), 74),
    ("* L1::evict_normal|L1::evict_unchanged|L1::evict_first|L1::evict_last|L1::no_allocate", Sm(70), 74),
];

fn matches(pattern: &str, words: &[&str]) -> bool {
    let (opcodes, modifiers) = pattern.split_once(' ').unwrap_or((pattern, ""));
    (opcodes == "*" || opcodes.split('|').any(|opcode| opcode == words[0]))
        && modifiers.split_whitespace().all(|choices| choices.split('|').any(|word| words[1..].contains(&word)))
}

/// Refuses an instruction that the module's target or version lacks.
pub fn check_available(words: &[&str], target: Target, version: (u32, u32)) -> Result<(), String> {
    let what = format!("`{}`", words.join("."));
    // The fp8 conversions came to sm_89 later than to sm_90.
    let late = target.sm == 89 && matches("cvt e4m3x2|e5m2x2", words);
    let mut needed_version = if late { 81 } else { 0 };
    for (_, needs, since) in RULES.iter().rev().filter(|rule| matches(rule.0, words)) {
        let lacking = match needs {
            Sm(sm) if target.sm < *sm => format!("sm_{sm} or later"),
            Specific(range, name) if !range.contains(&target.sm) || !target.name.ends_with(['a', 'f']) => {
                name.to_string()
            }
            Only(names) if !names.contains(&target.name) => names.join(" or "),
            _ => {
                needed_version = needed_version.max(*since);
                continue;
            }
        };
        return Err(format!("{what} needs {lacking}, but the target is {}", target.name));
    }
    need_version(&what, needed_version, version)
}
