//! Draws the winners' speed against M, as SVG.

use plotters::prelude::*;

use super::{Basis, Report};

impl Report {
    /// A chart of the winners' speed against M, with a line for each kernel or layer. It shows TFLOP/s, or GB/s if
    /// nothing multiplies.
    pub fn plot(&self) -> String {
        let mut svg = String::new();
        self.draw(&mut svg).expect("drawing into a string cannot fail");
        svg
    }

    fn draw(&self, svg: &mut String) -> Result<(), Box<dyn std::error::Error>> {
        let winners = || self.results.iter().filter_map(|outcome| Some((outcome, outcome.winner.as_ref()?)));
        let multiplies = winners().any(|(_, winner)| winner.tflop_per_s > Some(0.0));
        let mut lines = std::collections::BTreeMap::<&str, Vec<(f64, f64)>>::new();
        for (outcome, winner) in winners() {
            let speed = if multiplies { winner.tflop_per_s } else { winner.gb_per_s };
            lines.entry(&outcome.label).or_default().extend(speed.map(|speed| (outcome.m.max(1) as f64, speed)));
        }
        let (widest, fastest) =
            lines.values().flatten().fold((16.0, 1e-3), |(m, speed), point| (point.0.max(m), point.1.max(speed)));
        let unit = format!("{} {}", self.basis.name(), if multiplies { "TFLOP/s" } else { "GB/s" });
        let title = if self.basis == Basis::Measured {
            self.gpu.clone()
        } else {
            format!("{} (modelled, not measured)", self.gpu)
        };

        let page = SVGBackend::with_string(svg, (900, 560)).into_drawing_area();
        page.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&page)
            .caption(title, ("sans-serif", 22))
            .margin(24)
            .x_label_area_size(44)
            .y_label_area_size(70)
            .build_cartesian_2d((1.0..widest).log_scale().base(2.0), 0.0..fastest * 1.1)?;
        let whole = |m: &f64| format!("{m:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("M")
            .y_desc(unit)
            .x_labels(14)
            .x_label_formatter(&whole)
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .draw()?;
        for (index, (label, mut points)) in lines.into_iter().enumerate() {
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            let style = Palette99::pick(index).stroke_width(2);
            let line = chart.draw_series(LineSeries::new(points, style.filled()).point_size(3))?;
            line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .draw()?;
        Ok(page.present()?)
    }
}
