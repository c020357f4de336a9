//! `apilb status`: the status page's facts, for a terminal.

use std::fmt::{self, Display};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::instances::{Answer, ProcessArgs, answered, ask_each, finish, prefix, to_json};
use super::{Exit, output};
use crate::server::control::ControlRequest;
use crate::server::overview::{FailureSummary, Overview, OverviewCell, OverviewRow, OverviewTable};

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    target: ProcessArgs,
}

pub(crate) fn run(StatusArgs { target }: StatusArgs) -> Result<(), Exit> {
    let mut instances = target.instances()?;
    if target.json {
        // Passed on as it comes, since the process may be a newer version with more to say.
        let answers = ask_each(&mut instances, |instance| Ok(instance.call(&ControlRequest::Status)?));
        output(format_args!("{:#}\n", to_json(&answers, json!({}), Value::clone)));
        return finish(&answers);
    }
    let now = SystemTime::now();
    let answers = ask_each(&mut instances, |instance| Ok(Overview::of(&instance.call(&ControlRequest::Status)?, now)));
    if answered(&answers).next().is_some() {
        output(StatusText(&answers));
    }
    finish(&answers)
}

struct StatusText<'a>(&'a [Answer<Overview>]);

impl Display for StatusText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = || answered(self.0).map(|(host, overview)| (prefix(host), overview));
        for (host, Overview { headline, summary, rates, alerts, .. }) in each() {
            let indent = if host.is_empty() { "" } else { "  " };
            writeln!(f, "{host}apilb is {headline}\n{indent}{summary}\n{indent}{rates}")?;
            alerts.iter().try_for_each(|alert| writeln!(f, "{indent}warning: {alert}"))?;
        }
        let tables =
            answered(self.0).flat_map(|(host, overview)| overview.tables.iter().map(move |table| (host, table)));
        merge_tables(tables).iter().try_for_each(|table| write!(f, "\n{}", TableText(table)))?;
        let has_none = each().all(|(_, overview)| overview.failures.is_empty());
        writeln!(f, "\nRecent handshake failures{}", if has_none { ": none" } else { "" })?;
        for (host, overview) in each() {
            for FailureSummary { cause, circumstances, message, fix } in &overview.failures {
                writeln!(f, "  {host}{cause}: {circumstances}\n    {message}\n    fix: {fix}")?;
            }
        }
        Ok(())
    }
}

/// Makes one table of those with the same title, with a first column for the host where there is one.
pub(super) fn merge_tables<'a>(
    tables: impl Iterator<Item = (&'a Option<String>, &'a OverviewTable)>,
) -> Vec<OverviewTable> {
    let mut merged: Vec<OverviewTable> = Vec::new();
    for (host, table) in tables {
        let at = merged.iter().position(|known| known.title == table.title).unwrap_or_else(|| {
            let columns = Vec::from_iter(host.is_some().then_some("host"));
            merged.push(OverviewTable { title: table.title.clone(), columns, rows: Vec::new(), note: table.note });
            merged.len() - 1
        });
        let (all, absent) = (&mut merged[at], OverviewCell::Text("-".into()));
        // One host may lack a column, as that of versions before a backend has told its own.
        let new: Vec<_> = table.columns.iter().filter(|column| !all.columns.contains(column)).collect();
        all.columns.extend(new);
        all.rows.iter_mut().for_each(|row| row.cells.resize(all.columns.len(), absent.clone()));
        for row in &table.rows {
            let cell = |name: &&str| match (table.columns.iter().position(|column| column == name), host) {
                (Some(index), _) => row.cells[index].clone(),
                (None, Some(host)) if *name == "host" => OverviewCell::Text(host.clone()),
                (None, _) => absent.clone(),
            };
            all.rows.push(OverviewRow { cells: all.columns.iter().map(cell).collect(), remark: row.remark.clone() });
        }
    }
    merged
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
