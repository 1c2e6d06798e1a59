//! Random programs over small integers, for which every operation is exact, against their value on the host.
//!
//! They mix layouts, rings and control flow as no written kernel does. `BITTILE_PROGRAMS=2000` searches longer.

use bittile::prelude::*;
use fastrand::Rng;

use crate::common::*;

const SOURCE: [usize; 2] = [150, 264];

type Shape = [i32; 2];

#[derive(Debug)]
struct Node(Shape, Op);

#[derive(Debug)]
enum Op {
    /// From the 16-bit or the 32-bit source: where it starts, and how far each trip of the innermost loop moves it.
    Load(bool, [i32; 2], [i32; 2]),
    Variable(usize),
    Let(Box<[Node; 2]>),
    Indices,
    Add(Box<[Node; 2]>),
    HalfProduct(Box<[Node; 2]>),
    Choose(Box<[Node; 3]>),
    Transpose(Box<Node>),
    Repeat(Box<Node>),
    Sum(usize, Box<Node>),
    Scan(usize, Box<Node>),
    /// In i8 or f16.
    Dot(bool, Box<[Node; 3]>),
    /// Trips, the start and the body.
    Loop(i32, Box<[Node; 2]>),
    /// Tests whether the first is positive.
    Branch(Box<[Node; 3]>),
}

struct Generator {
    rng: Rng,
    variables: Vec<Shape>,
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn shape(&mut self) -> Shape {
        [self.pick(&[1, 3, 8, 16, 24, 32, 64]), self.pick(&[1, 2, 12, 16, 32, 64, 64, 128])]
    }

    fn nodes<const N: usize>(&mut self, shapes: [Shape; N], depth: u32) -> Box<[Node; N]> {
        Box::new(shapes.map(|shape| self.node(shape, depth)))
    }

    fn with_variable(&mut self, shape: Shape, make: impl FnOnce(&mut Self) -> Node) -> Node {
        self.variables.push(shape);
        let node = make(self);
        self.variables.pop();
        node
    }

    fn leaf(&mut self, shape: Shape) -> Op {
        match self.variables.iter().rposition(|&known| known == shape) {
            Some(index) if self.rng.u8(..4) > 0 => Op::Variable(index),
            _ if self.rng.u8(..8) == 0 => Op::Indices,
            _ => {
                let at = [self.pick(&[0, 0, 5, -3, 120]), self.pick(&[0, 0, 0, 64, 2, 7, -8, 224])];
                Op::Load(self.rng.u8(..4) > 0, at, self.pick(&[[0, 64], [0, 64], [16, 0], [0, 0]]))
            }
        }
    }

    fn dot(&mut self, [m, n]: Shape, depth: u32, sum: Node) -> Op {
        let k = self.pick(&[32, 64]);
        let (left, right) = (self.pick(&[0, 0, depth]), self.pick(&[0, depth]));
        let b = Node([k, n], Op::Transpose(Box::new(self.node([n, k], right))));
        Op::Dot(self.rng.u8(..4) == 0, Box::new([self.node([m, k], left), b, sum]))
    }

    fn node(&mut self, shape: Shape, depth: u32) -> Node {
        let Some(depth) = depth.checked_sub(1) else { return Node(shape, self.leaf(shape)) };
        let (axis, multiplies) = (self.rng.usize(..2), shape[0] % 8 == 0 && shape[1] % 16 == 0);
        let along = |side: i32| if axis == 0 { [side, shape[1]] } else { [shape[0], side] };
        let op = match self.rng.u8(..14) {
            0 => Op::HalfProduct(self.nodes([shape; 2], depth)),
            1 => Op::Choose(self.nodes([shape; 3], depth)),
            2 => Op::Transpose(Box::new(self.node([shape[1], shape[0]], depth))),
            3 | 4 => {
                let run = self.pick(&[2, 8, 0]);
                let side = if run > 0 && shape[axis] % run == 0 { shape[axis] / run } else { 1 };
                Op::Repeat(Box::new(self.node(along(side), depth)))
            }
            5 | 6 if shape[axis] <= 16 => {
                let run = if shape[axis] == 1 { self.pick(&[3, 16, 24, 64]) } else { self.pick(&[2, 4, 8]) };
                Op::Sum(axis, Box::new(self.node(along(shape[axis] * run), depth)))
            }
            7 if shape[axis].count_ones() == 1 => Op::Scan(axis, Box::new(self.node(shape, depth))),
            8 if multiplies => {
                let sum = self.node(shape, depth);
                self.dot(shape, depth, sum)
            }
            5 | 6 | 9 | 10 => {
                let (start, carried) = (self.node(shape, depth), Node(shape, Op::Variable(self.variables.len())));
                let body = self.with_variable(shape, |this| match multiplies && this.rng.u8(..4) > 0 {
                    true => Node(shape, this.dot(shape, depth, carried)),
                    false => Node(shape, Op::Add(Box::new([this.node(shape, depth), carried]))),
                });
                Op::Loop(self.pick(&[0, 1, 2, 5]), Box::new([start, body]))
            }
            11 => Op::Branch(self.nodes([[1, 1], shape, shape], depth)),
            12 => {
                let value = self.node(shape, depth);
                Op::Let(Box::new([value, self.with_variable(shape, |this| this.node(shape, depth + 1))]))
            }
            _ => Op::Add(self.nodes([shape; 2], depth)),
        };
        Node(shape, op)
    }
}

fn program(seed: u64) -> (Node, Tiling) {
    let mut generator = Generator { rng: Rng::with_seed(seed), variables: Vec::new() };
    let shape = generator.shape();
    let tiling = Tiling::default().warps(generator.pick(&[1, 2, 4, 4, 8])).stages(generator.pick(&[2, 3]));
    (generator.node(shape, 3), tiling)
}

/// Into -8 to 7, so that factors stay small.
fn wrapped(value: f32) -> f32 {
    (value + 8.0).rem_euclid(16.0) - 8.0
}

fn on_host(&Node([rows, cols], ref op): &Node, variables: &[Vec<f32>], trip: i32) -> Vec<f32> {
    let of = |node: &Node| on_host(node, variables, trip);
    let each = |value: &dyn Fn(usize, usize) -> f32| table([rows as usize, cols as usize], value);
    let zip =
        |[a, b]: &[Node; 2], op: fn(f32, f32) -> f32| of(a).into_iter().zip(of(b)).map(|(a, b)| op(a, b)).collect();
    let reader = |node: &Node| {
        let (values, width) = (of(node), node.0[1] as usize);
        move |row: usize, col: usize| values[row * width + col]
    };
    match op {
        Op::Load(_, at, step) => each(&|row, col| {
            let [row, col] =
                [row as i32 + at[0] + trip * step[0], col as i32 + at[1] + trip * step[1]].map(|i| i as usize);
            if row < SOURCE[0] && col < SOURCE[1] { small(1)(row, col) } else { 0.0 }
        }),
        Op::Variable(index) => variables[*index].clone(),
        Op::Let(parts) => on_host(&parts[1], &[variables, &[of(&parts[0])]].concat(), trip),
        Op::Indices => each(&|row, col| ((3 * row + col) % 8) as f32),
        Op::Add(parts) => zip(parts, |a, b| wrapped(a + b)),
        Op::HalfProduct(parts) => zip(parts, |a, b| wrapped(a) * wrapped(b)),
        Op::Choose(parts) => {
            let [test, yes, no] = parts.each_ref().map(reader);
            each(&|row, col| if test(row, col) > 0.0 { yes(row, col) } else { no(row, col) })
        }
        Op::Transpose(x) => {
            let x = reader(x);
            each(&|row, col| x(col, row))
        }
        Op::Repeat(x) => {
            let ([down, across], x) = ([rows / x.0[0], cols / x.0[1]].map(|run| run as usize), reader(x));
            each(&|row, col| x(row / down, col / across))
        }
        Op::Sum(axis, x) | Op::Scan(axis, x) => {
            let (run, x) = ((x.0[*axis] / [rows, cols][*axis]) as usize, reader(x));
            each(&|row, col| {
                let own = [row, col][*axis];
                let terms = if matches!(op, Op::Scan(..)) { 0..own + 1 } else { own * run..(own + 1) * run };
                wrapped(terms.map(|i| if *axis == 0 { x(i, col) } else { x(row, i) }).sum())
            })
        }
        Op::Dot(_, parts) => {
            let ([a, b, sum], depth) = (parts.each_ref().map(reader), parts[0].0[1] as usize);
            each(&|row, col| (0..depth).fold(sum(row, col), |sum, k| sum + wrapped(a(row, k)) * wrapped(b(k, col))))
        }
        Op::Loop(trips, parts) => {
            (0..*trips).fold(of(&parts[0]), |value, trip| on_host(&parts[1], &[variables, &[value]].concat(), trip))
        }
        Op::Branch(parts) => of(&parts[if of(&parts[0])[0] > 0.0 { 1 } else { 2 }]),
    }
}

#[derive(Clone)]
struct Scope {
    halves: Matrix<f16>,
    floats: Matrix<f32>,
    /// Unknown while tracing.
    one: Scalar<i32>,
    trip: Scalar<i32>,
    variables: Vec<Tile<f32>>,
}

impl Scope {
    fn with(&self, variable: Tile<f32>, trip: Scalar<i32>) -> Self {
        Self { trip, variables: [&self.variables[..], &[variable]].concat(), ..*self }
    }
}

fn wrap(tile: Tile<f32>) -> Tile<f32> {
    tile - ((tile + 8.0) * 0.0625).floor() * 16.0
}

/// A load stays as it is, so that it can pass through a ring.
fn factor(node: &Node, scope: &Scope) -> Tile<f32> {
    match &node.1 {
        Op::Load(..) => on_device(node, scope),
        Op::Transpose(x) => factor(x, scope).t(),
        _ => wrap(on_device(node, scope)),
    }
}

#[device_fn]
fn on_device(node: &Node, scope: &Scope) -> Tile<f32> {
    let (shape, of) = (node.0, |node: &Node| on_device(node, scope));
    match &node.1 {
        Op::Load(half, at, step) => {
            let at = [0, 1].map(|axis| scope.trip * step[axis] + at[axis]);
            if *half { scope.halves.load(at, shape).cast() } else { scope.floats.load(at, shape) }
        }
        Op::Variable(index) => scope.variables[*index],
        Op::Let(parts) => on_device(&parts[1], &scope.with(of(&parts[0]), scope.trip)),
        Op::Indices => ((Tile::row_indices(shape[0]) * 3 + Tile::col_indices(shape[1])) % 8).cast(),
        Op::Add(parts) => wrap(of(&parts[0]) + of(&parts[1])),
        Op::HalfProduct(parts) => {
            (factor(&parts[0], scope).cast::<f16>() * factor(&parts[1], scope).cast::<f16>()).cast()
        }
        Op::Choose(parts) => of(&parts[0]).gt(0.0).select(of(&parts[1]), of(&parts[2])),
        Op::Transpose(x) => of(x).t(),
        Op::Repeat(x) => of(x).repeat_to(shape),
        Op::Sum(axis, x) if shape[*axis] == 1 => wrap(of(x).sum(*axis)),
        Op::Sum(axis, x) => wrap(of(x).sum_runs(*axis, x.0[*axis] / shape[*axis])),
        Op::Scan(axis, x) => wrap(of(x).cumsum(*axis)),
        Op::Dot(bytes, parts) => {
            let dtype = if *bytes { DType::I8 } else { DType::F16 };
            let b = match &parts[1].1 {
                Op::Transpose(b) => factor(b, scope).cast_to(dtype).t(),
                _ => unreachable!(),
            };
            dot(factor(&parts[0], scope).cast_to(dtype), b, of(&parts[2]))
        }
        Op::Loop(trips, parts) => {
            let mut value = of(&parts[0]);
            for trip in range(0, scope.one * *trips, 1) {
                value = on_device(&parts[1], &scope.with(value, trip));
            }
            value
        }
        Op::Branch(parts) => {
            let mut value = Tile::zeros(shape);
            if when(of(&parts[0]).gt(0.0)) {
                value = of(&parts[1]);
            } else {
                value += of(&parts[2]);
            }
            value
        }
    }
}

#[quant_kernel(grid = [1])]
fn random(halves: Matrix<f16>, floats: Matrix<f32>, out: MatrixMut<f32>, one: Scalar<i32>, seed: u64, _t: Tiling) {
    let scope = Scope { halves, floats, one, trip: 0.into_tile(), variables: Vec::new() };
    out.store([0, 0], on_device(&program(seed).0, &scope));
}

#[test]
fn random_programs_give_the_hosts_values() {
    let count = std::env::var("BITTILE_PROGRAMS").map_or(90, |count| count.parse().unwrap());
    let gpus = ["sim:t4", "sim:a100", "sim:h100"].map(Gpu::open);
    let (mut refused, mut faults) = (0, Vec::new());
    // Seed 278 has a ring that TMA alone fills beside one that all producers do. The others nest rings.
    for seed in (0..count).chain([278, 538, 776, 821, 1014, 1047, 1102]) {
        let (gpu, (node, tiling)) = (&gpus[seed as usize % 3], program(seed));
        let [halves, floats] = [DType::F16, DType::F32].map(|dtype| gpu.tensor(dtype, SOURCE, small(1)));
        let mut out = gpu.poisoned(DType::F32, node.0.map(|side| side as usize));
        let run = std::panic::AssertUnwindSafe(|| {
            random::prepare_with(&gpu.device, tiling, &halves, &floats, &out, 1, seed)?.launch(
                &gpu.stream,
                &halves,
                &floats,
                &mut out,
                1,
            )?;
            out.to_f32(&gpu.stream)
        });
        let too_large =
            |message: String| ["shared memory", "registers", "would hold"].iter().any(|it| message.contains(it));
        match std::panic::catch_unwind(run) {
            Ok(Ok(values)) if values == on_host(&node, &[], 0) => {}
            Ok(Err(error @ bittile::Error::Compile(_))) if too_large(error.to_string()) => refused += 1,
            other => faults
                .push(format!("seed {seed}, {tiling}: {:?}\n  {node:?}", other.map(|run| run.map(|_| "wrong values")))),
        }
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    assert!(refused < count / 4, "{refused} of {count} programs were too large");
}
