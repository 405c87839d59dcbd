//! The one erasure, whether a client, the command or another sidecar asks for it.
//!
//! Once it is on record, the pool serves none of its chunks and takes none of its objects from a tier. Their pages
//! are then freed and overwritten in the background, our own tiers are purged, and the shared ones are told.

use std::sync::Arc;

use hashbrown::HashSet;
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::{Code, Erased, Fate, Refusal, Selection};
use tracing::{info, warn};

use super::context::Context;
use super::fetch::Fetcher;
use super::keeps::Keeper;
use super::scopes::{Erasure, Reach, ScopeName, Selector};
use super::tiers::{Purge, Purged, Traits};
use super::writes::Writer;

pub(crate) struct Clears {
    /// It starts at a random number, so that no two sidecars make the same erasure.
    nonce: u64,
}

/// How an erasure has come about.
#[derive(Default)]
struct Order {
    /// How far it is to reach, if it is this sidecar's own.
    reach: Option<Reach>,
    /// For a model: what has been erased of it already.
    model: Option<HashSet<Selector>>,
}

impl Clears {
    pub(crate) fn new(random: u64) -> Self {
        Self { nonce: random }
    }

    pub(crate) fn clear(
        &mut self,
        (cx, fetcher, writer): (&mut Context, &mut Fetcher, &mut Writer),
        keeper: &mut Keeper,
        selection: &Selection,
        everywhere: bool,
    ) -> Result<Erased, Refusal> {
        let mut selectors: HashSet<Selector> = HashSet::from([Selector::of(selection)]);
        if let Selection::Model(model) = selection {
            selectors.extend(cx.store.scopes.models().named(model));
        }
        let can_announce = cx.tiers.iter().any(|tier| tier.traits.has_notes && !tier.traits.is_read_only);
        let reach = if everywhere && can_announce { Reach::Shared } else { Reach::Local };
        let erasures = self.make(cx, selectors.iter().copied(), reach);
        let model = matches!(selection, Selection::Model(_)).then(HashSet::new);
        fetcher.stop_warming();
        let count = erase(cx, writer, erasures, Order { reach: Some(reach), model })?;
        // An erasure that leaves a shared tier alone leaves the fleet its names too.
        if reach == Reach::Shared || !can_announce {
            keeper.end_erased(cx, &selectors)?;
        }
        info!(?selection, everywhere, chunks = count, "cleared");
        Ok(Erased { count, fates: cx.tiers.iter().map(|tier| fate(tier.traits, everywhere)).collect() })
    }

    /// For the other names, weights and files that a purge has found among a model's objects.
    pub(crate) fn extend(
        &mut self,
        cx: &mut Context,
        writer: &mut Writer,
        tier: usize,
        purge: &Purge,
        Purged { models }: Purged,
    ) {
        let &Purge::Erased { ref selectors, aliases: Some(reach), .. } = purge else { return };
        models.iter().for_each(|name| cx.store.scopes.remember(name));
        let aliases = cx.store.scopes.models().linked(models.iter().flat_map(ScopeName::aliases));
        let cleared = &mut cx.tiers[tier].counts.cleared_models;
        cleared.extend(models.iter().map(|name| name.model().to_owned()));
        cleared.sort_unstable();
        cleared.dedup();
        if aliases.is_subset(selectors) {
            return;
        }
        let erasures = self.make(cx, &aliases - selectors, reach);
        if erase(cx, writer, erasures, Order { reach: Some(reach), model: Some(selectors.clone()) }).is_err()
        {
            cx.tiers[tier].counts.failed_erasures += 1;
        }
    }

    /// For what a shared tier's note says.
    pub(crate) fn follow(
        &self,
        (cx, fetcher, writer): (&mut Context, &mut Fetcher, &mut Writer),
        mut erasures: Vec<Erasure>,
        is_first_reading: bool,
    ) {
        let scopes = &cx.store.scopes;
        let is_new = |erasure: &Erasure| erasure.reach != Reach::Local && !scopes.erasures().knows(erasure);
        erasures.retain(is_new);
        if erasures.is_empty() {
            return;
        }
        erasures.extend(scopes.models().implied_by(&erasures).into_iter().filter(is_new));
        // A new pod reads all earlier erasures, which must not keep it cold.
        if !is_first_reading {
            fetcher.stop_warming();
        }
        let count = erasures.len();
        match erase(cx, writer, erasures, Order::default()) {
            Ok(chunks) => info!(erasures = count, chunks, "cleared what other sidecars have erased"),
            // After a restart the note has them carried out again.
            Err(refusal) => warn!("{refusal}"),
        }
    }

    fn make(
        &mut self,
        cx: &Context,
        selectors: impl IntoIterator<Item = Selector>,
        reach: Reach,
    ) -> Vec<Erasure> {
        self.nonce = self.nonce.wrapping_add(1);
        selectors
            .into_iter()
            .map(|selector| Erasure::new(selector, cx.store.ages.now(), reach, self.nonce))
            .collect()
    }
}

/// Returns how many chunks the pool had.
fn erase(
    cx: &mut Context,
    writer: &mut Writer,
    erasures: Vec<Erasure>,
    order: Order,
) -> Result<u64, Refusal> {
    // These come first, so that after a crash all that follows from the record is done again.
    cx.store.pages.erase_leftovers();
    if cx.tiers.iter().any(|tier| !tier.traits.is_shared && !tier.traits.is_read_only) {
        cx.store.control.set(Header::Sweeping, 1);
    }
    let (before, now) = (cx.store.scopes.erased().0, cx.store.ages.now());
    let (mut selectors, recorded) = cx.store.scopes.erase(erasures, now);
    let count = cx.store.scopes.erased().0 - before;
    cx.store.reclaim();

    let all_before = (order.reach.is_some() && selectors.contains(&Selector::ALL)).then_some(cx.now);
    let aliases = order.reach.filter(|_| order.model.is_some());
    selectors.extend(order.model.into_iter().flatten());
    let erasures = cx.store.scopes.erasures().set().clone();
    let purge = Arc::new(Purge::Erased { selectors, erasures, all_before, aliases });
    writer.purge_own(cx, &purge);
    if order.reach == Some(Reach::Shared) {
        writer.announce(cx, &purge);
    }
    recorded.map_err(|error| {
        Code::Exhausted.because(format!("cannot record an erasure beside the pool: {error}"))
    })?;
    Ok(count)
}

/// For chunks that are removed by their keys, which needs no listing.
pub(super) fn fate_of_named(traits: Traits) -> Fate {
    fate(Traits { can_list: true, ..traits }, true)
}

fn fate(traits: Traits, everywhere: bool) -> Fate {
    match traits {
        Traits { is_read_only: true, .. } => Fate::OutOfReach,
        Traits { is_shared: false, .. } => Fate::Deleted,
        Traits { has_notes: false, .. } => Fate::OutOfReach,
        _ if !everywhere => Fate::Kept,
        Traits { can_list: true, .. } => Fate::Deleted,
        _ => Fate::Hidden,
    }
}
