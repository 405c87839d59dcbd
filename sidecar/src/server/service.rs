//! Gives the core its inputs and the time, and takes each of its outputs where it belongs.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use kvsidecar_protocol::codec;
use kvsidecar_protocol::messages::{Explained, Report, Statistics};

use super::doorbell::Doorbell;
use super::runner::Runner;
use crate::config::Config;
use crate::core::{Caller, Core, Input, Mark, Now, Output, Settings, Store, TenantUsage};
use crate::fleet::{Exchange, KeptExchange, Membership};
use crate::observe::Observer;
use crate::pool::{Pool, new_layout};
use crate::reload::Watcher;
use crate::tiers::{Keyring, Planned, time};

/// Sends a reply. It never waits.
pub(crate) type Send<'a> = &'a mut dyn FnMut(&Caller, &[u8]);

/// What a service is started with.
pub(super) struct Setup<'a> {
    pub config: &'a Config,
    /// What served before a reload.
    pub earlier: Option<&'a Config>,
    pub plans: &'a [Planned],
    pub keys: &'a Keyring,
    pub socket: &'a Path,
}

impl Setup<'_> {
    fn earlier_places(&self) -> Option<Vec<Option<usize>>> {
        let earlier = self.earlier.filter(|earlier| earlier.tiers != self.config.tiers)?;
        let place = |plan: &Planned| earlier.tiers.iter().position(|url| url.name() == plan.name);
        Some(self.plans.iter().map(place).collect())
    }
}

pub(crate) struct Service {
    core: Core,
    runner: Runner,
    membership: Option<Membership>,
    kept: KeptExchange,
    observer: Observer,
    watcher: Arc<Watcher>,
}

impl Service {
    /// Call it, and every method, within a tokio runtime.
    pub(super) fn start(
        (pool, store): (Pool, Store),
        setup: &Setup<'_>,
        observer: Observer,
        watcher: Arc<Watcher>,
        doorbell: Arc<Doorbell>,
    ) -> Result<Self> {
        let &Setup { config, plans, keys, socket, .. } = setup;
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
            kept: pool.read_kept(),
            keep_bytes: config.keep_bytes,
            tiers: runner.tiers().iter().map(|tier| tier.traits).collect(),
            earlier_places: setup.earlier_places(),
            own_client: runner.client(),
            random: getrandom::u64()?,
            starts_blank: pool.files.owns_data(),
            data_offset: pool.files.offset,
            locations: pool.files.locations(socket),
        };
        let wake: Arc<dyn Fn() + std::marker::Send + Sync> = Arc::new(move || doorbell.ring());
        let exchange =
            config.warm.as_deref().and_then(|group| Exchange::new(runner.tiers(), group, wake.clone()));
        let membership = exchange.map(|exchange| Membership::new(exchange, &store));
        let core = Core::new(store, Box::new(pool), settings, now())?;
        let kept = KeptExchange::start(runner.tiers(), core.book().clone(), &wake);
        Ok(Self { core, runner, membership, kept, observer, watcher })
    }

    pub(super) fn core(&mut self) -> &mut Core {
        &mut self.core
    }

    pub(super) fn dismiss_clients(&mut self) -> Result<()> {
        self.core.dismiss_clients(new_layout()?);
        Ok(())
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
                Output::Explain(to, request) => {
                    let tiers: Vec<&str> =
                        self.runner.tiers().iter().map(|tier| &*tier.monitored.name).collect();
                    let requests = self.observer.requests.explain(&request, &tiers);
                    send(&to.caller, &codec::encode(&Explained { requests }, to.seq));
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
        for input in self.kept.take_news() {
            self.handle(input, send);
        }
        if let Some(membership) = &mut self.membership {
            for input in
                membership.advance(self.core.store_mut(), &mut self.observer.identities, Instant::now())
            {
                self.handle(input, send);
            }
        }
        self.handle(Input::Tick, send);
        self.kept.publish(self.core.book());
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
        statistics.refused_settings = self.watcher.refusal();
        self.hand_over_lookups();
        let tiers = self.runner.tiers().iter().zip(statistics.tiers);
        statistics.tiers = tiers.map(|(tier, counts)| tier.describe(counts)).collect();
        for (tier, counts) in statistics.tiers.iter_mut().enumerate() {
            counts.unsent_keeps = self.kept.is_behind(tier);
        }
        self.observer.report(&mut statistics, &TenantUsage(self.core.store()));
        statistics
    }

    /// Returns the end of the writes that are queued now.
    pub(crate) fn begin_stopping(&mut self) -> Mark {
        self.membership.iter_mut().for_each(|membership| membership.leave(self.core.store_mut()));
        self.core.mark_writes()
    }

    /// Whether those writes are made and checked against the erasures, and the tiers have the pool's last list and
    /// know what is kept.
    pub(crate) fn has_drained(&mut self, mark: &Mark) -> bool {
        let mut tiers = self.runner.tiers().iter().enumerate();
        let is_told = tiers.all(|(place, tier)| tier.monitored.is_down() || !self.kept.is_behind(place));
        is_told
            && self.core.has_reached(mark)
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
