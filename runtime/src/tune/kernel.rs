//! Tunes any `#[quant_kernel]` on the arguments of one call, without writing to them.

use bittile_compiler::Tiling;

use super::{Bench, Expected, KernelSearch, Problem, Search, Size, Tunable};
use crate::kernel::Value;
use crate::{Argument, Buffer, Device, Error, Family, QuantizedTensor, Result, Stream, Tensor, Variant};

#[derive(Clone, Debug, Default)]
struct Role {
    expected: Option<Expected>,
    updated: bool,
    scratch: bool,
}

/// One call of a kernel, to be tuned. A kernel's `tuning` function makes it, and a [`Tuner`](super::Tuner) takes it.
///
/// Candidates read the call's inputs, and write to poisoned buffers of the tuner's own. An output that has no
/// [`reference`](Self::reference) is compared with that of the best-ranked candidate which writes all of it.
#[derive(Clone, Debug)]
pub struct KernelTuning {
    search: KernelSearch,
    arguments: Vec<(Held, Role)>,
    reduced: Option<Box<KernelTuning>>,
}

impl KernelTuning {
    pub(crate) fn new(search: KernelSearch, arguments: &[Argument]) -> Self {
        let arguments = arguments.iter().map(|argument| (Held::new(argument.0), Role::default())).collect();
        Self { search, arguments, reduced: None }
    }

    /// Gives the right answer for the parameter `output`. For activations, that of their values.
    pub fn reference(self, output: &str, expected: Expected) -> Result<Self> {
        self.with_role(output, |role| role.expected = Some(expected))
    }

    /// Says that the kernel adds to `output` or writes only part of it, so that each run starts from its contents.
    pub fn updates(self, output: &str) -> Result<Self> {
        self.with_role(output, |role| role.updated = true)
    }

    /// Says that `output` is a workspace, whose final contents do not matter.
    pub fn scratch(self, output: &str) -> Result<Self> {
        self.with_role(output, |role| role.scratch = true)
    }

    /// Gives a smaller call on which the simulator checks the candidates, in place of this one.
    #[must_use]
    pub fn reduced(self, smaller: Self) -> Self {
        Self { reduced: Some(Box::new(smaller)), ..self }
    }

    fn with_role(mut self, output: &str, set: impl FnOnce(&mut Role)) -> Result<Self> {
        let family = &self.search.family;
        let place = family.argument_slots().position(|slot| slot.writable && slot.name == output);
        let found = place.and_then(|place| self.arguments.get_mut(place));
        set(&mut found.ok_or_else(|| Error::invalid(format!("`{}` has no output `{output}`", family.name())))?.1);
        Ok(self)
    }
}

impl Search for KernelTuning {
    fn problem(&self) -> Result<Problem> {
        self.search.problem()
    }

    fn candidates(&self) -> Vec<Tiling> {
        self.search.candidates()
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        self.search.variants(tiling)
    }

    fn admits(&self, tiling: Tiling) -> bool {
        self.search.admits(tiling)
    }
}

impl Tunable for KernelTuning {
    fn size(&self) -> Size {
        let KernelSearch { work, multiplies, rows, .. } = self.search;
        let bytes: usize = self.arguments.iter().filter(|(_, role)| !role.scratch).map(|(held, _)| held.bytes()).sum();
        let products = [work.matrices, work.m, work.n, work.k, multiplies.into()].map(f64::from);
        Size::new(rows, bytes as f64, 2.0 * products.iter().product::<f64>())
    }

    fn modelled_cycles(&self, tiling: Tiling) -> Option<f64> {
        self.search.cycles(tiling)
    }

    fn checks(&self) -> String {
        let describe = |Role { expected, updated, scratch }: &Role| match expected {
            _ if *scratch => "scratch".to_owned(),
            Some(expected) => format!("reference {:?} {updated}", expected.tolerance),
            None => format!("baseline {updated}"),
        };
        let roles = self.search.family.argument_slots().zip(&self.arguments).filter(|(slot, _)| slot.writable);
        let own = roles.map(|(_, (_, role))| describe(role));
        own.chain(self.reduced.iter().map(|reduced| reduced.checks())).collect::<Vec<_>>().join(", ")
    }

    fn bench(&self, device: &Device) -> Result<Box<dyn Bench + '_>> {
        let job = self.reduced.as_deref().filter(|_| device.is_simulated()).unwrap_or(self);
        Ok(Box::new(KernelBench::new(job)?))
    }
}

/// One array that the kernel writes.
struct Output {
    name: &'static str,
    own: Tensor,
    /// The caller's, if runs start from its contents.
    initial: Option<Tensor>,
    compared: bool,
    expected: Option<Expected>,
}

struct KernelBench<'a> {
    search: &'a KernelSearch,
    arguments: Vec<Held>,
    outputs: Vec<Output>,
    variant: Option<Variant>,
    looked_for_baseline: bool,
}

impl<'a> KernelBench<'a> {
    fn new(job: &'a KernelTuning) -> Result<Self> {
        let (mut arguments, mut outputs) = (Vec::new(), Vec::new());
        for (slot, (held, role)) in job.search.family.argument_slots().zip(&job.arguments) {
            let own = if slot.writable { held.twin()? } else { held.clone() };
            let mut expected = role.expected.clone();
            for (own, callers) in own.tensors().into_iter().zip(held.tensors()).filter(|_| slot.writable) {
                let initial = role.updated.then_some(callers);
                outputs.push(Output {
                    name: slot.name,
                    own,
                    initial,
                    compared: !role.scratch,
                    expected: expected.take(),
                });
            }
            arguments.push(own);
        }
        Ok(Self { search: &job.search, arguments, outputs, variant: None, looked_for_baseline: false })
    }

    /// Runs `tiling` once, on outputs that hold poison, or else zeros.
    fn run(&mut self, stream: &Stream, tiling: Tiling, poisoned: bool) -> Result<()> {
        self.variant = Some(self.search.family.build(stream.device(), tiling)?);
        for Output { own, initial, .. } in &self.outputs {
            match initial {
                Some(initial) => own.upload(stream, &initial.to_bytes(stream)?)?,
                None if poisoned => own.buffer().poison(stream)?,
                None => own.buffer().fill(stream, 0, own.buffer().len(), 0)?,
            }
        }
        self.launch(stream)?;
        stream.synchronize()
    }

    /// Takes the missing references from `tiling`, and says what is wrong with them. Its answer cannot be checked, but
    /// an element that it leaves unwritten shows, by following what the buffer held.
    fn adopt(&mut self, stream: &Stream, tiling: Tiling) -> Result<Option<String>> {
        self.run(stream, tiling, false)?;
        let mut adopted = Vec::new();
        for Output { own, compared, expected, .. } in &self.outputs {
            let read = || Expected::new(own.to_f32(stream)?, own.cols());
            adopted.push(if *compared && expected.is_none() { Some(read()?) } else { expected.clone() });
        }
        self.run(stream, tiling, true)?;
        let fault = self.mismatch(stream, adopted.iter())?;
        if fault.is_none() {
            self.outputs.iter_mut().zip(adopted).for_each(|(output, expected)| output.expected = expected);
        }
        Ok(fault)
    }

    fn lacks_references(&self) -> bool {
        self.outputs.iter().any(|output| output.compared && output.expected.is_none())
    }

    /// The baseline comes from the ranking, not from the order of trials, so that a resumed run has the same one.
    fn find_baseline(&mut self, stream: &Stream) -> Result<()> {
        for tiling in self.search.candidates() {
            match self.adopt(stream, tiling) {
                Ok(None) => break,
                Ok(Some(_)) | Err(Error::Compile(_) | Error::Hazards { .. } | Error::Fault { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn mismatch<'e>(&self, stream: &Stream, all: impl Iterator<Item = &'e Option<Expected>>) -> Result<Option<String>> {
        for (output, expected) in self.outputs.iter().zip(all) {
            if let Some(fault) =
                expected.as_ref().map(|expected| expected.mismatch(stream, &output.own)).transpose()?.flatten()
            {
                return Ok(Some(format!("in `{}`, {fault}", output.name)));
            }
        }
        Ok(None)
    }
}

impl Bench for KernelBench<'_> {
    fn check(&mut self, stream: &Stream, tiling: Tiling) -> Result<Option<String>> {
        if self.lacks_references() && !std::mem::replace(&mut self.looked_for_baseline, true) {
            self.find_baseline(stream)?;
        }
        if self.lacks_references() {
            return Ok(self.adopt(stream, tiling)?.map(|fault| format!("it leaves output unwritten: {fault}")));
        }
        self.run(stream, tiling, true)?;
        self.mismatch(stream, self.outputs.iter().map(|output| &output.expected))
    }

    fn launch(&mut self, stream: &Stream) -> Result<()> {
        let arguments: smallvec::SmallVec<[Argument; 32]> = self.arguments.iter().map(Held::argument).collect();
        self.variant.as_ref().map_or(Ok(()), |variant| variant.launch(stream, &arguments))
    }
}

/// An argument that a job owns a handle to.
#[derive(Clone, Debug)]
enum Held {
    Tensor(Tensor),
    Activations(QuantizedTensor),
    Weights(crate::DeviceWeights),
    Plain(Value<'static>),
}

impl Held {
    fn new(value: Value) -> Self {
        match value {
            Value::Matrix(tensor) => Self::Tensor(tensor.clone()),
            Value::Activations(input) => Self::Activations(input.clone()),
            Value::Weights(weights) => Self::Weights(weights.clone()),
            Value::Absent => Self::Plain(Value::Absent),
            Value::Integer(number) => Self::Plain(Value::Integer(number)),
            Value::Float(number) => Self::Plain(Value::Float(number)),
        }
    }

    fn argument(&self) -> Argument<'_> {
        match self {
            Self::Tensor(tensor) => tensor.into(),
            Self::Activations(input) => input.into(),
            Self::Weights(weights) => weights.into(),
            Self::Plain(value) => Argument(*value),
        }
    }

    fn tensors(&self) -> Vec<Tensor> {
        match self {
            Self::Tensor(tensor) => vec![tensor.clone()],
            Self::Activations(input) => input.parts(),
            Self::Weights(_) | Self::Plain(_) => Vec::new(),
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Weights(weights) => weights.bytes(),
            _ => self.tensors().iter().map(|tensor| tensor.rows() * tensor.row_bytes()).sum(),
        }
    }

    /// The same shapes, strides and alignment, in new memory.
    fn twin(&self) -> Result<Self> {
        let twin = |tensor: &Tensor| {
            let offset = tensor.address() as usize % 16;
            let bytes = tensor.rows().saturating_sub(1) * tensor.row_stride_bytes() + tensor.row_bytes();
            let buffer = Buffer::new(tensor.device(), offset + bytes)?;
            Tensor::from_buffer(buffer, offset, tensor.dtype(), tensor.shape(), tensor.row_stride())
        };
        Ok(match self {
            Self::Tensor(tensor) => Self::Tensor(twin(tensor)?),
            Self::Activations(input) => Self::Activations(input.map_parts(twin)?),
            other => other.clone(),
        })
    }
}
