//! Copies packed weights by TMA into the order in which `tcgen05` reads them.
//!
//! Words that need no decoding are matrices of 8 rows by 16 bytes already. A panel has two for each 16 bytes of K, one
//! above the other. The MMA wants all rows at one distance, so each 16 bytes of K get a *plane*, and a copy, of their
//! own: `[16 bytes of a unit][unit][panel][row]`.

use crate::error::Result;
use crate::ir::Binary;
use crate::launch::{Arithmetic, Formula, Parameter, TensorMap};
use crate::layout::LANES;
use crate::lower::Lowerer;
use crate::lower::launch::formula;
use crate::lower::ring::Acquired;
use crate::plan::StagedTile;
use crate::plan::sharing::{Multicast, ranks_along};
use crate::thread::Op;

/// The words of a panel in one plane.
const PIECE: u32 = 2 * LANES;

impl Lowerer<'_> {
    pub(super) fn copy_planes(&mut self, tile: &StagedTile, planes: u32, slot: Acquired, offset: u32) -> Result<()> {
        let (kernel, access, [units, words]) = (self.kernel, &tile.access, tile.layout.shape);
        let (view, per_panel) = (&kernel[access.view], planes * PIECE);
        let constant = |value: u32| Formula::Constant(value.into());
        let panels = Formula::Apply(Arithmetic::Div, Box::new([formula(kernel, view.cols)?, constant(per_panel)]));
        let parameter = self.parameter_index(Parameter::TensorMap(TensorMap {
            address: view.address,
            element_bytes: 4,
            dims: vec![constant(PIECE), constant(planes), panels, formula(kernel, view.rows)?],
            strides: vec![constant(4 * PIECE), constant(4 * per_panel), formula(kernel, view.stride_bytes)?],
            tile: vec![PIECE, 1, words / per_panel, units],
            swizzle_bytes: 0,
        }));
        let (first_row, unit) = (self.scalar(access.first_row)?, self.scalar(access.at[0].value())?);
        let (unit, word) = (self.b.integer(Binary::Add, first_row, unit), self.scalar(access.at[1].value())?);
        let panel = self.b.with(Binary::Shr, word, per_panel.ilog2());
        let full = slot.full.expect("a ring that TMA fills has mbarriers");
        let (mut first, mut own, mut receivers) = (self.b.constant(0), planes, None);
        if let Some(Multicast { axes, .. }) = tile.multicast {
            own /= ranks_along(kernel.tiling.cluster, axes).count_ones();
            let [number, _] = self.place_along(axes);
            (first, receivers) = (self.b.with(Binary::Mul, number, own), Some(self.ranks_along(axes)));
        }
        let (dependent, multicast) = (view.depends_on_previous_kernel(), receivers.is_some());
        for nth in 0..own {
            let plane = self.b.with(Binary::Add, first, nth);
            let start = self.b.with(Binary::Mul, plane, tile.layout.bytes() / planes);
            let start = self.b.with(Binary::Add, start, offset);
            let target = self.b.integer(Binary::Add, slot.address, start);
            let arguments = [&[target, full, self.b.constant(0), plane, panel, unit], receivers.as_slice()].concat();
            self.b.effect(Op::CopyTensor { parameter, dependent, multicast }, &arguments);
        }
        Ok(())
    }
}
