//! Estimates from the traffic how likely each chunk is to be used again and how soon, and picks the leaf that
//! promises the fewest hits for the time that it would be held.

use kvsidecar_protocol::control::{Header, POLICY_ROWS};

use super::census::{self, Census};
use super::class::{Class, Label};
use super::forecast::Forecast;
use super::history::{Fingerprint, History};
use super::lead::{Lead, pack, unpack};
use super::leaves::{Leaves, Rank};
use super::requests::{Link, Pool, Requests};
use super::usage::{Call, Usage};
use crate::core::host::Control;
use crate::core::ids::{ChunkId, TenantId};

/// A prime, so that sessions which are counted up in any steps spread over the table.
const SESSIONS: usize = 8191;
/// A chunk is a newcomer for this many requests after its use, or for this fraction of the age of LRU's choice.
const NEWCOMER_REQUESTS: u32 = 2;
const NEWCOMER_SHARE: u32 = 8;

pub(crate) struct Learner {
    history: History,
    census: Census,
    forecast: Forecast,
    fitted_at: u32,
    lead: Lead,
    /// Sessions with their last requests. Each has one place, which a later one takes over.
    sessions: Vec<(u64, u32)>,
    /// The last victim's class and request. Until the next request, others like it go without a search.
    evicting: Option<(Class, u32)>,
}

impl Learner {
    /// Goes on from what `save` left, or from nothing.
    pub(crate) fn load(control: &Control) -> Self {
        let now = control.get(Header::Requests) as u32;
        let mut census = Census::new(now);
        for [class, saved @ ..] in (0..POLICY_ROWS).filter_map(|row| control.policy_row(row)) {
            let saved = saved.map(unpack);
            let is_plausible = saved.as_flattened().iter().all(|value| (0.0..1e18).contains(value));
            let Some(class) = Class::from_word(class).filter(|_| is_plausible) else { continue };
            for (tally, [reuses, waited]) in census.row(class).iter_mut().zip(saved) {
                (tally.reuses, tally.waited) = (reuses, waited);
            }
        }
        let mut forecast = Forecast::new();
        (0..4).for_each(|_| forecast.fit(&census));
        let lead = Lead::from_word(control.get(Header::Lead));
        Self {
            history: History::new(),
            census,
            forecast,
            fitted_at: now,
            lead,
            sessions: vec![(0, 0); SESSIONS],
            evicting: None,
        }
    }

    /// Records the time, and now and then fits the forecast anew and records what it rests on.
    pub(crate) fn save(&mut self, control: &Control) {
        let (now, since) = (self.now(), self.now() - self.fitted_at);
        control.set(Header::Requests, now.into());
        if since < (now / 16).clamp(8, 64) {
            return;
        }
        self.fitted_at = now;
        self.census.fade(since);
        self.forecast.fit(&self.census);
        // There can be more classes than rows.
        let mut rows: Vec<_> = self.census.rows().collect();
        rows.sort_by_cached_key(|(_, row)| std::cmp::Reverse((1e3 * census::evidence(row)) as u64));
        for (number, (class, row)) in (0..POLICY_ROWS).zip(rows) {
            let word = |at: usize| {
                at.checked_sub(1).map_or(class.to_word(), |band| pack([row[band].reuses, row[band].waited]))
            };
            control.set_policy_row(number, Some(&std::array::from_fn(word)));
        }
        control.set(Header::Lead, self.lead.to_word());
    }

    pub(crate) fn now(&self) -> u32 {
        self.census.now()
    }

    /// Updates the usage of each key of a call. Returns an earlier request whose other keys this one has left behind.
    pub(crate) fn observe(
        &mut self,
        call: Call,
        holds_pin: bool,
        parent: Option<&mut Link>,
        chain: &mut [Link],
        pool: Pool,
    ) -> Option<u32> {
        let before = self.now();
        let left =
            Requests::new(&mut self.census, &mut self.lead).observe(call, holds_pin, parent, chain, pool);
        if self.now() != before {
            self.evicting = None;
        }
        left
    }

    pub(crate) fn recall(&self, key: Fingerprint) -> Usage {
        self.history.get(key)
    }

    /// For a key that enters the pool, where its chunk keeps its usage.
    pub(crate) fn hand_over(&mut self, key: Fingerprint) -> Usage {
        self.history.take(key)
    }

    pub(crate) fn remember(&mut self, key: Fingerprint, usage: Usage, pool: Pool) {
        self.history.set(key, usage, pool.history());
    }

    /// The hits that a chunk promises for each request that it is held. `None` while too little has been learned.
    pub(crate) fn worth(&mut self, usage: Usage) -> Option<f32> {
        let age = self.age(usage);
        self.forecast.has_opinion().then(|| self.forecast.worth(usage.class(), age))
    }

    pub(crate) fn chance_of_reuse(&self, usage: Usage) -> Option<f32> {
        // Nothing is known of ages that no chunk has reached yet.
        self.forecast.has_opinion().then(|| self.forecast.chance(usage.class(), self.age(usage)..self.now()))
    }

    /// Whether a chunk is clearly worth less than the one that it would replace.
    pub(crate) fn is_worth_less(&mut self, new: Usage, old: Usage) -> bool {
        let share = self.admission_share();
        self.worth(new).zip(self.worth(old)).is_some_and(|(new, old)| new < share * old)
    }

    /// Returns whether any key of the request is yet to be used again.
    pub(crate) fn label(&mut self, request: u32, label: Label) -> bool {
        self.evicting = None;
        self.census.label(request, label)
    }

    /// Returns the session's request before this one.
    pub(crate) fn follow_session(&mut self, session: u64, request: u32) -> Option<u32> {
        let place = &mut self.sessions[session as usize % SESSIONS];
        let (earlier_session, earlier) = std::mem::replace(place, (session, request));
        (earlier_session == session && (1..request).contains(&earlier)).then_some(earlier)
    }

    /// Picks among one tenant's leaves. `oldest` is the one that LRU would evict.
    pub(crate) fn choose(
        &mut self,
        leaves: &Leaves,
        tenant: TenantId,
        (oldest, rank): (ChunkId, Rank),
        judges_newcomers: bool,
    ) -> ChunkId {
        if !self.forecast.has_opinion() {
            return oldest;
        }
        if let Some((class, request)) = self.evicting
            && let Some((_, id)) = leaves.ends(tenant, class).find(|leaf| leaf.0 == request)
        {
            return id;
        }
        let (now, oldest_age) = (self.now(), self.age(rank.usage));
        let mut least = f32::INFINITY;
        if !leaves.rests(rank) {
            least = self.forecast.worth(rank.usage.class(), oldest_age) * (1.0 - self.lead.margin());
        }
        // A newcomer that could not be declined is judged now, by the margin that would have declined it.
        let newcomers = 0..=NEWCOMER_REQUESTS.max(oldest_age / NEWCOMER_SHARE);
        let discount =
            if judges_newcomers { (1.0 - self.lead.margin()) / self.admission_share() } else { 1.0 };
        let mut choice = (rank.usage.class(), rank.usage.request, oldest);
        for class in leaves.classes(tenant) {
            for (request, id) in leaves.ends(tenant, class) {
                let mut worth = self.forecast.worth(class, now - request);
                if newcomers.contains(&(now - request)) {
                    worth *= discount;
                }
                if worth < least {
                    (least, choice) = (worth, (class, request, id));
                }
            }
        }
        self.evicting = Some((choice.0, choice.1));
        choice.2
    }

    /// How much of a victim's worth a newcomer must have. The margin is the narrower one, since a policy that never
    /// departs from LRU never gains the lead that would narrow it.
    fn admission_share(&self) -> f32 {
        1.0 - self.lead.margin() / 2.0
    }

    fn age(&self, usage: Usage) -> u32 {
        self.now() - usage.request
    }
}
