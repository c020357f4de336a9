//! `apilb status`: the status page's facts, for a terminal.

use std::fmt::{self, Display};
use std::time::SystemTime;

use super::control::ProcessArgs;
use super::{Exit, output};
use crate::server::control::ControlRequest;
use crate::server::overview::{Overview, OverviewCell, OverviewTable};

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    target: ProcessArgs,
}

pub(crate) fn run(StatusArgs { target }: StatusArgs) -> Exit {
    let text = if target.json {
        // Passed on as it comes, since the process may be a newer version with more to say.
        target.call(&ControlRequest::Status).map(|status: serde_json::Value| format!("{status:#}\n"))
    } else {
        target
            .call(&ControlRequest::Status)
            .map(|status| StatusText(Overview::of(&status, SystemTime::now())).to_string())
    };
    text.map(output).err().unwrap_or(Exit::Success)
}

struct StatusText(Overview);

impl Display for StatusText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(overview) = self;
        writeln!(f, "apilb is {}\n{}", overview.headline, overview.summary)?;
        writeln!(f, "{}", overview.rates)?;
        overview.alerts.iter().try_for_each(|alert| writeln!(f, "warning: {alert}"))?;
        overview.tables.iter().try_for_each(|each| write!(f, "\n{}", TableText(each)))?;
        writeln!(f, "\nRecent handshake failures{}", if overview.failures.is_empty() { ": none" } else { "" })?;
        for failure in &overview.failures {
            writeln!(
                f,
                "  {}: {}\n    {}\n    fix: {}",
                failure.cause, failure.circumstances, failure.message, failure.fix
            )?;
        }
        Ok(())
    }
}

pub(super) struct TableText<'a>(pub &'a OverviewTable);

impl Display for TableText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(table) = self;
        let width = |column: usize| {
            let cells = table.rows.iter().map(|row| row.cells[column].to_string().chars().count());
            cells.fold(table.columns[column].len(), usize::max)
        };
        let widths: Vec<_> = (0..table.columns.len()).map(width).collect();
        let line = |f: &mut fmt::Formatter<'_>, texts: Vec<String>| {
            let padded = texts.iter().zip(&widths).enumerate().map(|(column, (text, &width))| {
                match table.rows.first().map(|row| &row.cells[column]) {
                    Some(cell) if cell.is_number() => format!("  {text:>width$}"),
                    _ => format!("  {text:<width$}"),
                }
            });
            writeln!(f, "{}", padded.collect::<String>().trim_end())
        };
        writeln!(f, "{}", table.title)?;
        line(f, table.columns.iter().map(|column| column.to_uppercase()).collect())?;
        for row in &table.rows {
            line(f, row.cells.iter().map(OverviewCell::to_string).collect())?;
            row.remark.iter().try_for_each(|remark| writeln!(f, "    {remark}"))?;
        }
        table.note.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}
