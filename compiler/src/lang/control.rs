//! Control flow on the device, and what a body can ask about its launch.
//!
//! The attribute rewrites `for i in range(..)` to [`for_loop`], `while when(c)` to [`while_loop`] and `if when(c)` to [`branch`]. All threads of a block
//! take the same path.

use super::cluster::{block_in_cluster, cluster_id, cluster_side};
use super::tracer::{Tracer, with};
use super::{IntoTile, Scalar, Tile};
use crate::Target;
use crate::error::Site;
use crate::ir::{Binary, Compare, Facts, Op, Pipelining, RegionId, Type, Value};

/// This block's position in the grid along `axis`, which is 0, 1 or 2.
#[track_caller]
pub fn block_id(axis: u32) -> Scalar<i32> {
    match cluster_side(axis) {
        1 => cluster_id(axis),
        side => cluster_id(axis) * side + block_in_cluster(axis),
    }
}

/// The GPU architecture that this variant is for.
pub fn target() -> Target {
    with(|t| t.kernel.target)
}

/// Refuses this variant with `message` unless `holds`, which is known while tracing.
#[track_caller]
pub fn require(holds: bool, message: impl std::fmt::Display) {
    if !holds {
        let message = message.to_string();
        with(|t| t.fail(message, ""));
    }
}

/// Sets the number of blocks along up to three axes. It comes after the parameters and before the body.
#[track_caller]
pub fn set_grid(blocks: &[Scalar<i32>]) {
    with(|t| {
        if blocks.len() > 3 {
            t.fail(format!("a grid has at most 3 axes, not {}", blocks.len()), "");
        }
        t.kernel.grid = (0..3).map(|axis| blocks.get(axis).map_or_else(|| t.int(1), |blocks| blocks.value)).collect();
    });
}

/// The indices of a device loop; see [`range`].
#[derive(Clone, Copy, Debug)]
#[must_use = "a range does something only in `for i in range(..)`"]
pub struct Range {
    /// Of a loop that counts up.
    bounds: [Value; 3],
    /// The index's start and step, if that loop only counts its trips.
    counted: Option<[Value; 2]>,
    site: Site,
    pipelining: Pipelining,
}

impl Range {
    /// Refuses the kernel, instead of warning, if a load of this loop cannot be pipelined.
    pub fn pipelined(self) -> Self {
        Self { pipelining: Pipelining::Required, ..self }
    }

    /// Pipelines only what this loop's products multiply, and warns of nothing. That suits a loop of few trips.
    pub fn with_plain_loads(self) -> Self {
        Self { pipelining: Pipelining::OfProducts, ..self }
    }
}

/// In `for i in range(start, end, step)`, a loop that runs on the device. A negative `step` counts down, to
/// just above `end`. One that turns out to be zero makes no trip.
#[track_caller]
pub fn range(start: impl IntoTile<i32>, end: impl IntoTile<i32>, step: impl IntoTile<i32>) -> Range {
    let bounds = [start.into_tile(), end.into_tile(), step.into_tile()];
    with(|t| {
        let bounds = bounds.map(|bound| t.scalar(bound.value, "a loop's bound"));
        let [start, _, step] = bounds;
        if t.kernel[step].facts.low >= 1 {
            return Range { bounds, counted: None, site: t.site, pipelining: Pipelining::Usual };
        }
        if t.kernel.integer(step) == Some(0) {
            t.fail("the step of this loop is zero", "");
        }
        Range { bounds: t.trips(bounds), counted: Some([start, step]), site: t.site, pipelining: Pipelining::Usual }
    })
}

/// The test of a device branch; see [`when`].
#[derive(Clone, Copy, Debug)]
#[must_use = "a condition does something only in `if when(..)` and `while when(..)`"]
pub struct Condition(Value, Site);

/// In `if when(condition)`, a branch that is taken on the device. In `while when(condition)`, a loop that runs there.
#[track_caller]
pub fn when(condition: Scalar<bool>) -> Condition {
    with(|t| Condition(t.scalar(condition.value, "a branch's condition"), t.site))
}

/// What a device loop or branch can change: tiles, and tuples, arrays, `Option`s and `Vec`s of them.
#[diagnostic::on_unimplemented(
    message = "a device loop or branch cannot change a `{Self}`",
    note = "its body is traced once, however often it runs; only tiles can be carried through it"
)]
pub trait Carry: Clone {
    /// Shows `visit` every tile inside, always in the same order.
    #[doc(hidden)]
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Value));
}

impl<T> Carry for Tile<T> {
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        visit(&mut self.value);
    }
}

macro_rules! carry_collections {
    ($([$($generics:tt)*] $collection:ty;)*) => {$(
        impl<C: Carry, $($generics)*> Carry for $collection {
            fn visit(&mut self, visit: &mut dyn FnMut(&mut Value)) {
                self.iter_mut().for_each(|item| item.visit(visit));
            }
        }
    )*};
}

carry_collections!([] Vec<C>; [] Option<C>; [const N: usize] [C; N];);

impl Carry for () {
    fn visit(&mut self, _: &mut dyn FnMut(&mut Value)) {}
}

macro_rules! carry_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Carry, $($rest: Carry),*> Carry for ($first, $($rest,)*) {
            #[allow(non_snake_case)]
            fn visit(&mut self, visit: &mut dyn FnMut(&mut Value)) {
                let ($first, $($rest,)*) = self;
                $first.visit(visit);
                $($rest.visit(visit);)*
            }
        }

        carry_tuples!($($rest)*);
    };
}

carry_tuples!(A B C D E F G H I J K L);

fn values(state: &impl Carry) -> Vec<Value> {
    let mut values = Vec::new();
    state.clone().visit(&mut |value| values.push(*value));
    values
}

fn replace<C: Carry>(mut state: C, values: Vec<Value>) -> C {
    let mut values = values.into_iter();
    state.visit(&mut |value| *value = values.next().unwrap_or(*value));
    state
}

impl Tracer {
    /// `a < b`, as a constant where that is known.
    fn is_less(&mut self, a: Value, b: Value) -> Value {
        let (left, right) = (self.kernel[a].facts, self.kernel[b].facts);
        match (left.high < right.low, left.low >= right.high) {
            (false, false) => self.compare(Compare::Lt, a, b),
            (holds, _) => self.int(holds.into()),
        }
    }

    /// The bounds of a loop that counts up by one, once for each index of a range whose step may have either sign.
    fn trips(&mut self, [start, end, step]: [Value; 3]) -> [Value; 3] {
        let zero = self.int(0);
        let (descends, ascends, back) =
            (self.is_less(step, zero), self.is_less(zero, step), self.binary(Binary::Sub, zero, step));
        let [low, high, stride] = [(end, start), (start, end), (back, step)].map(|(a, b)| self.select(descends, a, b));
        // As unsigned numbers, these are right even where they pass 2^31.
        let span = self.binary(Binary::Sub, high, low);
        let last = self.binary_with(Binary::Sub, span, 1);
        let later = self.unsigned_binary(Binary::Div, last, stride);
        let (count, has_room) = (self.binary_with(Binary::Add, later, 1), self.is_less(low, high));
        let moves = self.binary(Binary::Or, descends, ascends);
        let count = [has_room, moves].into_iter().fold(count, |count, needed| self.select(needed, count, zero));
        let is_short = self.kernel[high].facts.high - self.kernel[low].facts.low <= i32::MAX.into();
        let first = self.int(if is_short { 0 } else { i32::MIN });
        [first, self.binary(Binary::Add, first, count), self.int(1)]
    }

    /// Enters a loop's body, and gives its index and then a value like each of `initial`.
    fn enter_loop(&mut self, initial: &[Value], site: Site) -> (RegionId, Vec<Value>) {
        let region = self.enter();
        let types: Vec<Type> = [Type::INDEX].into_iter().chain(initial.iter().map(|&x| self.kernel[x].ty)).collect();
        let parameters: Vec<Value> =
            types.into_iter().map(|ty| self.kernel.node(Op::Parameter, ty, region, site)).collect();
        self.kernel[region].parameters = parameters.clone();
        (region, parameters)
    }

    fn enter(&mut self) -> RegionId {
        self.region = self.kernel.region(self.region);
        self.region
    }

    /// Ends the current region, which must yield values like `expected`.
    fn leave(&mut self, yields: Vec<Value>, expected: &[Value], site: Site) {
        self.site = site;
        self.check_visible(&yields);
        let mut types =
            expected.iter().zip(&yields).map(|(&before, &after)| [before, after].map(|x| self.kernel[x].ty));
        if expected.len() != yields.len() {
            let message = format!("this starts with {} tiles and ends with {}", expected.len(), yields.len());
            self.fail(message, "a `Vec` must keep its length, and an `Option` whether it is there");
        } else if let Some([before, after]) = types.find(|[before, after]| before != after) {
            let help = match before.dtype == after.dtype
                && (0..2).all(|axis| [1, after.shape[axis]].contains(&before.shape[axis]))
            {
                true => format!("start it with `.repeat_to({:?})`", after.shape),
                false => "each must keep its type and shape".into(),
            };
            self.fail(format!("a tile that this carries changes from {before} to {after}"), &help);
        }
        self.kernel[self.region].yields = yields;
        self.region = self.kernel[self.region].parent.expect("a region is left only after it was entered");
    }

    fn results(&mut self, op: Op, like: &[Value]) -> Vec<Value> {
        let construct = self.pinned(op, Type::INDEX);
        let result = |(index, &like): (usize, &Value)| {
            self.kernel.node(Op::Result(construct, index), self.kernel[like].ty, self.region, self.site)
        };
        like.iter().enumerate().map(result).collect()
    }
}

/// A device loop that threads `state` through `body`.
pub fn for_loop<C: Carry>(range: Range, state: C, body: impl Fn(Scalar<i32>, C) -> C) -> C {
    let (Range { bounds, counted, site, pipelining }, initial) = (range, values(&state));
    let (region, parameters, index) = with(|t| {
        t.site = site;
        let (region, parameters) = t.enter_loop(&initial, site);
        t.kernel[region].pipelining = pipelining;
        t.kernel[parameters[0]].facts = Facts::of_index(bounds.map(|bound| t.kernel[bound].facts));
        let index = counted.map_or(parameters[0], |[start, step]| {
            let trip = t.binary(Binary::Sub, parameters[0], bounds[0]);
            let distance = t.binary(Binary::Mul, trip, step);
            t.binary(Binary::Add, start, distance)
        });
        (region, parameters, index)
    });
    let yields = values(&body(Tile::new(index), replace(state.clone(), parameters[1..].to_vec())));
    let results = with(|t| {
        t.leave(yields, &initial, site);
        t.results(Op::For { bounds, initial: initial.clone(), body: region }, &initial)
    });
    replace(state, results)
}

/// A device loop that threads `state` through `body` while `test` holds. That is traced twice: before the loop, and at
/// the end of its body.
pub fn while_loop<C: Carry>(state: C, test: impl Fn(C) -> (Condition, C), body: impl Fn(C) -> C) -> C {
    let (Condition(enters, site), state) = test(state);
    let initial = [vec![enters], values(&state)].concat();
    let (region, parameters) = with(|t| t.enter_loop(&initial, site));
    let (Condition(goes_on, _), after) = test(body(replace(state.clone(), parameters[2..].to_vec())));
    let yields = [vec![goes_on], values(&after)].concat();
    let results = with(|t| {
        t.leave(yields, &initial, site);
        t.results(Op::While { initial: initial.clone(), body: region }, &initial)
    });
    replace(state, results[1..].to_vec())
}

/// A device branch that passes `state` through `yes` or `no`.
pub fn branch<C: Carry>(Condition(test, site): Condition, state: C, yes: impl Fn(C) -> C, no: impl Fn(C) -> C) -> C {
    let before = values(&state);
    let regions = [&yes as &dyn Fn(C) -> C, &no].map(|side| {
        let region = with(Tracer::enter);
        let yields = values(&side(state.clone()));
        with(|t| t.leave(yields, &before, site));
        region
    });
    let results = with(|t| {
        t.site = site;
        t.results(Op::If(test, regions), &before)
    });
    replace(state, results)
}
