//! Slices a dot into tensor-core instructions, fetching and decoding each step's operands while the one before runs.

use bittile_formats::DType;

use super::Lowerer;
use super::fields::{whole, words};
use crate::error::Result;
use crate::ir::{Binary, Dot, Value};
use crate::layout::{Family, Layout, MmaPlan, Scaling};
use crate::passes::Registers;
use crate::thread::{Builder, Conversion, Mma, Op, Reg};

/// 1.5 * 2^23. An integer sum that starts from these bits is, read as a float, this number plus the sum. Subtracting
/// it costs a quarter of a conversion on sm_80.
const FLOAT_ORIGIN: u32 = 0x4b40_0000;
/// The longest sum of 8-bit products that stays within that float's mantissa.
const FLOAT_ORIGIN_RUN: u32 = 128;

const E8M0_ONE: u32 = 127;
/// Of `wgmma`. More would only hold registers.
const MOST_STEPS_IN_FLIGHT: u32 = 5;

/// The registers of one instruction step.
struct Operands {
    /// Four per panel.
    weights: Vec<Reg>,
    /// Two per block of tokens; none for `wgmma`.
    tokens: Vec<Reg>,
    /// For a block-scaled MMA: one per block, and one per panel.
    scales: [Vec<Reg>; 2],
}

/// What turns the sums of one run into their share of the result. Tokens have two entries per block, outputs two
/// per panel.
struct RunScales {
    tokens: Option<Vec<Reg>>,
    outputs: Option<Vec<Reg>>,
    zeros: Option<Vec<Reg>>,
}

/// One dot being lowered.
struct Product<'a> {
    dot: &'a Dot,
    plan: &'a MmaPlan,
    /// The hardware's A and B types.
    operands: [DType; 2],
    sum_type: DType,
}

impl Lowerer<'_> {
    pub(super) fn dot(&mut self, value: Value, dot: &Dot) -> Result<()> {
        let (kernel, plan) = (self.kernel, &self.schedule.dots[&value]);
        let product =
            Product { dot, plan, operands: [dot.b, dot.a].map(|x| kernel.dtype(x)), sum_type: kernel.dtype(value) };
        let layout = plan.sums();
        let mut sums = words(&self.pull(dot.acc, &layout)?);
        self.move_computed_operands(&product)?;

        let (step, depth) = (plan.step(), plan.depth());
        let run = if let Scaling::PerRun(run) = plan.scaling { run } else { depth };
        self.in_first_step = true;
        let mut next = Some(self.operands(&product, 0)?);
        self.in_first_step = false;
        for start in (0..depth).step_by(run as usize) {
            let scales = self.run_scales(&product, start)?;
            let mut running = if plan.scaling == Scaling::PerRun(run) { None } else { Some(sums.clone()) };
            let mut weight_sums = dot.a_zeros.map(|_| vec![self.b.constant(0); 4 * plan.panels().len()]);
            for k in (start..start + run).step_by(step as usize) {
                let now = next.take().expect("each step fetches the next one's operands");
                if let Some(weight_sums) = &mut weight_sums {
                    self.add_up_weights(&product, &now, weight_sums);
                }
                if plan.family == Family::Warpgroup {
                    running = Some(self.warpgroup_step(&product, &now, k, running, k == start));
                    self.end_warpgroup_step(plan, (k - start) / step + 1, run / step, k + step < depth);
                }
                next = (k + step < depth).then(|| self.operands(&product, k + step)).transpose()?;
                if plan.family == Family::Warp {
                    self.mark_ring_use();
                    running = Some(self.warp_step(&product, &now, running));
                }
            }
            let mut running = running.expect("a run has at least one step");
            if plan.family == Family::Warpgroup {
                running = self.b.effect(Op::WgmmaWait { pending: 0, registers: running.len() as u32 }, &running);
                self.mark_ring_use();
            }
            sums = match plan.scaling {
                Scaling::PerRun(_) => self.add_run(&product, &sums, &running, &scales, weight_sums.as_deref()),
                _ => running,
            };
        }
        self.bind(value, &layout, &whole(sums));
        Ok(())
    }

    /// An operand that has a home of its own goes through shared memory once, and not once per step.
    fn move_computed_operands(&mut self, product: &Product) -> Result<()> {
        let Product { dot, plan, .. } = product;
        let steps: Vec<u32> = (0..plan.depth()).step_by(plan.step() as usize).collect();
        let weights = plan.weights(0).with_registers(steps.iter().flat_map(|&k| plan.weights(k).registers).collect());
        for (operand, layout) in [(dot.a, plan.tokens(&steps)), (dot.b, weights)] {
            if self.schedule.homes.contains_key(&operand) {
                self.pull(operand, &layout)?;
            }
        }
        Ok(())
    }

    fn operands(&mut self, product: &Product, k: u32) -> Result<Operands> {
        let Product { dot, plan, operands: [operand, _], .. } = *product;
        let weights = self.pull(dot.b, &plan.weights(k))?;
        let mut tokens = Vec::new();
        if plan.family == Family::Warp {
            // With a single block of tokens, two steps fill one `ldmatrix`.
            let pair = k / (2 * plan.step()) * 2 * plan.step();
            if plan.token_blocks().len() == 1 && pair + plan.step() < plan.depth() {
                self.pull(dot.a, &plan.tokens(&[pair, pair + plan.step()]))?;
            }
            tokens = self.pull(dot.a, &plan.tokens(&[k]))?;
        }
        let mut scales = [Vec::new(), Vec::new()];
        if let (Scaling::InMma(group), Some(a), Some(b)) = (plan.scaling, dot.a_scales, dot.b_scales) {
            for ((words, layout), (scales, operand)) in
                scales.iter_mut().zip(plan.block_scales(k, group)).zip([(a, dot.a), (b, dot.b)])
            {
                let bytes =
                    self.pull(scales, &layout.coarsened(self.kernel.shape(operand), self.kernel.shape(scales)))?;
                *words = bytes.chunks((plan.step() / group) as usize).flat_map(|bytes| self.b.pack(bytes, 8)).collect();
            }
        }
        Ok(Operands {
            weights: self.b.pack(&weights, operand.bits()),
            tokens: self.b.pack(&tokens, operand.bits()),
            scales,
        })
    }

    fn run_scales(&mut self, product: &Product, k: u32) -> Result<RunScales> {
        let Product { dot, plan, .. } = *product;
        let mut fetch = |part: Option<Value>, of: Value, layout: Layout, dtype: DType| -> Result<Option<Vec<Reg>>> {
            let Some(part) = part.filter(|_| matches!(plan.scaling, Scaling::PerRun(_))) else { return Ok(None) };
            let fields = self.pull(part, &layout.coarsened(self.kernel.shape(of), self.kernel.shape(part)))?;
            Ok(Some(words(&self.cast(&fields, self.kernel.dtype(part), dtype))))
        };
        Ok(RunScales {
            tokens: fetch(dot.a_scales, dot.a, plan.per_token(k), DType::F32)?,
            outputs: fetch(dot.b_scales, dot.b, plan.per_output(k), DType::F32)?,
            zeros: fetch(dot.a_zeros, dot.a, plan.per_token(k), DType::I32)?,
        })
    }

    fn warp_step(&mut self, product: &Product, now: &Operands, running: Option<Vec<Reg>>) -> Vec<Reg> {
        let blocks = now.tokens.len() / 2;
        let start = self.b.constant(if starts_as_float(product) { FLOAT_ORIGIN } else { 0 });
        let mut sums = running.unwrap_or_else(|| vec![start; blocks * now.weights.len()]);
        for (block, tokens) in now.tokens.chunks(2).enumerate() {
            for (panel, weights) in now.weights.chunks(4).enumerate() {
                let scales = now.scales[0].get(block).map(|&tokens| [now.scales[1][panel], tokens]);
                self.mma(product, weights, tokens, &mut sums[4 * (panel * blocks + block)..][..4], scales);
            }
        }
        sums
    }

    /// 16 x 8 sums over 32 bytes of K. Turing has only halves and quarters of that instruction.
    fn mma(&mut self, product: &Product, a: &[Reg], b: &[Reg], sums: &mut [Reg], scales: Option<[Reg; 2]>) {
        let (k, operands) = (product.plan.step(), product.operands);
        let (kind, scales) = match (product.plan.scaling, product.dot.b_scales) {
            (Scaling::InMma(group), Some(of)) => (Some((self.kernel.dtype(of), k / group)), scales),
            // GeForce cards run plain fp8 at half the rate of the block-scaled form, so that gets scales of 1.
            _ if self.kernel.target.scales_in_mma(operands[0], DType::E8m0, k) => {
                (Some((DType::E8m0, 1)), Some([self.b.constant(E8M0_ONE); 2]))
            }
            _ => (None, None),
        };
        let mut issue = |shape, a: &[Reg], b: &[Reg], sums: &mut [Reg]| {
            let arguments = [a, b, sums, scales.as_ref().map_or(&[], |scales| &scales[..])].concat();
            sums.copy_from_slice(&self.b.effect(Op::Mma(Mma { shape, operands, scales: kind }), &arguments));
        };
        if self.kernel.target.architecture().ampere {
            return issue([16, 8, k], a, b, sums);
        }
        for (a, b) in a.chunks(2).zip(b.chunks(1)) {
            if operands[0].is_float() {
                issue([16, 8, k / 2], a, b, sums);
            } else {
                a.chunks(1).zip(sums.chunks_mut(2)).for_each(|(a, sums)| issue([8, 8, k / 2], a, b, sums));
            }
        }
    }

    /// A product with a column of ones gives each output's sum of weights, which the tokens' zero points multiply.
    fn add_up_weights(&mut self, product: &Product, now: &Operands, sums: &mut [Reg]) {
        let ones = self.b.constant(u32::MAX / ((1 << product.operands[1].bits()) - 1));
        for (weights, sums) in now.weights.chunks(4).zip(sums.chunks_mut(4)) {
            self.mma(product, weights, &[ones; 2], sums, None);
        }
    }

    /// A running `wgmma` keeps its operand's registers. Where there is no room for those of a run's `steps` and of the
    /// step after, each is a group of its own, and this waits for the oldest of the `started` ones.
    fn end_warpgroup_step(&mut self, plan: &MmaPlan, started: u32, steps: u32, more_follow: bool) {
        let Registers { consumer, estimate, .. } = self.schedule.registers;
        let sets = (2 + (consumer - estimate) / (4 * plan.panels().len() as u32)).min(MOST_STEPS_IN_FLIGHT);
        let needed = steps + u32::from(steps * plan.step() < plan.depth());
        if needed > sets || started == steps {
            self.b.effect(Op::WgmmaCommit, &[]);
        }
        if more_follow && started >= sets {
            self.b.effect(Op::WgmmaWait { pending: sets - 1, registers: 0 }, &[]);
        }
    }

    /// Starts one step.
    fn warpgroup_step(
        &mut self,
        product: &Product,
        now: &Operands,
        k: u32,
        running: Option<Vec<Reg>>,
        first: bool,
    ) -> Vec<Reg> {
        let (plan, accumulates) = (product.plan, running.is_some());
        let mut running = running.unwrap_or_default();
        let written = [&now.weights[..], if first { &running } else { &[] }].concat();
        let descriptor = self.descriptor(product.dot.a, k);
        let mut weights = self.b.effect(Op::WgmmaFence(written.len() as u32), &written);
        if first {
            running = weights.split_off(now.weights.len());
        }
        let mma = Mma { shape: [64, plan.size[0], plan.step()], operands: product.operands, scales: None };
        let mut earlier = running.chunks(plan.size[0] as usize / 2);
        let mut sums = Vec::new();
        for weights in weights.chunks(4) {
            let arguments = [weights, &descriptor, earlier.next().unwrap_or_default()].concat();
            sums.extend(self.b.effect(Op::Wgmma { mma, accumulates }, &arguments));
        }

        sums
    }

    fn add_run(
        &mut self,
        product: &Product,
        sums: &[Reg],
        run: &[Reg],
        scales: &RunScales,
        weight_sums: Option<&[Reg]>,
    ) -> Vec<Reg> {
        let blocks = product.plan.token_blocks().len();
        let b = &mut self.b;
        let add = |(index, (&sum, &part)): (usize, (&Reg, &Reg))| {
            let (panel, token, half) = (index / (4 * blocks), index / 4 % blocks * 2 + index % 2, index / 2 % 2);
            let mut part = part;
            if starts_as_float(product) {
                let origin = b.constant(FLOAT_ORIGIN);
                part = b.arithmetic(Binary::Sub, DType::F32, part, origin);
            } else if let (Some(zeros), Some(weight_sums)) = (&scales.zeros, weight_sums) {
                part = b.less_zero_point(part, zeros[token], weight_sums[4 * panel + 2 * half]);
            } else if product.sum_type.is_float() && !product.operands[0].is_float() {
                part = b.pure(Op::Convert(Conversion::IntegerToFloat), &[part]);
            }
            let factors =
                [scales.tokens.as_ref().map(|s| s[token]), scales.outputs.as_ref().map(|s| s[2 * panel + half])];
            match factors.into_iter().flatten().reduce(|x, y| b.arithmetic(Binary::Mul, DType::F32, x, y)) {
                Some(factor) => b.pure(Op::Fma, &[part, factor, sum]),
                None => b.arithmetic(Binary::Add, product.sum_type, sum, part),
            }
        };
        sums.iter().zip(run).enumerate().map(add).collect()
    }
}

impl Builder {
    /// `sum - zero * weights` in f32, for any `zero`. The part of it within a byte's range, which may cancel the sum,
    /// is taken off exactly. The rest could overflow an integer.
    fn less_zero_point(&mut self, sum: Reg, zero: Reg, weights: Reg) -> Reg {
        let raised = self.with(Binary::Max, zero, -256i32 as u32);
        let near = self.with(Binary::Min, raised, 256);
        let (excess, far) = (self.integer(Binary::Mul, near, weights), self.integer(Binary::Sub, near, zero));
        let exact = self.integer(Binary::Sub, sum, excess);
        let floats =
            [far, weights, exact].map(|integer| self.pure(Op::Convert(Conversion::IntegerToFloat), &[integer]));
        self.pure(Op::Fma, &floats)
    }
}

fn starts_as_float(product: &Product) -> bool {
    let short = matches!(product.plan.scaling, Scaling::PerRun(run) if run <= FLOAT_ORIGIN_RUN);
    let converts = product.sum_type.is_float() && !product.operands[0].is_float();
    // A caller's zero point may be any integer, so nothing bounds such sums.
    short && converts && product.plan.family == Family::Warp && product.dot.a_zeros.is_none()
}
