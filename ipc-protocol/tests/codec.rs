use kvsidecar_protocol::codec::{self, Request};
use kvsidecar_protocol::lookup::{Hash, LookupResponseMsg};
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, HoldId, Key};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn the_lookup_messages_are_lmcaches_byte_for_byte() {
    let request = hex::decode(concat!(
        "85a474797065b04c6f6f6b7570526571756573744d7367a96c6f6f6b75705f6964a27231a66861736865739301ffcfffffffffff",
        "ffffffa76f66667365747393cd0100cd010007af726571756573745f636f6e66696773c0"
    ));
    let Ok(Request::LookupRequestMsg(request)) = codec::decode_request(&request.unwrap()).1 else { panic!() };
    assert_eq!(request.hashes, [1, -1, u64::MAX.into()].map(Hash::Integer));
    assert_eq!((request.lookup_id.as_str(), &request.offsets[..]), ("r1", &[256, 256, 7][..]));

    assert_eq!(
        hex::encode(codec::encode(&LookupResponseMsg { lookup_id: "r1".into(), num_hit_tokens: 512 }, None)),
        "83a474797065b14c6f6f6b7570526573706f6e73654d7367a96c6f6f6b75705f6964a27231ae6e756d5f6869745f746f6b656e73cd0200"
    );

    let cleanup =
        hex::decode("82a474797065b04c6f6f6b7570436c65616e75704d7367a96c6f6f6b75705f6964a27231").unwrap();
    let cleanup = codec::decode_request(&cleanup).1;
    assert!(matches!(cleanup, Ok(Request::LookupCleanupMsg(cleanup)) if cleanup.lookup_id == "r1"));
}

fn commits() -> impl Strategy<Value = Commit> {
    (prop::collection::vec(any::<([u8; 32], Option<u64>)>(), 0..40), any::<u64>()).prop_map(
        |(items, client)| {
            let (keys, holds) = items.into_iter().map(|(key, hold)| (Key(key), hold.map(HoldId))).unzip();
            Commit {
                client: ClientId(client),
                keys,
                holds,
                parent: None,
                anchors: vec![],
                part: 1,
                parts: 2,
                keep: true,
                tenant: "a".into(),
            }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_request_survives_the_wire(commit in commits(), seq: u64) {
        let bytes = codec::encode(&commit, Some(seq));
        let (envelope, request) = codec::decode_request(&bytes);
        prop_assert_eq!(envelope.seq, Some(seq));
        prop_assert!(matches!(request, Ok(Request::Commit(decoded)) if decoded == commit));
    }

    #[test]
    fn a_request_that_is_cut_short_is_malformed(commit in commits(), at: prop::sample::Index) {
        let bytes = codec::encode(&commit, Some(1));
        prop_assert_eq!(codec::decode_request(&bytes[..at.index(bytes.len())]).1.unwrap_err().code, Code::Malformed);
    }

    #[test]
    fn a_changed_byte_never_gets_an_inconsistent_commit_through(commit in commits(), at: prop::sample::Index, byte: u8) {
        let mut bytes = codec::encode(&commit, Some(1));
        *at.get_mut(&mut bytes) = byte;
        if let Ok(Request::Commit(commit)) = codec::decode_request(&bytes).1 {
            prop_assert!(commit.keys.len() == commit.holds.len() && commit.part < commit.parts);
        }
    }
}
