//! Certificate policies (RFC 5280, 6.1). We ask for no policy, so they matter only where a CA requires one.

use std::collections::{BTreeMap, BTreeSet};

use super::der::{self, Reader};
use super::x509::Certificate;

const ANY: &[u8] = &[0x55, 29, 32, 0];

#[derive(Default)]
pub struct Policies<'a> {
    listed: BTreeSet<&'a [u8]>,
    /// From a policy of the issuer to those that stand for it below.
    mappings: BTreeMap<&'a [u8], Vec<&'a [u8]>>,
    limits: Countdowns,
}

/// How many more certificates may follow before each rule takes hold.
#[derive(Clone, Copy)]
struct Countdowns {
    policy_required: usize,
    mapping_forbidden: usize,
    any_forbidden: usize,
}

impl Default for Countdowns {
    fn default() -> Self {
        Self { policy_required: usize::MAX, mapping_forbidden: usize::MAX, any_forbidden: usize::MAX }
    }
}

/// `path` runs from the leaf to the root.
pub fn allow(path: &[&Certificate<'_>]) -> bool {
    let [leaf, intermediates @ .., _root] = path else { return true };
    let mut left = Countdowns::default();
    // The lowest level of the RFC's tree is all that decides whether the tree is empty.
    let mut expected = BTreeSet::from([ANY]);
    for certificate in intermediates.iter().rev() {
        let policies = &certificate.extensions.policies;
        let self_issued = certificate.issuer.der == certificate.subject.der;
        let valid = policies.valid_among(&expected, left.any_forbidden > 0 || self_issued);
        let Some(mapped) = policies.map(valid, left.mapping_forbidden > 0) else { return false };
        expected = mapped;

        let step = |left: usize, limit| left.saturating_sub((!self_issued).into()).min(limit);
        left = Countdowns {
            policy_required: step(left.policy_required, policies.limits.policy_required),
            mapping_forbidden: step(left.mapping_forbidden, policies.limits.mapping_forbidden),
            any_forbidden: step(left.any_forbidden, policies.limits.any_forbidden),
        };
    }
    let policies = &leaf.extensions.policies;
    let required = left.policy_required <= 1 || policies.limits.policy_required == 0;
    !required || !policies.valid_among(&expected, left.any_forbidden > 0).is_empty()
}

impl<'a> Policies<'a> {
    fn valid_among(&self, expected: &BTreeSet<&'a [u8]>, any_counts: bool) -> BTreeSet<&'a [u8]> {
        let named = self.listed.iter().filter(|&&own| own != ANY && (expected.contains(own) || expected.contains(ANY)));
        let inherited = expected.iter().filter(|_| any_counts && self.listed.contains(ANY));
        named.chain(inherited).copied().collect()
    }

    /// The policies that the next certificate may have. `None` for a mapping that is never allowed.
    fn map(&self, valid: BTreeSet<&'a [u8]>, allowed: bool) -> Option<BTreeSet<&'a [u8]>> {
        let mut expected: BTreeSet<_> = valid.iter().copied().filter(|own| !self.mappings.contains_key(own)).collect();
        for (&from, to) in self.mappings.iter().filter(|_| allowed) {
            if from == ANY || to.contains(&ANY) {
                return None;
            }
            if valid.contains(from) || valid.contains(ANY) {
                expected.extend(to);
            }
        }
        Some(expected)
    }

    pub fn read_list(&mut self, mut policies: Reader<'a>) -> Option<()> {
        while !policies.is_empty() {
            self.listed.insert(policies.sequence()?.oid()?).then_some(())?;
        }
        Some(())
    }

    pub fn read_mappings(&mut self, mut mappings: Reader<'a>) -> Option<()> {
        while !mappings.is_empty() {
            let mut pair = mappings.sequence()?;
            self.mappings.entry(pair.oid()?).or_default().push(pair.oid()?);
        }
        Some(())
    }

    pub fn read_constraints(&mut self, mut fields: Reader<'_>) -> Option<()> {
        for (number, limit) in [(0, &mut self.limits.policy_required), (1, &mut self.limits.mapping_forbidden)] {
            if fields.next_is(der::implicit(number)) {
                *limit = countdown(&mut fields, der::implicit(number))?;
            }
        }
        Some(())
    }

    pub fn read_inhibit_any(&mut self, mut value: Reader<'_>) -> Option<()> {
        self.limits.any_forbidden = countdown(&mut value, der::INTEGER)?;
        Some(())
    }
}

/// A negative one is no limit.
fn countdown(reader: &mut Reader<'_>, tag: u8) -> Option<usize> {
    reader.small_integer(tag).map(|count| usize::try_from(count).unwrap_or(usize::MAX))
}
