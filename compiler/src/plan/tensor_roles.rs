//! Gives the roles of a kernel on `tcgen05` their warps and registers.

use super::registers::{GRANULE, MOST_BY_REQUEST, Registers, Role, TMA_LOADER};
use super::tensor::Footprint;
use crate::Tiling;
use crate::gpus::REGISTERS_PER_SM;
use crate::layout::{LANES, WARPGROUP_WARPS};
use crate::pins::Engine;

/// What an epilogue is seen to take beyond the estimate.
pub(super) const EPILOGUE_SPARE: u32 = 16;

/// What a role that does not compute needs.
#[derive(Clone, Copy)]
struct Need {
    warps: u32,
    registers: u32,
}

/// The issuer, or a loader that only drives TMA.
const ONE_THREAD: Need = Need { warps: 1, registers: 40 };
const COPYING_LOADER: Need = Need { warps: WARPGROUP_WARPS, registers: 56 };
const SCALES_FEEDER: Need = Need { warps: 2, registers: 56 };
const DECODING_FEEDER: Need = Need { warps: WARPGROUP_WARPS, registers: 72 };

/// For a computing role that needs `estimate`, beside loaders with these engines.
pub(super) fn share(tiling: Tiling, loaders: &[Engine], dots: &[Footprint], estimate: u32) -> Registers {
    let with = |feeder: Option<Need>| {
        let loaders = loaders.iter().map(|&engine| if engine == Engine::Tma { ONE_THREAD } else { COPYING_LOADER });
        give_out(tiling, &in_warpgroups(loaders.chain([ONE_THREAD]).chain(feeder)), estimate)
    };
    if dots.iter().all(|dot| dot.weights == 0) {
        return with(dots.iter().any(Footprint::is_fed).then_some(SCALES_FEEDER));
    }
    // With few rows the MMAs are short, and one warp on each scheduler decodes too slowly for them.
    let two = with(Some(Need { warps: 2 * WARPGROUP_WARPS, ..DECODING_FEEDER }));
    if two.available() >= estimate + 2 * EPILOGUE_SPARE { two } else { with(Some(DECODING_FEEDER)) }
}

/// Small roles share a warpgroup, which they fill up, and whose threads all have equally many registers.
fn in_warpgroups(needs: impl Iterator<Item = Need>) -> Vec<Need> {
    let mut groups: Vec<Vec<Need>> = Vec::new();
    for need in needs {
        match groups.last_mut() {
            Some(group) if group.iter().map(|own| own.warps).sum::<u32>() + need.warps <= WARPGROUP_WARPS => {
                group.push(need);
            }
            _ => groups.push(vec![need]),
        }
    }
    let filled = |group: Vec<Need>| {
        let sizes: &[u32] = match group[..] {
            [alone] => &[alone.warps.max(WARPGROUP_WARPS)],
            [_, _] => &[2, 2],
            _ => &[1, 1, 2],
        };
        let registers = group.iter().fold(0, |most, need| need.registers.max(most));
        Vec::from_iter(sizes.iter().map(|&warps| Need { warps, registers }))
    };
    groups.into_iter().flat_map(filled).collect()
}

/// The computing role gets what the `others` leave.
fn give_out(tiling: Tiling, others: &[Need], estimate: u32) -> Registers {
    let computing = tiling.warps as u32;
    let warps = computing + others.iter().map(|need| need.warps).sum::<u32>();
    let whole = |registers: u32| (registers / GRANULE * GRANULE).clamp(TMA_LOADER, MOST_BY_REQUEST);
    let taken: u32 = others.iter().map(|need| need.warps * need.registers).sum();
    // What a small tile leaves lets the next kernel start early.
    let wanted = taken + computing * (estimate + estimate / 2 + 2 * EPILOGUE_SPARE);
    let share = REGISTERS_PER_SM / (LANES * warps * tiling.blocks as u32);
    let at_launch = whole(share.min(wanted.div_ceil(warps).next_multiple_of(GRANULE)));
    let left = whole((at_launch * warps).saturating_sub(taken) / computing);
    let mut roles = vec![Role { warps: 0..computing, registers: left }];
    for &Need { warps, registers } in others {
        let first = roles.last().map_or(0, |role| role.warps.end);
        roles.push(Role { warps: first..first + warps, registers });
    }
    Registers { at_launch, roles, estimate }
}
