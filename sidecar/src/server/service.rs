//! Gives the core its inputs and the time, and takes each of its outputs where it belongs.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use kvsidecar_protocol::codec;
use kvsidecar_protocol::messages::{Report, Statistics};

use super::doorbell::Doorbell;
use super::runner::Runner;
use crate::config::Config;
use crate::core::{Caller, Core, Input, Mark, Now, Output, Settings, Store, TenantUsage};
use crate::fleet::{Exchange, Membership};
use crate::observe::Observer;
use crate::pool::Pool;
use crate::tiers::{Keyring, Planned, time};

/// Sends a reply. It never waits.
pub(crate) type Send<'a> = &'a mut dyn FnMut(&Caller, &[u8]);

pub(crate) struct Service {
    core: Core,
    runner: Runner,
    membership: Option<Membership>,
    observer: Observer,
}

impl Service {
    /// Call it, and every method, within a tokio runtime.
    pub(crate) fn start(
        (pool, store): (Pool, Store),
        (plans, keys): (&[Planned], &Keyring),
        socket: &Path,
        config: &Config,
        observer: Observer,
        doorbell: Arc<Doorbell>,
    ) -> Result<Self> {
        let runner = Runner::start(
            plans,
            keys,
            config.max_age,
            &pool,
            store.geometry().data_bytes(),
            doorbell.clone(),
        )?;
        let settings = Settings {
            pin_ttl: config.pin_ttl,
            tier_deadline: config.tier_deadline,
            max_age: config.max_age,
            quotas: config.quotas.clone(),
            tiers: runner.tiers().iter().map(|tier| tier.traits).collect(),
            own_client: runner.client(),
            random: getrandom::u64()?,
            starts_blank: pool.files.owns_data(),
            data_offset: pool.files.offset,
            locations: pool.files.locations(socket),
        };
        let wake = Arc::new(move || doorbell.ring());
        let exchange = config.warm.as_deref().and_then(|group| Exchange::new(runner.tiers(), group, wake));
        let membership = exchange.map(|exchange| Membership::new(exchange, &store));
        let core = Core::new(store, Box::new(pool), settings, now())?;
        Ok(Self { core, runner, membership, observer })
    }

    pub(crate) fn handle(&mut self, input: Input<'_>, send: Send<'_>) {
        for output in self.core.handle(input, now()) {
            match output {
                Output::Reply(to, bytes) => {
                    to.timed.inspect(|&timed| self.observer.latencies.add(timed, to.arrived.elapsed()));
                    send(&to.caller, &bytes);
                }
                Output::Report(to, action) => {
                    action.inspect(|&action| self.observer.recorder.control(action));
                    send(&to.caller, &codec::encode(&Report { stats: self.statistics() }, to.seq));
                }
                Output::Command(command) => self.runner.carry_out(command),
                Output::Observed(observation) => self.observer.note(observation),
            }
        }
    }

    /// Call it after each request, each ring of the doorbell and `next_deadline`.
    pub(crate) fn advance(&mut self, send: Send<'_>) {
        for (event, _pages) in self.runner.take_events() {
            self.handle(Input::Tier(event), send);
        }
        if let Some(membership) = &mut self.membership {
            for input in
                membership.advance(self.core.store_mut(), &mut self.observer.identities, Instant::now())
            {
                self.handle(input, send);
            }
        }
        self.handle(Input::Tick, send);
        if self.observer.board.take_request() {
            let statistics = self.statistics();
            self.observer.board.post(statistics);
        }
    }

    pub(crate) fn next_deadline(&self) -> Instant {
        let is_drafting = self.membership.as_ref().is_some_and(Membership::is_drafting);
        if is_drafting { Instant::now() } else { self.core.next_deadline() }
    }

    /// Call it a few times a second.
    pub(crate) fn hand_over_lookups(&mut self) {
        self.observer.recorder.hand_over();
    }

    pub(crate) fn statistics(&mut self) -> Statistics {
        let mut statistics = self.core.statistics();
        self.hand_over_lookups();
        let tiers = self.runner.tiers().iter().zip(statistics.tiers);
        statistics.tiers = tiers.map(|(tier, counts)| tier.describe(counts)).collect();
        self.observer.report(&mut statistics, &TenantUsage(self.core.store()));
        statistics
    }

    /// Returns the end of the writes that are queued now.
    pub(crate) fn begin_stopping(&mut self) -> Mark {
        self.membership.iter_mut().for_each(|membership| membership.leave(self.core.store_mut()));
        self.core.mark_writes()
    }

    pub(crate) fn has_written(&self, mark: &Mark) -> bool {
        self.core.has_reached(mark)
    }

    /// Whether those writes are made and checked against the erasures, and the pool's last list is in the tiers.
    pub(crate) fn has_drained(&mut self, mark: &Mark) -> bool {
        self.has_written(mark)
            && self.core.check_uploads()
            && !self.membership.as_ref().is_some_and(Membership::is_publishing)
    }

    pub(crate) fn close(&self) {
        self.runner.close();
        self.observer.recorder.finish();
    }
}

fn now() -> Now {
    Now { instant: Instant::now(), time: time() }
}
