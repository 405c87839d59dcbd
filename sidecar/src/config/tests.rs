use super::{Config, Given, PoolName, values};

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    Given::from_toml(bytes.as_ref(), "the file")
        .and_then(|given| given.resolve())
        .map_err(|error| format!("{error:#}"))
}

#[test]
fn sizes_mean_what_they_mean_in_kubernetes() {
    for (text, bytes) in [
        ("4G", 4_000_000_000),
        ("4gb", 4_000_000_000),
        ("4Gi", 4 << 30),
        ("4 GiB", 4 << 30),
        ("4\u{a0}gib", 4 << 30),
        ("1.5GiB", 3 << 29),
        ("512Mi", 512 << 20),
        ("129e6", 129_000_000),
        ("1048576", 1 << 20),
    ] {
        assert_eq!(values::size(text).unwrap(), bytes, "{text}");
    }
    for text in ["", "GiB", "-1", "-1GiB", "1,5GiB", "4 GiB of it", "nan", "inf", "1.5"] {
        assert!(values::size(text).is_err(), "{text} gave {:?}", values::size(text));
    }
}

#[test]
fn a_rate_needs_its_time_and_is_never_taken_for_bits() {
    for text in ["200MB/s", "200 mb / S", "200M/sec", "12GB/min", "720GB/h", "17.28TB/day", "200000000/s"] {
        assert_eq!(values::rate(text).unwrap(), 200_000_000, "{text}");
    }
    for (text, cause) in [
        ("200MB", "200MB/s"),
        ("200Mbps", "200MB/s"),
        ("200Mb/s", "not bits"),
        ("1gbit/s", "not bits"),
        ("1,5GB/s", "200MB/s"),
        ("0/s", "?mode=read"),
    ] {
        assert!(values::rate(text).unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn a_file_loads_however_it_was_saved_or_typed() {
    let clean = "# A comment\nsize = \"1GiB\"\npage-size = \"64KiB\"\npool = \"shm:kv\"\nhttp = \"off\"\n";
    let expected = load(clean).unwrap();
    assert_eq!((expected.geometry.pages(), &expected.pool), (16_384, &PoolName::Shm("kv".into())));
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect();
    let variants: [Vec<u8>; 7] = [
        format!("\u{feff}{clean}").into(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        "\n\tSIZE='1 gib '  # all of it\n  Page_Size   =\t65536\nPool='SHM:kv'\nHTTP = \"OFF\"".into(),
        "size = 1_073_741_824\npage_size = '64Ki'\npool = 'shm:/kv'\nhttp = false".into(),
    ];
    for variant in variants {
        assert_eq!(load(&variant).as_ref(), Ok(&expected), "{:?}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_mistake_is_refused_with_its_line_and_its_cause() {
    let deep = format!("size = {}", "[".repeat(100_000));
    let cases: [(&[u8], &[&str]); 13] = [
        ("size =\u{a0}'1Gi'".as_bytes(), &["line 1", "special space"]),
        (
            b"\r\nsize = '1Gi'\r\npgae-size = '4Ki'",
            &["line 3", "\"pgae-size\"", "nearest valid key is \"page-size\""],
        ),
        (b"\nsize = 4GiB", &["line 2", "straight quotes"]),
        ("size = “4GiB”".as_bytes(), &["line 1", "straight quotes"]),
        (b"size: 4GiB", &["line 1", "size = \"4GiB\""]),
        (b"[serve]\nsize = '1Gi'", &["line 1", "top of the file"]),
        (b"size = '1Gi'\nSize = '2Gi'", &["lines 1 and 2"]),
        (b"\n\nsize = 'lots'", &["line 3", "\"lots\"", "4GiB"]),
        (b"page-size = '256K'", &["256000 bytes", "Ki is 1024"]),
        (b"size = 4", &["4 bytes", "262144"]),
        (b"size = ['1Gi']", &["line 1", "array"]),
        (b"\n# caf\xe9", &["line 2", "UTF-8"]),
        (deep.as_bytes(), &["line 1"]),
    ];
    for (text, expected) in cases {
        let error = load(text).unwrap_err();
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn reuse_settings_take_units_and_refuse_what_no_filter_can_do() {
    let reuse = load("reuse-chunks = '20M'\nreuse-error = '0.5 %'\nreuse-dir = 'off'").unwrap().reuse;
    assert_eq!((reuse.chunks, reuse.error_rate, reuse.directory), (20_000_000, 0.005, None));
    for (name, value) in [
        ("reuse-chunks", "0"),
        ("reuse-chunks", "1e30"),
        ("reuse-error", "0"),
        ("reuse-error", "1"),
        ("reuse-error", "nan"),
        ("reuse-dir", "'s3://bucket'"),
        ("reuse-dir-size", "100"),
    ] {
        assert!(load(format!("{name} = {value}")).unwrap_err().contains(name));
    }
}
