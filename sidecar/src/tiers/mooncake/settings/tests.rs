use super::*;

fn gather(url: &str, variables: &[(&str, &str)]) -> Result<Settings> {
    let environment = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
    Settings::gather(&TierUrl::parse(url)?, &environment)
}

fn with_file(url: &str, variable: &str, text: &str, others: &[(&str, &str)]) -> Result<Settings> {
    let path = std::env::temp_dir().join(format!("kvsidecar-{:x}.json", fastrand::u64(..)));
    std::fs::write(&path, text)?;
    let settings = gather(url, &[&[(variable, path.to_str().unwrap())], others].concat());
    std::fs::remove_file(path)?;
    settings
}

fn error(outcome: Result<Settings>) -> String {
    format!("{:#}", outcome.err().unwrap())
}

#[test]
fn a_file_gives_every_setting_under_either_variable() {
    let text = r#"{"local_hostname": "node:7", "metadata_server": "http://meta/x", "master_server_address": "m:1",
        "global_segment_size": "4gb", "local_buffer_size": 1024, "protocol": " RDMA", "device_name": "mlx5_0",
        "transfer_timeout": 1.5, "storage_root_dir": "/kv", "mooncake_prefer_local_alloc": true,
        "tenant_id": null, "of_a_later_release": [1]}"#;
    for variable in FILE_VARIABLES {
        let settings = with_file("mooncake://", variable, &format!("\u{feff}{text}"), &[]).unwrap();
        let mut expected = json!({
            "master_server_address": "m:1", "metadata_server": "http://meta/x", "local_hostname": "node",
            "global_segment_size": 0, "local_buffer_size": 1024, "protocol": "rdma", "device_name": "mlx5_0",
            "tenant_id": "default",
        });
        assert_eq!(settings.for_helper(false), expected);
        expected["local_hostname"] = "node:7".into();
        expected["global_segment_size"] = (4u64 << 30).into();
        expected["local_buffer_size"] = 0.into();
        assert_eq!(settings.for_helper(true), expected);
        assert_eq!(settings.transfer_timeout, Duration::from_millis(1500));
        assert_eq!((settings.storage_root_dir.as_deref(), settings.prefer_local_alloc), (Some("/kv"), true));
    }
}

#[test]
fn the_url_comes_before_the_file_and_the_file_before_the_variables() {
    let text = r#"{"master_server_address": "file:1", "protocol": "file", "local_hostname": "file",
        "tenant_id": "plain", "mooncake_tenant_id": "file", "device_name": ""}"#;
    let names =
        ["MOONCAKE_MASTER", "MOONCAKE_PROTOCOL", "MOONCAKE_TENANT_ID", "MOONCAKE_DEVICE", "LOCAL_HOSTNAME"];
    let variables = names.map(|name| (name, "variable"));
    let it = with_file("mooncake://[::1]?protocol=url", FILE_VARIABLES[0], text, &variables).unwrap();
    assert_eq!(
        [it.master_server_address, it.protocol, it.tenant_id, it.device_name, it.local_hostname],
        ["[::1]:50051", "url", "file", "variable", "variable"]
    );
    assert_eq!(gather("mooncake://", &variables).unwrap().master_server_address, "variable:50051");
}

#[test]
fn sizes_and_devices_mean_what_they_do_to_mooncake() {
    for text in ["1536mb", "1.5 GB", "1.5g", "1.5GiB", "1610612736", "1610612736.0", "1610612736b"] {
        assert_eq!(size(text).unwrap(), 3 << 29, "{text}");
    }
    assert!(["gb", "-1", "4 apples"].iter().all(|text| size(text).is_err()));
    assert_eq!(devices(r#"{"0": "a, b", "1": "b,c"}"#).unwrap(), "a,b,c");
    assert_eq!(devices("auto-discovery").unwrap(), "");
    assert!(devices(r#"{"0": "#).is_err());
}

#[test]
fn an_error_names_the_setting_and_its_source() {
    assert!(error(gather("mooncake://", &[])).contains("MOONCAKE_MASTER"));
    assert!(error(gather("mooncake://", &[("MOONCAKE_MASTER", "m:port")])).contains("bad MOONCAKE_MASTER"));
    assert!(error(gather("mooncake://m?protocl=tcp", &[])).contains("\"protocol\""));
    assert!(error(gather("mooncake://m?transfer_timeout=0", &[])).contains("transfer_timeout"));
    assert!(error(gather("mooncake://m", &[(FILE_VARIABLES[1], "/no/such")])).contains(FILE_VARIABLES[1]));
    for (text, reason) in
        [("{", "not JSON"), ("[]", "object"), (r#"{"local_buffer_size": -1}"#, "local_buffer_size")]
    {
        assert!(error(with_file("mooncake://m", FILE_VARIABLES[0], text, &[])).contains(reason), "{text}");
    }
}

#[test]
fn credentials_in_an_address_are_hidden() {
    let variables = [("MOONCAKE_TE_META_DATA_SERVER", "http://me:hunter2@meta/x?token=abc")];
    let settings = gather("mooncake://m", &variables).unwrap();
    assert_eq!(settings.redact("http://me:hunter2@meta/x?token=abc, hunter2"), "http://***@meta/x?***, ***");
}
