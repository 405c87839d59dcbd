use kvsidecar_protocol::{Key, Timestamp};

use super::book::{Addition, Book, KeptChunk, Label, NEVER};
use super::record::KeptRecord;
use crate::core::query::Place;
use crate::core::scopes::ScopeName;

fn label(name: &str) -> Label {
    Label::new(name, &ScopeName::new("model", None, "tenant"))
}

fn add(book: &mut Book, name: &str, key: u8, now: u64) {
    let chunks = vec![KeptChunk::new(Key([key; 32]), Place::After(None), 0)];
    book.add(Addition { label: label(name), until: NEVER, chunks }, Timestamp(now));
}

fn keys(book: &Book) -> Vec<u8> {
    book.additions().flat_map(|(_, addition)| &addition.chunks).map(|chunk| chunk.key.0[0]).collect()
}

#[test]
fn books_come_to_agree_whatever_their_clocks_and_the_order_of_merging() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut books = vec![Book::default(); 3];
        for key in 0..40 {
            let (own, other) = (random.usize(..3), books[random.usize(..3)].clone());
            let (name, now) = (["a", "b"][random.usize(..2)], random.u64(1..1 << 40));
            match random.u8(..4) {
                0 => {
                    books[own].end(label(name).id(), name, Vec::new(), Timestamp(now));
                    assert_eq!(books[own].additions_to(label(name).id()).count(), 0, "seed {seed}");
                }
                1 => _ = books[own].merge(&other, Timestamp(now)),
                _ => {
                    add(&mut books[own], name, key, now);
                    books[own].tidy(Timestamp(now));
                    assert!(keys(&books[own]).contains(&key), "seed {seed}");
                }
            }
        }
        let mut digests = Vec::new();
        for _ in 0..3 {
            random.shuffle(&mut books);
            let mut merged = Book::default();
            books.iter().for_each(|book| _ = merged.merge(book, Timestamp(0)));
            digests.push(merged.digest());
        }
        assert!(digests.iter().all(|&digest| digest == digests[0]), "seed {seed}");
    }
}

#[test]
fn an_erasure_is_carried_out_once_and_spares_what_has_been_kept_again() {
    let mut eraser = Book::default();
    eraser.end(label("a").id(), "a", vec![Key([1; 32]), Key([2; 32])], Timestamp(10));
    add(&mut eraser, "b", 2, 20);
    let mut follower = Book::default();
    assert_eq!(follower.merge(&eraser, Timestamp(30)), [Key([1; 32])]);
    assert_eq!(follower.merge(&eraser, Timestamp(40)), []);
}

#[test]
fn a_record_with_any_byte_changed_is_refused() {
    let mut record = KeptRecord::default();
    add(&mut record.book, "a", 1, 10);
    let bytes = record.encode();
    assert!(KeptRecord::decode(&bytes) == Some(record));
    for at in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        assert!(KeptRecord::decode(&changed).is_none() && KeptRecord::decode(&bytes[..at]).is_none());
    }
}
