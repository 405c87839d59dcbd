//! Any bytes give a request or a short refusal that a client can read.
#![no_main]

use kvsidecar_protocol::codec::{self, Envelope};
use kvsidecar_protocol::messages::Done;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let (envelope, Err(refusal)) = codec::decode_request(bytes) {
        let reply = codec::encode_refusal(&refusal, Envelope { seq: Some(1), ..envelope });
        assert!(reply.len() < 4096);
        assert_eq!(codec::decode_reply::<Done>(&reply, 1), Err(refusal));
    }
});
