//! Lays the panels and tables out in the room that there is. All of it fits in 80 by 24, with a few rows each.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::{RenderDirection, Sparkline, Widget};

use super::panels::{self, Lines};
use super::tables;
use super::watch::Watch;
use crate::cli::show::printable;

/// A wider screen would only pull figures away from their names.
const WIDEST: u16 = 132;
const GUTTER: u16 = 3;
/// With its title.
const HISTORY_ROWS: std::ops::RangeInclusive<u16> = 3..=11;

/// A strip of the screen: one table, or two panels side by side.
struct Band {
    columns: Vec<Lines>,
    height: usize,
}

pub(crate) fn full_height(watch: &Watch) -> u16 {
    bands(watch, WIDEST).iter().map(|band| band.height + 1).sum::<usize>().try_into().unwrap_or(u16::MAX)
}

pub(crate) fn draw(watch: &Watch, buffer: &mut Buffer) {
    let mut rest = Rect { width: buffer.area.width.min(WIDEST), ..buffer.area };
    let mut bands = bands(watch, rest.width);
    let needed = |bands: &[Band]| bands.iter().map(|band| band.height).sum::<usize>();
    let gap = u16::from(needed(&bands) + bands.len() - 1 <= rest.height.into());
    // Whichever has the most rows to spare gives one up.
    while needed(&bands) > rest.height.into() {
        let least = |band: &Band| if band.columns.len() == 1 { 3 } else { 5 };
        let longest = bands
            .iter_mut()
            .filter(|band| band.height > least(band))
            .max_by_key(|band| band.height - least(band));
        let Some(longest) = longest else { break };
        longest.height -= 1;
    }

    for Band { columns, height } in bands {
        let area = take(&mut rest, height as u16);
        let areas = Layout::horizontal(vec![Constraint::Fill(1); columns.len()]).spacing(GUTTER).split(area);
        for (mut lines, &area) in columns.into_iter().zip(areas.iter()) {
            if lines.len() > height {
                let hidden = lines.drain(height - 1..).count();
                lines.push(format!("and {hidden} more").dim().into());
            }
            Text::from(lines).render(area, buffer);
        }
        take(&mut rest, gap);
    }
    if rest.height >= *HISTORY_ROWS.start() && !watch.history.is_empty() {
        history(watch, take(&mut rest, *HISTORY_ROWS.end()), buffer);
    }
}

fn take(rest: &mut Rect, rows: u16) -> Rect {
    let taken = Rect { height: rows.min(rest.height), ..*rest };
    *rest = Rect { y: taken.bottom(), height: rest.height - taken.height, ..*rest };
    taken
}

fn bands(watch: &Watch, width: u16) -> Vec<Band> {
    let (stats, half, width) = (&watch.stats, usize::from(width.saturating_sub(GUTTER) / 2), width.into());
    let bands = [
        vec![vec![headline(watch, width)]],
        vec![panels::pool(watch, half), panels::lookups(watch, half)],
        vec![panels::misses(watch, half), panels::curve(watch, half)],
        vec![tables::models(stats, width)],
        vec![tables::tenants(stats, width)],
        vec![tables::tiers(stats, width)],
        vec![tables::unshared(stats, width)],
        vec![tables::mismatches(stats, width)],
    ];
    let band =
        |columns: Vec<Lines>| Band { height: columns.iter().map(Vec::len).max().unwrap_or(0), columns };
    bands.into_iter().map(band).filter(|band| band.height > 0).collect()
}

fn headline(watch: &Watch, width: usize) -> Line<'static> {
    if let Some(fault) = &watch.fault {
        return format!("{:<width$}", format!("Out of date: {}", printable(fault)))
            .white()
            .on_red()
            .bold()
            .into();
    }
    let stats = &watch.stats;
    if let Some(reason) = &stats.refused_settings {
        return format!("The new settings are refused: {}", printable(reason)).red().bold().into();
    }
    let name = format!("kvsidecar {}  ", printable(&stats.version));
    let state = format!("  clients {}  pins {}  epoch {}", stats.clients, stats.pins, stats.epoch);
    let room = width.saturating_sub(name.len() + state.len());
    Line::from(vec![name.bold(), format!("{:<room$}", tables::fit(&watch.socket, room)).dim(), state.into()])
}

fn history(watch: &Watch, mut area: Rect, buffer: &mut Buffer) {
    panels::title("Hit rate each second, 0 to 100%", area.width.into()).render(take(&mut area, 1), buffer);
    let bars = watch.history.iter().map(|rate| (rate.unwrap_or(0.0) * 1000.0) as u64);
    Sparkline::default()
        .data(bars)
        .max(1000)
        .direction(RenderDirection::RightToLeft)
        .green()
        .render(area, buffer);
}

#[cfg(test)]
mod tests {
    use kvsidecar_protocol::messages::{Mismatch, Statistics, TenantStatistics, TierStatistics, Traffic};

    use super::*;

    #[test]
    fn a_crowded_screen_keeps_each_part_at_80_by_24_and_any_size_can_be_drawn() {
        let name = |number| format!("模型\u{1b}[2J{}{number}", "long/".repeat(50));
        let stats = Statistics {
            misses: (0..8).map(|number| (number.to_string(), u64::MAX / 8)).collect(),
            traffic: (0..65).map(|number| Traffic { model: name(number), ..Default::default() }).collect(),
            tiers: (0..8).map(|number| TierStatistics { name: name(number), ..Default::default() }).collect(),
            tenants: (0..65)
                .map(|number| TenantStatistics { name: name(number), ..Default::default() })
                .collect(),
            mismatches: vec![Mismatch { field: name(0), ..Default::default() }; 8],
            ..Statistics::default()
        };
        let mut watch = Watch::new("socket".as_ref(), stats.clone());
        watch.update(Ok(stats), std::time::Instant::now());
        let drawn = |width, height| {
            let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
            draw(&watch, &mut buffer);
            buffer.content.iter().map(|cell| cell.symbol()).collect::<String>()
        };
        let text = drawn(80, 24);
        for part in
            ["Pool", "Why lookups missed", "Models", "Tenants", "Tiers", "Engines that differ", " more"]
        {
            assert!(text.contains(part), "{part}");
        }
        assert!(text.trim_end().ends_with(" more"), "the last table has lost its last line");
        assert!(drawn(300, 120).contains("\\u{1b}[2J"));
        for (width, height) in [(0, 0), (1, 1), (2, 50), (200, 2), (40, 12)] {
            drawn(width, height);
        }
    }
}
