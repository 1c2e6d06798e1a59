//! Makes the wider load of each span that the plan finds, and notes where its members lie inside.

use crate::ir::{Access, Binary, Inside, Kernel, Op, Position, Reindex, Type, Value};
use crate::plan::spans::Span;

pub(super) fn run(kernel: &mut Kernel) {
    for span in crate::plan::spans_of(kernel) {
        let Span { access, run, unit, low, .. } = span;
        let (site, Type { dtype, shape }) = (kernel[span.members[0].load].site, kernel[span.members[0].load].ty);
        let ty = Type { dtype, shape: [shape[0], span.width] };
        let [low_value, bits] =
            [low as u32, run.ilog2()].map(|bits| kernel.pure(Op::Constant(bits), Type::INDEX, site));
        let mut binary = |op, a: Value, b: Value| kernel.pure(Op::Binary(op, a, b), Type::INDEX, site);
        let exact = span.scalars.iter().fold(low_value, |sum, &scalar| binary(Binary::Add, sum, scalar));
        let mut start = exact;
        if unit < run {
            let runs = binary(Binary::Shr, exact, bits);
            start = binary(Binary::Shl, runs, bits);
        }
        let shift = if unit < run { binary(Binary::Sub, exact, start) } else { binary(Binary::Sub, bits, bits) };
        let rows = match span.rows {
            Position::Each(column) => {
                let of_all = Type { shape: ty.shape, ..kernel[column].ty };
                Position::Each(kernel.pure(Op::Reindex(Reindex::Repeat, column), of_all, site))
            }
            first => first,
        };
        // A node of its own, since a member may be the same load.
        let op = Op::Load(Access { at: [rows, Position::From(start)], ..access });
        let wider = kernel.node(op, ty, kernel[span.members[0].load].region, site);
        for member in span.members {
            let steps = member.steps().expect("only such loads are members");
            let first = (member.columns[0] - low) as u32;
            kernel.inside.insert(member.load, Inside { wider, shift, unit, first, steps });
        }
    }
}
