//! `apilb top`: who causes the load.

use std::time::Duration;

use console::{Alignment, Term, measure_text_width, pad_str, style, truncate_str};
use serde::Deserialize;
use serde_json::{Value, json};

use super::instances::{Answer, Instance, ProcessArgs, answered, ask_each, finish, prefix, to_json};
use super::{Exit, output};
use crate::server::control::ControlRequest;
use crate::server::overview::{self, OverviewTable};
use crate::telemetry::clients::TopReport;
use crate::text::printable;

/// Workers report this often.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct TopArgs {
    #[command(flatten)]
    target: ProcessArgs,
}

pub(crate) fn run(TopArgs { target }: TopArgs) -> Result<(), Exit> {
    let (terminal, mut instances) = (Term::stdout(), target.instances()?);
    let answers = ask(&mut instances);
    if target.json {
        // Each is passed on as it comes, since the process may be a newer version with more to say.
        output(format_args!("{:#}\n", to_json(&answers, json!(sum(&answers)), Value::clone)));
    } else if answered(&answers).next().is_some() {
        if terminal.is_term() {
            return follow(&mut instances, answers, &terminal);
        }
        output(lines(&sum(&answers), usize::MAX, usize::MAX).join("\n") + "\n");
    }
    finish(&answers)
}

fn ask(instances: &mut [Instance]) -> Vec<Answer<Value>> {
    ask_each(instances, |instance| {
        let top: Value = instance.call(&ControlRequest::Top)?;
        TopReport::deserialize(&top).map_err(|error| format!("no readable answer: {error}"))?;
        Ok(top)
    })
}

fn sum(answers: &[Answer<Value>]) -> TopReport {
    let reports = answered(answers).filter_map(|(_, top)| TopReport::deserialize(top).ok());
    reports.reduce(TopReport::plus).unwrap_or_default()
}

/// Redraws until a signal ends the process. The terminal's modes are left alone, so there is nothing to restore, and
/// the last table stays on the screen to be copied from.
fn follow(instances: &mut [Instance], mut answers: Vec<Answer<Value>>, terminal: &Term) -> Result<(), Exit> {
    const HOME: &str = "\x1b[H";
    const CLEAR_LINE: &str = "\x1b[2K";
    const CLEAR_BELOW: &str = "\x1b[J";
    loop {
        let (height, width) = terminal.size();
        // The cursor rests on the last line.
        let (height, width) = (usize::from(height).saturating_sub(1), usize::from(width));
        let mut shown = Vec::new();
        for (host, failure) in answers.iter().filter_map(|(host, answer)| Some((host, answer.as_ref().err()?))) {
            shown.extend(failure.message.lines().map(|line| printable(&(prefix(host) + line), width)));
        }
        if answered(&answers).next().is_some() {
            shown.extend(lines(&sum(&answers), width, height.saturating_sub(shown.len())));
        }
        let lines = shown.iter().take(height).map(|line| format!("{CLEAR_LINE}{}\n", truncate_str(line, width, "...")));
        if terminal.write_str(&format!("{HOME}{}{CLEAR_BELOW}", lines.collect::<String>())).is_err() {
            return Ok(());
        }
        std::thread::sleep(REFRESH_INTERVAL);
        answers = ask(instances);
    }
}

/// As many whole clients as fit in `height`. A name that is too long for its column is not cut, since it is there to be
/// pasted: it gets a line of its own.
fn lines(top: &TopReport, width: usize, height: usize) -> Vec<String> {
    let OverviewTable { columns, rows, note, .. } = overview::clients(top);
    let texts: Vec<Vec<_>> = rows.iter().map(|row| row.cells.iter().map(ToString::to_string).collect()).collect();
    let headings: Vec<_> = columns.iter().map(|column| column.to_uppercase()).collect();
    let widest = |column: usize| texts.iter().chain([&headings]).map(|row| measure_text_width(&row[column])).max();
    let widths: Vec<_> = (0..columns.len()).filter_map(widest).collect();
    let gap = if widths.iter().map(|column| column + 2).sum::<usize>() <= width { 2 } else { 1 };
    let name_width = widths[0].min(width.saturating_sub(widths[1..].iter().map(|column| column + gap).sum()));
    let line = |name: &str, cells: &[String]| {
        let figures = cells.iter().zip(&widths).skip(1);
        let figures = figures.map(|(text, width)| pad_str(text, width + gap, Alignment::Right, None));
        format!("{}{}", pad_str(name, name_width, Alignment::Left, None), figures.collect::<String>())
    };

    let mut lines = vec![overview::rates(&top.total), String::new()];
    if rows.is_empty() {
        lines.push("No client has been active lately.".to_owned());
        return lines;
    }
    lines.push(style(line(&headings[0], &headings)).reverse().to_string());
    let footer = Vec::from_iter(note.into_iter().flat_map(|note| [String::new(), style(note).dim().to_string()]));
    for (row, cells) in rows.iter().zip(&texts) {
        let name = &cells[0];
        let fits = measure_text_width(name) <= name_width;
        let mut client = if fits { vec![line(name, cells)] } else { vec![name.clone(), line("", cells)] };
        client.extend(row.remark.iter().map(|remark| style(format!("  {remark}")).dim().to_string()));
        if lines.len() + client.len() + footer.len() > height {
            break;
        }
        lines.extend(client);
    }
    lines.extend(footer);
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::clients::{ClientReport, TrafficReport};

    #[test]
    fn figures_and_whole_names_fit_a_small_terminal() {
        let names = ["user:system:serviceaccount:kube-system:horizontal-pod-autoscaler", "user:山田太郎", "user:a"];
        let load = || TrafficReport {
            requests_per_second: 123_456.0,
            bytes_per_second: 987e6,
            backend_seconds_per_second: 1500.0,
            watches: 100_000,
            connections: 3,
            ..TrafficReport::default()
        };
        let clients = names.iter().cycle().take(30).map(|name| ClientReport {
            who: Some(name.to_string()),
            user_agent: None,
            mostly: Some("list pods".into()),
            addresses: 150,
            last_address: None,
            load: load(),
        });
        let top = TopReport { total: load(), clients: clients.collect() };
        for width in [80, 120] {
            let lines = lines(&top, width, 23);
            assert!(lines.len() <= 23 && lines.iter().all(|line| measure_text_width(line) <= width), "{lines:#?}");
            assert!(names.iter().all(|name| lines.iter().any(|line| line.starts_with(name))), "{lines:#?}");
            let mut ends = lines[2..].iter().filter(|line| line.contains("987M")).map(|line| measure_text_width(line));
            assert!(ends.all(|end| end == measure_text_width(&lines[2])), "{lines:#?}");
        }
    }
}
