//! What the learned policy gains over LRU, and what it never does.

use fastrand::Rng;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::control::{Header, POLICY_ROW_WORDS, POLICY_ROWS, Page};
use kvsidecar_protocol::messages::{Hint, Outlook};

use super::engine::{Engine, Style};
use super::traffic::{AGENTS, CHAT, Trace, Traffic};
use super::{PAGE, key};
use crate::config::Eviction;
use crate::core::ids::TierSet;
use crate::core::{PolicyEvent, carry_over};

/// The learned policy's hits over LRU's.
fn gain(trace: &Trace, pages: u64, set_up: impl Fn(&mut Engine)) -> f64 {
    let [learned, lru] = [Eviction::Learned, Eviction::Lru].map(|eviction| {
        let mut engine = Engine::new(pages, eviction);
        set_up(&mut engine);
        let hits = engine.play(trace);
        engine.pool.check_books();
        hits as f64
    });
    learned / lru.max(1.0)
}

#[track_caller]
fn assert_gains(trace: &Trace, pages: u64, least: f64) {
    for optional in [false, true] {
        let gain = gain(trace, pages, |engine| engine.optional = optional);
        assert!(gain >= least, "{gain:.3} of LRU's hits in {pages} pages, optional: {optional}");
    }
}

fn chat() -> Trace {
    Traffic::new(1).talk(3000, CHAT)
}

fn chain(name: u64, length: u64) -> Vec<Key> {
    (1..=length).map(|index| key(name, index)).collect()
}

/// A full pool that has learned that new chains never come back, while twenty old ones always do.
fn pool_that_scorns_newcomers() -> Engine {
    let mut engine = Engine::new(256, Eviction::Learned);
    let trace: Trace = (0..600).flat_map(|round| [chain(round % 20, 10), chain(1000 + round, 10)]).collect();
    engine.play(&trace);
    engine
}

fn put_newcomers(engine: &mut Engine, names: std::ops::Range<u64>) {
    engine.play(&names.map(|name| chain(name, 10)).collect::<Trace>());
}

fn has_all(engine: &Engine, keys: &[Key]) -> bool {
    keys.iter().all(|key| engine.pool.store.has(key))
}

#[test]
fn it_beats_lru_on_chat_agents_and_retrieval() {
    assert_gains(&chat(), 600, 1.25);
    let agents = Traffic::new(2).talk(2000, AGENTS);
    assert_gains(&agents, 100, 1.1);
    assert!(gain(&agents, 150, |engine| engine.optional = true) > 1.3);
    assert_gains(&Traffic::new(3).retrieval(3000, 1000), 600, 1.15);
}

/// Each of twelve returns only after all the others.
fn agents_in_turn() -> Trace {
    (0..900).map(|request| chain(request % 12, 40 + request / 120)).collect()
}

#[test]
fn with_optional_puts_it_keeps_some_long_conversations_whole_whichever_way_they_are_put() {
    for style in [Style::PutAll, Style::PutRest, Style::Pieces, Style::Ranks] {
        // It has room for a third of them.
        let pages = if style == Style::Ranks { 360 } else { 180 };
        let mut engine = Engine { style, optional: true, ..Engine::new(pages, Eviction::Learned) };
        let hits = engine.play(&agents_in_turn());
        engine.pool.check_books();
        assert!(hits > 900 * 43 / 4, "{hits} hits for {style:?}");
    }
}

#[test]
fn what_cannot_be_declined_passes_through_and_makes_room_for_the_next_request_on_any_number_of_ranks() {
    for ranks in [1, 2, 8] {
        // As in SGLang and LMCache, each rank has a chain of its own. The pool has room for a third of the agents.
        let of_ranks = |keys: &Vec<Key>| {
            let of_rank = |rank| keys.iter().map(|key| Key(key.0.map(|byte| byte ^ rank))).collect();
            (0..ranks).map(|rank| of_rank(rank << 4)).collect::<Trace>()
        };
        let trace: Trace = agents_in_turn().iter().flat_map(of_ranks).collect();
        let mut engine = Engine::new(180 * u64::from(ranks), Eviction::Learned);
        // A hit ends where any rank's does.
        let play = |chains: &[Vec<Key>]| chains.chunks(1).map(|chain| engine.play(chain)).min().unwrap();
        let hits: usize = trace.chunks(ranks.into()).map(play).sum();
        assert!(hits > 900 * 43 / 7, "{hits} hits on {ranks} ranks, where LRU has none");
    }
}

#[test]
fn only_an_optional_put_is_declined_and_not_if_a_tier_wants_it() {
    for (optional, tiers, is_declined) in [(true, 0..0, true), (false, 0..0, false), (true, 0..1, false)] {
        let mut engine = Engine { optional, ..Engine::new(180, Eviction::Learned) };
        engine.pool.store.tiers = TierSet::from_iter(tiers);
        engine.play(&agents_in_turn());
        assert_eq!(engine.pool.statistics().declined_chunks > 0, is_declined, "optional: {optional}");
    }
}

#[test]
fn it_learns_what_a_hint_means() {
    let hits = |outlooks: [Option<Outlook>; 2]| {
        let mut engine = Engine::new(200, Eviction::Learned);
        let mut rng = Rng::with_seed(7);
        let returns: Vec<bool> = (0..1500).map(|_| rng.u8(..3) == 0).collect();
        let mut hits = 0;
        for name in 0..returns.len() {
            let keys = chain(name as u64, 10);
            engine.play(std::slice::from_ref(&keys));
            engine.pool.store.tell_policy(PolicyEvent::Hinted(&Hint {
                key: keys[9],
                outlook: outlooks[usize::from(returns[name])],
                session: None,
            }));
            if let Some(earlier) = name.checked_sub(40).filter(|&earlier| returns[earlier]) {
                hits += engine.play(&[chain(earlier as u64, 10)]);
            }
        }
        engine.pool.check_books();
        hits
    };
    let [tool, end] = [Outlook::ToolUse, Outlook::EndTurn].map(Some);
    let without = hits([None, None]);
    for with in [hits([tool, end]), hits([end, tool])] {
        assert!(2 * with > 3 * without, "{with} against {without}");
    }
}

#[test]
fn it_keeps_part_of_a_scan_that_lru_misses_entirely() {
    let trace = Traffic::new(4).scan(2000, 200);
    assert_eq!(Engine::new(1000, Eviction::Lru).play(&trace), 0);
    assert!(Engine::new(1000, Eviction::Learned).play(&trace) > 7000, "of a possible 9,000");
}

#[test]
fn it_does_not_lose_where_lru_is_right_or_there_is_no_time_to_learn() {
    let mut traffic = Traffic::new(5);
    for trace in [traffic.recency(3000), traffic.talk(200, AGENTS), traffic.talk(400, CHAT)] {
        [30, 300, 1000, 3000].into_iter().for_each(|pages| assert_gains(&trace, pages, 0.99));
    }
}

#[test]
fn it_does_not_lose_when_what_it_has_learned_stops_being_true() {
    let mut traffic = Traffic::new(6);
    let phases = [traffic.retrieval(1000, 300), traffic.scan(700, 700), traffic.talk(1000, AGENTS)];
    let trace = [phases.concat(), traffic.recency(1000)].concat();
    [300, 1000, 3000].into_iter().for_each(|pages| assert_gains(&trace, pages, 0.99));
}

const STYLES: [Style; 8] = {
    use Style::*;
    [PutAll, PutRest, Ranks, Pieces, Generates, NoParent, NoLookup, ZeroCopy]
};

#[test]
fn every_kind_of_client_gains_alone_or_interleaved() {
    let trace = chat();
    for (style, at_once) in STYLES.into_iter().flat_map(|style| [(style, 1), (style, 8)]) {
        let pages = if style == Style::Ranks { 1400 } else { 700 };
        let gain = gain(&trace, pages, |engine| (engine.style, engine.at_once) = (style, at_once));
        assert!(gain > 1.15, "{gain:.3} for {style:?}, {at_once} at once");
    }
}

#[test]
fn all_the_calls_of_a_request_count_as_one() {
    let trace: Trace = (0..200).map(|request| chain(request % 50, 5 + request / 50 * 7)).collect();
    for (style, at_once) in STYLES.into_iter().flat_map(|style| [(style, 1), (style, 8)]) {
        let mut engine = Engine { style, at_once, ..Engine::new(4000, Eviction::Learned) };
        engine.play(&trace);
        assert_eq!(engine.pool.store.control.get(Header::Requests), 200, "{style:?}, {at_once} at once");
    }
}

#[test]
fn puts_that_no_lookup_announced_are_one_request_for_each_chain() {
    let mut engine = Engine::new(100, Eviction::Learned);
    for keys in [chain(1, 6), chain(2, 6)] {
        engine.put(&keys[..3], None, 0);
        engine.put(&keys[3..], Some(keys[2]), 0);
    }
    assert_eq!(engine.pool.store.control.get(Header::Requests), 2);
}

#[test]
fn chunks_from_a_tier_count_as_part_of_the_lookup_that_fetched_them() {
    let mut engine = pool_that_scorns_newcomers();
    let (keys, before) = (chain(1500, 10), engine.pool.store.control.get(Header::Requests));
    engine.style = Style::ZeroCopy;
    (0..10_usize).for_each(|at| engine.fetch(keys[at], at.checked_sub(1).map(|before| keys[before])));
    assert_eq!(engine.play(&[keys]), 10);
    assert_eq!(engine.pool.store.control.get(Header::Requests), before + 1);
}

#[test]
fn chunks_of_mixed_sizes_gain_too() {
    let gain = gain(&chat(), 1500, |engine| engine.pages = |key| 1 + u64::from(key.0[0] % 4));
    assert!(gain > 1.25, "{gain:.3}");
}

#[test]
fn a_put_that_names_no_parent_takes_it_from_the_lookup_before() {
    for eviction in [Eviction::Learned, Eviction::Lru] {
        let mut engine = Engine { style: Style::NoParent, ..Engine::new(10, eviction) };
        assert_eq!(engine.play(&[chain(1, 10), chain(2, 4), chain(1, 10)]), 6);
    }
}

#[test]
fn the_piece_of_a_request_that_is_still_running_outlasts_a_finished_one() {
    let mut engine = pool_that_scorns_newcomers();
    let (running, finished) = (chain(5000, 10), chain(5001, 5));
    engine.play(std::slice::from_ref(&finished));
    engine.pool.hits(&running);
    engine.put(&running[..5], None, 0);
    put_newcomers(&mut engine, 6000..6003);
    assert!(has_all(&engine, &running[..5]) && !has_all(&engine, &finished));
}

#[test]
fn a_chunk_that_a_tier_has_yet_to_get_is_passed_over_but_not_for_ever() {
    let (one, none) = (TierSet::from_iter([0]), TierSet::default());
    for (tiers, rationed, is_kept) in [(one, none, true), (none, none, false), (one, one, false)] {
        let mut engine = pool_that_scorns_newcomers();
        (engine.pool.store.tiers, engine.pool.store.rationed_tiers) = (tiers, rationed);
        put_newcomers(&mut engine, 5000..5009);
        assert_eq!(has_all(&engine, &chain(5000, 10)), is_kept, "{tiers:?}, {rationed:?}");
        assert_eq!(engine.pool.store.control.get(Header::Losses) > 0, rationed == one);
        put_newcomers(&mut engine, 7000..7030);
        assert!(!has_all(&engine, &chain(5000, 10)));
    }
}

#[test]
fn what_it_has_learned_outlasts_a_restart_and_a_new_layout() {
    let old = pool_that_scorns_newcomers();
    let restarted = Engine::over(old.pool.heap, Eviction::Learned);
    let larger = pool_that_scorns_newcomers().pool;
    let resized = larger.heap.successor(PAGE, 250);
    carry_over(larger.store, &resized.control(), |_, _| Ok::<_, ()>(())).unwrap();
    for mut engine in [restarted, Engine::over(resized, Eviction::Learned)] {
        put_newcomers(&mut engine, 5000..5015);
        let kept = (0..20).filter(|&name| has_all(&engine, &chain(name, 10))).count();
        assert!(kept >= 18, "{kept} of 20");
    }
}

#[test]
fn nonsense_in_place_of_what_it_has_learned_costs_no_chunk_and_few_hits() {
    let trace = chat();
    let lru = Engine::new(600, Eviction::Lru).play(&trace);
    for seed in 0..6 {
        let (mut rng, old) = (Rng::with_seed(seed), pool_of(600));
        // Small halves make numbers that pass for plausible. The last clock is about to run out.
        let mut word = || rng.u64(..) & [u64::MAX, 0x4fff_ffff_4fff_ffff][seed as usize % 2];
        (0..600).for_each(|page| old.pool.store.control.set_usage(Page(page), word()));
        for row in 0..POLICY_ROWS {
            old.pool.store.control.set_policy_row(row, Some(&[(); POLICY_ROW_WORDS].map(|()| word())));
        }
        old.pool.store.control.set(Header::Lead, word());
        old.pool.store.control.set(Header::Requests, if seed == 4 { u64::MAX - 100 } else { word() });
        let mut engine = Engine::over(old.pool.heap, Eviction::Learned);
        assert_eq!(engine.pool.statistics().chunks, 600);
        let hits = engine.play(&trace);
        engine.pool.check_books();
        assert!(hits as f64 > 0.9 * lru as f64, "seed {seed}: {hits} hits against {lru}");
    }

    fn pool_of(pages: u64) -> Engine {
        let mut engine = Engine::new(pages, Eviction::Learned);
        put_newcomers(&mut engine, 0..100);
        engine
    }
}
