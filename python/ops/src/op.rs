//! Launches a kernel on memory that torch owns. A GPU uses it where it lies; the simulator copies it in and out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{LazyLock, Mutex, PoisonError};

use bittile_formats::DType;
use bittile_runtime::expansion::Role;
use bittile_runtime::tune::RowRange;
use bittile_runtime::{Argument, Buffer, Device, DeviceWeights, Family, Stream, Tensor, Variant};
use pyo3::prelude::*;

use crate::parameters::{Given, Spec};
use crate::{refusal, weights};

/// A device's name, and a stream of torch's on it.
type Place = (String, usize);

/// One kernel, and the variants that calls have needed.
#[pyclass(frozen)]
pub struct Op {
    #[pyo3(get)]
    name: &'static str,
    family: fn(&mut Given) -> Option<Family>,
    asked: Vec<(&'static str, String, Role)>,
    /// They stay loaded, since a graph may use any of them.
    variants: Mutex<HashMap<Key, Variant>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    device: String,
    specs: Vec<Spec>,
    rows: Vec<RowRange>,
}

/// An argument as `register.py` passes it, which holds the tensors and has checked that they are on the device.
#[derive(FromPyObject)]
enum Passed {
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    /// The address, the type, the shape and the row stride. On the CPU, rows have no gaps.
    Matrix(u64, String, [usize; 2], usize),
    /// The address, the bytes and the packing.
    Weights(u64, usize, String),
}

enum Held {
    Matrix(Tensor),
    Weights(DeviceWeights),
    Plain(Spec),
}

impl Op {
    #[doc(hidden)]
    pub fn new(name: &'static str, family: fn(&mut Given) -> Option<Family>) -> Self {
        let mut nothing = Given::default();
        family(&mut nothing);
        Self { name, family, asked: nothing.asked, variants: Mutex::default() }
    }

    fn run(&self, place: Place, capturing: bool, passed: &[Option<Passed>]) -> PyResult<()> {
        let stream = stream_at(&place)?;
        let held = passed.iter().map(|own| hold(stream.device(), own.as_ref())).collect::<PyResult<Vec<_>>>()?;
        let (mut key, mut arguments) = (Key { device: place.0, specs: Vec::new(), rows: Vec::new() }, Vec::new());
        for (own, &(name, _, role)) in held.iter().zip(&self.asked) {
            let (spec, argument) = match (own, role) {
                (Held::Matrix(tensor), _) => {
                    key.rows.push(RowRange::of(tensor.rows()).coarse());
                    (Spec::Matrix(tensor.spec().map_err(refusal)?), Some(tensor.into()))
                }
                (Held::Weights(weights), _) => (Spec::Weights(weights.spec()), Some(weights.into())),
                (&Held::Plain(Spec::Integer(number)), Role::Scalar) => {
                    (Spec::Integer(0), Some(i32::try_from(number).map_err(|_| self.out_of_range(name))?.into()))
                }
                (&Held::Plain(Spec::Float(bits)), Role::Scalar) => {
                    (Spec::Float(0), Some((f64::from_bits(bits) as f32).into()))
                }
                (Held::Plain(spec), _) => {
                    (spec.clone(), (role != Role::Value).then(|| Argument::from(None::<&Tensor>)))
                }
            };
            key.specs.push(spec);
            arguments.extend(argument);
        }
        self.variant(key, stream.device(), capturing, &arguments)?.launch(&stream, &arguments).map_err(refusal)?;
        for ((own, passed), (.., role)) in held.iter().zip(passed).zip(&self.asked) {
            if let (Held::Matrix(tensor), Some(Passed::Matrix(address, ..))) = (own, passed)
                && matches!(role, Role::Memory { writable: true, .. })
                && stream.device().is_simulated()
            {
                let bytes = tensor.to_bytes(&stream).map_err(refusal)?;
                // SAFETY: these bytes were read from there, and the caller still holds the tensor.
                unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), *address as *mut u8, bytes.len()) };
            }
        }
        Ok(())
    }

    fn variant(&self, key: Key, device: &Device, capturing: bool, arguments: &[Argument]) -> PyResult<Variant> {
        match self.variants.lock().unwrap_or_else(PoisonError::into_inner).entry(key) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(_) if capturing => Err(refusal(format!(
                "`{}` is not prepared for these arguments; call it with such tensors once before the capture",
                self.name
            ))),
            Entry::Vacant(new) => {
                let mut given = Given { specs: new.key().specs.clone(), ..Given::default() };
                let family =
                    (self.family)(&mut given).ok_or_else(|| self.out_of_range(given.misfit.unwrap_or_default()))?;
                Ok(new.insert(family.prepare(device, arguments).map_err(refusal)?).clone())
            }
        }
    }

    fn out_of_range(&self, name: &str) -> PyErr {
        refusal(format!("`{name}` of `{}` does not fit its Rust type", self.name))
    }
}

#[pymethods]
impl Op {
    /// The name and the type of each, whether the kernel writes it, and whether it holds i64.
    #[getter]
    fn parameters(&self) -> Vec<(&'static str, String, bool, bool)> {
        let describe = |(name, ty, role): (_, _, Role)| match role {
            Role::Memory { writable, holds_i64 } => (name, ty, writable, holds_i64),
            _ => (name, ty, false, false),
        };
        self.asked.iter().cloned().map(describe).collect()
    }

    fn launch(&self, py: Python<'_>, place: Place, capturing: bool, passed: Vec<Option<Passed>>) -> PyResult<()> {
        py.detach(|| self.run(place, capturing, &passed))
    }
}

/// A stream owns its counters, so each is adopted once.
fn stream_at(place: &Place) -> PyResult<Stream> {
    static STREAMS: LazyLock<Mutex<HashMap<Place, Stream>>> = LazyLock::new(Mutex::default);
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = streams.get(place) {
        return Ok(known.clone());
    }
    let opened = streams.iter().find(|((name, _), _)| *name == place.0).map(|(_, stream)| stream.device().clone());
    let device = opened.map_or_else(|| Device::open(&place.0), Ok).map_err(refusal)?;
    let stream = match device.is_simulated() {
        true => Stream::new(&device),
        // SAFETY: the handle is that of torch's current stream, and the result is only used while it is.
        false => unsafe { Stream::adopt(&device, place.1 as *mut _) },
    };
    Ok(streams.entry(place.clone()).insert_entry(stream.map_err(refusal)?).get().clone())
}

fn hold(device: &Device, passed: Option<&Passed>) -> PyResult<Held> {
    Ok(match passed {
        None => Held::Plain(Spec::Absent),
        Some(&Passed::Bool(truth)) => Held::Plain(Spec::Bool(truth)),
        Some(&Passed::Integer(number)) => Held::Plain(Spec::Integer(number)),
        Some(&Passed::Float(number)) => Held::Plain(Spec::Float(number.to_bits())),
        Some(Passed::Text(text)) => Held::Plain(Spec::Text(text.clone())),
        Some(&Passed::Matrix(address, ref dtype, shape @ [rows, cols], stride)) => {
            let dtype: DType = dtype.parse().map_err(refusal)?;
            let elements = if rows * cols == 0 { 0 } else { (rows - 1) * stride + cols };
            let memory = memory(device, address, elements * dtype.bits() as usize / 8).map_err(refusal)?;
            Held::Matrix(Tensor::from_buffer(memory, 0, dtype, shape, stride).map_err(refusal)?)
        }
        Some(&Passed::Weights(address, len, ref packing)) => {
            Held::Weights(weights::within(device, packing, len, |start, len| {
                memory(device, address + start as u64, len)
            })?)
        }
    })
}

fn memory(device: &Device, address: u64, len: usize) -> bittile_runtime::Result<Buffer> {
    // SAFETY: the range is within a tensor of the device, which the caller holds. On a GPU, torch's allocator then
    // orders its reuse on the stream.
    unsafe {
        match device.is_simulated() {
            true if len == 0 => Buffer::new(device, 0),
            true => Buffer::from_bytes(device, std::slice::from_raw_parts(address as *const u8, len)),
            false => Ok(Buffer::adopt(device, address, len)),
        }
    }
}
