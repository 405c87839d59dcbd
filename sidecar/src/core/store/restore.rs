//! Builds a store from a survey, and erases from the control segment whatever the survey left out.

use std::sync::Arc;

use kvsidecar_protocol::control::{ClientSlot, Header, HoldKind};
use kvsidecar_protocol::{Timestamp, limits};

use super::state::Store;
use super::survey::{FoundPart, Survey};
use crate::config::Eviction;
use crate::core::host::Control;
use crate::core::ids::{ChunkId, PartId};
use crate::core::index::{Index, Tick};
use crate::core::miss::Miss;
use crate::core::pages::{Clients, Hold, Pages};
use crate::core::policy::{Learned, Lru, Policy};
use crate::core::scopes::Scopes;

/// A counter at or past this has been damaged: no pool lives that long.
const IMPLAUSIBLE: u64 = 1 << 62;

/// The store starts with just the pages up to the last one in use: see `Store::grow_to`.
pub(crate) fn restore(control: Control, mut scopes: Scopes, survey: Survey, eviction: Eviction) -> Store {
    erase_the_rest(&control, &survey);
    let usable = survey.end();
    let mut pages = Pages::new(control.clone(), usable, survey.parts.len());
    let mut index = Index::new(control.geometry().pages() as usize, survey.parts.len());
    let mut by_head = vec![None; usable as usize];
    for found in survey.parts {
        let head = found.head();
        by_head[head.0 as usize] = Some(restore_part(&control, &scopes, &mut pages, &mut index, found));
    }
    restore_parents(&control, &pages, &mut index, &by_head);
    let adrift = restore_anchors(&mut index);
    index.finish_arrivals();

    let mut clients = Clients::new(control.clone(), survey.holds.iter().map(|&(slot, _)| slot));
    for (&slot, &entry) in &survey.clients {
        // Until a client describes itself again, it has the weights that its model's name had last.
        let described = scopes.latest_with_weights(scopes[entry.scope].name.model()).unwrap_or(entry.scope);
        clients.add(slot, entry, Arc::new(scopes[described].name.with_tenant("")));
        clients.keep_open(entry.id, described);
        scopes.count_client(entry.scope, 1);
        scopes.count_client(described, 1);
    }
    for (slot, entry) in survey.holds {
        let part = by_head[entry.head.0 as usize].expect("the survey has each hold's part");
        // A commit that was cut short has published its part, which must not be bound again.
        let kind = if pages[part].chunk.is_some() { HoldKind::View } else { entry.kind };
        pages.add_hold(part);
        pages[part].chunk.inspect(|&chunk| index.pin(chunk));
        clients.set_hold(survey.clients[&entry.client].id, entry.id, Hold { slot, part, kind }, entry.head);
    }
    pages.finish_restoring();
    scopes.charge_all(
        pages.iter().map(|part| (part.scope, part.pages())),
        index.iter().map(|(_, it)| it.scope),
    );

    while index.take_flipped().is_some() {}
    let policy: Box<dyn Policy> = match eviction {
        Eviction::Learned => Box::new(Learned::load(control.clone(), &index, usable)),
        Eviction::Lru => Box::new(Lru::new(&control)),
    };
    begin_epoch(&control, &pages);
    let mut store = Store::new(control, pages, clients, scopes, index, policy);
    adrift.into_iter().for_each(|id| store.remove(id, Miss::Cleared));
    store.take_changes();
    store
}

fn restore_part(
    control: &Control,
    scopes: &Scopes,
    pages: &mut Pages,
    index: &mut Index,
    found: FoundPart,
) -> PartId {
    let head = found.head();
    let id = pages.restore(found.runs, found.length, found.scope);
    let Some((name, generation)) = found.commit else { return id };
    let last_use = Tick(control.last_use(head) % IMPLAUSIBLE);
    let Some(chunk) = index.chunk_for(&name, scopes[name.scope].tenant, head, last_use) else {
        control.withdraw(head);
        return id;
    };
    if index[chunk].parts().all(|other| generation < pages[other].generation) {
        index.set_home(chunk, head);
    }
    pages.set_scope(id, index[chunk].scope);
    pages.set_chunk(id, chunk, generation);
    index.add_part(chunk, name.part, id, pages[id].pages());
    index.touch(chunk, last_use.max(index[chunk].last_use));
    // Format 1 has no births, so its chunks become as old as they can be.
    if control.birth(head) == Timestamp(0) {
        control.set_birth(head, scopes.erasures().set().earliest_birth(&scopes[name.scope].name));
    }
    id
}

fn restore_parents(control: &Control, pages: &Pages, index: &mut Index, by_head: &[Option<PartId>]) {
    for part in pages.iter() {
        let Some((chunk, link)) = part.chunk.zip(control.parent(part.head())) else { continue };
        let Some(&Some(parent)) = by_head.get(link.head.0 as usize) else { continue };
        if let Some(parent) = pages[parent].chunk.filter(|_| pages[parent].link() == link) {
            index.link(chunk, parent);
        }
    }
}

/// Only the parents are recorded. Returns the anchored chunks that have none, which no match could use.
fn restore_anchors(index: &mut Index) -> Vec<ChunkId> {
    let mut anchored: Vec<ChunkId> =
        index.iter().filter(|(_, chunk)| chunk.is_anchored).map(|(id, _)| id).collect();
    anchored.retain(|&id| index.parent(id).inspect(|&anchor| index.anchor(id, index[anchor].key)).is_none());
    anchored
}

fn begin_epoch(control: &Control, pages: &Pages) {
    let newest = pages.iter().map(|part| part.generation.0 % IMPLAUSIBLE).max().unwrap_or(0);
    control.set(Header::LastGeneration, newest.max(control.get(Header::LastGeneration) % IMPLAUSIBLE));
    control.set(Header::UsableBytes, control.geometry().bytes(pages.usable()));
    control.set(Header::Epoch, control.get(Header::Epoch).wrapping_add(1));
}

/// Whatever refers to a thing is erased before the thing.
fn erase_the_rest(control: &Control, survey: &Survey) {
    survey.dropped_holds.iter().for_each(|&slot| control.set_hold(slot, None));
    survey.dropped.iter().for_each(|&head| control.withdraw(head));
    for slot in (0..limits::CLIENTS as u16).map(ClientSlot) {
        if control.client(slot) != Ok(None) && !survey.clients.contains_key(&slot) {
            control.set_client(slot, None);
        }
    }
}
