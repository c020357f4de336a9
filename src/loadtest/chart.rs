//! Line charts and stacked bars as inline SVG. The page's style sheet gives the colours.

use maud::{Markup, html};

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 240.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = HEIGHT - 26.0;
/// With more points than this, a dot on each would hide the line.
const MAX_DOTS: usize = 80;
/// Of a bar, with its name above it.
const ROW_HEIGHT: f64 = 40.0;
const BAR_HEIGHT: f64 = 14.0;

pub(crate) struct Series {
    pub label: String,
    /// CSS classes.
    pub style: String,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy)]
pub(crate) enum XAxis {
    /// Up to this many, so that charts above each other line up.
    Seconds(f64),
    /// The nines of a percentile: 1 is 90%, 2 is 99%.
    Nines,
    /// The loads of a search's steps.
    Load,
}

/// A vertical line, at this place on the x axis.
pub(crate) struct Marker {
    pub at: f64,
    pub label: String,
}

pub(crate) struct Bar {
    pub label: String,
    /// The name of each part, which is also its CSS class, and its milliseconds.
    pub parts: Vec<(&'static str, f64)>,
}

pub(crate) fn chart(title: &str, x_axis: XAxis, series: &[Series], markers: &[Marker]) -> Markup {
    let points = || series.iter().flat_map(|series| &series.points);
    let (widest, highest) = points().fold((0.0, 0.0), |(right, top), (x, y)| (x.max(right), y.max(top)));
    let across = match x_axis {
        XAxis::Seconds(end) => ticks(end, 10.0),
        XAxis::Load => ticks(widest.max(10.0), 10.0),
        XAxis::Nines => (0..=(widest - 0.01).ceil().clamp(1.0, 9.0) as u8).map(f64::from).collect(),
    };
    let up = ticks(highest, 5.0);
    let x = |value: f64| format!("{:.1}", LEFT + (RIGHT - LEFT) * value / across[across.len() - 1]);
    let y = |value: f64| format!("{:.1}", BOTTOM - (BOTTOM - TOP) * value / up[up.len() - 1]);
    let name = |value: f64| match x_axis {
        XAxis::Seconds(_) => format!("{} s", short(value)),
        XAxis::Load => short(value),
        XAxis::Nines => format!("{}%", short(100.0 - 100.0 / 10f64.powf(value))),
    };
    html! {
        figure {
            figcaption {
                h2 { (title) }
                @if series.len() > 1 {
                    @for series in series { span class={ "key " (series.style) } { (series.label) } }
                }
            }
            @if points().next().is_none() { p.quiet { "No samples." } } @else {
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                    @for &tick in &up {
                        line x1=(LEFT) x2=(RIGHT) y1=(y(tick)) y2=(y(tick)) {}
                        text x=(LEFT - 8.0) y=(y(tick)) dy="4" text-anchor="end" { (short(tick)) }
                    }
                    @for &tick in &across { text x=(x(tick)) y=(HEIGHT - 6.0) text-anchor="middle" { (name(tick)) } }
                    @for Marker { at, label } in markers {
                        g.marker {
                            line x1=(x(*at)) x2=(x(*at)) y1=(TOP - 4.0) y2=(BOTTOM) {}
                            text x=(x(*at)) y=(TOP - 9.0) text-anchor="middle" { (label) }
                        }
                    }
                    @for series in series {
                        g class=(series.style) {
                            polyline points={ @for point in &series.points { (x(point.0)) "," (y(point.1)) " " } } {}
                            @if series.points.len() <= MAX_DOTS {
                                @for point in &series.points {
                                    circle cx=(x(point.0)) cy=(y(point.1)) r="2.5" {
                                        title { (series.label) " at " (name(point.0)) ": " (short(point.1)) }
                                    }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

pub(crate) fn stacked_bars(title: &str, bars: &[Bar]) -> Markup {
    let Some(first) = bars.first() else { return html! {} };
    let sum = |parts: &[(&str, f64)]| parts.iter().map(|(_, ms)| ms).sum::<f64>();
    let across = ticks(bars.iter().map(|bar| sum(&bar.parts)).fold(0.0, f64::max), 10.0);
    let width = |ms: f64| (RIGHT - LEFT) * ms.max(0.0) / across[across.len() - 1];
    let x = |ms: f64| format!("{:.1}", LEFT + width(ms));
    let bottom = ROW_HEIGHT * bars.len() as f64 + 6.0;
    html! {
        figure {
            figcaption { h2 { (title) } @for (name, _) in &first.parts { span class={ "key part " (name) } { (name) } } }
            svg viewBox={ "0 0 " (WIDTH) " " (bottom + 20.0) } role="img" aria-label=(title) {
                @for &tick in &across {
                    line x1=(x(tick)) x2=(x(tick)) y1="0" y2=(bottom) {}
                    text x=(x(tick)) y=(bottom + 14.0) text-anchor="middle" { (short(tick)) }
                }
                @for (row, bar) in bars.iter().enumerate() {
                    @let top = ROW_HEIGHT * (row + 1) as f64 - BAR_HEIGHT;
                    text x=(LEFT + 4.0) y=(top - 5.0) { (bar.label) }
                    @for (index, (name, ms)) in bar.parts.iter().enumerate() {
                        rect class=(name) x=(x(sum(&bar.parts[..index]))) y=(top) width=(format!("{:.1}", width(*ms))) height=(BAR_HEIGHT) {
                            title { (name) ": " (short(*ms)) " ms" }
                        }
                    }
                }
            }
        }
    }
}

/// Round numbers from 0 to at least `max`, in no more than `steps` steps.
fn ticks(max: f64, steps: f64) -> Vec<f64> {
    let max = if max > 0.0 { max.clamp(1e-3, 1e15) } else { steps };
    let magnitude = 10f64.powf((max / steps).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|digit| digit * magnitude).into_iter().find(|step| step * steps >= max);
    let step = step.unwrap_or(10.0 * magnitude);
    (0..=(max / step).ceil() as u8).map(|index| f64::from(index) * step).collect()
}

fn short(value: f64) -> String {
    ((value * 1e5).round() / 1e5).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_end_on_a_round_number_past_the_data() {
        assert_eq!(ticks(200.0, 4.0), [0.0, 50.0, 100.0, 150.0, 200.0]);
        assert_eq!(ticks(201.0, 4.0), [0.0, 100.0, 200.0, 300.0]);
        assert_eq!(ticks(0.0, 4.0), [0.0, 1.0, 2.0, 3.0, 4.0]);
        assert!(ticks(f64::MAX, 4.0).len() <= 5);
    }
}
