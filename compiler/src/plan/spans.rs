//! Finds a loop's loads that pick bytes out of the same short span of the same rows, as those of a block format do. One
//! aligned copy of the span then serves them all.

use bittile_formats::DType;

use crate::ir::{Access, Kernel, Op, Position, Reindex, Value};

/// The widest span, and the most that it may be wider than what is read of it, in bytes.
const WIDEST: u32 = 1024;
const MOST_UNREAD: u32 = 64;

/// One load of a span.
pub(crate) struct Member {
    pub load: Value,
    /// From the sum of the span's scalars.
    pub columns: Vec<i32>,
}

pub(crate) struct Span {
    /// Of the first member.
    pub access: Access,
    /// The first row, or a column of rows.
    pub rows: Position,
    pub scalars: Vec<Value>,
    pub members: Vec<Member>,
    /// The elements that the matrix lets one instruction copy, and that the scalars' sum is known to be a multiple of.
    pub run: u32,
    pub unit: u32,
    /// The first column that is needed, rounded down to the unit, and how many are copied.
    pub low: i32,
    pub width: u32,
}

impl Member {
    /// What each bit of a column's number adds to its place, if that is all there is to it.
    pub fn steps(&self) -> Option<Vec<u32>> {
        let bits = 0..self.columns.len().next_power_of_two().ilog2();
        let step = |bit: u32| u32::try_from(self.columns[1 << bit].checked_sub(self.columns[0])?).ok();
        let steps: Vec<u32> = bits.map(step).collect::<Option<_>>()?;
        let place =
            |col: usize| (0..steps.len()).map(|bit| (col >> bit & 1) as i64 * i64::from(steps[bit])).sum::<i64>();
        let holds = |(col, &own): (usize, &i32)| i64::from(own) == i64::from(self.columns[0]) + place(col);
        self.columns.iter().enumerate().all(holds).then_some(steps)
    }
}

/// The spans among `loads` that are copied in longer runs than some of their members would be.
pub(crate) fn find(kernel: &Kernel, loads: &[Value]) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for mut alone in loads.iter().filter_map(|&load| of_one(kernel, load)) {
        let key = |span: &Span| {
            let Access { view, first_row, rows, .. } = span.access;
            (view, first_row, rows, span.rows, kernel.shape(span.members[0].load)[0], span.scalars.clone())
        };
        match spans.iter_mut().find(|span| key(span) == key(&alone)) {
            Some(span) => span.members.append(&mut alone.members),
            None => spans.push(alone),
        }
    }
    spans.into_iter().filter_map(|span| measured(kernel, span)).collect()
}

fn of_one(kernel: &Kernel, load: Value) -> Option<Span> {
    let Op::Load(access) = kernel[load].op else { return None };
    let (view, shape) = (&kernel[access.view], kernel.shape(load));
    let bits = view.dtype.bits();
    // Any other aligned tile may be one that an MMA reads as it lies.
    if view.is_packed() || bits < 8 || kernel.run(&access, shape) * bits == 128 && view.dtype != DType::U8 {
        return None;
    }
    let rows = match access.at[0] {
        Position::Each(rows) if shape[1] > 1 => match kernel[rows].op {
            Op::Reindex(Reindex::Repeat, column) if kernel.shape(column) == [shape[0], 1] => Position::Each(column),
            _ => return None,
        },
        rows => rows,
    };
    let (scalars, mut columns) = kernel.as_scalars_and_columns(access.at[1].value(), shape[1] as usize)?;
    if matches!(access.at[1], Position::From(_)) {
        columns = (0..).zip(columns).map(|(col, first)| first.checked_add(col)).collect::<Option<_>>()?;
    }
    let member = Member { load, columns };
    member.steps()?;
    let run = kernel.longest_run(access.view);
    let unit = scalars.iter().map(|&scalar| 1 << kernel[scalar].facts.zeros).fold(run, u32::min);
    Some(Span { access, rows, scalars, members: vec![member], run, unit, low: 0, width: 0 })
}

fn measured(kernel: &Kernel, span: Span) -> Option<Span> {
    let dtype = kernel[span.access.view].dtype;
    let mut read: Vec<i32> = span.members.iter().flat_map(|member| &member.columns).copied().collect();
    read.sort_unstable();
    read.dedup();
    let (low, bytes) = (read[0] & -(span.unit as i32), dtype.bits() / 8);
    let needed = u32::try_from(read[read.len() - 1].checked_sub(low)?).ok().filter(|&last| last < WIDEST / bytes)? + 1;
    let runs = (needed + span.run - span.unit).div_ceil(span.run);

    let gains = |member: &Member| {
        let Op::Load(access) = kernel[member.load].op else { return false };
        let is_plain = span.members.len() == 1 && matches!(access.at[1], Position::From(_));
        kernel.run(&access, kernel.shape(member.load)) < span.run && (!is_plain || dtype == DType::U8)
    };
    let is_dense = (needed - read.len() as u32) * bytes <= MOST_UNREAD.max(read.len() as u32 * bytes);
    // With an odd number of runs in a row, the rows of one access lie in different banks.
    let width = (runs | 1) * span.run;
    (span.run * bytes >= 4 && is_dense && span.members.iter().any(gains)).then_some(Span { low, width, ..span })
}
