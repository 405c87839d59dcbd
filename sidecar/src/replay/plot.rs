//! A report as an SVG: hit rate against size, on a logarithmic axis.

use anyhow::Result;
use bytesize::ByteSize;
use plotters::prelude::*;

use super::report::{HitRates, Report};

const FONT: &str = "sans-serif";

pub(crate) fn svg(report: &Report) -> Result<String> {
    let mut text = String::new();
    draw(report, &SVGBackend::with_string(&mut text, (760, 440)).into_drawing_area())?;
    Ok(text)
}

fn draw(report: &Report, area: &DrawingArea<SVGBackend<'_>, plotters::coord::Shift>) -> Result<()> {
    let in_bytes = report.sizes[0].size_bytes.is_some();
    let bounded = report
        .sizes
        .iter()
        .filter_map(|row| Some(((row.size_bytes.or(row.chunks)?.max(1) as f64).log2(), &row.hit_rate)));
    let points: Vec<(f64, &HitRates)> = bounded.collect();
    let (left, right) = (
        points.first().map_or(0.0, |point| point.0) - 0.25,
        points.last().map_or(0.0, |point| point.0) + 0.25,
    );
    let best = report.sizes.last().map_or(0.0, |row| row.hit_rate.lru);

    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(area)
        .caption(format!("Hit rate of {} requests", report.requests), (FONT, 22))
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(left..right, 0.0..(1.1 * best).max(0.01))?;
    let size = |log: &f64| {
        if in_bytes { ByteSize(log.exp2().round() as u64).to_string() } else { format!("{:.0}", log.exp2()) }
    };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(RGBColor(228, 228, 228))
        .label_style((FONT, 15))
        .x_labels(9)
        .x_desc(if in_bytes { "pool size" } else { "pool size, in chunks" })
        .x_label_formatter(&size)
        .y_labels(8)
        .y_desc("chunks hit")
        .y_label_formatter(&|rate| format!("{}%", (1000.0 * rate).round() / 10.0))
        .draw()?;

    let series =
        |rate: fn(&HitRates) -> f64| points.iter().map(|&(size, rates)| (size, rate(rates))).collect();
    let lines: [(&str, RGBColor, u32, Vec<_>); 4] = [
        ("unbounded", RGBColor(110, 110, 110), 0, vec![(left, best), (right, best)]),
        ("optimal", RGBColor(0, 158, 115), 4, series(|rates| rates.optimal)),
        ("learned", RGBColor(0, 114, 178), 4, series(|rates| rates.learned)),
        ("lru", RGBColor(230, 140, 0), 4, series(|rates| rates.lru)),
    ];
    for (name, colour, marker, line) in lines {
        chart
            .draw_series(LineSeries::new(line, colour.filled().stroke_width(2)).point_size(marker))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::LowerRight).label_font((FONT, 15)).background_style(WHITE).draw()?;
    Ok(area.present()?)
}
