//! Which scopes are of one model.
//!
//! A name is only a path, and a checksum of weights depends on how an engine splits them. The hash of the files is
//! the same for all engines, but comes late or never. So scopes are of one model if any of the last two links them.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::name::{Erasure, Reach, ScopeName, Selector};

/// The names that a sidecar knows with their weights, each once and whatever its tenant.
pub(crate) struct Models<'a>(Vec<&'a ScopeName>);

impl<'a> Models<'a> {
    pub(super) fn new(names: impl Iterator<Item = &'a Arc<ScopeName>>) -> Self {
        let described = names.filter(|name| name.weights().is_some());
        let distinct: HashMap<_, _> =
            described.map(|name| ((name.model(), name.weights(), name.files()), &**name)).collect();
        Self(distinct.into_values().collect())
    }

    /// What selects all that is stored of the model with this name.
    pub(crate) fn named(&self, model: &str) -> HashSet<Selector> {
        let named = self.0.iter().filter(|name| name.model() == model);
        self.linked(named.flat_map(|name| name.aliases()).chain([Selector::of_unknown_weights(model)]))
    }

    /// These, and all that the known names link to them.
    pub(crate) fn linked(&self, selectors: impl Iterator<Item = Selector>) -> HashSet<Selector> {
        let mut found: HashSet<Selector> = selectors.collect();
        loop {
            let alike = self.0.iter().filter(|name| name.contents().any(|it| found.contains(&it)));
            let aliases: HashSet<Selector> = alike.flat_map(|name| name.aliases()).collect();
            if aliases.is_subset(&found) {
                return found;
            }
            found.extend(aliases);
        }
    }

    /// For what engines stored before they had hashed their files, where the eraser has not known their weights.
    /// Every sidecar that knows them makes the same erasures.
    pub(crate) fn implied_by(&self, heard: &[Erasure]) -> HashSet<Erasure> {
        let by_selector: HashMap<Selector, &Erasure> = heard.iter().map(|it| (it.selector, it)).collect();
        let implied = |name: &&ScopeName| {
            let of_files = by_selector.get(&name.files()?)?;
            let weights = name.weights().filter(|weights| !by_selector.contains_key(weights))?;
            Some(Erasure::new(weights, of_files.time, Reach::Shared, of_files.id))
        };
        self.0.iter().filter_map(implied).collect()
    }
}
