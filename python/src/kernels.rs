//! The kernels of one packing on one device. They hold no weights: each call brings its own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bittile_formats::{DType, InputGranularity, ScaleLayout};
use bittile_kernels::detached::{Matrix, Module, Packing};
use bittile_kernels::{DeviceRouting, Grouping};
use bittile_runtime::lang::InputGroups;
use bittile_runtime::{QuantizedTensor, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::{Device, Queue};
use crate::packing::parse;
use crate::tensors::{TorchType, address_of, new_empty};
use crate::view::View;
use crate::{Result, refusal};

/// The most sets of addresses that are remembered. Weights that are offloaded get new ones all the time.
const MOST_KNOWN: usize = 4096;
/// The bytes of a line of L2.
const LINE: usize = 128;

type Any<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "bittile._native")]
pub struct Kernels {
    absent: Module,
    packing: Packing,
    /// Whether this device's kernels take the packing. If not, the weights can only be read back.
    #[pyo3(get)]
    runs: bool,
    /// The name, the experts and the bytes of each array.
    #[pyo3(get)]
    arrays: Vec<(String, usize, usize)>,
    /// What `Tensor.get_device` must say.
    ordinal: i64,
    known: Mutex<HashMap<Vec<u64>, Known>>,
}

/// A view of the arrays at some addresses, and the sum of torch's counts of writes to them when they were last used.
struct Known(Arc<Module>, Option<u64>);

#[pymethods]
impl Kernels {
    #[new]
    fn new(py: Python<'_>, device: &Device, ordinal: i64, packing: &str, batch_invariant: bool) -> Result<Self> {
        let packing = parse(packing)?;
        let (absent, runs) = py.detach(|| Module::absent(&device.inner, &packing, batch_invariant))?;
        let arrays = absent.arrays(|array| (array.name.to_owned(), array.experts, array.memory.len()))?;
        Ok(Self { absent, packing, runs, arrays, ordinal, known: Mutex::default() })
    }

    fn prepare(&self, py: Python<'_>, first: usize, last: usize) -> Result<()> {
        Ok(py.detach(|| match &self.absent {
            Module::Linear(linear) => linear.prepare(first..=last),
            Module::Fused(fused) => fused.prepare(first..=last),
            Module::Moe(moe) => moe.prepare(first..=last),
            Module::Grouped(_) => Ok(()),
        })?)
    }

    /// Outside a capture, counts as a use of the weights, so that one which follows finds them settled.
    fn notice(&self, queue: &Queue, weights: Vec<Any<'_>>) -> Result<()> {
        if queue.stream.device().is_simulated() || queue.capturing {
            Ok(())
        } else {
            self.bind(queue, &weights).map(drop)
        }
    }

    fn workspace_bytes(&self, rows: usize) -> usize {
        match &self.absent {
            Module::Linear(linear) => linear.workspace_bytes(rows),
            Module::Fused(fused) => fused.workspace_bytes(rows),
            Module::Moe(moe) => moe.workspace_bytes(rows),
            Module::Grouped(grouped) => grouped.workspace_bytes(rows),
        }
    }

    fn view(&self, queue: &Queue, weights: Vec<Any<'_>>, names: Vec<String>) -> Result<View> {
        let mut module = self.moved(queue, &weights, &self.addresses(&weights)?, false)?;
        module.names_mut().into_iter().zip(names).for_each(|(own, name)| *own = name);
        module.read_map(&queue.stream)?;
        let tensors = weights.into_iter().map(Bound::unbind).collect();
        Ok(View { module, packing: self.packing.clone(), stream: queue.stream.clone(), tensors })
    }

    fn linear(&self, queue: &Queue, weights: Vec<Any<'_>>, x: &Any<'_>, out: &Any<'_>) -> Result<()> {
        self.multiply(queue, &weights, &queue.input(x)?, queue.output(out)?, out)
    }

    /// All of a usual call, with no view made: checks `x`, allocates the output and launches. It gives `None` unless
    /// `x` is contiguous, has elements, and is on this device.
    fn linear_of<'py>(
        &self,
        queue: &Queue,
        weights: Vec<Any<'py>>,
        x: &Any<'py>,
        n: usize,
        out_dtype: TorchType,
    ) -> Result<Option<Any<'py>>> {
        let py = x.py();
        if !self.holds(x)? {
            return Ok(None);
        }
        let shape = x.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>().map_err(PyErr::from)?;
        let mut shape = shape.iter().map(|extent| extent.extract()).collect::<PyResult<Vec<usize>>>()?;
        let address = address_of(x)?;
        let Some(k) = shape.pop().filter(|_| address != 0) else { return Ok(None) };
        let (rows, TorchType(dtype)) = (shape.iter().product(), x.getattr(intern!(py, "dtype"))?.extract()?);
        shape.push(n);
        let out = new_empty(x, PyTuple::new(py, shape)?, Some(out_dtype.0).filter(|&own| own != dtype))?;
        let output = queue.dense(&out, address_of(&out)?, out_dtype.0, [rows, n])?;
        self.multiply(queue, &weights, &queue.dense(x, address, dtype, [rows, k])?, output, &out)?;
        Ok(Some(out))
    }

    fn linear_backward(&self, queue: &Queue, weights: Vec<Any<'_>>, dy: &Any<'_>, dx: &Any<'_>) -> Result<()> {
        let module = self.bind(queue, &weights)?;
        let Module::Linear(linear) = &*module else { return Err(other_kind()) };
        let (input, mut output) = (queue.input(dy)?, queue.output(dx)?);
        if !queue.capturing {
            dy.py().detach(|| linear.prepare_backward(&input, &output))?;
        }
        queue.with_workspace(dy, None, linear.backward_workspace_bytes(input.rows()), |workspace| {
            linear.backward(&queue.stream, &input, &mut output, workspace)
        })?;
        queue.deliver(&output, dx)
    }

    /// After its own arrays, `weights` may have the codes of the layer that runs next.
    fn fused(
        &self,
        queue: &Queue,
        weights: Vec<Any<'_>>,
        x: &Any<'_>,
        residual: Option<&Any<'_>>,
        changes_residual: bool,
        out: &Any<'_>,
    ) -> Result<()> {
        let module = self.bind(queue, &weights)?;
        let Module::Fused(fused) = &*module else { return Err(other_kind()) };
        let (input, mut output) = (queue.input(x)?, queue.output(out)?);
        let mut sums = residual.map(|residual| queue.input(residual)).transpose()?;
        if !queue.capturing {
            x.py().detach(|| fused.prepare_for(&input, sums.as_ref(), &output))?;
        }
        queue.with_workspace(x, None, fused.workspace_bytes(input.rows()), |workspace| {
            fused.forward(&queue.stream, &input, sums.as_mut(), &mut output, workspace)
        })?;
        if let Some((sums, residual)) = sums.zip(residual).filter(|_| changes_residual) {
            queue.deliver(&sums, residual)?;
        }
        queue.deliver(&output, out)
    }

    fn moe(
        &self,
        queue: &Queue,
        weights: Vec<Any<'_>>,
        x: &Any<'_>,
        routing: Option<[Any<'_>; 2]>,
        out: &Any<'_>,
        workspace: Option<&Any<'_>>,
    ) -> Result<()> {
        let module = self.bind(queue, &weights)?;
        let Module::Moe(moe) = &*module else { return Err(other_kind()) };
        let (input, mut output, stream) = (queue.input(x)?, queue.output(out)?, &queue.stream);
        let routing = match routing {
            Some([ids, weights]) => Some(DeviceRouting { ids: queue.input(&ids)?, weights: queue.input(&weights)? }),
            None => None,
        };
        if !queue.capturing {
            x.py().detach(|| moe.prepare_for(&input, routing.as_ref(), &output))?;
        }
        queue.with_workspace(x, workspace, moe.workspace_bytes(input.rows()), |workspace| match &routing {
            Some(routing) => moe.forward_routed(stream, &input, routing, &mut output, workspace),
            None => moe.forward(stream, &input, &mut output, workspace),
        })?;
        queue.deliver(&output, out)
    }

    fn route(&self, queue: &Queue, weights: Vec<Any<'_>>, x: &Any<'_>, ids: &Any<'_>, factors: &Any<'_>) -> Result<()> {
        let module = self.bind(queue, &weights)?;
        let Module::Moe(moe) = &*module else { return Err(other_kind()) };
        let (input, mut routing) =
            (queue.input(x)?, DeviceRouting { ids: queue.output(ids)?, weights: queue.output(factors)? });
        if !queue.capturing {
            x.py().detach(|| moe.prepare_for(&input, Some(&routing), &input))?;
        }
        let len = moe.workspace_bytes(input.rows());
        queue.with_workspace(x, None, len, |workspace| moe.route(&queue.stream, &input, &mut routing, workspace))?;
        queue.deliver(&routing.ids, ids)?;
        queue.deliver(&routing.weights, factors)
    }

    /// `groups` is the kind of grouping, its tensor, any factors, and the rows that are expected.
    fn grouped(
        &self,
        queue: &Queue,
        weights: Vec<Any<'_>>,
        x: (Any<'_>, Option<Any<'_>>),
        groups: (String, Any<'_>, Option<Any<'_>>, usize),
        out: &Any<'_>,
        workspace: Option<&Any<'_>>,
    ) -> Result<()> {
        let module = self.bind(queue, &weights)?;
        let Module::Grouped(grouped) = &*module else { return Err(other_kind()) };
        let (kind, bounds, factors, expected_rows) = groups;
        let (bounds, factors) = (queue.input(&bounds)?, factors.map(|own| queue.input(&own)).transpose()?);
        let grouping = match kind.as_str() {
            "ids" => Grouping::Indexed { ids: &bounds, weights: factors.as_ref() },
            "offsets" => Grouping::Contiguous { offsets: &bounds },
            _ => Grouping::Masked { counts: &bounds, expected_rows },
        };
        // Rows of no expert keep their values, so the simulator needs those too.
        let (input, mut output, stream) = (queue.input(&x.0)?, queue.input(out)?, &queue.stream);
        let quantized = x.1.map(|scales| with_scales(&module, &input, queue.input(&scales)?)).transpose()?;
        if !queue.capturing {
            out.py().detach(|| match &quantized {
                Some(input) => grouped.prepare_quantized(input, grouping, &output),
                None => grouped.prepare_for(&input, grouping, &output),
            })?;
        }
        queue.with_workspace(out, workspace, grouped.workspace_bytes(output.rows()), |workspace| match &quantized {
            Some(input) => grouped.forward_quantized(stream, input, grouping, &mut output, workspace),
            None => grouped.forward(stream, &input, grouping, &mut output, workspace),
        })?;
        queue.deliver(&output, out)
    }
}

impl Kernels {
    fn multiply(&self, queue: &Queue, weights: &[Any<'_>], x: &Tensor, mut y: Tensor, out: &Any<'_>) -> Result<()> {
        let module = self.bind(queue, weights)?;
        let Module::Linear(linear) = &*module else { return Err(other_kind()) };
        if !queue.capturing {
            out.py().detach(|| linear.prepare_for(x, &y))?;
        }
        let len = linear.workspace_bytes(x.rows());
        queue.with_workspace(out, None, len, |workspace| linear.forward(&queue.stream, x, &mut y, workspace))?;
        queue.deliver(&y, out)
    }

    /// Whether the tensor is contiguous, and on this device.
    fn holds(&self, tensor: &Any<'_>) -> PyResult<bool> {
        let py = tensor.py();
        Ok(tensor.call_method0(intern!(py, "get_device"))?.extract::<i64>()? == self.ordinal
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?)
    }

    /// A view of `weights` for launches.
    ///
    /// A kernel that starts early fetches its weights while the one before it may still run, and torch can write them
    /// at any time. So only a launch into a graph starts early, since a replay follows all earlier work, and only if
    /// torch has counted no write since the last use, which would be one of that graph. Outside graphs the host
    /// bounds short kernels anyway.
    fn bind(&self, queue: &Queue, weights: &[Any<'_>]) -> Result<Arc<Module>> {
        if !self.runs {
            return Err(refusal(
                "the weights are packed for another GPU; move their module with `to`, or load its state",
            ));
        }
        let addresses = self.addresses(weights)?;
        if queue.stream.device().is_simulated() {
            return self.moved(queue, weights, &addresses, false).map(Arc::new);
        }
        let writes = writes_to(&weights[..self.arrays.len()]);
        let found = self.known().get_mut(&addresses).map(|own| (own.0.clone(), std::mem::replace(&mut own.1, writes)));
        if queue.capturing {
            // What a compiler computes inside the graph is no parameter: it is not settled, and not ours to keep.
            let (py, mut kept) = (weights[0].py(), Vec::new());
            let parameter = py.import("torch.nn")?.getattr("Parameter")?;
            for tensor in weights {
                if tensor.is_instance(&parameter)? {
                    kept.push(tensor.call_method0("untyped_storage")?.unbind());
                }
            }
            let is_unwritten = writes.is_some() && found.as_ref().is_some_and(|found| found.1 == writes);
            let is_settled = is_unwritten && kept.len() == weights.len();
            queue.stream.keep_guard(kept)?;
            if is_settled {
                return self.moved(queue, weights, &addresses, true).map(Arc::new);
            }
        }
        if let Some((module, _)) = found {
            return Ok(module);
        }
        let module = Arc::new(self.moved(queue, weights, &addresses, false)?);
        let mut known = self.known();
        if known.len() >= MOST_KNOWN {
            known.clear();
        }
        known.insert(addresses, Known(module.clone(), writes));
        Ok(module)
    }

    /// Where each tensor lies, after checking that it can be its array. One beyond those has its size next.
    fn addresses(&self, weights: &[Any<'_>]) -> Result<Vec<u64>> {
        let (count, extra) = (self.arrays.len(), usize::from(matches!(self.absent, Module::Fused(_))));
        if !(count..=count + extra).contains(&weights.len()) {
            return Err(refusal(format!("the packing has {count} tensors, but {} are given", weights.len())));
        }
        let mut addresses = Vec::with_capacity(weights.len() + 1);
        for (index, tensor) in weights.iter().enumerate() {
            let address = address_of(tensor)?;
            let len: usize = tensor.getattr(intern!(tensor.py(), "nbytes"))?.extract()?;
            let (name, bytes) = self.arrays.get(index).map_or(("codes", len), |own| (own.0.as_str(), own.2));
            if address == 0 || len != bytes || !self.holds(tensor)? {
                let place = if address == 0 { "no memory".into() } else { tensor.getattr("device")?.to_string() };
                return Err(refusal(format!(
                    "`packed_{name}` must be {bytes} contiguous bytes on the device of the call, but has {len} in {place}"
                )));
            }
            addresses.push(address);
            addresses.extend((index == count).then_some(len as u64));
        }
        Ok(addresses)
    }

    fn moved(&self, queue: &Queue, weights: &[Any<'_>], addresses: &[u64], settled: bool) -> Result<Module> {
        let own = weights.iter().zip(addresses).zip(&self.arrays);
        let buffers = own.map(|((tensor, &address), array)| queue.array(tensor, address, array.2));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?.into_iter();
        let mut module =
            self.absent.moved(settled, &mut |_| Ok(buffers.next().expect("there is one for each array")))?;
        if let [address, len] = addresses[self.arrays.len()..] {
            let codes = queue.array(&weights[self.arrays.len()], address, len as usize)?;
            module.prefetch(Tensor::from_buffer(codes, 0, DType::U8, [len as usize / LINE, LINE], LINE)?);
        }
        Ok(module)
    }

    fn known(&self) -> MutexGuard<'_, HashMap<Vec<u64>, Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `None` if torch does not count them, as for a tensor that was made in inference mode.
fn writes_to(weights: &[Any<'_>]) -> Option<u64> {
    weights.iter().map(|tensor| tensor.getattr(intern!(tensor.py(), "_version")).ok()?.extract::<u64>().ok()).sum()
}

/// `scales` has a row for each row of `values`.
fn with_scales(module: &Module, values: &Tensor, scales: Tensor) -> Result<QuantizedTensor> {
    let values = QuantizedTensor::from(values);
    Ok(match module.input_scheme(Matrix::At(0))?.map(|input| input.granularity) {
        Some(InputGranularity::Group(size)) => {
            values.with_group_scales(scales, InputGroups::new(size, ScaleLayout::RowMajor, DType::F32))
        }
        Some(_) => values.with_row_scales(scales),
        None => return Err(refusal("these experts take their input unquantized; leave out `x_scales`")),
    }?)
}

fn other_kind() -> crate::Failure {
    refusal("the packing is that of another kind of layer")
}
