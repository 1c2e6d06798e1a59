//! Gives each staged load its layout in shared memory, the engine that copies it, and the role that runs that engine.

use super::choices::Choices;
use super::loops::DotLoop;
use super::sharing::{Multicast, same_along};
use super::staging::{SHORTEST_COPY, tested_run};
use crate::error::{Diagnostic, Result};
use crate::ir::{Access, Kernel, Op, Position, Type, Value};
use crate::layout::{SharedLayout, power_of_two_in};
use crate::pins::Engine;

/// The longest side of a TMA box.
const TMA_SIDE: u32 = 256;
/// What the rows of a copy are aligned to at least, in bits.
const TMA_ALIGNMENT: u32 = 128;

/// A loop whose loads pass through a ring.
#[derive(Clone, Debug)]
pub(crate) struct StagedLoop {
    pub owner: Value,
    pub tiles: Vec<StagedTile>,
}

/// One of those loads.
#[derive(Clone, Debug)]
pub(crate) struct StagedTile {
    pub load: Value,
    pub access: Access,
    /// For indices: a slot holds those of the trip that is this many times the ring's depth further on.
    pub lead: u32,
    pub is_factor: bool,
    /// The elements of one copy, where each trip tests whether the tile is aligned for that.
    pub tested_run: Option<u32>,
    pub layout: SharedLayout,
    pub engine: Engine,
    /// The elements in a row of its TMA box, if it has one.
    pub box_row: Option<u32>,
    /// The role that copies it; 0 is the one that computes.
    pub role: u32,
    pub multicast: Option<Multicast>,
    /// Whether each block of a pair holds only its half of the rows, which `layout` then describes.
    pub is_half: bool,
    /// Into how many planes TMA sorts packed words for `tcgen05`, if it does.
    pub planes: Option<u32>,
}

/// The `others` have no dot to feed, and their own warps copy for them.
pub(super) fn plan(
    kernel: &Kernel,
    loops: &[DotLoop],
    others: &[DotLoop],
    choices: &Choices,
) -> Result<Vec<StagedLoop>> {
    let by_readers = Choices { asynchronous: Default::default(), engine: Engine::CpAsync, loaders: 0 };
    let staged = |one: &DotLoop, choices: &Choices| {
        let tile = |load: Value| tile(kernel, one.owner, load, choices);
        let read =
            one.loads.iter().enumerate().map(|(nth, &load)| StagedTile { is_factor: nth < one.factors, ..tile(load) });
        // A loader runs ahead of the trips anyway, and waits for its indices alone.
        let indices = one.indices.iter().filter(|_| choices.loaders == 0 && choices.engine == Engine::CpAsync);
        let indices = indices.map(|&(load, lead)| StagedTile { lead, ..tile(load) });
        StagedLoop { owner: one.owner, tiles: read.chain(indices).collect() }
    };
    let loops = loops.iter().map(|one| staged(one, choices)).chain(others.iter().map(|one| staged(one, &by_readers)));
    let loops: Vec<StagedLoop> = loops.collect();
    let is_used = |engine: &Engine| loops.iter().flat_map(|one| &one.tiles).any(|tile| tile.engine == *engine);
    match kernel.tiling.pins.copy.filter(|engine| !is_used(engine)) {
        Some(engine) => Err(Diagnostic::new(format!("the tiling asks for {engine}, which can copy none of the tiles"))),
        None => Ok(loops),
    }
}

fn tile(kernel: &Kernel, owner: Value, load: Value, choices: &Choices) -> StagedTile {
    let Op::Load(access) = kernel[load].op else { unreachable!("only loads are staged") };
    let Type { dtype, shape } = kernel[load].ty;
    let is_packed = kernel[access.view].is_packed();
    let layout = SharedLayout::in_ring(shape, dtype.bits(), is_packed || kernel.is_span(load));
    let tested_run = tested_run(kernel, load).filter(|_| choices.engine > Engine::Plain);
    let aligned_bits = kernel.run(&access, shape) * dtype.bits();

    let may_use_tma = choices.engine == Engine::Tma && aligned_bits == TMA_ALIGNMENT;
    let box_row = box_row(kernel, &access, &layout).filter(|_| may_use_tma);
    let engine = match box_row {
        Some(_) => Engine::Tma,
        None if aligned_bits >= SHORTEST_COPY || tested_run.is_some() => choices.engine.min(Engine::CpAsync),
        None => Engine::Plain,
    };
    // Of two loaders, the first has the weights, and so never waits for the indices of a gather.
    let role = if is_packed { choices.loaders.min(1) } else { choices.loaders };
    let multicast = box_row.and_then(|box_row| {
        let axes = same_along(kernel, kernel[owner].op.regions()[0], &[load]);
        Multicast::of(kernel.tiling.cluster, axes, &layout, box_row)
    });
    let (lead, is_factor) = (0, false);
    StagedTile {
        load,
        access,
        lead,
        is_factor,
        tested_run,
        layout,
        engine,
        box_row,
        role,
        multicast,
        is_half: false,
        planes: None,
    }
}

/// The length of a box's rows, if TMA can copy the tile.
fn box_row(kernel: &Kernel, access: &Access, layout: &SharedLayout) -> Option<u32> {
    let [Position::From(_), Position::From(col)] = access.at else { return None };
    let (view, [rows, cols]) = (&kernel[access.view], layout.shape);
    // TMA clips to the whole view, and not to a window of its rows.
    let is_whole = access.rows == view.rows && kernel.integer(access.first_row) == Some(0);
    if !(is_whole || view.masks_itself()) || rows > TMA_SIDE || layout.bits < 8 && layout.swizzle == 0 {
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
