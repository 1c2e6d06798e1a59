//! Launches on candle's stream, between candle's buffers. Nothing is copied, and the host never waits.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::thread::{self, ThreadId};

use bittile::{Buffer, DType, Device, Stream};
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::cuda::{CudaDevice, CudaStorage, CudaStorageSlice};
use candle_core::op::BackpropOp;
use candle_core::{Error, Result, Storage, Tensor, bail};
use parking_lot::Mutex;

use crate::backend::{Call, bittile_type};

/// candle's stream, adopted once by each thread. Its default handle means another stream in every thread, and streams
/// that run side by side must not share the counters of split-K.
#[derive(Debug, Default)]
pub(crate) struct Streams(Mutex<HashMap<ThreadId, Stream>>);

impl Streams {
    fn current(&self, device: &Device, stream: &CudaStream) -> bittile::Result<Stream> {
        Ok(match self.0.lock().entry(thread::current().id()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                // SAFETY: the backend that owns `self` holds candle's device, and so its stream.
                new.insert(unsafe { Stream::adopt(device, stream.cu_stream().cast()) }?).clone()
            }
        })
    }

    /// Queues `call` on matrices of `gpu`, into a new one of `dtype` and `shape`.
    pub fn run(
        &self,
        gpu: &CudaDevice,
        device: &Device,
        call: &dyn Call,
        inputs: &[Tensor],
        dtype: DType,
        shape @ [rows, cols]: [usize; 2],
    ) -> Result<Tensor> {
        let inputs = inputs.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        let storages: Vec<_> = inputs.iter().map(Tensor::storage_and_layout).collect();
        let queue = gpu.cuda_stream();
        let view = |address: u64, dtype: DType, shape: [usize; 2]| {
            // SAFETY: each address is of a dense matrix of that shape, which candle frees in its stream's order.
            unsafe { bittile::Tensor::adopt(device, address, dtype, shape, shape[1]) }.map_err(Error::wrap)
        };
        // SAFETY: a layer writes every element of its output.
        let mut slice = unsafe {
            match dtype {
                DType::F16 => CudaStorageSlice::F16(gpu.alloc(rows * cols)?),
                DType::Bf16 => CudaStorageSlice::BF16(gpu.alloc(rows * cols)?),
                DType::F32 => CudaStorageSlice::F32(gpu.alloc(rows * cols)?),
                _ => bail!("a layer gives no {dtype} output"),
            }
        };
        {
            // Each guard records its buffer's use when it is dropped, so all of them outlive the launch.
            let (mut views, mut guards) = (Vec::new(), Vec::new());
            for (input, (storage, layout)) in inputs.iter().zip(&storages) {
                let Storage::Cuda(storage) = &**storage else { bail!("the input is not a CUDA tensor") };
                let (base, guard) = for_reading(&storage.slice, &queue)?;
                let address = base + (layout.start_offset() * input.dtype().size_in_bytes()) as u64;
                views.push(view(address, bittile_type(input.dtype())?, input.dims2()?.into())?);
                guards.push(guard);
            }
            let (address, _written) = for_writing(&mut slice, &queue)?;
            let mut out = view(address, dtype, shape)?;

            let bytes = call.prepare(&views, &out).map_err(Error::wrap)?;
            // SAFETY: what a workspace holds beforehand never matters.
            let mut scratch = (bytes > 0).then(|| unsafe { gpu.alloc::<u8>(bytes) }).transpose()?;
            let used = scratch.as_mut().map(|scratch| scratch.device_ptr_mut(&queue));
            // SAFETY: as for the views.
            let workspace = unsafe { Buffer::adopt(device, used.as_ref().map_or(0, |(address, _)| *address), bytes) };
            let stream = self.current(device, &queue).map_err(Error::wrap)?;
            call.launch(&stream, &views, &mut out, &workspace).map_err(Error::wrap)?;
        }
        let storage = Storage::Cuda(CudaStorage { slice, device: gpu.clone() });
        Ok(Tensor::from_storage(storage, (rows, cols), BackpropOp::none(), false))
    }
}

fn for_reading<'a>(slice: &'a CudaStorageSlice, stream: &'a CudaStream) -> Result<(u64, SyncOnDrop<'a>)> {
    Ok(match slice {
        CudaStorageSlice::F16(slice) => slice.device_ptr(stream),
        CudaStorageSlice::BF16(slice) => slice.device_ptr(stream),
        CudaStorageSlice::F32(slice) => slice.device_ptr(stream),
        CudaStorageSlice::I32(slice) => slice.device_ptr(stream),
        CudaStorageSlice::U32(slice) => slice.device_ptr(stream),
        _ => bail!("a layer reads no tensor of this type"),
    })
}

fn for_writing<'a>(slice: &'a mut CudaStorageSlice, stream: &'a CudaStream) -> Result<(u64, SyncOnDrop<'a>)> {
    Ok(match slice {
        CudaStorageSlice::F16(slice) => slice.device_ptr_mut(stream),
        CudaStorageSlice::BF16(slice) => slice.device_ptr_mut(stream),
        CudaStorageSlice::F32(slice) => slice.device_ptr_mut(stream),
        _ => bail!("a layer writes no tensor of this type"),
    })
}
