//! Reads the members of a span from its copy in a ring, and turns fields of bytes into floats.

use bittile_formats::DType;

use super::pull::Held;
use super::shared::Transfer;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, BitField, Inside, Op, Value};
use crate::layout::{Layout, SharedLayout};
use crate::thread;

impl Lowerer<'_> {
    /// The elements of a load that lies `inside` the staged `tile`.
    pub(super) fn out_of_span(&mut self, inside: &Inside, tile: &SharedLayout, layout: &Layout) -> Result<Vec<Field>> {
        let place = |col: u32| inside.steps.iter().enumerate().map(|(bit, step)| (col >> bit & 1) * step).sum::<u32>();
        let mut wanted = layout.map(|[row, col]| [row, place(col)]);
        wanted.registers.iter_mut().for_each(|[_, col]| *col += inside.first);
        let sorted = wanted.distinct().sorted();

        let (buffer, shift) = (self.schedule.buffer_of(inside.wider), self.scalar(inside.shift)?);
        let (slot, offset) = self.open_buffer(buffer.expect("each staged load has a buffer"));
        let shift = self.b.with(Binary::Mul, shift, tile.bits / 8);
        let start = self.b.integer(Binary::Add, slot, shift);
        // Neighbours that all lanes want alike, as in a block's header, come with one instruction.
        let of_threads = sorted.threads.iter().fold(inside.unit, |steps, [_, col]| steps | col);
        let length = crate::layout::power_of_two_in(of_threads);
        let runs = sorted.in_runs(length).sorted();
        let (mut registers, mut fields) = (Vec::new(), Vec::new());
        for Transfer { mut shared, address, elements } in self.vector_transfers(tile, &runs, length)? {
            shared.offset += offset;
            let address = self.b.integer(Binary::Add, start, address);
            let words = self.b.pure_many(thread::Op::LoadShared(shared), &[address]);
            fields.extend(Field::all(&words, tile.bits, elements.len()));
            registers.extend(elements);
        }
        Ok(Held::new(&runs.with_registers(registers), &fields).at(&wanted.registers))
    }

    /// `integers` as f16, if they are `(bytes >> at & mask) - zero` and all threads agree on `at`. That takes two at a time,
    /// and no conversion.
    pub(super) fn fields_of_bytes(&mut self, integers: Value, layout: &Layout) -> Result<Option<Vec<Field>>> {
        let Some((bytes, fields)) = self.as_fields(integers, layout) else { return Ok(None) };
        let bytes = self.pull(bytes, layout)?;
        let pair = |(pair, field): (&[Field], BitField)| self.b.unpack_pair([pair[0], pair[pair.len() - 1]], 8, field);
        Ok(Some(Field::all(&Vec::from_iter(bytes.chunks(2).zip(fields).map(pair)), 16, bytes.len())))
    }

    /// The bytes, and the field of each pair of registers.
    fn as_fields(&self, mut value: Value, layout: &Layout) -> Option<(Value, Vec<BitField>)> {
        let kernel = self.kernel;
        let mut peel = |wanted: Binary| match kernel[value].op {
            Op::Binary(op, inner, other) if op == wanted => kernel.by_column(other).inspect(|_| value = inner),
            _ => None,
        };
        let [zeros, masks, shifts] = [Binary::Sub, Binary::And, Binary::Shr].map(&mut peel);
        let Op::Cast(bytes) = kernel[value].op else { return None };
        let is_signed = kernel.dtype(bytes) == DType::I8;
        if !is_signed && kernel.dtype(bytes) != DType::U8 || masks.is_none() && (is_signed || shifts.is_none()) {
            return None;
        }
        let field = |col: u32| {
            let own = |table: &Option<Vec<i32>>| table.as_ref().map(|table| table[col as usize] as u32);
            let (zero, at) = (own(&zeros).unwrap_or(0), own(&shifts).unwrap_or(0));
            let mask = own(&masks).unwrap_or(0xff_u32.checked_shr(at)?);
            let bits = mask.trailing_ones();
            let fits = bits == mask.count_ones() && bits > 0 && at < 8 && at + bits <= 8 && zero < 1024 >> at;
            fits.then_some(BitField { at, bits, zero })
        };
        let of_threads: u32 = layout.threads.iter().map(|[_, col]| col).sum();
        let are_alike = (0..kernel.shape(value)[1]).all(|col| field(col) == field(col & !of_threads));
        let of_pair = |pair: &[[u32; 2]]| field(pair[0][1]).filter(|&own| field(pair[pair.len() - 1][1]) == Some(own));
        let fields = layout.registers.chunks(2).map(of_pair).collect::<Option<_>>();
        Some((bytes, fields.filter(|_| are_alike && layout.shares_no_bits())?))
    }
}
