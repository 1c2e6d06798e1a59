//! Quantized weights in device memory: one packed copy, whose addresses never change.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bittile_compiler::lang::{MatrixSpec, WeightsSpec};
use bittile_formats::{DType, GlobalScale, PackedLayout, QuantizedMatrix};

use crate::{Buffer, Device, Error, Result, Stream, Tensor};

/// The smallest group that a kernel reads: one step of a 16-bit MMA.
const SMALLEST_GROUP: u32 = 16;

/// The bytes of a line of L2.
const LINE: usize = 128;

/// What a kernel takes as `Weights`: one N x K matrix or a stack of experts, packed. Clones share the memory.
#[derive(Clone, Debug)]
pub struct DeviceWeights {
    device: Device,
    spec: WeightsSpec,
    buffers: [Option<Buffer>; 4],
    writers: Arc<Writers>,
}

/// Who can write the buffers from the device.
#[derive(Debug, Default)]
struct Writers {
    /// Whether they were handed out for good. Any kernel, even another library's, may then write them.
    unseen: AtomicBool,
    /// The calls of [`DeviceWeights::write_with`] whose work may not have ended.
    lent: AtomicUsize,
}

impl DeviceWeights {
    /// Packs `matrix` for products in `operand`, the type of the activations that it will meet.
    ///
    /// Refuses a matrix whose columns would have to be reordered, as with act-order.
    pub fn new(device: &Device, matrix: &QuantizedMatrix, operand: DType) -> Result<Self> {
        Self::stack(device, std::slice::from_ref(matrix), operand)
    }

    /// As [`new`](Self::new), for experts of one shape and scheme.
    pub fn stack(device: &Device, experts: &[QuantizedMatrix], operand: DType) -> Result<Self> {
        Self::stack_in(&Stream::new(device)?, experts, Self::spec_of(experts, operand)?, |_, bytes| {
            Buffer::new(device, bytes)
        })
    }

    /// As [`stack`](Self::stack), in what `buffer` gives for each array's name and size. Where anyone else can reach
    /// that memory, launches give up their early start, as after [`buffers`](Self::buffers).
    #[doc(hidden)]
    pub fn stack_in(
        stream: &Stream,
        experts: &[QuantizedMatrix],
        spec: WeightsSpec,
        buffer: impl FnMut(&'static str, usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let experts = regularize(experts)?;
        expect_shape(&experts, [spec.n as usize, spec.k as usize])?;
        let weights = Self::in_buffers(stream.device(), spec, buffer)?;
        weights.write(stream, 0, &experts)?;
        Ok(weights)
    }

    /// Room for weights, with undefined contents until each expert has been [reloaded](Self::reload_expert).
    pub fn allocate(device: &Device, spec: WeightsSpec) -> Result<Self> {
        Self::in_buffers(device, spec, |_, bytes| Buffer::new(device, bytes))
    }

    /// As [`allocate`](Self::allocate), in what `buffer` gives, as for [`stack_in`](Self::stack_in).
    #[doc(hidden)]
    pub fn in_buffers(
        device: &Device,
        spec: WeightsSpec,
        mut buffer: impl FnMut(&'static str, usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let mut buffers = [const { None }; 4];
        for ((own, name), bytes) in buffers.iter_mut().zip(spec.layout.array_names()).zip(bytes_per_expert(&spec)) {
            let Some(bytes) = bytes.map(|bytes| bytes.saturating_mul(spec.experts as usize)) else { continue };
            own.insert(buffer(name, bytes)?).expect_inside(0, bytes)?;
        }
        let unseen = AtomicBool::new(buffers.iter().flatten().any(Buffer::is_reachable_elsewhere));
        Ok(Self { device: device.clone(), spec, buffers, writers: Arc::new(Writers { unseen, ..Writers::default() }) })
    }

    /// Weights of this spec in what `buffer` gives for each array's name and present memory. Nothing is copied.
    /// Launches start early only if the weights are `settled`: no work that is queued ahead of one may write them.
    #[doc(hidden)]
    pub fn moved(
        &self,
        settled: bool,
        mut buffer: impl FnMut(&'static str, &Buffer) -> Result<Buffer>,
    ) -> Result<Self> {
        let mut present = self.buffers.iter().flatten();
        let next = |name, _| buffer(name, present.next().expect("one spec has the same arrays"));
        let moved = Self::in_buffers(&self.device, self.spec, next)?;
        moved.writers.unseen.store(!settled, Ordering::Relaxed);
        Ok(moved)
    }

    /// The spec that [`stack`](Self::stack) would give, without a device and without reading the weights.
    pub fn spec_of(experts: &[QuantizedMatrix], operand: DType) -> Result<WeightsSpec> {
        spec_of_regular(&regularize(experts)?, operand)
    }

    /// What a kernel that takes these weights is specialised on.
    pub fn spec(&self) -> WeightsSpec {
        self.spec
    }

    /// The device that holds them.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The arrays of [`PackedLayout::arrays`], each with one expert after the other.
    ///
    /// From sm_90 on, a kernel starts to load `Weights` while the one before it is still running. Whoever has the
    /// buffers may write them, so after this call the launches that read these weights give up that early start.
    pub fn buffers(&self) -> &[Option<Buffer>; 4] {
        self.writers.unseen.store(true, Ordering::Relaxed);
        &self.buffers
    }

    /// Lends the [buffers](Self::buffers) to `write`, which queues work on `stream` and keeps none of them, and waits
    /// for that work. Launches start early again afterwards.
    #[doc(hidden)]
    pub fn write_with(&self, stream: &Stream, write: impl FnOnce(&[Option<Buffer>; 4]) -> Result<()>) -> Result<()> {
        self.writers.lent.fetch_add(1, Ordering::Relaxed);
        let written = write(&self.buffers);
        stream.synchronize()?;
        self.writers.lent.fetch_sub(1, Ordering::Relaxed);
        written
    }

    /// The packed codes as rows of 128 bytes, in the order of K, for a kernel to `prefetch`. It must not write them.
    pub fn lines(&self) -> Result<Tensor> {
        let codes = self.buffers[0].clone().expect("weights have codes");
        let lines = (codes.len() / LINE).min(MatrixSpec::LARGEST_EXTENT as usize);
        Tensor::from_buffer(codes, 0, DType::U8, [lines, LINE], LINE)
    }

    /// The buffers, for reading.
    pub(crate) fn arrays(&self) -> &[Option<Buffer>; 4] {
        &self.buffers
    }

    /// Whether work that is still queued may write them. A reload from the host waits for its own writes.
    pub(crate) fn may_be_written(&self) -> bool {
        self.writers.unseen.load(Ordering::Relaxed) || self.writers.lent.load(Ordering::Relaxed) > 0
    }

    /// The device memory that they take.
    pub fn bytes(&self) -> usize {
        self.buffers.iter().flatten().map(Buffer::len).sum()
    }

    /// Replaces every expert in place, after the stream's earlier work, so that captured graphs stay valid.
    /// Weights that are refused leave the old ones as they were.
    pub fn reload(&self, stream: &Stream, experts: &[QuantizedMatrix]) -> Result<()> {
        if experts.len() != self.spec.experts as usize {
            return Err(Error::invalid(format!(
                "these weights hold {} matrices, not {}",
                self.spec.experts,
                experts.len()
            )));
        }
        self.replace(stream, 0, experts)
    }

    /// As [`reload`](Self::reload), for one expert.
    pub fn reload_expert(&self, stream: &Stream, expert: usize, matrix: &QuantizedMatrix) -> Result<()> {
        self.expect_expert(expert)?;
        self.replace(stream, expert, std::slice::from_ref(matrix))
    }

    /// The packed arrays of one expert, as the device holds them. Those that the layout lacks are empty.
    #[doc(hidden)]
    pub fn read_arrays(&self, stream: &Stream, expert: usize) -> Result<[Vec<u8>; 4]> {
        self.expect_expert(expert)?;
        let mut arrays = bytes_per_expert(&self.spec).map(|bytes| vec![0; bytes.unwrap_or(0)]);
        for (bytes, buffer) in arrays.iter_mut().zip(&self.buffers) {
            buffer.iter().try_for_each(|buffer| buffer.download(stream, expert * bytes.len(), bytes))?;
        }
        Ok(arrays)
    }

    /// One expert, unpacked from what the device holds. `globals` are as for [`PackedLayout::unpack`], and may be empty.
    pub fn read_back(&self, stream: &Stream, expert: usize, globals: &[GlobalScale]) -> Result<QuantizedMatrix> {
        let (arrays, WeightsSpec { layout, n, k, .. }) = (self.read_arrays(stream, expert)?, self.spec);
        Ok(layout.unpack(n as usize, k as usize, arrays.each_ref().map(Vec::as_slice), globals)?)
    }

    fn replace(&self, stream: &Stream, first: usize, matrices: &[QuantizedMatrix]) -> Result<()> {
        let matrices = regularize(matrices)?;
        expect_shape(&matrices, [self.spec.n as usize, self.spec.k as usize])?;
        // Packing twice costs time, where staging the whole result would cost a second copy of the weights.
        matrices.iter().try_for_each(|matrix| self.spec.layout.check_values(matrix))?;
        self.write(stream, first, &matrices)
    }

    fn write(&self, stream: &Stream, first: usize, matrices: &[QuantizedMatrix]) -> Result<()> {
        let sizes = bytes_per_expert(&self.spec);
        (first..).zip(matrices).try_for_each(|(expert, matrix)| {
            self.spec.layout.pack(matrix, |chunk| {
                let array = self.buffers[chunk.array].as_ref().zip(sizes[chunk.array]);
                let (buffer, bytes) = array.expect("a layout packs only the arrays that it lists");
                buffer.upload(stream, expert * bytes + chunk.offset, chunk.bytes)
            })
        })
    }

    fn expect_expert(&self, expert: usize) -> Result<()> {
        match self.spec.experts {
            experts if expert < experts as usize => Ok(()),
            experts => Err(Error::invalid(format!("there is no expert {expert} in a stack of {experts}"))),
        }
    }
}

fn bytes_per_expert(spec: &WeightsSpec) -> [Option<usize>; 4] {
    spec.layout.arrays(spec.n as usize, spec.k as usize).map(|array| Some(array?.bytes()))
}

fn regularize(matrices: &[QuantizedMatrix]) -> Result<Vec<QuantizedMatrix>> {
    let regular = QuantizedMatrix::regularize_alike(matrices, SMALLEST_GROUP)?;
    if regular.iter().any(|matrix| matrix.columns.is_some()) {
        return Err(Error::invalid(
            "these weights need a column map, because of act-order or uneven groups: use `Linear`, or pack the result \
             of `QuantizedMatrix::regularize` and gather the input through its `columns`",
        ));
    }
    Ok(regular.into_iter().map(|regular| regular.matrix).collect())
}

fn spec_of_regular(experts: &[QuantizedMatrix], operand: DType) -> Result<WeightsSpec> {
    let first = experts.first().ok_or_else(|| Error::invalid("a stack of weights needs at least one matrix"))?;
    expect_shape(experts, [first.rows(), first.cols()])?;
    let mut layout = PackedLayout::for_matrix(first, operand)?;
    for expert in &experts[1..] {
        // Packing refuses an expert of another layout.
        layout = layout.shared_with(PackedLayout::for_matrix(expert, operand)?).unwrap_or(layout);
    }
    Ok(WeightsSpec::new(layout, first.rows() as u32, first.cols() as u32, experts.len() as u32))
}

fn expect_shape(matrices: &[QuantizedMatrix], [n, k]: [usize; 2]) -> Result<()> {
    match matrices.iter().find(|matrix| [matrix.rows(), matrix.cols()] != [n, k]) {
        Some(other) => Err(Error::invalid(format!(
            "a {} x {} matrix does not fit weights of {n} x {k}",
            other.rows(),
            other.cols()
        ))),
        None => Ok(()),
    }
}
