//! Widens e2m1 operands to f16, exactly, where a kernel is pinned to an `mma.sync` that does not take them.

use bittile_formats::DType;

use crate::ir::{Dot, Kernel, Op, Type};
use crate::pins::MmaKind;

pub(super) fn run(kernel: &mut Kernel) {
    if kernel.tiling.pins.mma != Some(MmaKind::Sync) || kernel.target.architecture().block_scales {
        return;
    }
    for value in kernel.pinned(Kernel::ROOT) {
        if let Op::Dot(dot) = kernel[value].op
            && kernel.dtype(dot.b) == DType::E2m1
        {
            let [a, b] = [dot.a, dot.b].map(|operand| {
                let ty = Type { dtype: DType::F16, shape: kernel.shape(operand) };
                kernel.pure(Op::Cast(operand), ty, kernel[value].site)
            });
            kernel[value].op = Op::Dot(Dot { a, b, ..dot });
        }
    }
}
