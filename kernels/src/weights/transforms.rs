//! The factors and rotations of a layer, on a device.

use bittile::lang::MatrixSpec;
use bittile::{Result, Stream, Target, Tensor};
use bittile_formats::{DType, HostTensor, Layer, Rotation, RotationParts};
use serde::{Deserialize, Serialize};

use super::{Allocator, Mover};
use crate::call::arena::contiguous;
use crate::device::rotate::term_type;

/// What the tables of the two rotations are called in a caller's storage.
const NAMES: [[&str; 6]; 2] = [
    ["input_factor", "input_outer", "input_inner", "input_before", "input_after", "input_places"],
    ["output_factor", "output_outer", "output_inner", "output_before", "output_after", "output_places"],
];

/// What kernels are specialised on, of a rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RotationPlan {
    /// Of the outer and the inner matrix. A side of 1 means that there is no outer one.
    pub sides: [u32; 2],
    /// Their types. A matrix of signs has that of the values which it meets.
    pub types: [DType; 2],
    /// Whether it has signs before and after them.
    pub signs: [bool; 2],
    pub places: bool,
}

impl RotationPlan {
    /// For a matrix of `values`.
    fn new(rotation: &Rotation, values: DType, target: Target) -> Self {
        let RotationParts { sides, inner, before, after, places, .. } = rotation.parts();
        let first = if values == DType::F32 { term_type(target) } else { values };
        let second = match sides[0] {
            1 if inner.iter().all(|value| value.abs() == 1.0) => first,
            1 => DType::F32,
            _ => term_type(target),
        };
        let (sides, signs) = (sides.map(|side| side as u32), [before.is_some(), after.is_some()]);
        Self { sides, types: [first, second], signs, places: places.is_some() }
    }

    /// Whether the inner matrix is small enough for a block to multiply pieces of one row by it.
    pub fn has_segments(&self) -> bool {
        matches!(self.sides[1], 16 | 32 | 64 | 128)
    }

    /// The scale, the outer and the inner matrix, the two rows of signs, and the places.
    pub fn specs(&self) -> [Option<MatrixSpec>; 6] {
        let ([outer, inner], size) = (self.sides, self.sides[0] * self.sides[1]);
        let tables = [
            (true, DType::F32, 1),
            (outer > 1, self.types[0], outer),
            (true, self.types[1], inner),
            (self.signs[0], DType::F16, size),
            (self.signs[1], DType::F16, size),
            (self.places, DType::I32, size),
        ];
        tables.map(|(is_there, dtype, cols)| is_there.then(|| contiguous(dtype, cols as usize)))
    }
}

/// What a layer does to its input and its output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TransformPlan {
    pub factors: bool,
    pub rotations: [Option<RotationPlan>; 2],
}

impl TransformPlan {
    /// For a model of type `dtype`. An output is rotated before it is narrowed.
    pub fn new(layer: &Layer, dtype: DType, target: Target) -> Self {
        let sides = [(&layer.input_rotation, dtype), (&layer.output_rotation, DType::F32)];
        let rotations = sides.map(|(rotation, values)| Some(RotationPlan::new(rotation.as_ref()?, values, target)));
        Self { factors: layer.input_factors.is_some(), rotations }
    }

    pub fn changes_input(&self) -> bool {
        self.factors || self.rotations[0].is_some()
    }
}

/// The tables of a [`TransformPlan`].
#[derive(Debug, Default)]
pub(crate) struct Transforms {
    pub factors: Option<Tensor>,
    /// Of each rotation, as [`RotationPlan::specs`] lists them.
    pub rotations: [[Option<Tensor>; 6]; 2],
}

impl Transforms {
    /// Room for them.
    pub(super) fn new(allocator: &mut Allocator, plan: TransformPlan, layer: &Layer) -> Result<Self> {
        let mut table = |name, rows: usize, MatrixSpec { dtype, cols, .. }| {
            let buffer = allocator.buffer(&layer.name, name, dtype.bytes_for(rows * cols as usize))?;
            Tensor::from_buffer(buffer, 0, dtype, [rows, cols as usize], cols as usize)
        };
        let factors = plan.factors.then(|| table(Layer::FACTORS, 1, contiguous(DType::F32, layer.weights.cols())));
        let mut this = Self { factors: factors.transpose()?, ..Self::default() };
        for ((tables, names), rotation) in this.rotations.iter_mut().zip(NAMES).zip(plan.rotations) {
            let Some(rotation) = rotation else { continue };
            let rows = [1, rotation.sides[0], rotation.sides[1], 1, 1, 1];
            for (index, spec) in rotation.specs().into_iter().enumerate() {
                tables[index] = spec.map(|spec| table(names[index], rows[index] as usize, spec)).transpose()?;
            }
        }
        Ok(this)
    }

    pub(super) fn moved(&self, mover: &mut Mover, prefix: &str) -> Result<Self> {
        let factors = mover.optional(&format!("{prefix}{}", Layer::FACTORS), 1, &self.factors)?;
        let mut moved = Self { factors, ..Self::default() };
        let tables = moved.rotations.as_flattened_mut().iter_mut().zip(self.rotations.as_flattened());
        for ((new, old), name) in tables.zip(NAMES.as_flattened()) {
            *new = mover.optional(&format!("{prefix}{name}"), 1, old)?;
        }
        Ok(moved)
    }

    /// Takes the values of a layer that has the same plan.
    pub(super) fn write(&self, stream: &Stream, layer: &Layer) -> Result<()> {
        upload(stream, &self.factors, layer.input_factors.as_deref())?;
        for (tables, rotation) in self.rotations.iter().zip([&layer.input_rotation, &layer.output_rotation]) {
            let Some(transposed) = rotation.as_ref().map(Rotation::transposed) else { continue };
            let RotationParts { scale, outer, inner, before, after, places, .. } = transposed.parts();
            let floats = [Some(&[*scale][..]), Some(outer), Some(inner), after.as_deref(), before.as_deref()];
            tables.iter().zip(floats).try_for_each(|(table, values)| upload(stream, table, values))?;
            if let Some((table, places)) = tables[5].as_ref().zip(places.as_ref()) {
                table.upload(stream, HostTensor::from_i32(&table.shape(), places)?.bytes())?;
            }
        }
        Ok(())
    }

    /// Gives `layer` the same parts, with no particular values.
    pub(super) fn outline(&self, layer: &mut Layer) -> Result<()> {
        layer.input_factors = self.factors.as_ref().map(|factors| vec![1.0; factors.cols()]);
        let identity = Rotation::hadamard(1)?;
        let rotations = self.rotations.each_ref().map(|[scale, ..]| scale.as_ref().map(|_| identity.clone()));
        [layer.input_rotation, layer.output_rotation] = rotations;
        Ok(())
    }

    /// Gives `layer` the values that the device holds.
    pub(super) fn read(&self, stream: &Stream, layer: &mut Layer) -> Result<()> {
        let floats = |table: &Option<Tensor>| table.as_ref().map(|table| table.to_f32(stream)).transpose();
        layer.input_factors = floats(&self.factors)?;
        for (tables, rotation) in self.rotations.iter().zip([&mut layer.input_rotation, &mut layer.output_rotation]) {
            let [Some(scale), outer, Some(inner), before, after, places] = tables else { continue };
            let transposed = RotationParts {
                sides: [outer.as_ref().map_or(1, Tensor::cols), inner.cols()],
                outer: floats(outer)?.unwrap_or(vec![1.0]),
                inner: inner.to_f32(stream)?,
                scale: scale.to_f32(stream)?[0],
                before: floats(after)?,
                after: floats(before)?,
                places: places.as_ref().map(|places| Result::<_>::Ok(places.to_host(stream)?.to_i32()?)).transpose()?,
            };
            *rotation = Some(Rotation::from_parts(transposed).transposed());
        }
        Ok(())
    }

    /// Overwrites the parts that `chosen` picks by their suffix.
    pub(super) fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        let rotations = self.rotations.iter().zip(Layer::ROTATIONS).filter(|(_, name)| chosen(name));
        let tables =
            rotations.flat_map(|(tables, _)| &tables[..5]).chain(chosen(Layer::FACTORS).then_some(&self.factors));
        let mut rng = fastrand::Rng::with_seed(seed);
        for table in tables {
            let count = table.as_ref().map_or(0, |table| table.rows() * table.cols());
            upload(stream, table, Some(&(0..count).map(|_| rng.f32() - 0.5).collect::<Vec<_>>()))?;
        }
        Ok(())
    }
}

fn upload(stream: &Stream, table: &Option<Tensor>, values: Option<&[f32]>) -> Result<()> {
    let Some((table, values)) = table.as_ref().zip(values) else { return Ok(()) };
    table.upload(stream, HostTensor::from_f32(table.dtype(), &table.shape(), values)?.bytes())
}
