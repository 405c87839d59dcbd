//! What becomes known of a request after it has begun. Its chunks move to the classes with that label.

use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::messages::Hint;

use super::Store;
use super::eviction::{Label, Standing};
use super::index::ChunkId;

impl<M: Memory> Store<M> {
    pub fn hint(&mut self, hint: &Hint) {
        let usage = self.link(&hint.key).usage;
        // Another request has gone on from there already.
        if !usage.is_known() || usage.label() == Label::LEFT {
            return;
        }
        if let Some(outlook) = hint.outlook {
            self.label(usage.request, Label::of(outlook), self.index.find(&hint.key));
        }
        let session = self.learner.as_mut().zip(hint.session);
        if let Some(earlier) = session.and_then(|(learner, id)| learner.follow_session(id, usage.request)) {
            self.label(earlier, Label::LEFT, None);
        }
    }

    /// The request's chunks are found from its leaves, and from `end`, which a pin may keep from being one.
    pub(super) fn label(&mut self, request: u32, label: Label, end: Option<ChunkId>) {
        if !self.learner.as_mut().is_some_and(|learner| learner.label(request, label)) {
            return;
        }
        let leaves = self.index.leaves().into_iter().flat_map(|leaves| leaves.of_request(request));
        for leaf in leaves.chain(end).collect::<Vec<_>>() {
            let mut next = Some(leaf);
            while let Some(id) = next {
                let Standing { usage, rests_until } = self.index[id].standing();
                let is_due = usage.request == request && usage.label() != label;
                if is_due {
                    self.set_standing(id, Standing { usage: usage.labelled(label), rests_until });
                }
                next = self.index.parent(id).filter(|_| is_due);
            }
        }
    }
}
