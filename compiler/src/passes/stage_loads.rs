//! Sends the loads that feed a loop's dots through a ring in shared memory, and decides who fills it and how.
//!
//! Each such loop gets a `RingFill`, a `RingWait` and a `RingRelease`, and its loads become `Staged`. The lowering
//! gives those a meaning: groups of `cp.async` from all threads, or mbarriers between a producer and the rest.

use bittile_formats::DType;

use super::Schedule;
use crate::Tiling;
use crate::error::Result;
use crate::ir::{Access, Kernel, Mutability, Op, Position, RegionId, Type, Value};
use crate::layout::{SharedLayout, power_of_two_in};

/// The longest side of a TMA box.
const TMA_SIDE: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Engine {
    /// Through registers: for sm_75, and for rows that are aligned to under 4 bytes.
    Plain,
    Async,
    /// In boxes whose rows are this many elements long.
    Tma(u32),
}

#[derive(Clone, Debug)]
pub(crate) struct StagedTile {
    pub access: Access,
    pub layout: SharedLayout,
    /// From the start of a slot.
    pub offset: u32,
    pub engine: Engine,
}

impl StagedTile {
    pub fn by_tma(&self) -> bool {
        matches!(self.engine, Engine::Tma(_))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Ring {
    /// The loop.
    pub owner: Value,
    pub tiles: Vec<StagedTile>,
    pub slot_bytes: u32,
}

struct Candidate {
    owner: Value,
    body: RegionId,
    /// The loops and branches around the body, its own loop included.
    around: Vec<Value>,
    dots: Vec<Value>,
    loads: Vec<Value>,
}

pub(super) fn run(kernel: &mut Kernel, schedule: &mut Schedule) -> Result<()> {
    let mut candidates = Vec::new();
    collect(kernel, Kernel::ROOT, &mut Vec::new(), &mut candidates)?;
    if candidates.iter().all(|candidate| producer_can_follow(kernel, candidate, &candidates)) {
        let eligible = |candidate: &'_ Candidate| {
            candidate
                .dots
                .iter()
                .copied()
                .filter(|&dot| suits_warpgroups(kernel, dot, &candidate.loads))
                .collect::<Vec<_>>()
        };
        schedule.warpgroup_dots = candidates.iter().flat_map(eligible).collect();
    }
    for (index, candidate) in candidates.iter().enumerate() {
        schedule.rings.push(ring(kernel, candidate, schedule.is_specialised()));
        rewrite(kernel, candidate, index);
    }
    Ok(())
}

fn collect(kernel: &Kernel, region: RegionId, around: &mut Vec<Value>, found: &mut Vec<Candidate>) -> Result<()> {
    for &owner in &kernel[region].body {
        around.push(owner);
        if let Op::For { body, .. } = kernel[owner].op {
            let dots = own_dots(kernel, body);
            let loads = loads_to_stage(kernel, body, &dots)?;
            if !loads.is_empty() {
                found.push(Candidate { owner, body, around: around.clone(), dots, loads });
            }
        }
        kernel[owner].op.regions().into_iter().try_for_each(|inner| collect(kernel, inner, around, found))?;
        around.pop();
    }
    Ok(())
}

/// The dots of `region` that are in no loop of their own.
fn own_dots(kernel: &Kernel, region: RegionId) -> Vec<Value> {
    let dots = |&value: &Value| match kernel[value].op {
        Op::Dot(_) => vec![value],
        Op::If(_, branches) => branches.into_iter().flat_map(|branch| own_dots(kernel, branch)).collect(),
        _ => vec![],
    };
    kernel[region].body.iter().flat_map(dots).collect()
}

fn loads_to_stage(kernel: &Kernel, body: RegionId, dots: &[Value]) -> Result<Vec<Value>> {
    let factors = dots.iter().flat_map(|&dot| match kernel[dot].op {
        Op::Dot(dot) => dot.factors(),
        _ => vec![],
    });
    let inside = |value: &Value| kernel.encloses(body, kernel[*value].region);
    let (mut loads, mut indices) = (Vec::new(), Vec::new());
    for value in kernel.reach(factors, |op| op.is_pure() && !matches!(op, Op::Load(_))).into_iter().filter(inside) {
        match kernel[value].op {
            Op::Load(access) => {
                let cone = kernel.reach(access.operands(), Op::is_pure);
                let index = kernel[body].parameters[0];
                if cone.iter().any(|node| inside(node) && !kernel[*node].op.is_pure() && *node != index) {
                    let message = "this load cannot be pipelined: its position depends on what the loop computes";
                    return Err(kernel.error(value, message).help("derive it from the loop's index"));
                }
                loads.push(value);
                indices.extend(cone);
            }
            Op::LoadPinned(access) => {
                let message =
                    format!("this load cannot be pipelined: the kernel may write `{}`", kernel[access.view].name);
                return Err(kernel.error(value, message).help("take it as a read-only parameter"));
            }
            _ => {}
        }
    }
    // What positions a copy is needed before that copy's slot is full.
    loads.retain(|load| !indices.contains(load));
    Ok(loads)
}

/// Whether threads that compute no tiles can tell, by themselves, what to copy and when.
fn producer_can_follow(kernel: &Kernel, candidate: &Candidate, all: &[Candidate]) -> bool {
    let (mut needed, mut indices) = (candidate.loads.clone(), Vec::new());
    for &construct in &candidate.around {
        match kernel[construct].op {
            Op::For { bounds, body, .. } => {
                needed.extend(bounds);
                indices.push(kernel[body].parameters[0]);
            }
            ref branch => needed.extend(branch.operands()),
        }
    }
    let alone = |op: &Op| op.is_pure() && !matches!(op, Op::Lookup(..) | Op::Codes(..) | Op::Decode(..));
    let nested = all.iter().any(|other| other.owner != candidate.owner && candidate.around.contains(&other.owner));
    !nested && kernel.reach(needed, alone).iter().all(|node| alone(&kernel[*node].op) || indices.contains(node))
}

fn suits_warpgroups(kernel: &Kernel, value: Value, staged: &[Value]) -> bool {
    let Op::Dot(dot) = kernel[value].op else { return false };
    let ([m, n], operand) = (kernel.shape(value), kernel.dtype(dot.b));
    let exists = m <= 256 && (operand != DType::I8 || m <= 32 || m.is_multiple_of(16));
    let tiling = Tiling { m: m as i32, n: n as i32, ..kernel.tiling };
    kernel.target.suits_warpgroups(tiling, operand.bits()) && staged.contains(&dot.a) && exists
}

fn ring(kernel: &Kernel, candidate: &Candidate, specialised: bool) -> Ring {
    let tile = |&load: &Value| {
        let Op::Load(access) = kernel[load].op else { unreachable!("only loads are staged") };
        let Type { dtype, shape } = kernel[load].ty;
        // Weights are packed in the order in which lanes read them.
        let layout = match kernel[access.view].mutability {
            Mutability::Constant => SharedLayout::dense(shape, dtype.bits()),
            _ => SharedLayout::swizzled(shape, dtype.bits()),
        };
        let engine = match tma_row(kernel, &access, &layout).filter(|_| specialised) {
            Some(row) => Engine::Tma(row),
            None if kernel.target.architecture().ampere && kernel.run(&access, shape) * dtype.bits() >= 32 => {
                Engine::Async
            }
            None => Engine::Plain,
        };
        StagedTile { access, layout, offset: 0, engine }
    };
    let mut tiles: Vec<StagedTile> = candidate.loads.iter().map(tile).collect();
    let alignment = |tile: &StagedTile| (8 * tile.layout.swizzle).max(128);
    let widest = tiles.iter().map(alignment).max().unwrap_or(1);
    let mut by_alignment: Vec<&mut StagedTile> = tiles.iter_mut().collect();
    by_alignment.sort_by_key(|tile| std::cmp::Reverse(alignment(tile)));
    let mut end: u32 = 0;
    for tile in by_alignment {
        tile.offset = end.next_multiple_of(alignment(tile));
        end = tile.offset + tile.layout.bytes();
    }
    Ring { owner: candidate.owner, tiles, slot_bytes: end.next_multiple_of(widest) }
}

/// The length of a box's rows, if TMA can copy the tile.
fn tma_row(kernel: &Kernel, access: &Access, layout: &SharedLayout) -> Option<u32> {
    let ([Position::From(_), Position::From(col)], view) = (access.at, &kernel[access.view]) else { return None };
    // TMA clips to the whole view. Past the end of one expert lies the next, which the language masks as it must.
    let whole = access.rows == view.rows && kernel.integer(access.first_row) == Some(0);
    let aligned = kernel.run(access, layout.shape) * layout.bits == 128;
    let [rows, cols] = layout.shape;
    if !(whole || view.mutability == Mutability::Constant) || !aligned || rows > TMA_SIDE || layout.bits < 8 {
        return None;
    }
    let common = [col, view.cols].map(|value| 1 << kernel[value].facts.zeros);
    let row = match layout.swizzle {
        0 if cols <= TMA_SIDE => cols,
        0 => common.into_iter().fold(power_of_two_in(cols).min(TMA_SIDE), u32::min),
        width => width * 8 / layout.bits,
    };
    (cols / row <= TMA_SIDE).then_some(row)
}

fn rewrite(kernel: &mut Kernel, candidate: &Candidate, ring: usize) {
    let (body, site) = (candidate.body, kernel[candidate.owner].site);
    let wait = kernel.node(Op::RingWait(ring), Type::INDEX, body, site);
    let copies = candidate.loads.iter().map(|&load| kernel.relocate(load)).collect();
    for (tile, &load) in candidate.loads.iter().enumerate() {
        kernel[load].op = Op::Staged(wait, tile);
    }
    let [fill, release] =
        [Op::RingFill(ring, copies), Op::RingRelease(wait)].map(|op| kernel.node(op, Type::INDEX, body, site));
    kernel[body].body.splice(0..0, [fill, wait]);
    kernel[body].body.push(release);
}
