//! Ranks the tilings of any `#[quant_kernel]`, knowing only its attribute and one call's arguments.

use bittile_compiler::Tiling;
use bittile_compiler::lang::ActivationsSpec;

use super::{Problem, RowRange, Search};
use crate::kernel::{Slot, Spec, Value};
use crate::{Argument, CostModel, DeviceInfo, Family, Result, Tensor, Workload};

/// The attribute's space, ranked for one call.
#[derive(Clone, Debug)]
pub(crate) struct KernelSearch {
    pub family: Family,
    model: CostModel,
    pub work: Workload,
    /// Whether the call looks like a matrix product. If not, the model sees only its output tiles.
    pub multiplies: bool,
    pub rows: usize,
}

fn tensor_of<'a>(value: &Value<'a>) -> Option<&'a Tensor> {
    match value {
        Value::Matrix(tensor) => Some(tensor),
        Value::Activations(input) => Some(input.values()),
        _ => None,
    }
}

impl KernelSearch {
    /// M and K are those of the first matrix that the kernel reads, and N that of its weights or its first output.
    pub fn new(gpu: &DeviceInfo, family: &Family, arguments: &[Argument]) -> Result<Self> {
        let target = gpu.target()?;
        let call: Vec<(&Slot, Value)> =
            family.argument_slots().zip(arguments.iter().map(|argument| argument.0)).collect();
        let tensors = |writable| {
            call.iter().filter(move |(slot, _)| slot.writable == writable).filter_map(|(_, value)| tensor_of(value))
        };
        let [rows, k] = tensors(false).chain(tensors(true)).next().map_or([1, 1], Tensor::shape);
        let n = tensors(true).next().map_or(k, Tensor::cols);
        let [m, n32, k32] = [rows, n, k].map(|side| side.clamp(1, 1 << 30) as u32);

        let input = call.iter().filter(|(slot, _)| !slot.writable).find_map(|(slot, _)| match slot.spec {
            Spec::Matrix(values) => Some(ActivationsSpec::new(values, None, false, false)),
            Spec::Activations(spec) => Some(spec),
            _ => None,
        });
        let weights: Vec<_> = call
            .iter()
            .filter_map(|(slot, _)| if let Spec::Weights(spec) = slot.spec { Some(spec) } else { None })
            .collect();
        let plain_weights = tensors(false).skip(1).find(|other| n > 1 && [[n, k], [k, n]].contains(&other.shape()));
        let product = match (input.zip(weights.first()), plain_weights) {
            (Some((x, &w)), _) => Some(Workload { matrices: weights.len() as u32, ..Workload::of(target, m, x, w) }),
            (None, Some(w)) => {
                let bits = w.dtype().bits();
                Some(Workload { decodes: false, ..Workload::new([m, n32, k32], bits.into(), bits) })
            }
            (None, None) => None,
        };
        let work = product.unwrap_or(Workload::new([m, n32, 1], 0.0, 16));
        Ok(Self {
            family: family.clone(),
            model: CostModel::new(gpu, target),
            work,
            multiplies: product.is_some(),
            rows,
        })
    }

    pub fn cycles(&self, mut tiling: Tiling) -> Option<f64> {
        if !self.multiplies {
            tiling.k = 1;
        }
        // The compiler words the refusal of a tiling that makes no sense; the model must only not divide by it.
        let Tiling { m, n, k, warps, stages, blocks, split, .. } = tiling;
        let sane = [m, n, k, warps, stages - 1, blocks, split].iter().all(|side| (1..=16384).contains(side));
        sane.then(|| self.model.cycles(&self.work, tiling))?
    }
}

impl Search for KernelSearch {
    fn problem(&self) -> Result<Problem> {
        let Workload { n, k, .. } = self.work;
        let shape = if self.multiplies { format!("{n}x{k}") } else { n.to_string() };
        Problem::new(&self.family, "", RowRange::of(self.rows).coarse(), format!("{} {shape}", self.family.name()))
    }

    fn candidates(&self) -> Vec<Tiling> {
        let mut rated: Vec<_> =
            self.family.space().into_iter().map(|t| (self.cycles(t).unwrap_or(f64::INFINITY), t)).collect();
        rated.sort_by(|a, b| a.0.total_cmp(&b.0));
        rated.into_iter().map(|(_, tiling)| tiling).collect()
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        vec![(self.family.clone(), tiling)]
    }

    /// A kernel has to be right only for the tilings in its attribute.
    fn admits(&self, tiling: Tiling) -> bool {
        self.family.space().contains(&tiling)
    }
}
