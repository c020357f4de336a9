//! The same load against several servers in turn, and which of their figures differ by more than chance.

use serde::Serialize;

use super::load_run::{Interrupts, LoadTarget};
use super::measure::{MEASURES, Measure};
use super::merge::merge_rounds;
use super::plan::LoadPlan;
use super::report::{LoadReport, rounded};
use super::run::run;

/// With fewer, one of the many figures often seems to differ by chance. More only widen the spread.
pub(crate) const ROUNDS: usize = 5;
/// A smaller share is within the rounding of counts and of histograms, however steady the rounds are.
const MIN_DIFFERENCE: f64 = 0.05;

#[derive(Serialize)]
pub(crate) struct ServerComparison {
    pub ok: bool,
    pub interrupted: bool,
    /// Those that every server finished.
    pub rounds: usize,
    pub differences: Vec<Difference>,
    pub measures: Vec<MeasureSpreads>,
    /// Each server's rounds as one result, in the order of the flags.
    pub servers: Vec<LoadReport>,
}

#[derive(Serialize)]
pub(crate) struct MeasureSpreads {
    #[serde(serialize_with = "measure_key")]
    pub measure: &'static Measure,
    /// None for a server that lacks the figure in some round.
    pub servers: Vec<Option<Spread>>,
}

/// One figure of one server, over the rounds.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Spread {
    pub min: f64,
    pub median: f64,
    pub max: f64,
}

#[derive(Serialize)]
pub(crate) struct Difference {
    #[serde(serialize_with = "measure_key")]
    pub measure: &'static Measure,
    /// Indexes into `servers`. `than` is the earlier one.
    pub server: usize,
    pub than: usize,
    /// The median of `server` less that of `than`.
    pub by: f64,
}

pub(crate) async fn compare_servers(
    targets: &[LoadTarget],
    plan: &LoadPlan,
    interrupts: &Interrupts,
) -> ServerComparison {
    let mut reports = vec![Vec::new(); targets.len()];
    let mut rounds = 0;
    'rounds: while rounds < ROUNDS {
        // Each round starts one server later, so that none always follows the same other one's load.
        for index in (0..targets.len()).map(|turn| (turn + rounds) % targets.len()) {
            let label = format!("round {} of {ROUNDS}, server {}: ", rounds + 1, index + 1);
            let report = run(&targets[index], plan, interrupts, &label).await;
            let stopped = report.interrupted || report.error.is_some();
            reports[index].push(report);
            if stopped {
                break 'rounds;
            }
        }
        rounds += 1;
    }
    reports.retain(|reports| !reports.is_empty());

    let spreads = |measure: &'static Measure| {
        let spread =
            |reports: &Vec<LoadReport>| Spread::of(reports[..rounds].iter().map(measure.of).collect::<Option<_>>()?);
        MeasureSpreads { measure, servers: reports.iter().map(spread).collect() }
    };
    let measures: Vec<_> = MEASURES.iter().map(spreads).filter(|row| row.servers.iter().any(Option::is_some)).collect();
    let servers: Vec<_> = reports.iter().map(|rounds| merge_rounds(rounds)).collect();
    ServerComparison {
        ok: rounds == ROUNDS && servers.iter().all(|server| server.ok),
        interrupted: interrupts.graceful.is_cancelled(),
        rounds,
        differences: if rounds == ROUNDS { measures.iter().flat_map(differences).collect() } else { Vec::new() },
        measures,
        servers,
    }
}

/// Each server with each one before it.
pub(crate) fn pairs(servers: usize) -> impl Iterator<Item = (usize, usize)> {
    (1..servers).flat_map(|server| (0..server).map(move |than| (server, than)))
}

fn differences(row: &MeasureSpreads) -> impl Iterator<Item = Difference> {
    pairs(row.servers.len()).filter_map(|(server, than)| {
        let by = row.servers[server]?.differs_from(row.servers[than]?)?;
        Some(Difference { measure: row.measure, server, than, by })
    })
}

impl Spread {
    fn of(mut figures: Vec<f64>) -> Option<Self> {
        figures.sort_by(f64::total_cmp);
        Some(Self { min: *figures.first()?, median: figures[figures.len() / 2], max: *figures.last()? })
    }

    /// The gap between the medians, if it exceeds both ranges together.
    fn differs_from(self, other: Self) -> Option<f64> {
        let gap = self.median - other.median;
        let chance = (self.max - self.min) + (other.max - other.min);
        (gap.abs() > chance.max(MIN_DIFFERENCE * self.median.max(other.median))).then(|| rounded(gap))
    }
}

fn measure_key<S: serde::Serializer>(measure: &&'static Measure, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(measure.key)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 2,000 comparisons of latencies with a long tail, how many find a difference when `added` is added to one side.
    fn differences_found(added: f64) -> usize {
        let mut random = fastrand::Rng::with_seed(9);
        let mut rounds = |added| Spread::of((0..ROUNDS).map(|_| 5.0 - random.f64().ln() + added).collect()).unwrap();
        (0..2000).filter(|_| rounds(added).differs_from(rounds(0.0)).is_some()).count()
    }

    #[test]
    fn chance_is_hardly_ever_a_difference_and_twenty_milliseconds_always_are() {
        assert!(differences_found(0.0) <= 4);
        assert_eq!(differences_found(20.0), 2000);
    }
}
