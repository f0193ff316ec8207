//! Which cgroups get which settings.

use anyhow::{Context, Result};
use downstack_control::agent::{CGROUPS_MAX, Cgroup, Config, Hierarchy, Selector, Settings};
use rustc_hash::FxHashSet;

/// The configuration's rules, and as many more from the control socket. Beyond that, the oldest of
/// those that names no cgroup is dropped.
const RULES_MAX: usize = 2 * CGROUPS_MAX;

/// A cgroup follows the first that names it. With no settings, it is left to the kernel.
pub(super) struct Rules {
    list: Vec<(Selector, Option<Settings>)>,
    configured: Vec<Selector>,
    has_warned: std::cell::Cell<bool>,
}

impl Rules {
    pub(super) fn new(config: &Config) -> Self {
        let list = config.rules.iter().map(|it| (it.cgroups.clone(), Some(it.settings.clone())));
        let configured = config.rules.iter().map(|it| it.cgroups.clone()).collect();
        Self { list: list.collect(), configured, has_warned: false.into() }
    }

    /// Says whether a rule gave that selector settings.
    pub(super) fn forget(&mut self, selector: &Selector) -> bool {
        let at = self.list.iter().position(|(known, _)| known.is_same(selector));
        at.is_some_and(|at| self.list.remove(at).1.is_some())
    }

    pub(super) fn put_first(
        &mut self,
        selector: Selector,
        settings: Option<Settings>,
        hierarchy: &Hierarchy,
    ) -> Result<()> {
        self.forget(&selector);
        if self.list.len() == RULES_MAX {
            let is_spent = |(known, _): &(Selector, _)| {
                !self.configured.contains(known) && known.find(hierarchy).is_empty()
            };
            let oldest = self.list.iter().rposition(is_spent);
            self.list
                .remove(oldest.with_context(|| format!("the agent has {RULES_MAX} rules in use"))?);
        }
        self.list.insert(0, (selector, settings));
        Ok(())
    }

    pub(super) fn apply(&self, hierarchy: &Hierarchy) -> Vec<(Cgroup, &Settings)> {
        let (mut seen, mut wanted) = (FxHashSet::default(), Vec::new());
        for (selector, settings) in &self.list {
            let new = selector.find(hierarchy).into_iter().filter(|it| seen.insert(it.id()));
            wanted.extend(new.filter_map(|cgroup| Some((cgroup, settings.as_ref()?))));
        }
        let has_too_many = wanted.len() > CGROUPS_MAX;
        if !self.has_warned.replace(has_too_many) && has_too_many {
            tracing::warn!(
                "the rules name {} cgroups; only {CGROUPS_MAX} are managed",
                wanted.len()
            );
        }
        wanted.truncate(CGROUPS_MAX);
        wanted
    }

    pub(super) fn unmatched(&self, hierarchy: &Hierarchy) -> Vec<Selector> {
        let selectors = self.list.iter().filter(|(_, settings)| settings.is_some()).map(|it| &it.0);
        selectors.filter(|it| it.find(hierarchy).is_empty()).cloned().collect()
    }
}
