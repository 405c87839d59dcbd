use super::*;

const HANDLE: Handle = Handle { region_id: 1, offset: 0, length: 2 << 20, auth_token: 0xb456_af93_d97e_713c };

fn captured(name: &str) -> (Vec<u8>, Vec<u8>) {
    let lines = include_str!("captured.txt").lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let line = lines.into_iter().find(|line| line[0] == name).unwrap();
    (hex::decode(line[1]).unwrap(), hex::decode(line[2]).unwrap())
}

fn exchange<T: DeserializeOwned>(name: &str, request: Request) -> T {
    let (sent, reply) = captured(name);
    assert_eq!(request.encode(7), sent, "{name}");
    assert!((0..reply.len()).all(|cut| request.decode_reply::<T>(&reply[..cut]).is_err()), "{name}");
    request.decode_reply(&reply).unwrap()
}

#[test]
fn requests_are_those_of_marus_client_and_its_servers_replies_are_understood() {
    assert_eq!(exchange::<Greeted>("handshake", Request::Handshake {}).rm_address, "127.0.0.1:15556");
    let allocate =
        |name, size| exchange::<Allocated>(name, Request::Allocate { instance_id: "me", size }).handle;
    assert_eq!((allocate("allocate", 1 << 20), allocate("allocate_too_much", 1 << 47)), (Some(HANDLE), None));
    assert_eq!(
        exchange::<Listed>("list", Request::List { exclude_instance_id: Some("you") }).allocations,
        [HANDLE]
    );
    let entries = &vec![Entry { key: "a".into(), region_id: 1, kv_offset: 4160, kv_length: 70_000 }; 2];
    assert_eq!(exchange::<Registered>("register", Request::Register { entries }).results, [true, false]);
    assert_eq!(
        exchange::<LookedUp>("look_up", Request::LookUp { keys: &["a".into(), "b".into()] }).places(),
        [Some(Place { handle: HANDLE, offset: 4160, length: 70_000 }), None]
    );
    assert!(exchange::<Done>("give_back", Request::GiveBack { instance_id: "me", region_id: 1 }).success);
    assert!(exchange::<Done>("delete", Request::Delete { key: "a" }).success);
}

#[test]
fn a_servers_error_is_not_taken_for_an_answer() {
    let request = Request::Allocate { instance_id: "me", size: 1 };
    assert!(request.decode_reply::<Allocated>(&captured("delete_malformed").1).is_err());
}

#[test]
fn the_resource_manager_names_a_path_or_denies_a_stale_handle() {
    let device = Device { path: "/tmp/maru/pool/maru_1.dat".into(), uuid: String::new() };
    let cases =
        [("access", HANDLE, Some(device)), ("access_denied", Handle { auth_token: 1, ..HANDLE }, None)];
    for (name, handle, expected) in cases {
        let (sent, reply) = captured(name);
        assert_eq!(encode_access(&handle), sent);
        let (header, payload) = reply.split_first_chunk().unwrap();
        assert_eq!(manager_reply_bytes(header).unwrap(), payload.len());
        assert_eq!(decode_access(header, payload).unwrap(), expected);
        assert!((0..payload.len()).all(|cut| decode_access(header, &payload[..cut]).is_err()));
    }
    assert!(manager_reply_bytes(b"HTTP/1.1 400").is_err());
}
