//! The latest requests, for `explain`. Each begins as what its lookup showed, and its engine's account completes it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::messages::{Account, Explain, Explanation, Phases};
use sha2::{Digest, Sha256};

use crate::core::{Answered, Miss};

const REQUESTS: usize = 4096;
/// For an account whose lookups the sidecar has not answered.
const NO_ANSWER: &str = "no_answer";

struct Entry {
    model: Arc<str>,
    at: Instant,
    account: Account,
    /// Who looked it up, while that is all that is known. Its id is then the lookup's pin.
    asker: Option<Option<ClientId>>,
}

#[derive(Default)]
pub(crate) struct Requests(VecDeque<Entry>);

impl Requests {
    /// `tokens` gives those of so many leading chunks.
    pub(super) fn add_lookup(
        &mut self,
        model: &Arc<str>,
        lookup: &Answered,
        miss: Option<Miss>,
        tokens: impl Fn(usize) -> u64,
    ) {
        let (prompt_tokens, loaded_tokens) = (tokens(lookup.keys.len()), tokens(lookup.hits));
        // A client that has no tokens is no engine.
        if prompt_tokens == 0 {
            return;
        }
        let share = |chunks: u32| loaded_tokens * u64::from(chunks) / lookup.hits.max(1) as u64;
        let tiers = lookup.from_tiers.iter().rposition(|&chunks| chunks > 0).map_or(0, |last| last + 1);
        let account = Account {
            id: lookup.pin.clone().unwrap_or_default(),
            tenant: lookup.tenant.clone(),
            prompt_tokens,
            loaded_tokens,
            tier_tokens: lookup.from_tiers[..tiers].iter().copied().map(share).collect(),
            reason: miss.map(|miss| miss.name().to_owned()),
            seconds: Phases { lookup: Some(lookup.waited.as_secs_f64()), ..Phases::default() },
            ..Account::default()
        };
        self.push(Entry {
            model: model.clone(),
            at: Instant::now(),
            account,
            asker: Some(lookup.asker.client()),
        });
    }

    /// It takes the place of its lookups.
    pub(super) fn add_account(&mut self, model: &Arc<str>, client: ClientId, mut account: Account) {
        let mut missed_for = None;
        for pin in std::mem::take(&mut account.pins) {
            let is_its = |entry: &Entry| entry.asker == Some(Some(client)) && entry.account.id == pin;
            if let Some(lookup) = self.0.iter().rposition(is_its).and_then(|at| self.0.remove(at)) {
                missed_for = lookup.account.reason;
            }
        }
        account.reason = account.reason.or(missed_for).or_else(|| Some(NO_ANSWER.to_owned()));
        self.push(Entry { model: model.clone(), at: Instant::now(), account, asker: None });
    }

    /// `tiers` are their names.
    pub(crate) fn explain(&self, request: &Explain, tiers: &[&str]) -> Vec<Explanation> {
        // SGLang's and LMCache's modules pin under a hash of the request's id.
        let ids = request.id.clone().map(|id| [hex::encode(Sha256::digest(&id)), id]);
        let is_meant = |entry: &&Entry| ids.as_ref().is_none_or(|ids| ids.contains(&entry.account.id));
        let latest = self.0.iter().rev().filter(is_meant).take(request.count as usize);
        let mut explanations: Vec<Explanation> = latest.map(|entry| entry.explain(tiers)).collect();
        explanations.reverse();
        explanations
    }

    fn push(&mut self, entry: Entry) {
        if self.0.len() == REQUESTS {
            self.0.pop_front();
        }
        self.0.push_back(entry);
    }
}

impl Entry {
    fn explain(&self, tiers: &[&str]) -> Explanation {
        let &Account { prompt_tokens, engine_tokens, loaded_tokens, seconds, .. } = &self.account;
        let mut pool_tokens = loaded_tokens;
        let mut tier_tokens = Vec::new();
        for (&name, &tokens) in tiers.iter().zip(&self.account.tier_tokens).filter(|(_, tokens)| **tokens > 0)
        {
            tier_tokens.push((name.to_owned(), tokens.min(pool_tokens)));
            pool_tokens = pool_tokens.saturating_sub(tokens);
        }
        let computed_tokens = prompt_tokens.saturating_sub(engine_tokens).saturating_sub(loaded_tokens);
        Explanation {
            id: self.account.id.clone(),
            model: self.model.to_string(),
            tenant: self.account.tenant.clone(),
            age_seconds: self.at.elapsed().as_secs_f64(),
            prompt_tokens,
            engine_tokens: self.asker.is_none().then_some(engine_tokens),
            pool_tokens,
            tier_tokens,
            computed_tokens,
            reason: self.account.reason.clone().filter(|_| computed_tokens > 0),
            seconds,
        }
    }
}
