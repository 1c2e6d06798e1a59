//! Copies by TMA, which one thread starts, and the tensor maps that describe them.

use crate::error::Result;
use crate::ir::Binary;
use crate::launch::{Arithmetic, Formula, Parameter, TensorMap};
use crate::lower::Lowerer;
use crate::lower::launch::formula;
use crate::lower::ring::Acquired;
use crate::plan::StagedTile;
use crate::plan::sharing::Multicast;
use crate::thread::{Op, Reg};

impl Lowerer<'_> {
    /// A swizzled tile takes one copy per block of columns. A wide dense one is seen as rows of several box rows.
    /// Of a tile that blocks share, each copies its part.
    pub(super) fn copy_tensor(&mut self, tile: &StagedTile, slot: Acquired, offset: u32) -> Result<()> {
        let (StagedTile { access, layout, box_row: Some(length), multicast, .. }, Some(full)) = (tile, slot.full)
        else {
            unreachable!("a tile that TMA copies has a box, and its ring has mbarriers")
        };
        let kernel = self.kernel;
        let view = &kernel[access.view];
        let [rows, cols] = multicast.map_or(layout.shape, |multicast| multicast.part);
        let length = &cols.min(*length);
        let mut at = [self.scalar(access.at[0].value())?, self.scalar(access.at[1].value())?];
        let (mut address, mut receivers) = (slot.address, Vec::new());
        if let Some(Multicast { axes, cut, part }) = *multicast {
            let [number, _] = self.place_along(axes);
            let bytes = layout.linear([0, 1].map(|side| if side == cut { part[side] } else { 0 }));
            for (sum, step) in [(&mut at[cut], part[cut]), (&mut address, bytes)] {
                let distance = self.b.with(Binary::Mul, number, step);
                *sum = self.b.integer(Binary::Add, *sum, distance);
            }
            receivers.push(self.ranks_along(axes));
        }
        if tile.is_half {
            let rank = self.rank();
            let below = self.b.with(Binary::Mul, rank, rows);
            at[0] = self.b.integer(Binary::Add, at[0], below);
        }
        let [row, col] = at;
        let first_row = self.scalar(access.first_row)?;
        let row = self.b.integer(Binary::Add, first_row, row);
        // 4-bit elements are copied as bytes.
        let (mut width, per_element) = (formula(kernel, view.cols)?, 8 / layout.bits.min(8));
        if per_element > 1 {
            width = Formula::Apply(Arithmetic::Div, Box::new([width, Formula::Constant(per_element.into())]));
        }
        let col = self.b.with(Binary::Shr, col, per_element.ilog2());
        let mut map = TensorMap {
            address: view.address,
            element_bytes: layout.bits.div_ceil(8),
            dims: vec![width, formula(kernel, view.rows)?],
            strides: vec![formula(kernel, view.stride_bytes)?],
            tile: vec![*length / per_element, rows],
            swizzle_bytes: layout.swizzle,
        };
        let copies: Vec<(u32, Vec<Reg>)> = if layout.swizzle == 0 && *length < cols {
            let constant = |value: u32| Formula::Constant(value.into());
            let pieces = Formula::Apply(Arithmetic::Div, Box::new([map.dims[0].clone(), constant(*length)]));
            map.dims.splice(..1, [constant(*length), pieces]);
            map.strides.insert(0, constant(length * map.element_bytes));
            map.tile.insert(1, cols / length);
            vec![(0, vec![self.b.constant(0), self.b.with(Binary::Shr, col, length.ilog2()), row])]
        } else {
            let block =
                |first| (layout.linear([0, first]), vec![self.b.with(Binary::Add, col, first / per_element), row]);
            (0..cols).step_by(*length as usize).map(block).collect()
        };
        let parameter = self.parameter_index(Parameter::TensorMap(map));
        let dependent = view.depends_on_previous_kernel();
        for (start, coordinates) in copies {
            let target = self.b.with(Binary::Add, address, offset + start);
            self.b.effect(
                Op::CopyTensor { parameter, dependent, multicast: multicast.is_some() },
                &[vec![target, full], coordinates, receivers.clone()].concat(),
            );
        }
        Ok(())
    }
}
