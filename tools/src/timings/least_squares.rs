//! Levenberg-Marquardt for a handful of unknowns, each expected to lie within about 1 of zero.
//!
//! That expectation weighs as much as one observation with the residuals' own spread. So an unknown that the data say
//! nothing of stays at zero, and exact data are met exactly.

const ITERATIONS: usize = 200;
const DERIVATIVE_STEP: f64 = 1e-6;
/// Keeps the equations solvable when the fit is exact.
const LEAST_NOISE: f64 = 1e-6;

type Matrix = Vec<Vec<f64>>;

pub(super) struct Solution {
    pub values: Vec<f64>,
    /// The standard error of each value. It is 1 for those that the data say nothing of.
    pub errors: Vec<f64>,
}

pub(super) fn root_mean_square(values: &[f64]) -> f64 {
    (dot(values, values) / values.len() as f64).sqrt()
}

/// The `unknowns` values that make `residuals` smallest.
pub(super) fn solve(unknowns: usize, residuals: impl Fn(&[f64]) -> Vec<f64>) -> Solution {
    let mut solution = Solution { values: vec![0.0; unknowns], errors: Vec::new() };
    let mut damping = 1.0;
    for _ in 0..ITERATIONS {
        let values = &solution.values;
        let current = residuals(values);
        let variance = root_mean_square(&current).max(LEAST_NOISE).powi(2);
        let slopes: Matrix = (0..unknowns).map(|index| slope(&residuals, values, &current, index)).collect();
        let covariance = inverse(normal_matrix(&slopes, variance));
        solution.errors = (0..unknowns).map(|index| (variance * covariance[index][index]).sqrt()).collect();

        let gradient: Vec<f64> =
            slopes.iter().zip(values).map(|(slope, value)| dot(slope, &current) + variance * value).collect();
        let damped = inverse(normal_matrix(&slopes, variance + damping));
        let trial: Vec<f64> = damped.iter().zip(values).map(|(row, value)| value - dot(row, &gradient)).collect();
        let cost = |values: &[f64], residuals: &[f64]| dot(residuals, residuals) + variance * dot(values, values);
        if cost(&trial, &residuals(&trial)) < cost(values, &current) {
            solution.values = trial;
            damping /= 3.0;
        } else {
            damping *= 4.0;
        }
    }
    solution
}

/// How each residual changes with one unknown.
fn slope(residuals: impl Fn(&[f64]) -> Vec<f64>, values: &[f64], current: &[f64], index: usize) -> Vec<f64> {
    let mut nudged = values.to_vec();
    nudged[index] += DERIVATIVE_STEP;
    residuals(&nudged).iter().zip(current).map(|(after, before)| (after - before) / DERIVATIVE_STEP).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn normal_matrix(slopes: &Matrix, diagonal: f64) -> Matrix {
    let mut matrix: Matrix = slopes.iter().map(|a| slopes.iter().map(|b| dot(a, b)).collect()).collect();
    matrix.iter_mut().enumerate().for_each(|(index, row)| row[index] += diagonal);
    matrix
}

/// Gauss-Jordan in place. A positive definite matrix needs no pivoting.
fn inverse(mut matrix: Matrix) -> Matrix {
    for index in 0..matrix.len() {
        let pivot = std::mem::replace(&mut matrix[index][index], 1.0);
        matrix[index].iter_mut().for_each(|entry| *entry /= pivot);
        let pivot_row = matrix[index].clone();
        for (_, row) in matrix.iter_mut().enumerate().filter(|&(other, _)| other != index) {
            let factor = std::mem::take(&mut row[index]);
            row.iter_mut().zip(&pivot_row).for_each(|(entry, above)| *entry -= factor * above);
        }
    }
    matrix
}
