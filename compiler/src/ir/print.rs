//! The tile IR as text. It holds all that decides a kernel's code, so it can key a cache. Its only source locations
//! are those that the kernel prints.

use std::fmt::{self, Display, Formatter};

use bittile_formats::{DType, PackedLayout};

use super::{Access, Kernel, Message, Op, Pipelining, Position, RegionId, Type, Value};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}x{}]", self.dtype, self.shape[0], self.shape[1])
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel {} for {}, {}, {} words", self.name, self.target, self.tiling, self.words)?;
        for (index, view) in self.views.iter().enumerate() {
            let (rows, cols, stride) = (view.rows, view.cols, view.stride_bytes);
            write!(f, "view {index} {:?}: {:?} {}[{rows} x {cols}]", view.name, view.mutability, view.dtype)?;
            writeln!(f, " at word {}, stride {stride}, align {}", view.address, view.align)?;
        }
        writeln!(f, "grid {}", list(&self.grid))?;
        let extents = self.views.iter().flat_map(|view| [view.rows, view.cols, view.stride_bytes]);
        let mut printer = Printer { kernel: self, f, done: vec![false; self.nodes.len()] };
        printer.floating(Kernel::ROOT, extents.chain(self.grid.iter().copied()).collect())?;
        printer.region(Kernel::ROOT)
    }
}

struct Printer<'a, 'f> {
    kernel: &'a Kernel,
    f: &'a mut Formatter<'f>,
    done: Vec<bool>,
}

impl Printer<'_, '_> {
    fn line(&mut self, region: RegionId, text: impl Display) -> fmt::Result {
        writeln!(self.f, "{:indent$}{text}", "", indent = 2 * (self.kernel[region].depth as usize + 1))
    }

    fn region(&mut self, region: RegionId) -> fmt::Result {
        let kernel = self.kernel;
        for &parameter in &kernel[region].parameters {
            self.node(parameter)?;
        }
        for &value in &kernel[region].body {
            let nested = kernel[value].op.regions().into_iter().flat_map(|region| kernel.pinned(region));
            self.floating(region, nested.chain([value]).flat_map(|value| kernel.inputs(value)).collect())?;
            self.node(value)?;
            for (index, inner) in kernel[value].op.regions().into_iter().enumerate() {
                self.line(region, if index == 0 { "{" } else { "else {" })?;
                self.region(inner)?;
                self.line(region, "}")?;
            }
        }
        let yields = &kernel[region].yields;
        self.floating(region, yields.clone())?;
        if yields.is_empty() { Ok(()) } else { self.line(region, format_args!("yield {}", list(yields))) }
    }

    /// Prints the floating nodes of `region` that `roots` need, operands first.
    fn floating(&mut self, region: RegionId, roots: Vec<Value>) -> fmt::Result {
        let kernel = self.kernel;
        let needed = kernel.reach(roots, |_| true).into_iter();
        needed.filter(|&value| kernel[value].region == region).try_for_each(|value| self.with_operands(value))
    }

    fn with_operands(&mut self, value: Value) -> fmt::Result {
        let op = &self.kernel[value].op;
        let pinned = |value| self.kernel[self.kernel.nodes[usize::from(value)].region].body.contains(&value);
        let pending_result = matches!(op, Op::Result(of, _) if !self.done[usize::from(*of)]);
        if self.done[usize::from(value)] || pinned(value) || pending_result {
            return Ok(());
        }
        op.operands().into_iter().try_for_each(|operand| self.with_operands(operand))?;
        self.node(value)
    }

    fn node(&mut self, value: Value) -> fmt::Result {
        self.done[usize::from(value)] = true;
        let node = &self.kernel[value];
        let text = match node.op {
            Op::ClusterId(axis) if self.kernel.tiling.cluster[axis as usize] == 1 => format!("block_id {axis}"),
            Op::For { body, .. } if self.kernel[body].pipelining == Pipelining::OfProducts => {
                format!("{} with plain loads", describe(&node.op, node.ty))
            }
            ref op => describe(op, node.ty),
        };
        match node.op {
            Op::Store(..) | Op::Atomic(..) | Op::Prefetch(..) | Op::Assert(..) | Op::Print(..) => {
                self.line(node.region, text)
            }
            Op::For { .. } | Op::While { .. } | Op::If(..) => self.line(node.region, format_args!("{value} = {text}")),
            _ => self.line(node.region, format_args!("{value}: {} = {text}", node.ty)),
        }
    }
}

fn list(values: &[Value]) -> String {
    values.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")
}

fn place(access: &Access) -> String {
    let [row, col] = access.at.map(|position| match position {
        Position::From(start) => format!("{start}.."),
        Position::Each(indices) => format!("each {indices}"),
    });
    let part = access.unpadded.map(|[rows, cols]| format!(" only {rows}x{cols}")).unwrap_or_default();
    format!("view {} rows({}, {}) [{row}, {col}]{part}", access.view.0, access.first_row, access.rows)
}

fn packing(layout: &PackedLayout) -> String {
    let with = [(layout.zero_points, " with zeros"), (layout.folded, " folded"), (layout.nibbles, " in nibbles")]
        .into_iter()
        .filter(|(has, _)| *has);
    format!("{} for {}{}", layout.code, layout.operand, with.map(|(_, words)| words).collect::<String>())
}

impl Op {
    /// The first word of its text.
    pub fn name(&self) -> String {
        describe(self, Type::INDEX).split(' ').take(1).collect()
    }
}

fn describe(op: &Op, ty: Type) -> String {
    let operands = list(&op.operands());
    let named = |name: &dyn fmt::Debug| format!("{} {operands}", format!("{name:?}").to_lowercase());
    match op {
        Op::Constant(bits) if ty.dtype == DType::I32 => format!("constant {}", *bits as i32),
        Op::Constant(bits) => format!("constant {bits:#x}"),
        Op::Word(index) => format!("word {index}"),
        Op::ClusterId(axis) => format!("cluster_id {axis}"),
        Op::BlockInCluster(axis) => format!("block_in_cluster {axis}"),
        Op::Iota(axis) => format!("iota {axis}"),
        Op::Unary(op, _) => named(op),
        Op::Binary(op, ..) => named(op),
        Op::Compare(op, ..) => named(op),
        Op::Reindex(how, _) => named(how),
        Op::Select(..) => format!("select {operands}"),
        Op::Cast(_) => format!("cast {operands}"),
        Op::Bytes(_) => format!("bytes {operands}"),
        Op::Bitcast(_) => format!("bitcast {operands}"),
        Op::Fma(_) => format!("fma {operands}"),
        Op::Unpack(field, _) => format!("unpack {} bits at {} of {operands} less {}", field.bits, field.at, field.zero),
        Op::Lookup(table, _) => format!("lookup {operands} in {table:x?}"),
        Op::Codes(layout, _) => format!("codes {operands} as {}", packing(layout)),
        Op::Decode(layout, ..) => format!("decode {operands} as {}", packing(layout)),
        Op::Load(access) | Op::LoadPinned(access) => format!("load {}", place(access)),
        Op::Parameter => "parameter".into(),
        Op::Result(_, index) => format!("result {index} of {operands}"),
        Op::Store(access, value) => format!("store {value} to {}", place(access)),
        Op::Atomic(op, access, value) => format!("atomic_{op:?} {value} to {}", place(access)).to_lowercase(),
        Op::Assert(_, None) => format!("assert {operands}"),
        Op::Assert(_, Some(Message { text, site })) => format!("assert {operands} with {text:?} at {site}"),
        Op::Print(Message { text, site }, conversion, ..) => {
            format!("print {operands} by {conversion} as {text:?} at {site}")
        }
        Op::Inline(text, _) => format!("inline {text:?} of {operands}"),
        Op::Take(x, places) => format!("take {places} of {x}"),
        Op::Partner { of, like, axis, distance } => format!("partner {of} at {distance} along {axis}, like {like}"),
        Op::While { .. } => format!("while carrying ({operands})"),
        Op::Prefetch(access, _) => format!("prefetch {}", place(access)),
        Op::Arrive(access, count) => format!("arrive at {} of {count}", place(access)),
        Op::Reduce(op, _) => format!("reduce {}", named(op)),
        Op::Scan(axis, _) => format!("scan {operands} along {axis}"),
        Op::ClusterSum(axis, _) => format!("cluster_sum {operands} along {axis}"),
        Op::Dot(dot) => {
            let parts = [
                ("a_scales", dot.a_scales),
                ("a_zeros", dot.a_zeros),
                ("b_scales", dot.b_scales),
                ("outer", dot.outer),
                ("b_sums", dot.b_sums),
            ];
            let extras = parts.iter().filter_map(|(name, part)| Some(format!(", {name} {}", (*part)?)));
            let fits = if dot.sum_fits { ", sum fits" } else { "" };
            format!("dot {}, {}, {}{}{fits}", dot.a, dot.b, dot.acc, extras.collect::<String>())
        }
        Op::For { bounds, initial, .. } => format!("for range({}) carrying ({})", list(bounds), list(initial)),
        Op::If(..) => format!("if {operands}"),
    }
}
