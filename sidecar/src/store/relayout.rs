//! Carries a pool that no client has mapped over to a smaller size or another page size.
//!
//! The old control segment stays valid throughout: bytes move only to pages that it has as free, and the new
//! segment counts only once it replaces the old.

use hashbrown::HashMap;
use kvsidecar_protocol::control::{Control, Geometry, Header, Memory, ModelSlot, Page, ParentLink, Run};
use kvsidecar_protocol::{Extent, Generation};

use super::pages::{FreePages, Runs};
use super::{Store, Survey, extents};

impl<M: Memory> Store<M> {
    /// Fills `new`, which is empty, and returns how many parts did not fit. `copy` moves one part's bytes.
    pub fn carry_over<N: Memory, E>(
        mut self,
        new: &Control<N>,
        mut copy: impl FnMut(&[Extent], &[Extent]) -> Result<(), E>,
    ) -> Result<usize, E> {
        let (from, to) = (self.geometry(), new.geometry());
        let parts_before = self.parts.len();
        self.evict_to_fit(to);
        let old = &self.control;
        let survey = Survey::take(old, from.data_bytes(), |_| false);

        let mut taken = vec![false; to.pages() as usize];
        for extent in survey.parts.iter().flat_map(|part| extents(from, &part.runs, part.length)) {
            let pages = extent.offset / to.page_bytes()..to.pages_for(extent.offset + extent.length);
            pages.take_while(|&page| page < to.pages().into()).for_each(|page| taken[page as usize] = true);
        }
        let mut free = FreePages::except(to, &taken);

        for (slot, model) in (0..).map(ModelSlot).zip(&survey.models) {
            new.set_model(slot, model.as_ref());
        }
        let mut moved: HashMap<Page, (Page, Generation)> = HashMap::new();
        for part in &survey.parts {
            let Some((name, generation)) = part.commit else { continue };
            let source = extents(from, &part.runs, part.length);
            let runs = match in_place(to, &source) {
                Some(runs) => runs,
                None => {
                    let Some(runs) = free.take(to.pages_for(part.length) as u32, false) else { continue };
                    copy(&source, &extents(to, &runs, part.length))?;
                    runs
                }
            };
            let head = runs[0].start;
            new.set_shape(part.length, &runs);
            new.set_last_use(head, old.last_use(part.head()));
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
        for word in [Header::Epoch, Header::LastGeneration, Header::Boot] {
            new.set(word, old.get(word));
        }
        Ok(parts_before - moved.len())
    }

    fn evict_to_fit(&mut self, geometry: Geometry) {
        let mut pages: u64 = self.parts.values().map(|part| geometry.pages_for(part.length)).sum();
        while pages > geometry.pages().into()
            && let Some(victim) = self.index.next_victim()
        {
            let parts = self.index[victim].parts.iter().flatten();
            pages -= parts.map(|&part| geometry.pages_for(self.parts[part].length)).sum::<u64>();
            self.remove_chunk(victim);
        }
    }
}

/// The same bytes as runs of the new pages, if they line up with them.
fn in_place(geometry: Geometry, extents: &[Extent]) -> Option<Runs> {
    let page = geometry.page_bytes();
    let run = |(index, extent): (usize, &Extent)| {
        let lines_up = extent.offset.is_multiple_of(page)
            && (extent.length.is_multiple_of(page) || index + 1 == extents.len())
            && extent.offset + extent.length <= geometry.data_bytes();
        let pages = geometry.pages_for(extent.length) as u32;
        lines_up.then_some(Run { start: Page((extent.offset / page) as u32), pages })
    };
    extents.iter().enumerate().map(run).collect()
}
