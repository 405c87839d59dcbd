//! Which of its objects a tier is to delete, once it has been through them all.

use std::time::Instant;

use hashbrown::HashSet;
use kvsidecar_protocol::Timestamp;

use crate::core::host::is_in_future;
use crate::core::scopes::{ErasureSet, Origin, Reach, ScopeName, Selector};

#[derive(Debug)]
pub(crate) enum Purge {
    /// What was born at this time or before.
    Expired(Timestamp),
    /// What these select and the erasures cover. So it spares what a writer has stored since it heard of them.
    Erased {
        selectors: HashSet<Selector>,
        erasures: ErasureSet,
        /// Given if everything that this sidecar wrote before then is covered, whatever its header says.
        all_before: Option<Instant>,
        /// Given if the models of what it deletes are to be erased under their other names too, and how far.
        aliases: Option<Reach>,
    },
}

impl Purge {
    pub(crate) fn covers(&self, origin: &Origin, now: Timestamp) -> bool {
        match self {
            Self::Expired(time) => origin.birth <= *time || is_in_future(origin.birth, now),
            Self::Erased { selectors, erasures, .. } => {
                origin.scope.selectors().any(|selector| selectors.contains(&selector))
                    && erasures.covers(origin, now, |_| true)
            }
        }
    }

    pub(crate) fn all_before(&self) -> Option<Instant> {
        if let Self::Erased { all_before, .. } = *self { all_before } else { None }
    }

    /// Whether an object of a known birth can be passed over without a look at its header.
    pub(crate) fn spares_birth(&self, birth: Timestamp, now: Timestamp) -> bool {
        matches!(self, Self::Expired(time) if birth > *time && !is_in_future(birth, now))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Purged {
    /// The models of what it has deleted, if they are to be erased under their other names too.
    pub models: HashSet<ScopeName>,
}

impl Purged {
    /// For an object that is deleted. A damaged one has no origin.
    pub(crate) fn add(&mut self, purge: &Purge, origin: Option<&Origin>) {
        if let (Purge::Erased { aliases: Some(_), .. }, Some(origin)) = (purge, origin) {
            self.models.insert(origin.scope.with_tenant(""));
        }
    }
}
