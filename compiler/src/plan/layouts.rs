//! Finds the layout in which each value comes to exist, going forwards from dots, reductions and pinned loads.
//!
//! Values that depend on none of those get no layout here. The lowering works backwards from each user and makes them
//! in the layout that it asks for, which is how loads and decoding end up in the fragments of an MMA.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{Plan, strips};
use crate::error::Result;
use crate::ir::{Access, Kernel, Op, RegionId, Reindex, SCALAR, Shape, Value};
use crate::layout::{LANE_BITS, Layout};

/// Twice what a thread has: past this, a tile is a mistake and not merely a spill.
const MOST_WORDS: usize = 512;

/// The most elements in a line of `print`. The driver takes 32 values in a call.
pub(crate) const LONGEST_LINE: u32 = 16;

#[derive(Clone)]
struct Home {
    layout: Rc<Layout>,
    /// Whether it descends from an accumulator, which costs most to move.
    of_sums: bool,
    /// The tile that it was reduced from. Repeating it to that shape moves no data.
    origin: Option<(Shape, Rc<Layout>)>,
}

impl Home {
    fn new(layout: Layout) -> Self {
        Self { layout: Rc::new(layout), of_sums: false, origin: None }
    }
}

struct Assigner<'a> {
    kernel: &'a Kernel,
    plan: &'a mut Plan,
    anchors: FxHashMap<Value, Home>,
    derived: FxHashMap<Value, Option<Home>>,
    /// What each loop or branch ends with.
    results: FxHashMap<(Value, usize), Home>,
}

pub(super) fn assign(kernel: &Kernel, plan: &mut Plan) -> Result<()> {
    let mut assigner = Assigner {
        kernel,
        plan,
        anchors: FxHashMap::default(),
        derived: FxHashMap::default(),
        results: FxHashMap::default(),
    };
    assigner.region(Kernel::ROOT);
    for value in (0..kernel.nodes.len() as u32).map(Value) {
        if let Some(home) = assigner.anchor(value).or_else(|| assigner.home(value)) {
            assigner.plan.homes.insert(value, Layout::clone(&home.layout));
        }
    }
    let layouts = plan.homes.iter().chain(&plan.operands);
    match layouts.filter(|(_, layout)| layout.registers.len() > MOST_WORDS).min_by_key(|(value, _)| **value) {
        Some((&value, layout)) => {
            let message = format!("each thread would hold {} elements of this tile", layout.registers.len());
            Err(kernel.error(value, message).help("use a smaller tile, sides that are powers of two, or more warps"))
        }
        None => Ok(()),
    }
}

impl Assigner<'_> {
    fn region(&mut self, region: RegionId) {
        let kernel = self.kernel;
        for &value in &kernel[region].body {
            let home = match kernel[value].op {
                Op::Dot(dot) => {
                    let sums = self.plan.dots[&value].sums();
                    if let Some(of_weights) = dot.b_sums {
                        let layout = sums.coarsened(kernel.shape(value), kernel.shape(of_weights)).distinct();
                        self.results.insert((value, 0), Home::new(layout));
                    }
                    Home { of_sums: true, ..Home::new(sums) }
                }
                Op::LoadPinned(access) => Home::new(self.for_memory(&access, value)),
                Op::Arrive(..) => self.fallback(value),
                Op::Scan(_, x) => self.take_operand(value, x),
                Op::Partner { like, .. } => Home { origin: None, ..self.take_operand(value, like) },
                Op::Take(x, places) => {
                    self.take_operand(value, x);
                    let home = self.home(places).unwrap_or_else(|| self.fallback(places));
                    Home::new(Layout::clone(&home.layout))
                }
                Op::Assert(x, _) => {
                    self.take_operand(value, x);
                    continue;
                }
                Op::Print(_, _, x, _) => {
                    let layout = self.in_lines(kernel.shape(x));
                    self.plan.operands.insert(value, layout);
                    continue;
                }
                Op::ClusterSum(_, x) => {
                    let (shape, strip) = (kernel.shape(x), kernel.shape(value));
                    let own = self.home(x).and_then(|home| strips::first_of(&home.layout, shape, strip));
                    let home = own.map_or_else(|| self.fallback(value), Home::new);
                    self.plan.operands.insert(value, strips::repeated(&home.layout, shape, strip));
                    Home { of_sums: true, ..home }
                }
                Op::Reduce(_, x) => {
                    let source = self.take_operand(value, x);
                    let layout = source.layout.coarsened(kernel.shape(x), kernel.shape(value)).distinct();
                    Home { layout: Rc::new(layout), origin: Some((kernel.shape(x), source.layout)), ..source }
                }
                Op::Store(access, x) | Op::Atomic(_, access, x) => {
                    let layout = self.for_store(&access, x);
                    self.plan.operands.insert(value, layout);
                    continue;
                }
                Op::For { ref initial, body, .. } | Op::While { ref initial, body } => {
                    self.for_loop(value, initial, body);
                    continue;
                }
                Op::If(_, branches) => {
                    branches.into_iter().for_each(|branch| self.region(branch));
                    for (index, (&yes, &no)) in
                        kernel[branches[0]].yields.iter().zip(&kernel[branches[1]].yields).enumerate()
                    {
                        let home = self.best_of(&[yes, no]).unwrap_or_else(|| self.fallback(yes));
                        self.results.insert((value, index), home);
                    }
                    continue;
                }
                _ => continue,
            };
            self.anchors.insert(value, home);
        }
    }

    /// A first walk shows where the carried values end up; the second starts from there.
    fn for_loop(&mut self, value: Value, initial: &[Value], body: RegionId) {
        self.region(body);
        let region = &self.kernel[body];
        for (index, ((&parameter, &yielded), &start)) in
            region.parameters[1..].iter().zip(&region.yields).zip(initial).enumerate()
        {
            let source = if let Op::Result(of, _) = self.kernel[yielded].op { of } else { yielded };
            let sums = self.anchor(yielded).filter(|_| self.plan.dots.contains_key(&source));
            let home = sums.or_else(|| self.best_of(&[yielded, start])).unwrap_or_else(|| self.fallback(yielded));
            self.anchors.insert(parameter, home.clone());
            self.results.insert((value, index), home);
        }
        self.derived.clear();
        self.region(body);
    }

    fn take_operand(&mut self, user: Value, operand: Value) -> Home {
        let home = self.home(operand).unwrap_or_else(|| self.fallback(operand));
        self.plan.operands.insert(user, Layout::clone(&home.layout));
        home
    }

    fn anchor(&self, value: Value) -> Option<Home> {
        match self.kernel[value].op {
            Op::Result(of, index) => self.results.get(&(of, index)).cloned(),
            _ => self.anchors.get(&value).cloned(),
        }
    }

    /// Partial sums have none: they must pass through shared memory anyway, and can come out in any layout.
    fn home(&mut self, value: Value) -> Option<Home> {
        if let Some(known) = self.derived.get(&value) {
            return known.clone();
        }
        let (op, shape) = (&self.kernel[value].op, self.kernel.shape(value));
        let home = match *op {
            _ if shape == SCALAR && !op.is_pure() => self.anchor(value),
            _ if op.is_elementwise() => self.best_of(&op.operands()),
            Op::Reindex(Reindex::Transpose, x) => self.home(x).map(|home| Home {
                layout: Rc::new(home.layout.map(|[row, col]| [col, row])),
                origin: None,
                ..home
            }),
            Op::Reindex(Reindex::Reshape, _) => {
                Some(Home::new(self.blocked(shape, 128 / self.kernel.dtype(value).bits())))
            }
            Op::Reindex(Reindex::Slice(at), x) => self.home(x).and_then(|home| {
                let layout = Rc::new(home.layout.piece(self.kernel.shape(x), at, shape)?);
                Some(Home { layout, origin: None, ..home })
            }),
            Op::Reindex(Reindex::Repeat, x) => self.home(x).and_then(|home| {
                let (_, layout) = home.origin.filter(|(origin, _)| *origin == shape)?;
                Some(Home { layout, origin: None, ..home })
            }),
            _ => self.anchor(value).filter(|home| home.layout.partial == 0),
        };
        self.derived.insert(value, home.clone());
        home
    }

    fn best_of(&mut self, values: &[Value]) -> Option<Home> {
        values.iter().filter_map(|&value| self.home(value)).min_by_key(|home| (!home.of_sums, home.origin.is_none()))
    }

    fn blocked(&self, shape: Shape, run: u32) -> Layout {
        Layout::blocked(shape, run, LANE_BITS + self.kernel.tiling.warps.ilog2() as usize)
    }

    /// Each thread holds what makes lines of text: whole rows if they are short, and else runs of them.
    fn in_lines(&self, [rows, cols]: Shape) -> Layout {
        if cols > LONGEST_LINE {
            return self.blocked([rows, cols], LONGEST_LINE);
        }
        let starts = self.blocked([rows, 1], 1);
        starts.with_registers(
            starts.registers.iter().flat_map(|&[row, _]| (0..cols).map(move |col| [row, col])).collect(),
        )
    }

    /// Runs long enough for 16-byte loads of whatever the value is made from.
    fn fallback(&self, value: Value) -> Home {
        let (kernel, shape) = (self.kernel, self.kernel.shape(value));
        let sources = kernel.reach([value], Op::is_elementwise).into_iter();
        let is_global_load =
            |&x: &Value| matches!(kernel[x].op, Op::Load(_)) && !self.plan.staged(x).is_some_and(|tile| tile.is_factor);
        let bits = sources.filter(is_global_load).map(|x| kernel.dtype(x).bits()).min();
        // A small tile is better spread over all threads than cut into long runs.
        let share = (shape[0] * shape[1] / (32 * kernel.tiling.warps as u32)).max(1);
        Home::new(self.blocked(shape, bits.map_or(share.min(4), |bits| 128 / bits).next_power_of_two()))
    }

    fn for_memory(&self, access: &Access, tile: Value) -> Layout {
        let shape = self.kernel.shape(tile);
        self.blocked(shape, self.kernel.run(access, shape))
    }

    /// The tile's own layout if neighbouring lanes write neighbouring bytes in it.
    fn for_store(&mut self, access: &Access, tile: Value) -> Layout {
        let (shape, bits) = (self.kernel.shape(tile), self.kernel.dtype(tile).bits());
        let coalesced = |layout: &Layout| {
            let run = layout.sorted().run(32);
            (layout.threads[0] == [0, run] || shape.contains(&1)) && run * bits >= 8
        };
        let own = self.home(tile).filter(|home| coalesced(&home.layout));
        own.map_or_else(|| self.for_memory(access, tile), |home| Layout::clone(&home.layout))
    }
}
