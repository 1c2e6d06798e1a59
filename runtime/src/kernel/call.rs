//! Checks the arguments of a launch against what the kernel was specialised on, and reduces them to its words.
//!
//! Compiled code trusts these facts, so a check that is missing here is a silent wrong answer. Nothing here touches
//! the heap, except to word a refusal.

use bittile_compiler::lang::{ActivationsSpec, MatrixSpec, WeightsSpec};
use bittile_formats::ScaleLayout;
use smallvec::SmallVec;

use super::{Argument, Slot, Spec, Value};
use crate::device::Queue;
use crate::{Buffer, DeviceWeights, Error, QuantizedTensor, Result, Stream, Tensor};

pub(super) type Words = SmallVec<[u64; 128]>;

/// What is wrong with an argument, as the rest of a sentence that starts with its name.
type Checked = Result<(), String>;

/// The words of a call, in the order that the parameter types of the language document.
pub(super) fn words(kernel: &str, slots: &[Slot], queue: &Queue, arguments: &[Argument]) -> Result<Words> {
    let refuse = |reason| Error::BadLaunch { kernel: kernel.to_owned(), reason };
    let expected = slots.iter().filter(|slot| slot.takes_argument()).count();
    if arguments.len() != expected {
        return Err(refuse(format!("it takes {expected} arguments, not {}", arguments.len())));
    }
    let mut call = Call { queue, words: Words::new(), regions: SmallVec::new() };
    let mut arguments = arguments.iter();
    for slot in slots {
        if matches!(slot.spec, Spec::Counters(true)) {
            call.words.extend([queue.counters()?.address(), Stream::COUNTERS as u64]);
        } else if slot.takes_argument() {
            let value = arguments.next().map_or(Value::Absent, |argument| argument.0);
            call.bind(slot, value).map_err(|fault| refuse(format!("`{}` {fault}", slot.name)))?;
        }
    }
    call.check_overlaps().map_err(refuse)?;
    Ok(call.words)
}

struct Call<'a> {
    queue: &'a Queue<'a>,
    words: Words,
    regions: SmallVec<[Region<'a>; 64]>,
}

impl<'a> Call<'a> {
    fn bind(&mut self, slot: &'a Slot, value: Value) -> Checked {
        match (&slot.spec, value) {
            (Spec::Absent, Value::Absent) => {}
            (Spec::Integer, Value::Integer(number)) => self.words.push(u64::from(number as u32)),
            (Spec::Float, Value::Float(number)) => self.words.push(number.to_bits().into()),
            (Spec::Matrix(spec), Value::Matrix(tensor)) => self.matrix(slot, spec, tensor)?,
            (Spec::Weights(spec), Value::Weights(weights)) => self.weights(slot, spec, weights)?,
            (Spec::Activations(spec), Value::Activations(input)) => self.activations(slot, spec, input)?,
            (Spec::Absent, _) => return Err("is given, but the kernel was prepared without it".into()),
            (_, Value::Absent) => return Err("is missing, but the kernel was prepared with it".into()),
            _ => return Err("is given the wrong kind of argument".into()),
        }
        Ok(())
    }

    fn matrix(&mut self, slot: &'a Slot, spec: &MatrixSpec, tensor: &Tensor) -> Checked {
        if tensor.dtype() != spec.dtype {
            return Err(format!("holds {}, but the kernel was prepared for {}", tensor.dtype(), spec.dtype));
        }
        if tensor.cols() != spec.cols as usize {
            return Err(format!("has {} columns, but the kernel was prepared for {}", tensor.cols(), spec.cols));
        }
        let stride = self.array(slot, tensor, spec.align)?;
        self.words.extend([tensor.address(), tensor.rows() as u64, stride]);
        Ok(())
    }

    /// Checks a tensor's place in memory, and gives its stride in bytes.
    fn array(&mut self, slot: &'a Slot, tensor: &Tensor, align: u32) -> Result<u64, String> {
        let (address, rows, width) = (tensor.address(), tensor.rows() as u64, tensor.row_bytes() as u64);
        // Without a second row the stride addresses nothing, but the code may still assume that it is aligned.
        let steps = rows > 1 && width > 0;
        let stride = if steps { tensor.row_stride_bytes() as u64 } else { width.max(1).next_multiple_of(16) };
        let limit = u64::from(MatrixSpec::LARGEST_EXTENT);
        if rows > limit || stride > limit {
            return Err(format!("has {rows} rows of {stride} bytes, and the limit of each is {limit}"));
        }
        if !tensor.is_empty() && !(address | stride).is_multiple_of(align.into()) {
            return Err(format!(
                "starts at {address:#x} with a row stride of {stride} bytes, but the kernel was prepared for multiples \
                 of {align}; prepare it with this tensor"
            ));
        }
        self.claim(tensor.buffer(), Region { slot, address, rows, width, stride })?;
        Ok(stride)
    }

    fn claim(&mut self, buffer: &Buffer, region: Region<'a>) -> Checked {
        let device = self.queue.stream.device();
        if buffer.device() != device {
            return Err(format!("is on another device ({}) than the stream ({device})", buffer.device()));
        }
        self.queue.keep_alive(buffer);
        if region.rows > 0 && region.width > 0 {
            self.regions.push(region);
        }
        Ok(())
    }

    fn weights(&mut self, slot: &'a Slot, spec: &WeightsSpec, weights: &DeviceWeights) -> Checked {
        let given = weights.spec();
        if given.layout != spec.layout {
            return Err(format!("is packed as {:?}, but the kernel was prepared for {:?}", given.layout, spec.layout));
        }
        if given != *spec {
            let [given, prepared] = [&given, spec].map(|spec| format!("{} x {} x {}", spec.experts, spec.n, spec.k));
            return Err(format!("has experts x N x K = {given}, but the kernel was prepared for {prepared}"));
        }
        for buffer in weights.arrays().iter().flatten() {
            let (address, width) = (buffer.address(), buffer.len() as u64);
            self.claim(buffer, Region { slot, address, rows: 1, width, stride: width })?;
            self.words.push(address);
        }
        Ok(())
    }

    fn activations(&mut self, slot: &'a Slot, spec: &ActivationsSpec, input: &QuantizedTensor) -> Checked {
        let groups = input.group_scales().map(|(_, groups)| groups);
        if groups != spec.groups {
            return Err(format!("has the group scales {groups:?}, but the kernel was prepared for {:?}", spec.groups));
        }
        let parts = [
            ("row scales", input.row_scales(), spec.row_scales),
            ("zero points", input.zero_points(), spec.zero_points),
        ];
        if let Some((part, _, wanted)) = parts.iter().find(|(_, given, wanted)| given.is_some() != *wanted) {
            let (has, prepared) = if *wanted { ("has no", "with") } else { ("has", "without") };
            return Err(format!("{has} {part}, but the kernel was prepared {prepared} them"));
        }
        self.matrix(slot, &spec.values, input.values())?;
        let align = |layout| if layout == ScaleLayout::RowMajor { 4 } else { 16 };
        let scales = input.group_scales().map(|(scales, groups)| (scales, align(groups.layout)));
        for (tensor, align) in scales.into_iter().chain(parts.iter().filter_map(|(_, given, _)| Some(((*given)?, 4)))) {
            let stride = self.array(slot, tensor, align)?;
            self.words.extend([tensor.address(), stride]);
        }
        Ok(())
    }

    /// The compiler moves and caches loads on the promise that nothing else writes what they read.
    fn check_overlaps(&self) -> Checked {
        for (index, written) in self.regions.iter().enumerate().filter(|(_, region)| region.slot.writable) {
            let mut others = self.regions.iter().enumerate().filter(|(other, _)| *other != index);
            if let Some((_, other)) = others.find(|(_, other)| written.overlaps(other)) {
                return Err(format!("`{}`, which it writes, overlaps `{}`", written.slot.name, other.slot.name));
            }
        }
        Ok(())
    }
}

impl Tensor {
    /// Whether a launch would refuse to write one of the two while it takes the other.
    #[doc(hidden)]
    pub fn overlaps(&self, other: &Self) -> bool {
        let slot = &Slot::integer("");
        let [own, others] = [self, other].map(|tensor| {
            let [rows, width, stride] =
                [tensor.rows(), tensor.row_bytes(), tensor.row_stride_bytes()].map(|n| n as u64);
            Region { slot, address: tensor.address(), rows, width, stride }
        });
        !self.is_empty() && !other.is_empty() && own.overlaps(&others)
    }
}

/// `rows` runs of `width` bytes, neither of them zero.
struct Region<'a> {
    slot: &'a Slot,
    address: u64,
    rows: u64,
    width: u64,
    stride: u64,
}

impl Region<'_> {
    /// Exact for views of one tensor. With unequal strides, the gaps between rows count as taken.
    fn overlaps(&self, other: &Self) -> bool {
        let (first, second) = if self.address <= other.address { (self, other) } else { (other, self) };
        let distance = second.address - first.address;
        if distance >= (first.rows - 1) * first.stride + first.width {
            return false;
        }
        if first.rows == 1 || second.rows > 1 && second.stride != first.stride {
            return true;
        }
        let column = distance % first.stride;
        column < first.width || column + second.width > first.stride
    }
}
