//! Turns each kind of the core's work into calls on a tier, and checks what comes back.

use std::time::{Duration, Instant};

use hashbrown::HashSet;
use kvsidecar_protocol::Key;

use crate::core::{Answer, Fault, Received, Removal, Work};
use crate::fleet::erasures;
use crate::pool::Pages;
use crate::tiers::{Arrival, Monitored, Object, decode_header};

/// What was read is left in `filled`.
pub(crate) async fn run(
    monitored: &Monitored,
    work: Work<Pages, Object>,
    started: Instant,
    filled: &mut Vec<Object>,
) -> Result<Answer, Fault> {
    let tier = &monitored.tier;
    let notes = || tier.notes().expect("only a tier with notes is asked for them");
    Ok(match work {
        Work::Contains(keys) => Answer::Contains(monitored.run(tier.contains(&keys)).await?),
        Work::Peek(keys) => {
            let found = monitored.run(tier.find(&keys)).await?;
            Answer::Headers(found.iter().zip(&keys).map(|(bytes, key)| decode_header(bytes, key)).collect())
        }
        Work::Read(objects) => {
            let (objects, arrivals): (_, Vec<_>) =
                monitored.run(tier.read(objects)).await?.into_iter().unzip();
            *filled = objects;
            let check = |(object, arrival): (&Object, Arrival)| match arrival {
                Arrival::Absent => Received::Absent,
                Arrival::Damaged => Received::Wrong,
                Arrival::Filled => object.verify().map_or(Received::Wrong, Received::Intact),
            };
            Answer::Read(filled.iter().zip(arrivals).map(check).collect())
        }
        Work::Write { chunks, touch } => {
            let objects = chunks.into_iter().map(|(header, pages)| Object::seal(&header, pages)).collect();
            monitored.run(tier.write(objects)).await?;
            let lacking =
                if touch.is_empty() { Ok(Vec::new()) } else { monitored.run(tier.touch(&touch)).await };
            Answer::Written { lacking: lacking.unwrap_or_default() }
        }
        Work::Remove(Removal { mut keys, tenant }) => {
            if let Some(tenant) = tenant {
                let foreign = of_other_tenants(monitored, &keys, &tenant).await?;
                keys.retain(|key| !foreign.contains(key));
            }
            if !keys.is_empty() {
                monitored.run(tier.remove(&keys)).await?;
            }
            Answer::Done
        }
        Work::Purge(purge) if tier.traits().is_shared => {
            Answer::Purged(erasures::purge(monitored, &purge).await?)
        }
        // It may read the header of every file on a large disk.
        Work::Purge(purge) => {
            Answer::Purged(monitored.run_within(Duration::MAX, tier.purge(purge, started)).await?)
        }
        Work::ReadErasures => Answer::Erasures(monitored.run(erasures::read(notes())).await?),
        Work::WriteErasures(all) => {
            monitored.run(erasures::write(notes(), &all)).await.map(|()| Answer::Done)?
        }
    })
}

/// The keys whose objects have an intact header that names another tenant than this.
async fn of_other_tenants(monitored: &Monitored, keys: &[Key], tenant: &str) -> Result<HashSet<Key>, Fault> {
    let (tier, mut foreign) = (&monitored.tier, HashSet::new());
    for keys in keys.chunks(tier.traits().asked_keys) {
        let has = monitored.run(tier.contains(keys)).await?;
        let present: Vec<Key> = keys.iter().zip(has).filter(|&(_, has)| has).map(|(&key, _)| key).collect();
        let mut left = &present[..];
        while !left.is_empty() {
            let found = monitored.run(tier.find(left)).await?;
            let headers = found.iter().zip(left).filter_map(|(bytes, key)| decode_header(bytes, key));
            foreign.extend(
                headers.filter(|header| header.origin.scope.tenant() != tenant).map(|header| header.key),
            );
            // The key after the last header has gone meanwhile.
            left = left.get(found.len() + 1..).unwrap_or_default();
        }
    }
    Ok(foreign)
}
