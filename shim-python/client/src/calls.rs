//! The calls that move no bytes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::{
    Account, Call, Clear, Departed, Departures, Describe, Flush, Hint, Keep, Lookup, Match, MatchChain,
    Matches, Remove, Scale, Statistics, Stats, Unkeep, Unpin,
};
use kvsidecar_protocol::{ClientId, Key, limits};

use crate::attachment::Attachment;
use crate::error::Result;
use crate::session::{Counts, Session};

/// How long the reply to a flush may take after the flush's own time has run out.
const FLUSH_GRACE: Duration = Duration::from_millis(250);

/// What a lookup says beside its keys.
#[derive(Clone, Default)]
pub struct Terms {
    /// The hit is kept under this name.
    pub pin: Option<String>,
    /// What computing the whole chain would take, from 0 to a day.
    pub recompute_seconds: Option<f64>,
    /// Whether it may then wait for tiers past the timeout, for as long as the sidecar shows that it is alive.
    pub may_outlast_timeout: bool,
    /// Whether it counts neither in statistics nor as a use.
    pub peek: bool,
    /// Whose lookup it is, or empty.
    pub tenant: String,
}

impl Session {
    /// Returns the length of the leading run that is cached.
    pub fn lookup(&self, keys: &[Key], terms: &Terms) -> Result<u64> {
        let request = |client, wait_ms| Lookup {
            client,
            keys: keys.to_vec(),
            pin: terms.pin.clone(),
            wait_ms,
            recompute_seconds: terms.recompute_seconds,
            peek: terms.peek,
            tenant: terms.tenant.clone(),
        };
        Ok(self.look_up(terms, request)?.count)
    }

    /// Finds for each chain the longest prefix at whose end each group has what it needs. With a scale for each in
    /// `relay`, any chain may go on where another ends.
    pub fn match_chains(&self, chains: &[MatchChain], relay: &[Scale], terms: &Terms) -> Result<Matches> {
        let request = |client, wait_ms| Match {
            client,
            chains: chains.to_vec(),
            relay: relay.to_vec(),
            pin: terms.pin.clone(),
            wait_ms,
            recompute_seconds: terms.recompute_seconds,
            peek: terms.peek,
            tenant: terms.tenant.clone(),
        };
        self.look_up(terms, request)
    }

    /// Ends a pin. If the sidecar is out of reach, the keeper does so when it is back.
    pub fn unpin(&self, pin: String) -> Result<()> {
        let reply = self.ask(|attachment| Unpin { client: Some(attachment.id), pin: pin.clone() });
        reply.map(drop).inspect_err(|_| self.unpin_later(pin))
    }

    /// Holds a prefix under a name, and returns how many leading chunks are held now.
    pub fn keep_prefix(
        &self,
        name: &str,
        chain: &MatchChain,
        seconds: Option<f64>,
        tenant: &str,
    ) -> Result<u64> {
        let request = |attachment: &Attachment| Keep {
            client: attachment.id,
            name: name.to_owned(),
            chain: chain.clone(),
            seconds,
            tenant: tenant.to_owned(),
        };
        Ok(self.ask(request)?.count)
    }

    /// Ends a name of this model and tenant, and returns whether there was one.
    pub fn unkeep(&self, name: &str, tenant: &str, erase: bool) -> Result<bool> {
        let request = |attachment: &Attachment| Unkeep {
            client: Some(attachment.id),
            name: name.to_owned(),
            tenant: Some(tenant.to_owned()),
            erase,
        };
        Ok(self.ask(request)?.was_known)
    }

    /// Tells eviction what is known of a request.
    pub fn hint(&self, hint: &Hint) -> Result<()> {
        self.ask(|_| hint.clone()).map(drop)
    }

    /// Returns how many of the chunks the pool had.
    pub fn remove(&self, keys: &[Key], tenant: &str) -> Result<u64> {
        let request = |attachment: &Attachment| Remove {
            client: Some(attachment.id),
            keys: keys.to_vec(),
            wait_ms: self.tier_wait_ms(),
            tenant: tenant.to_owned(),
        };
        Ok(self.ask(request)?.count)
    }

    /// Removes every chunk, or one model's, and returns how many.
    pub fn clear(&self, model: Option<String>) -> Result<u64> {
        Ok(self.ask(|_| Clear { model: model.clone(), wait_ms: self.tier_wait_ms() })?.count)
    }

    /// Whether every chunk has reached every tier, with none given up since the last flush or the first put.
    pub fn flush(&self, timeout: Duration) -> Result<bool> {
        let end = Instant::now() + timeout;
        let deadline = self.deadline().max(end + FLUSH_GRACE);
        let before = self.watch_losses(&*self.attachment(self.deadline())?);
        let reply = self.attempt(deadline, |attachment| {
            let wait_ms = end.saturating_duration_since(Instant::now()).as_millis() as u32;
            self.link.call(&Flush { wait_ms }, Some(attachment), deadline)
        })?;
        if reply.done {
            self.state().losses = Some(reply.losses);
        }
        Ok(reply.done && reply.losses == before)
    }

    /// The keys that have left the pool since an earlier reply's position.
    pub fn departures(&self, after: Option<(u64, u64)>) -> Result<Departed> {
        self.ask(|_| Departures { after })
    }

    /// Never waits: the next call or the keeper tells this sidecar, and each later one, under the client id of the time.
    pub fn describe(&self, description: Arc<Describe>) {
        let mut state = self.state();
        state.description = Some(description);
        state.descriptions += 1;
        drop(state);
        self.wake_keeper();
    }

    /// Adds to the engine's counts. It never waits: the keeper tells the sidecar.
    pub fn tally(&self, add: impl FnOnce(&mut Counts)) {
        add(&mut self.state().counts);
        self.wake_keeper();
    }

    /// It goes with the keeper's next turn. While the sidecar is out of reach, only the latest are remembered.
    pub fn account(&self, account: Account) {
        let accounts = &mut self.state().counts.accounts;
        if accounts.len() == limits::ACCOUNTS {
            accounts.drain(..limits::ACCOUNTS / 2);
        }
        accounts.push(account);
    }

    /// The path and the size of the pool.
    pub fn pool(&self) -> Result<(PathBuf, u64)> {
        let attachment = self.attachment(self.deadline())?;
        Ok((attachment.path.clone(), attachment.data.bytes()))
    }

    /// Waits for the sidecar as any call would, and sends nothing.
    pub fn connect(&self) -> Result<()> {
        self.attachment(self.deadline()).map(drop)
    }

    /// The sidecar's statistics, which take in this client's counts.
    pub fn stats(&self) -> Result<Statistics> {
        let deadline = self.deadline();
        let report = self.attempt(deadline, |attachment| {
            self.send_tally(attachment, deadline)?;
            self.link.call(&Stats {}, Some(attachment), deadline)
        })?;
        Ok(report.stats)
    }

    pub(crate) fn watch_losses(&self, attachment: &Attachment) -> u64 {
        *self.state().losses.get_or_insert_with(|| attachment.losses())
    }

    /// `request` is given the client and `wait_ms`.
    fn look_up<C: Call>(
        &self,
        terms: &Terms,
        request: impl Fn(Option<ClientId>, Option<u32>) -> C,
    ) -> Result<C::Reply> {
        let was_down = self.is_down();
        let patience =
            terms.recompute_seconds.filter(|_| terms.may_outlast_timeout).map(Duration::from_secs_f64);
        let wait_ms = self.tier_wait_ms().filter(|_| patience.is_none());
        let deadline = self.deadline();
        let last = deadline + patience.unwrap_or_default();
        let reply = self.attempt(deadline, |attachment| {
            let request = request(Some(attachment.id), wait_ms);
            let pending = self.link.send(&request, Some(attachment))?;
            match patience {
                Some(_) => pending.reply_while_alive::<C>(attachment, self.options.timeout, last),
                None => pending.reply::<C>(Some(attachment), deadline),
            }
        });
        if let Some(pin) = terms.pin.as_ref().filter(|_| reply.is_err() && !was_down) {
            self.unpin_later(pin.to_owned());
        }
        reply
    }

    fn unpin_later(&self, pin: String) {
        let attachment = self.state().attachment.clone();
        if let Some(attachment) = attachment {
            attachment.ledger.unpin_later(pin);
        }
    }
}
