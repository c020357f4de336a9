//! The front-proxy check as a state machine: whether a result is applied, and when the next check comes.

use std::time::Duration;

use tokio::time::Instant;

use super::check::{CheckResult, ConfigMapRead, Proof};
use crate::upstream::process::FrontProxyVerdict;
use crate::upstream::timing::{
    CHECK_INTERVAL, CHECK_STEP_TIMEOUT, CONFIG_MAP_RETRY, MIN_CHECK_INTERVAL, RBAC_STARTUP, REFUSED_CHECK_INTERVAL,
    URGENT_CHECK_INTERVAL, URGENT_CHECK_STEP_TIMEOUT,
};

/// Checks without a verdict are usual for a moment while an apiserver starts.
const INCONCLUSIVE_BEFORE_WARNING: u32 = 5;

#[derive(Default)]
pub(crate) struct CheckSchedule {
    process: Option<CheckedProcess>,
    /// How many checks in a row have passed without leaving a sentinel.
    without_sentinel: u32,
    /// How many checks in a row have kept users out for want of a verdict.
    inconclusive: u32,
}

/// What is known of the backend since the last sign of a restart.
struct CheckedProcess {
    epoch: u64,
    first_verdict: Instant,
    ignores_groups: bool,
}

/// What a check with a verdict found.
#[derive(Clone, Copy)]
pub(crate) enum Finding {
    Refused { for_groups: bool },
    Accepted { proves_groups: bool, has_sentinel: bool, read_config_map: bool, may_be_starting: bool },
}

#[derive(Clone, Copy)]
pub(crate) struct Situation {
    /// The backend's `epoch` when the check began.
    pub epoch: u64,
    /// A sign of a restart came during the check.
    pub is_outdated: bool,
    /// The backend is in service and has no verdict.
    pub keeps_users_out: bool,
    /// The ConfigMap has been read from some backend.
    pub knows_trust: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub apply: bool,
    /// That users are kept out.
    pub warn: bool,
    /// Until the next check, unless one is asked for.
    pub pause: Duration,
}

pub(crate) fn min_interval(verdict: &FrontProxyVerdict) -> Duration {
    if *verdict == FrontProxyVerdict::Pending { URGENT_CHECK_INTERVAL } else { MIN_CHECK_INTERVAL }
}

pub(crate) fn optional_step_timeout(verdict: &FrontProxyVerdict) -> Duration {
    if *verdict == FrontProxyVerdict::Pending { URGENT_CHECK_STEP_TIMEOUT } else { CHECK_STEP_TIMEOUT }
}

impl Finding {
    pub(crate) fn of(result: &CheckResult) -> Self {
        match result.proof {
            Proof::Refused { for_groups, .. } => Self::Refused { for_groups },
            Proof::Name | Proof::NameAndGroups => Self::Accepted {
                proves_groups: result.proof == Proof::NameAndGroups,
                has_sentinel: result.sentinel.is_some(),
                read_config_map: matches!(result.config_map, ConfigMapRead::Read(_)),
                may_be_starting: result.may_be_starting,
            },
        }
    }
}

impl CheckSchedule {
    /// `finding` is `None` for a check that got no verdict. The last verdict then stands.
    pub(crate) fn next(&mut self, finding: Option<Finding>, situation: Situation) -> Step {
        let wait = |pause| Step { apply: false, warn: false, pause };
        let apply = |pause| Step { apply: true, warn: false, pause };
        let count = |count: u32, again: bool| if again { count.saturating_add(1) } else { 0 };
        let lacks_sentinel = matches!(finding, Some(Finding::Accepted { has_sentinel: false, .. }));
        self.without_sentinel = count(self.without_sentinel, lacks_sentinel);
        self.inconclusive = count(self.inconclusive, finding.is_none() && situation.keeps_users_out);

        let Some(finding) = finding else {
            return Step { warn: self.inconclusive == INCONCLUSIVE_BEFORE_WARNING, ..wait(MIN_CHECK_INTERVAL) };
        };
        // Once, a lost sentinel may be a restart in the middle of the check.
        if situation.is_outdated || self.without_sentinel == 1 {
            return wait(URGENT_CHECK_INTERVAL);
        }
        self.process.take_if(|process| process.epoch != situation.epoch);
        let fresh = CheckedProcess { epoch: situation.epoch, first_verdict: Instant::now(), ignores_groups: false };
        let process = self.process.get_or_insert(fresh);
        let Finding::Accepted { proves_groups, read_config_map, may_be_starting, .. } = finding else {
            process.ignores_groups |= matches!(finding, Finding::Refused { for_groups: true });
            return apply(REFUSED_CHECK_INTERVAL);
        };
        if process.ignores_groups && !proves_groups && !read_config_map {
            return wait(REFUSED_CHECK_INTERVAL);
        }
        process.ignores_groups = false;
        let age = process.first_verdict.elapsed();
        if read_config_map || situation.knows_trust {
            apply(CHECK_INTERVAL)
        } else if may_be_starting && age < RBAC_STARTUP {
            wait(CONFIG_MAP_RETRY)
        } else {
            apply(age.clamp(CONFIG_MAP_RETRY, CHECK_INTERVAL))
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const NEW: Situation = Situation { epoch: 0, is_outdated: false, keeps_users_out: true, knows_trust: false };

    fn accepted(proves_groups: bool, read_config_map: bool) -> Option<Finding> {
        Some(Finding::Accepted { proves_groups, has_sentinel: true, read_config_map, may_be_starting: false })
    }

    #[tokio::test(start_paused = true)]
    async fn a_result_from_before_a_sign_of_a_restart_is_not_applied() {
        let mut schedule = CheckSchedule::default();
        assert!(!schedule.next(accepted(true, true), Situation { is_outdated: true, ..NEW }).apply);
        let step = schedule.next(accepted(true, true), Situation { epoch: 1, ..NEW });
        assert_eq!((step.apply, step.pause), (true, CHECK_INTERVAL));
    }

    #[tokio::test(start_paused = true)]
    async fn users_wait_only_briefly_for_a_starting_apiservers_config_map() {
        let (proves_groups, read_config_map) = (false, false);
        let starting =
            Some(Finding::Accepted { proves_groups, has_sentinel: true, read_config_map, may_be_starting: true });
        let mut schedule = CheckSchedule::default();
        assert!(!schedule.next(starting, NEW).apply);
        assert!(CheckSchedule::default().next(starting, Situation { knows_trust: true, ..NEW }).apply);
        advance(RBAC_STARTUP).await;
        assert!(schedule.next(starting, NEW).apply);
    }

    #[tokio::test(start_paused = true)]
    async fn an_unread_config_map_is_tried_again_ever_more_rarely() {
        let mut schedule = CheckSchedule::default();
        let mut pauses = Vec::new();
        for _ in 0..11 {
            let step = schedule.next(accepted(true, false), NEW);
            pauses.push(step.pause.as_millis());
            advance(step.pause).await;
        }
        assert_eq!(pauses, [250, 250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000, 60_000, 60_000]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_proof_of_the_name_lifts_any_refusal_but_one_for_the_groups() {
        let mut schedule = CheckSchedule::default();
        assert!(schedule.next(Some(Finding::Refused { for_groups: false }), NEW).apply);
        assert!(schedule.next(accepted(false, false), NEW).apply);
        assert!(schedule.next(Some(Finding::Refused { for_groups: true }), NEW).apply);
        assert!(!schedule.next(accepted(false, false), NEW).apply);
        assert!(schedule.next(accepted(false, false), Situation { epoch: 1, ..NEW }).apply);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lost_sentinel_costs_one_more_check() {
        let lost = Some(Finding::Accepted {
            proves_groups: true,
            has_sentinel: false,
            read_config_map: true,
            may_be_starting: false,
        });
        let mut schedule = CheckSchedule::default();
        assert_eq!([(); 3].map(|()| schedule.next(lost, NEW).apply), [false, true, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn checks_without_a_verdict_warn_once_and_only_if_they_keep_users_out() {
        for keeps_users_out in [true, false] {
            let mut schedule = CheckSchedule::default();
            let steps: Vec<_> = (0..20).map(|_| schedule.next(None, Situation { keeps_users_out, ..NEW })).collect();
            assert!(steps.iter().all(|step| !step.apply));
            assert_eq!(steps.iter().filter(|step| step.warn).count(), usize::from(keeps_users_out));
        }
    }
}
