//! An RMSNorm on a device.

use bittile::{Device, Result, Stream, Tensor};
use bittile_formats::check::{Entry, Snapshot};
use bittile_formats::{DType, HostTensor, RmsNorm};

use crate::weights::Mover;
use crate::weights::live::Live;

#[derive(Debug)]
pub(super) struct DeviceNorm {
    pub name: String,
    /// The weight and the epsilon. Both lie on the device so that a reload reaches a captured graph.
    pub tables: [Tensor; 2],
}

impl DeviceNorm {
    pub fn new(device: &Device, name: String, norm: &RmsNorm) -> Result<Self> {
        let row = |values: &[f32]| Tensor::from_f32(device, DType::F32, [1, values.len()], values);
        Ok(Self { name, tables: [row(&norm.weight)?, row(&[norm.epsilon])?] })
    }

    pub fn moved(&self, mover: &mut Mover) -> Result<Self> {
        let [weight, epsilon] = &self.tables;
        let tables = [mover.tensor("norm", 1, weight)?, mover.tensor("norm_epsilon", 1, epsilon)?];
        Ok(Self { name: self.name.clone(), tables })
    }

    pub fn reload(&self, stream: &Stream, norm: &RmsNorm) -> Result<()> {
        norm.validate(self.cols())?;
        upload(stream, &self.tables[0], &norm.weight)?;
        upload(stream, &self.tables[1], &[norm.epsilon])
    }

    pub fn read_back(&self, stream: &Stream) -> Result<RmsNorm> {
        let mut norm = RmsNorm::new(self.tables[0].to_f32(stream)?, self.tables[1].to_f32(stream)?[0]);
        norm.name.clone_from(&self.name);
        Ok(norm)
    }

    fn cols(&self) -> usize {
        self.tables[0].cols()
    }

    fn entries(&self, weight: &[f32]) -> Result<Snapshot> {
        let (mut entries, tensor) = (Snapshot::default(), HostTensor::from_f32(DType::F32, &[weight.len()], weight)?);
        entries.insert(format!("{}.weight", self.name), Entry::Plain(tensor));
        Ok(entries)
    }
}

fn upload(stream: &Stream, table: &Tensor, values: &[f32]) -> Result<()> {
    table.upload(stream, HostTensor::from_f32(DType::F32, &table.shape(), values)?.bytes())
}

impl Live for &DeviceNorm {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn outline(&self) -> Result<Snapshot> {
        self.entries(&vec![0.0; self.cols()])
    }

    fn read(&self, stream: &Stream, _with_weights: bool) -> Result<Snapshot> {
        self.entries(&self.tables[0].to_f32(stream)?)
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        if !chosen("weight") {
            return Ok(());
        }
        let mut rng = fastrand::Rng::with_seed(seed);
        upload(stream, &self.tables[0], &Vec::from_iter((0..self.cols()).map(|_| 0.5 + rng.f32())))
    }
}
