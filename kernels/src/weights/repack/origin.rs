//! What a repack and a reading back have to know of the checkpoint's matrix, and the packed arrays do not say.

use bittile_formats::{GlobalScale, QuantizedMatrix, Regularized, WeightScheme};

use crate::weights::StackPlan;

/// How one packed matrix came from a checkpoint's.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(super) scheme: WeightScheme,
    pub(super) shape: [usize; 2],
    pub(super) group_count: usize,
    /// The checkpoint's group behind each packed one.
    pub(super) groups: Vec<i32>,
    /// The device holds only the reciprocal of a global scale that divides.
    pub globals: Vec<GlobalScale>,
}

impl Origin {
    pub fn new(matrix: &QuantizedMatrix, arranged: &Regularized) -> Self {
        let size = arranged.matrix.scheme().granularity.cols().map_or(matrix.cols(), |size| size as usize);
        let original = |col: usize| arranged.columns.as_ref().map_or(col, |map| map[col].max(0) as usize);
        let group = |col| matrix.column_groups().of(original(col)) as i32;
        Self {
            scheme: matrix.scheme(),
            shape: [matrix.rows(), matrix.cols()],
            group_count: matrix.group_count(),
            groups: (0..arranged.matrix.cols()).step_by(size).map(group).collect(),
            globals: matrix.global_scales().unwrap_or_default(),
        }
    }

    /// The length of its stored form: the number of groups, then `groups`, then with global scales each row's divisor,
    /// which is 0 if its scale multiplies.
    pub fn words(plan: &StackPlan) -> usize {
        1 + packed_groups(plan) + if plan.plan.scheme.weights.global_scale { plan.outputs() } else { 0 }
    }

    pub fn to_words(&self, plan: &StackPlan) -> Vec<[u8; 4]> {
        let groups = [self.group_count as i32].into_iter().chain(self.groups.iter().copied());
        let divisor = |global: &GlobalScale| if let GlobalScale::Divide(divisor) = *global { divisor } else { 0.0 };
        let divisors = self.globals.iter().cycle().map(divisor).map(f32::to_le_bytes);
        groups.map(i32::to_le_bytes).chain(divisors).take(Self::words(plan)).collect()
    }

    pub fn from_words(plan: &StackPlan, words: &[i32]) -> Self {
        let (groups, divisors) = words[1..].split_at(packed_groups(plan));
        let global = |&bits: &i32| match bits {
            0 => GlobalScale::Multiply(1.0),
            _ => GlobalScale::Divide(f32::from_bits(bits as u32)),
        };
        Self {
            scheme: plan.plan.scheme.weights,
            shape: plan.shape(),
            group_count: words[0] as u32 as usize,
            groups: groups.to_vec(),
            globals: divisors.iter().map(global).collect(),
        }
    }
}

fn packed_groups(plan: &StackPlan) -> usize {
    plan.weights.layout.groups.map_or(1, |groups| plan.weights.k.div_ceil(groups.size)) as usize
}
