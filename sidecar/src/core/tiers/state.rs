//! What is known of each tier, the commands that wait to be carried out, and the pages that tasks hold.
//!
//! The tiers hold pages as a client of the store, so the rules for reservations and views cover them.

use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::control::HoldKind;
use kvsidecar_protocol::messages::TierStatistics;
use kvsidecar_protocol::{ClientId, HoldId, Key};

use super::link::Link;
use super::task::{Command, Header, Held, TaskId, Traits, Work};
use crate::core::miss::Miss;
use crate::core::scopes::{Origin, ScopeName};
use crate::core::store::{Cached, Store, put};

pub(crate) struct Tier {
    pub traits: Traits,
    pub link: Link,
    pub counts: TierStatistics,
    is_down: bool,
    /// No object is read or written before the tier's erasures are, at the start and after an outage.
    awaits_erasures: bool,
    /// For a tier that is only read: the ids of the erasures in its note, which are all that its writers know.
    noted: HashSet<u64>,
    /// The keys that it has yet to remove, and how often. It is not read for them.
    removing: HashMap<Key, u32>,
}

impl Tier {
    pub(crate) fn is_down(&self) -> bool {
        self.is_down
    }

    pub(crate) fn is_ready(&self) -> bool {
        !self.is_down && !self.awaits_erasures
    }

    pub(crate) fn set_health(&mut self, is_up: bool) {
        self.is_down = !is_up;
        if is_up {
            self.link.measure_anew();
        } else {
            self.awaits_erasures = self.traits.has_notes;
        }
    }

    /// `ids` are given if they have changed.
    pub(crate) fn note_erasures_read(&mut self, ids: Option<impl Iterator<Item = u64>>) {
        self.awaits_erasures = false;
        if let Some(ids) = ids.filter(|_| self.traits.is_read_only) {
            self.noted = ids.collect();
        }
    }

    /// Whether one more read may start. An urgent one passes the window.
    pub(crate) fn has_room(&mut self, is_urgent: bool, now: Instant) -> bool {
        !self.awaits_erasures && self.link.has_room(self.traits, is_urgent, now)
    }

    pub(crate) fn why_unserved(&self, store: &Store, origin: &Origin) -> Option<Miss> {
        let Traits { is_read_only, has_notes, .. } = self.traits;
        // Nothing says which erasures the writers of such a tier have heard of.
        let unstamped = (is_read_only && !has_notes).then(|| Origin { stamp: None, ..origin.clone() });
        let is_heard = |id| !is_read_only || self.noted.contains(&id);
        let erasures = store.scopes.erasures().set();
        if erasures.covers(unstamped.as_ref().unwrap_or(origin), store.ages.now(), |it| is_heard(it.id)) {
            return Some(Miss::Cleared);
        }
        store.ages.is_expired(origin.birth).then_some(Miss::Expired)
    }

    pub(crate) fn is_removing(&self, key: &Key) -> bool {
        self.removing.contains_key(key)
    }

    pub(crate) fn begin_removing(&mut self, keys: &[Key]) {
        keys.iter().for_each(|&key| *self.removing.entry(key).or_default() += 1);
    }

    pub(crate) fn end_removing(&mut self, keys: &[Key]) {
        for key in keys {
            let count = self.removing.get_mut(key).expect("a removal ends once");
            *count -= 1;
            if *count == 0 {
                self.removing.remove(key);
            }
        }
    }
}

pub(crate) struct Tiers {
    tiers: Vec<Tier>,
    client: ClientId,
    next_hold: u64,
    next_task: u64,
    /// The reservations that reads have, and whether a tier may have written to each.
    reserved: HashMap<HoldId, bool>,
    commands: Vec<Command>,
}

impl Tiers {
    /// `client` must be attached to the store. Each tier is taken to be up until an event says otherwise.
    pub(crate) fn new(traits: &[Traits], client: ClientId) -> Self {
        let tier = |&traits: &Traits| Tier {
            traits,
            link: Link::default(),
            counts: TierStatistics::default(),
            is_down: false,
            awaits_erasures: traits.has_notes,
            noted: HashSet::new(),
            removing: HashMap::new(),
        };
        let tiers = traits.iter().map(tier).collect();
        Self { tiers, client, next_hold: 0, next_task: 0, reserved: HashMap::new(), commands: Vec::new() }
    }

    pub(crate) fn client(&self) -> ClientId {
        self.client
    }

    pub(crate) fn start(&mut self, tier: usize, work: Work) -> TaskId {
        let task = TaskId(self.next_task);
        self.next_task += 1;
        self.commands.push(Command::Start { task, tier, work });
        task
    }

    pub(crate) fn cancel(&mut self, task: TaskId, tier: usize, is_stalled: bool) {
        self.commands.push(Command::Cancel { task, tier, is_stalled });
    }

    pub(crate) fn take_commands(&mut self) -> Vec<Command> {
        std::mem::take(&mut self.commands)
    }

    /// Pages for a chunk with parts of these lengths, if eviction can make room for all of them.
    pub(crate) fn reserve(&mut self, store: &mut Store, owner: &ScopeName, lengths: &[u64]) -> Option<Held> {
        let holds = self.new_holds(lengths.len());
        let extents = put::reserve_whole(store, (self.client, holds[0]), owner, lengths)?;
        self.reserved.extend(holds.iter().map(|&hold| (hold, true)));
        Some(Held { holds, extents })
    }

    /// For the pages of a chunk that the tier turned out not to have.
    pub(crate) fn note_unwritten(&mut self, holds: &[HoldId]) {
        self.reserved.extend(holds.iter().map(|&hold| (hold, false)));
    }

    /// Whether pages that were reserved for reads have yet to come back.
    pub(crate) fn has_reservations(&self) -> bool {
        !self.reserved.is_empty()
    }

    /// A view of each part of a chunk, with its header. It is no use of the chunk.
    pub(crate) fn view(&mut self, store: &mut Store, key: &Key) -> Option<(Header, Held)> {
        let chunk = Cached::find(store, key)?;
        let parts: Vec<_> = chunk.parts().collect();
        let stamp = Some(store.scopes.erasures().set().stamp(chunk.scope()));
        let origin = Origin { scope: chunk.scope().clone(), birth: chunk.birth(), stamp };
        let header = Header { key: *key, origin, lengths: chunk.lengths() };
        let holds = self.new_holds(parts.len());
        if parts.len() > Header::MAX_PARTS
            || store.clients.check_new_holds(self.client, holds[0], parts.len()).is_err()
        {
            return None;
        }
        holds
            .iter()
            .zip(&parts)
            .for_each(|(&hold, &part)| store.hold(self.client, hold, part, HoldKind::View));
        let extents = parts.iter().flat_map(|&part| store.pages.extents(part)).collect();
        Some((header, Held { holds, extents }))
    }

    pub(crate) fn release(&mut self, store: &mut Store, holds: &[HoldId]) {
        for &id in holds.iter().filter(|&id| self.reserved.remove(id) == Some(true)) {
            let hold = store.clients.get(self.client).ok().and_then(|client| client.hold(id));
            // What a tier has written there, and was not committed, may be an erased object.
            if let Some(hold) = hold.filter(|hold| store.pages[hold.part].chunk.is_none()) {
                store.pages.note_leftovers(hold.part, true);
            }
        }
        store.release(self.client, holds);
    }

    fn new_holds(&mut self, count: usize) -> Vec<HoldId> {
        self.next_hold += count as u64;
        (self.next_hold - count as u64..self.next_hold).map(HoldId).collect()
    }
}

impl std::ops::Deref for Tiers {
    type Target = [Tier];

    fn deref(&self) -> &[Tier] {
        &self.tiers
    }
}

impl std::ops::DerefMut for Tiers {
    fn deref_mut(&mut self) -> &mut [Tier] {
        &mut self.tiers
    }
}
