//! Turns each kind of the core's work into calls on a tier.

use std::time::{Duration, Instant};

use hashbrown::HashSet;
use kvsidecar_protocol::Key;

use crate::core::{Answer, Fault, Removal, Work};
use crate::fleet::erasures;
use crate::pool::Pages;
use crate::tiers::{Decoded, Object, Opened, decode_header};

/// What was read is left in `filled`.
pub(crate) async fn run(
    opened: &Opened,
    work: Work<Pages, Object>,
    started: Instant,
    filled: &mut Vec<Object>,
) -> Result<Answer, Fault> {
    let (monitored, tier) = (&opened.monitored, &opened.monitored.tier);
    Ok(match work {
        Work::Contains(keys) => Answer::Contains(monitored.run(tier.contains(&keys)).await?),
        Work::Peek(keys) => Answer::Headers(opened.peek(&keys).await?),
        Work::Read(objects) => Answer::Read(opened.read(objects, filled).await?),
        Work::Write { chunks, touch } => {
            let stored_bytes = opened.write(chunks).await?;
            let lacking =
                if touch.is_empty() { Ok(Vec::new()) } else { monitored.run(tier.touch(&touch)).await };
            Answer::Written { lacking: lacking.unwrap_or_default(), stored_bytes }
        }
        Work::Remove(Removal { mut keys, tenant }) => {
            if let Some(tenant) = tenant {
                let foreign = of_other_tenants(opened, &keys, &tenant).await?;
                keys.retain(|key| !foreign.contains(key));
            }
            if !keys.is_empty() {
                monitored.run(tier.remove(&keys)).await?;
            }
            Answer::Done
        }
        Work::Purge(purge) if tier.traits().is_shared => {
            Answer::Purged(erasures::purge(opened, &purge).await?)
        }
        // It may read the header of every file on a large disk.
        Work::Purge(purge) => Answer::Purged(
            monitored.run_within(Duration::MAX, tier.purge(purge, opened.keys.clone(), started)).await?,
        ),
        Work::ReadErasures => Answer::Erasures(monitored.run(erasures::read(opened)).await?),
        Work::WriteErasures(all) => {
            monitored.run(erasures::write(opened, &all)).await.map(|()| Answer::Done)?
        }
    })
}

/// The keys whose objects name another tenant than this, or may do so under a key that this sidecar lacks.
async fn of_other_tenants(opened: &Opened, keys: &[Key], tenant: &str) -> Result<HashSet<Key>, Fault> {
    let (monitored, tier) = (&opened.monitored, &opened.monitored.tier);
    let is_foreign = |key: &Key, bytes: &[u8]| match decode_header(bytes, key, &opened.keys) {
        Decoded::Intact(header) | Decoded::Plain(header) => header.origin.scope.tenant() != tenant,
        Decoded::Locked { .. } => true,
        Decoded::Damaged => false,
    };
    let mut foreign = HashSet::new();
    for keys in keys.chunks(tier.traits().asked_keys) {
        let has = monitored.run(tier.contains(keys)).await?;
        let present: Vec<Key> = keys.iter().zip(has).filter(|&(_, has)| has).map(|(&key, _)| key).collect();
        let mut left = &present[..];
        while !left.is_empty() {
            let found = monitored.run(tier.find(left)).await?;
            foreign.extend(
                left.iter().zip(&found).filter(|(key, bytes)| is_foreign(key, bytes)).map(|(&key, _)| key),
            );
            // The key after the last header has gone meanwhile.
            left = left.get(found.len() + 1..).unwrap_or_default();
        }
    }
    Ok(foreign)
}
