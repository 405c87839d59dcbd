"""Faults that the product has had, or that a tempting shortcut would give it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """In a file, the expression `right` becomes `wrong`. It is the one that follows `before`."""

    path: str
    right: str
    wrong: str
    before: str = ""


def core(path: str, right: str, wrong: str, before: str = "") -> Edit:
    return Edit(f"sidecar/src/core/{path}.rs", right, wrong, before)


# Each is to be noticed by the simulation of a fleet.
OF_FLEETS: dict[str, list[Edit]] = {
    "erasure-goes-by-clocks": [
        core(
            "scopes/erasures",
            "0",
            "return self.of(&origin.scope).any(|entry| origin.birth <= entry.erasure.time)",
            before="let mut stamp = ",
        )
    ],
    "a-future-birth-never-expires": [core("index/ages", "is_in_future(birth, self.now)", "false")],
    "late-uploads-stay": [
        core("writes/note", "origin.stamp != Some(erasures.stamp(&origin.scope))", "false")
    ],
    "a-listing-that-misses-a-shard-counts": [
        core(
            "writes/deletions",
            "self.running.remove(&task)?",
            "self.running.remove(&task).filter(|_| !matches!(outcome, Err(Fault::Throttled(_))))?",
        )
    ],
    "a-model-is-its-name": [
        core(
            "clears",
            "cx.store.scopes.models().named(model)",
            "HashSet::from([Selector::of_unknown_weights(model)])",
        ),
        core("clears", "aliases.is_subset(selectors)", "true"),
    ],
    "a-model-is-one-split-of-it": [
        core("scopes/name", "Self { files, ..self }", "Self { files: files.and(None), ..self }")
    ],
    "a-refusal-to-delete-counts": [core("writes/deletions", "outcome.is_err()", "false")],
    "a-lost-note-stays-lost": [
        core(
            "writes/note",
            "!cx.tiers[self.tier].traits.is_read_only",
            "!self.announcements.is_empty()",
        )
    ],
    "a-peers-clear-leaves-warming-on": [core("clears", "!is_first_reading", "false")],
    "tenants-share-erasures": [
        core(
            "scopes/name",
            "digest(kind, name.as_bytes())",
            'digest(kind, name.as_bytes()) % if kind == "tenant" { 1024 } else { u64::MAX } + 2',
        )
    ],
    "a-clear-takes-one-step": [core("store/state", "self.index.len().saturating_sub(REMOVED)", "0")],
    "writes-wait-for-a-purge": [
        core(
            "writes/writer",
            "!deletions.holds_back_writes()",
            "deletions.count() == 0",
            before="is_ready() && ",
        )
    ],
    "a-long-run-ignores-shares": [core("scopes/tenants", "self.pages.max(free)", "self.pages")],
    "fetches-escape-quotas": [
        core(
            "fetch/route",
            "cx.tiers.reserve(store, &self.owner, &lengths)",
            'cx.tiers.reserve(store, &ScopeName::new("", None, ""), &lengths)',
        ),
        core("store/put", "!room::meet_quota(store, demand)", "false"),
    ],
    "a-quota-ends-warming": [
        core(
            "store/room",
            "!store.evict_from(demand.tenant)",
            "store.pages.note_full(); !store.evict_from(demand.tenant)",
        )
    ],
    "unawaited-fetches-pin": [
        core("fetch/fetcher", "job.give_way(&mut cx.store, &mut self.reads.keys, is_awaited)", "")
    ],
    "an-erased-object-is-fetched": [
        core(
            "fetch/tasks",
            "cx.tiers[tier].why_unserved(&cx.store, &header.origin)",
            "None",
            before="if let Some(why) = ",
        )
    ],
    "a-late-part-grows-younger": [core("store/state", "birth < so_far", "return so_far")],
    "a-timer-takes-pages-back": [
        core(
            "handler",
            "self.lookups.expire_pins(cx)",
            """
            let clients = cx.store.clients.iter().filter(|it| it.entry.id != cx.tiers.client());
            let all: Vec<_> = clients.map(|it| (it.entry.id, it.hold_ids())).collect();
            all.iter().for_each(|(client, holds)| cx.store.release(*client, holds));
            self.lookups.expire_pins(cx)
            """,
        )
    ],
    "death-frees-nothing": [core("reception", "cx.store.detach(client)", "")],
    "lost-replies-are-not-declared": [core("handler", "cx.store.release(request.client, &lost)", "")],
    "holds-are-not-recorded": [
        core(
            "pages/holds",
            "self.control.set_hold(hold.slot, "
            "Some(&HoldEntry { id, client: client.slot, kind: hold.kind, head }))",
            "",
        )
    ],
    "a-read-skips-its-check": [
        Edit(
            "shim-python/client/src/attachment.rs",
            "self.control.word(part.word) == Some(part.generation.0)",
            "true",
        )
    ],
}

# Each is to be noticed by the simulation of one core's tiers.
OF_TIERS: dict[str, list[Edit]] = {
    "headers-come-first": [core("fetch/route", "self.surprises < SURPRISES", "false")],
    "nothing-is-sent-again": [core("fetch/tasks", "tier.traits.is_streamed", "false")],
    "a-removal-misses-reads": [core("handler", "self.fetcher.note_removed(&keys)", "")],
    "each-write-touches-its-chain": [core("writes/freshness", "!is_stale", "false")],
    "throttling-costs-attempts": [
        core("writes/backlog", "0", "ATTEMPTS", before="sent, cx.now);\n                ")
    ],
}
