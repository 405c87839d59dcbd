//! Carries a pool that no client has mapped over to a smaller size or another page size.
//!
//! The old control segment stays valid throughout: bytes move only to pages that it has as free, and the new
//! segment counts only once it replaces the old.

use hashbrown::HashMap;
use kvsidecar_protocol::control::{Geometry, Header, POLICY_ROWS, Page, ParentLink, Run};
use kvsidecar_protocol::{Extent, Generation, PIECE_BYTES};

use super::state::Store;
use super::survey::Survey;
use crate::core::host::Control;
use crate::core::miss::Miss;
use crate::core::pages::{FreePages, Part, Runs, extents};

/// Fills `new`, which is empty, and returns how many parts did not fit. `copy` moves bytes in the pool.
pub(crate) fn carry_over<E>(
    mut store: Store,
    new: &Control,
    mut copy: impl FnMut(&[Extent], &[Extent]) -> Result<(), E>,
) -> Result<usize, E> {
    let (from, to) = (store.geometry(), new.geometry());
    while store.has_stale_chunks() {
        store.reclaim();
    }
    let parts_before = store.pages.iter().count();
    evict_to_fit(&mut store, to);
    let old = &store.control;
    let survey = Survey::take(old, &store.scopes, from.data_bytes(), |_| false);

    let mut taken = vec![false; to.pages() as usize];
    for extent in survey.parts.iter().flat_map(|part| extents(from, &part.runs, part.length)) {
        let pages = extent.offset / to.page_bytes()..to.pages_for(extent.offset + extent.length);
        pages.take_while(|&page| page < to.pages().into()).for_each(|page| taken[page as usize] = true);
    }
    taken[0] |= old.get(Header::Claim) != 0;
    let mut free = FreePages::except(to, &taken);

    let mut moved: HashMap<Page, (Page, Generation)> = HashMap::new();
    for part in &survey.parts {
        let Some((name, generation)) = part.commit else { continue };
        let source = extents(from, &part.runs, part.length);
        let Some(runs) = place(to, &source, &mut free, &mut copy)? else { continue };
        let head = runs[0].start;
        new.set_shape(part.length, &runs);
        new.set_last_use(head, old.last_use(part.head()));
        new.set_usage(head, old.usage(part.head()));
        new.set_owed(head, old.owed(part.head()));
        new.set_birth(head, old.birth(part.head()));
        new.publish(head, &name, generation);
        moved.insert(part.head(), (head, generation));
    }
    for (&old_head, &(head, _)) in &moved {
        let parent = old.parent(old_head).and_then(|link| {
            let &(head, generation) = moved.get(&link.head)?;
            (ParentLink::new(link.head, generation) == link).then(|| ParentLink::new(head, generation))
        });
        new.set_parent(head, parent);
    }
    for word in [
        Header::Epoch,
        Header::LastGeneration,
        Header::Boot,
        Header::Requests,
        Header::Lead,
        Header::Policy,
        Header::Scrubbing,
        Header::Sweeping,
        Header::Claim,
    ] {
        new.set(word, old.get(word));
    }
    (0..POLICY_ROWS).for_each(|row| new.set_policy_row(row, old.policy_row(row).as_ref()));
    new.set(Header::Losses, old.get(Header::Losses).wrapping_add((parts_before - moved.len()) as u64));
    Ok(parts_before - moved.len())
}

fn evict_to_fit(store: &mut Store, geometry: Geometry) {
    let pages_of = |part: &Part| geometry.pages_for(part.length);
    let mut pages: u64 = store.pages.iter().map(pages_of).sum();
    // A device's first page has its mark.
    let room = geometry.pages() - u32::from(store.control.get(Header::Claim) != 0);
    while pages > room.into() {
        let first_leaf = |tenant| store.index().leaves(tenant).next().map(|_| 0);
        let Some(tenant) = store.scopes.tenants().donors(None).next(0, first_leaf) else { return };
        let (policy, index) = store.policy_mut();
        let victim = policy.victim(index, tenant, &|_| false).expect("the tenant has a leaf");
        pages -= store.index()[victim].parts().map(|part| pages_of(&store.pages[part])).sum::<u64>();
        store.remove(victim, Miss::Evicted);
    }
}

/// A part's runs in the new layout. Each page's worth of it stays where it is if it can, and else moves.
fn place<E>(
    geometry: Geometry,
    source: &[Extent],
    free: &mut FreePages,
    copy: &mut impl FnMut(&[Extent], &[Extent]) -> Result<(), E>,
) -> Result<Option<Runs>, E> {
    let page_bytes = geometry.page_bytes();
    let stays_at = |pieces: &[Extent]| match pieces {
        [only] if only.offset.is_multiple_of(page_bytes) && only.offset < geometry.data_bytes() => {
            Some(Page((only.offset / page_bytes) as u32))
        }
        _ => None,
    };
    let pages = split(source, page_bytes);
    let moving = pages.iter().filter(|pieces| stays_at(pieces).is_none()).count();
    let Some(spare) = free.take(moving as u32, false) else { return Ok(None) };
    let mut spare = spare.into_iter().flat_map(Run::range).map(Page);

    let mut runs = Runs::new();
    for pieces in &pages {
        let page = stays_at(pieces).or_else(|| spare.next()).expect("there is a page for each that moves");
        let offset = geometry.bytes(page.0);
        if stays_at(pieces).is_none() {
            copy(pieces, &[Extent { offset, length: pieces.iter().map(|piece| piece.length).sum() }])?;
        }
        match runs.last_mut() {
            Some(run) if run.range().end == page.0 && !offset.is_multiple_of(PIECE_BYTES) => run.pages += 1,
            _ => runs.push(Run { start: page, pages: 1 }),
        }
    }
    Ok(Some(runs))
}

/// The same bytes, in groups of `size`.
fn split(extents: &[Extent], size: u64) -> Vec<Vec<Extent>> {
    let (mut groups, mut room) = (Vec::<Vec<Extent>>::new(), 0);
    for &Extent { mut offset, length } in extents {
        let end = offset + length;
        while offset < end {
            if room == 0 {
                groups.push(Vec::new());
                room = size;
            }
            let length = room.min(end - offset);
            groups.last_mut().expect("one was pushed").push(Extent { offset, length });
            (offset, room) = (offset + length, room - length);
        }
    }
    groups
}
