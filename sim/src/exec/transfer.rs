//! `ld`, `st`, `ldmatrix` and `stmatrix`: between registers and staged bytes.

use super::Step;
use super::cluster::Cluster;
use super::registers::Registers;
use super::staging::{Io, Staging, spans};
use super::state::warp::Flow;
use crate::bytes::any_set;
use crate::check::Access;
use crate::lanes::{ALL, At, Lanes, each, tabulate};
use crate::order::{Agent, Span};
use crate::program::{Address, Matrices, MatrixLayout, Reg, SINK, Scope, Slot, Transfer};
use crate::ptx::Space;

/// The part of each lane's `stride` bytes that starts at `offset`, widened to a word.
fn gather(bytes: &[u8], stride: usize, offset: usize, width: usize, signed: bool) -> Lanes {
    let at = |lane: usize| &bytes[lane * stride + offset..];
    let half = |lane| u16::from_le_bytes([at(lane)[0], at(lane)[1]]);
    match (width, signed) {
        (1, false) => tabulate(|lane| at(lane)[0].into()),
        (1, true) => tabulate(|lane| at(lane)[0] as i8 as u32),
        (2, false) => tabulate(|lane| half(lane).into()),
        (2, true) => tabulate(|lane| half(lane) as i16 as u32),
        _ => tabulate(|lane| u32::from_le_bytes(at(lane).first_chunk().copied().unwrap_or_default())),
    }
}

fn scatter(bytes: &mut [u8], stride: usize, offset: usize, width: usize, words: &Lanes) {
    let places = bytes[offset..].chunks_mut(stride).zip(words);
    match width {
        1 => places.for_each(|(place, &word)| place[0] = word as u8),
        2 => places.for_each(|(place, &word)| place[..2].copy_from_slice(&(word as u16).to_le_bytes())),
        _ => places.for_each(|(place, word)| place[..4].copy_from_slice(&word.to_le_bytes())),
    }
}

/// Fills registers from elements of `width` bytes.
pub fn unpack(registers: &mut Registers, lanes: u32, regs: &[Reg], width: usize, signed: bool, staging: &Staging) {
    let stride = width * regs.len();
    let spoiled = any_set(&staging.undefined[..32 * stride]);
    for (i, reg) in regs.iter().enumerate() {
        for word in (0..2).filter(|&word| reg[word] != SINK) {
            let read = |bytes| match (word, width) {
                (1, ..8) => gather(bytes, stride, i * width, width, signed)
                    .map(|low| if signed { (low as i32 >> 31) as u32 } else { 0 }),
                _ => gather(bytes, stride, i * width + 4 * word, width, signed),
            };
            registers.set(reg[word], &read(&staging.data), lanes);
            if spoiled {
                registers.spoil(reg[word], &read(&staging.undefined), lanes);
            }
        }
    }
}

pub fn pack(registers: &Registers, regs: &[Reg], width: usize) -> Staging {
    let (mut staging, stride) = (Staging::new(), width * regs.len());
    for (i, reg) in regs.iter().enumerate() {
        for (word, &slot) in reg[..width.div_ceil(4)].iter().enumerate() {
            scatter(&mut staging.data, stride, i * width + 4 * word, width, registers.get(slot));
            if registers.undefined(slot) != 0 {
                scatter(&mut staging.undefined, stride, i * width + 4 * word, width, &registers.undefined_bits(slot));
            }
        }
    }
    staging
}

/// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane holds two neighbours of a row.
pub fn transpose(matrix: &Lanes) -> Lanes {
    let element = |row: usize, column: usize| matrix[4 * row + column / 2] >> (16 * (column % 2)) & 0xffff;
    tabulate(|lane| element(2 * (lane % 4), lane / 4) | element(2 * (lane % 4) + 1, lane / 4) << 16)
}

/// Widens the 16 elements at the start of each row to a byte each.
pub fn widen_rows(bytes: &mut [u8], bits: u32) {
    for row in bytes.as_chunks_mut::<16>().0 {
        let packed = u128::from_le_bytes(*row);
        *row = tabulate(|i| (packed >> (i as u32 * bits)) as u8 & !(u8::MAX << bits));
    }
}

/// Register `index` of a load, from the bytes of the rows.
fn load_fragment(layout: MatrixLayout, bytes: &[u8], index: usize) -> Lanes {
    let rows = || gather(bytes, 4, 128 * index, 4, false);
    match layout {
        MatrixLayout::Rows => rows(),
        MatrixLayout::HalfColumns => transpose(&rows()),
        // Two registers share 16 rows: each has four rows of one column.
        MatrixLayout::ByteColumns => tabulate(|lane| {
            let start = 256 * (index / 2) + 64 * (lane % 4) + 8 * (index % 2) + lane / 4;
            u32::from_le_bytes(tabulate(|row| bytes[start + 16 * row]))
        }),
    }
}

fn store_fragment(layout: MatrixLayout, bytes: &mut [u8], index: usize, words: &Lanes) {
    match layout {
        MatrixLayout::Rows => scatter(bytes, 4, 128 * index, 4, words),
        MatrixLayout::HalfColumns => scatter(bytes, 4, 128 * index, 4, &transpose(words)),
        // A register has two rows of each of two columns.
        MatrixLayout::ByteColumns => {
            for (lane, word) in words.iter().enumerate() {
                for (i, byte) in word.to_le_bytes().into_iter().enumerate() {
                    bytes[128 * index + 16 * (2 * (lane % 4) + i % 2) + 8 * (i / 2) + lane / 4] = byte;
                }
            }
        }
    }
}

impl Cluster<'_> {
    pub fn load(&mut self, at: At, load: &Transfer) -> Step<Flow> {
        let (addresses, size) = (self.addresses(at, &load.address), load.width * load.values.len());
        let (mut staging, mut flow) = (Staging::new(), Flow::Next);
        if load.ordering.scope == Scope::Weak {
            let access = Access { non_coherent: load.non_coherent, ..Access::read(at, Agent::Thread) };
            self.access_lanes(&access, load.address.space, &addresses, size, &mut staging)?;
        } else {
            self.strong(at, load, &addresses, Some(&mut staging), None)?;
            flow = self.poll(at, &addresses, &staging.data[..32 * size]);
        }
        unpack(&mut self.warps[at.warp].registers, at.lanes, &load.values, load.width, load.signed, &staging);
        Ok(flow)
    }

    pub fn store(&mut self, at: At, store: &Transfer) -> Step {
        let (addresses, size) = (self.addresses(at, &store.address), store.width * store.values.len());
        let mut staging = pack(&self.warps[at.warp].registers, &store.values, store.width);
        if store.ordering.scope == Scope::Weak {
            return self.access_lanes(
                &Access::write(at, Agent::Thread),
                store.address.space,
                &addresses,
                size,
                &mut staging,
            );
        }
        self.strong(at, store, &addresses, None, Some((&mut staging, &|_, _, _| {})))
    }

    pub fn zero(&mut self, at: At, address: &Address, size: Slot) -> Step {
        let (addresses, sizes) = (self.shared_addresses(at, address)?, self.control(at, size));
        for lane in each(at.lanes) {
            let (at, span) = (at.lane(lane), Span::joint(addresses[lane], sizes[lane] as usize, 1 << lane));
            self.check_aligned(at, Space::Shared, span.address, 8)?;
            self.shared_offset(at, span)?;
            if !span.len.is_multiple_of(8) {
                return self.illegal(at, format!("the size {} is not a multiple of 8", span.len));
            }
            let zeros = vec![0; span.len];
            self.access_span(&Access::write(at, Agent::Thread), Space::Shared, span, Io::Write(&zeros, &zeros))?;
        }
        Ok(())
    }

    /// Each row counts as an access by the lane that gives its address.
    fn access_rows(&mut self, at: At, matrices: &Matrices, write: bool, staging: &mut Staging<512>) -> Step {
        let rows = at.only(at.lanes & ALL >> (32 - 8 * matrices.values.len()));
        // On sm_75 the lanes whose address is unused must hold a valid one too.
        let checked = if self.cx.gpu.sm() == 75 { at } else { rows };
        let addresses = self.shared_addresses(checked, &matrices.address)?;
        for span in spans(checked.lanes & !rows.lanes, &addresses, 16) {
            self.shared_offset(at, span)?;
        }
        self.access_lanes(
            &Access { write, ..Access::read(rows, Agent::Thread) },
            Space::Shared,
            &addresses,
            16,
            staging,
        )
    }

    pub fn load_matrices(&mut self, at: At, matrices: &Matrices) -> Step {
        let mut staging = Staging::new();
        self.access_rows(at, matrices, false, &mut staging)?;
        if let Some(bits) = matrices.packed_bits {
            widen_rows(&mut staging.data, bits);
            widen_rows(&mut staging.undefined, bits);
        }
        let (registers, spoiled) = (&mut self.warps[at.warp].registers, any_set(&staging.undefined));
        for (i, &slot) in matrices.values.iter().enumerate() {
            let read = |bytes| load_fragment(matrices.layout, bytes, i);
            registers.set(slot, &read(&staging.data), at.lanes);
            if spoiled {
                registers.spoil(slot, &read(&staging.undefined), at.lanes);
            }
        }
        Ok(())
    }

    pub fn store_matrices(&mut self, at: At, matrices: &Matrices) -> Step {
        let (mut staging, registers) = (Staging::new(), &self.warps[at.warp].registers);
        for (i, &slot) in matrices.values.iter().enumerate() {
            store_fragment(matrices.layout, &mut staging.data, i, registers.get(slot));
            store_fragment(matrices.layout, &mut staging.undefined, i, &registers.undefined_bits(slot));
        }
        self.access_rows(at, matrices, true, &mut staging)
    }
}
