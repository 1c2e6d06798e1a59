//! Shows candle's tensors to a bittile layer: as they lie on a GPU, and as copies on the simulator.

use bittile::formats::HostTensor;
use bittile::{Buffer, Stream};
use candle_core::{DType, Device, DeviceLocation, Error, Result, Tensor, bail};

/// One call of a layer, on bittile's views of its inputs and its output.
pub(crate) trait Call {
    /// Compiles what is missing, and gives the bytes of workspace that the call needs.
    fn prepare(&self, inputs: &[bittile::Tensor], out: &bittile::Tensor) -> bittile::Result<usize>;

    fn launch(
        &self,
        stream: &Stream,
        inputs: &[bittile::Tensor],
        out: &mut bittile::Tensor,
        workspace: &Buffer,
    ) -> bittile::Result<()>;
}

/// A candle device, and the bittile device that runs its tensors. Make one for a model; clones are cheap.
#[derive(Clone, Debug)]
pub struct Backend {
    candle: Device,
    device: bittile::Device,
    #[cfg(feature = "cuda")]
    streams: std::sync::Arc<crate::cuda::Streams>,
}

impl Backend {
    /// For a CUDA device, the same GPU on candle's stream. For the CPU, a simulated A100.
    pub fn new(device: &Device) -> Result<Self> {
        match device.location() {
            DeviceLocation::Cpu => Self::simulated("a100"),
            DeviceLocation::Cuda { gpu_id } if cfg!(feature = "cuda") => Self::open(device, &format!("cuda:{gpu_id}")),
            DeviceLocation::Cuda { .. } => bail!("CUDA tensors need the `cuda` feature of bittile-candle"),
            DeviceLocation::Metal { .. } => bail!("bittile runs CUDA and CPU tensors, not Metal ones"),
        }
    }

    /// Runs CPU tensors on a simulated GPU of this model, such as `h100`.
    pub fn simulated(gpu: &str) -> Result<Self> {
        Self::open(&Device::Cpu, &format!("sim:{gpu}"))
    }

    fn open(candle: &Device, name: &str) -> Result<Self> {
        Ok(Self {
            candle: candle.clone(),
            device: bittile::Device::open(name).map_err(Error::wrap)?,
            #[cfg(feature = "cuda")]
            streams: Default::default(),
        })
    }

    /// Where inputs and outputs lie.
    pub fn candle(&self) -> &Device {
        &self.candle
    }

    /// What holds the weights and runs the kernels. Its cache takes bundles and tuning results.
    pub fn device(&self) -> &bittile::Device {
        &self.device
    }

    /// Refuses a tensor of another candle device. Two of those on one GPU may have different streams.
    pub(crate) fn expect_own(&self, tensor: &Tensor) -> Result<()> {
        if tensor.device().same_device(&self.candle) {
            return Ok(());
        }
        bail!("the layer was loaded for {:?}, but the tensor is on {:?}", self.candle, tensor.device())
    }

    /// Runs `call` on matrices, into a new one of `dtype` and `shape`.
    pub(crate) fn run(
        &self,
        call: &dyn Call,
        inputs: &[Tensor],
        dtype: bittile::DType,
        shape: [usize; 2],
    ) -> Result<Tensor> {
        if shape[0] == 0 {
            return Tensor::zeros(&shape, candle_type(dtype)?, &self.candle);
        }
        #[cfg(feature = "cuda")]
        if let Device::Cuda(gpu) = &self.candle {
            return self.streams.run(gpu, &self.device, call, inputs, dtype, shape);
        }
        let inputs = inputs.iter().map(|input| self.copy_of(input)).collect::<Result<Vec<_>>>()?;
        let simulate = || {
            let (stream, mut out) = (Stream::new(&self.device)?, bittile::Tensor::new(&self.device, dtype, shape)?);
            let workspace = Buffer::new(&self.device, call.prepare(&inputs, &out)?)?;
            call.launch(&stream, &inputs, &mut out, &workspace)?;
            out.to_host(&stream)
        };
        to_candle(&simulate().map_err(Error::wrap)?, &self.candle)
    }

    fn copy_of(&self, matrix: &Tensor) -> Result<bittile::Tensor> {
        let (mut bytes, dtype) = (Vec::new(), bittile_type(matrix.dtype())?);
        matrix.write_bytes(&mut bytes)?;
        bittile::Tensor::from_bytes(&self.device, dtype, matrix.dims2()?.into(), &bytes).map_err(Error::wrap)
    }
}

/// Copies a tensor that is not quantized, such as a checkpoint's embedding, to `device`. It is f32, f16, bf16 or i32.
pub fn to_candle(tensor: &HostTensor, device: &Device) -> Result<Tensor> {
    Tensor::from_raw_buffer(tensor.bytes(), candle_type(tensor.dtype())?, tensor.shape(), device)
}

pub(crate) fn candle_type(dtype: bittile::DType) -> Result<DType> {
    Ok(match dtype {
        bittile::DType::F32 => DType::F32,
        bittile::DType::F16 => DType::F16,
        bittile::DType::Bf16 => DType::BF16,
        bittile::DType::I32 => DType::I32,
        _ => bail!("only f32, f16, bf16 and i32 tensors go to candle, not {dtype}"),
    })
}

pub(crate) fn bittile_type(dtype: DType) -> Result<bittile::DType> {
    Ok(match dtype {
        DType::F32 => bittile::DType::F32,
        DType::F16 => bittile::DType::F16,
        DType::BF16 => bittile::DType::Bf16,
        // Only expert ids are integers. One past 2^31 names no expert either way.
        DType::I32 | DType::U32 => bittile::DType::I32,
        _ => bail!("bittile takes no {} tensors", dtype.as_str()),
    })
}
