//! Gives a value in the layout that its user asks for.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::fields::whole;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Op, Reindex, SCALAR, Value};
use crate::launch::Parameter;
use crate::layout::{Coord, Layout};
use crate::thread::Reg;

/// Some elements of a tile, in registers.
#[derive(Clone)]
pub(super) struct Held {
    pub layout: Rc<Layout>,
    elements: Rc<FxHashMap<Coord, Field>>,
}

impl Held {
    pub fn new(layout: &Layout, fields: &[Field]) -> Self {
        let elements = layout.registers.iter().copied().zip(fields.iter().copied()).collect();
        Self { layout: Rc::new(layout.clone()), elements: Rc::new(elements) }
    }

    /// The elements at `registers`, which are all held.
    pub fn at(&self, registers: &[Coord]) -> Vec<Field> {
        registers.iter().map(|coord| self.elements[coord]).collect()
    }

    pub fn has(&self, registers: &[Coord]) -> bool {
        registers.iter().all(|coord| self.elements.contains_key(coord))
    }

    /// The elements of `wanted`, if each thread has its own already.
    fn as_layout(&self, wanted: &Layout) -> Option<Vec<Field>> {
        let same_threads = self.layout.threads == wanted.threads && self.layout.partial == wanted.partial;
        wanted.registers.iter().map(|coord| self.elements.get(coord).copied().filter(|_| same_threads)).collect()
    }
}

impl Lowerer<'_> {
    pub(super) fn bind(&mut self, value: Value, layout: &Layout, fields: &[Field]) {
        self.bound.insert(value, Held::new(layout, fields));
    }

    pub(super) fn scalar_layout(&self) -> Layout {
        Layout::blocked(SCALAR, 1, self.thread_bits())
    }

    pub(super) fn scalar(&mut self, value: Value) -> Result<Reg> {
        Ok(self.pull(value, &self.scalar_layout())?[0].word)
    }

    /// One field per register of `layout`.
    pub(super) fn pull(&mut self, value: Value, layout: &Layout) -> Result<Vec<Field>> {
        let earlier = self.pulled.iter().filter_map(|scope| scope.get(&value)).flatten();
        if let Some(fields) = self.bound.get(&value).into_iter().chain(earlier).find_map(|held| held.as_layout(layout))
        {
            return Ok(fields);
        }
        let distinct = layout.distinct();
        let user = std::mem::replace(&mut self.b.origin, value.0);
        let fields = match self.away_from_home(value, &distinct) {
            Some(home) => {
                let fields = self.pull(value, &home)?;
                self.convert(self.kernel[value].ty, &Held::new(&home, &fields), &distinct)?
            }
            None => self.make(value, &distinct)?,
        };
        self.b.origin = user;
        let held = Held::new(&distinct, &fields);
        let fields = held.at(&layout.registers);
        self.pulled.last_mut().expect("the root scope is always open").entry(value).or_default().push(held);
        Ok(fields)
    }

    /// The layout that `value` must be made in, if that is not the one asked for.
    fn away_from_home(&self, value: Value, wanted: &Layout) -> Option<Layout> {
        match self.kernel[value].op {
            Op::Codes(packing, words) | Op::Decode(packing, words, _) => {
                self.fragment_instead_of(&packing, words, self.kernel.shape(value), wanted)
            }
            // The operand is no larger, so it is the cheaper one to move.
            Op::Reindex(how, _) if how != Reindex::Reshape => None,
            _ => self
                .plan
                .homes
                .get(&value)
                .filter(|home| home.threads != wanted.threads || home.partial != wanted.partial)
                .cloned(),
        }
    }

    /// Elements of `bits` that `read` gives only in aligned runs of `run` columns, each within a word.
    pub(super) fn out_of_runs(
        &mut self,
        layout: &Layout,
        [run, bits]: [u32; 2],
        read: impl FnOnce(&mut Self, &Layout) -> Result<Vec<Field>>,
    ) -> Result<Vec<Field>> {
        let runs = layout.in_runs(run);
        let held = Held::new(&runs, &read(self, &runs)?);
        let shift = self.thread_offset(&layout.map(|[_, col]| [0, col % run * bits]), 1);
        let own = |field: Field| Field { word: self.b.integer(Binary::ShrUnsigned, field.word, shift), ..field };
        Ok(held.at(&layout.registers).into_iter().map(own).collect())
    }

    /// A byte stays in its word, unless threads differ in which one they take.
    fn bytes(&mut self, words: Value, layout: &Layout) -> Result<Vec<Field>> {
        let words = self.pull(words, &layout.map(|[row, col]| [row, col / 4]))?;
        let shift = self.thread_offset(&layout.map(|[_, col]| [0, col % 4 * 8]), 1);
        let byte = |(own, [_, col]): (Field, &Coord)| Field {
            word: self.b.integer(Binary::ShrUnsigned, own.word, shift),
            slot: col % 4,
        };
        Ok(words.into_iter().zip(&layout.registers).map(byte).collect())
    }

    fn make(&mut self, value: Value, layout: &Layout) -> Result<Vec<Field>> {
        let (kernel, count) = (self.kernel, layout.registers.len());
        let ty = kernel[value].ty;
        Ok(match kernel[value].op {
            Op::Constant(bits) => {
                let word = self.b.constant(bits * (u32::MAX / (u32::MAX >> (32 - ty.dtype.bits()))));
                Field::all(&vec![word; count], ty.dtype.bits(), count)
            }
            Op::Word(word) => whole([self.parameter(Parameter::Scalar(word))]),
            Op::ClusterId(axis) => whole([self.cluster_id(axis)]),
            Op::BlockInCluster(axis) => whole([self.block_in_cluster(axis)]),
            Op::Iota(axis) => {
                let first = self.thread_offset(layout, axis);
                whole(layout.registers.iter().map(|coord| self.b.with(Binary::Add, first, coord[axis])))
            }
            Op::Reindex(Reindex::Repeat | Reindex::Cycle | Reindex::Unpair, source)
                if kernel.shape(source) != [1, 1] && !layout.shares_no_bits() =>
            {
                return Err(self.error(format!("internal compiler error: the coordinates of {value} carry")));
            }
            // Both halves are asked for, so that loads stay vectors and the other half finds them made.
            Op::Reindex(how @ Reindex::Alternate { parity, .. }, source) => {
                let pairs = self.pull(source, &layout.before(how, ty.shape, kernel.shape(source)))?;
                pairs.into_iter().skip(parity as usize).step_by(2).collect()
            }
            Op::Reindex(how, source) => self.pull(source, &layout.before(how, ty.shape, kernel.shape(source)))?,
            Op::Load(access) => match self.load_from_ring(value, layout)? {
                Some(fields) => fields,
                None => self.load_read_only(&access, ty, layout)?,
            },
            Op::Bytes(words) => self.bytes(words, layout)?,
            Op::Codes(packing, words) => self.codes(&packing, words, layout)?,
            Op::Decode(packing, words, Some(scales)) if packing.folded => {
                self.decode_folded(&packing, words, scales, layout)?
            }
            Op::Decode(packing, words, _) if packing.nibbles => self.convert_nibbles(&packing, words, layout)?,
            Op::Decode(packing, words, zeros) => self.decode(&packing, words, zeros, layout)?,
            ref op if op.is_elementwise() => self.elementwise(op, ty.dtype, layout)?,
            _ => return Err(self.error(format!("internal compiler error: {value} has no value here"))),
        })
    }
}
