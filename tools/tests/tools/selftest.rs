//! The selftest is what a user runs on hardware, so it must reach what only hardware can prove.

use bittile_runtime::{Cache, Device, DeviceSpec};
use bittile_tools::selftest::{self, Outcome};

fn run(device: &Device, family: &str) {
    let checks: Vec<_> = selftest::checks().into_iter().filter(|check| check.family() == family).collect();
    assert!(!checks.is_empty());
    for check in checks {
        let outcome = check.run(device);
        assert!(matches!(outcome, Outcome::Passed(_)), "{device}, {}: {outcome}", check.name());
    }
}

#[test]
fn wide_tiles_trade_registers_between_three_warpgroups_on_hopper() {
    let (device, folder) = (Device::open("sim:h100").unwrap(), tempfile::tempdir().unwrap());
    device.set_cache(Cache::in_directory(folder.path()));
    run(&device, "wide tiles");
    let entries = device.cache().entries().unwrap();
    let gemms = entries.iter().filter(|entry| entry.describe().unwrap().starts_with("gemm"));
    let trades = gemms.map(|entry| {
        let code = String::from_utf8_lossy(&std::fs::read(&entry.path).unwrap()).into_owned();
        ["setmaxnreg.inc", "setmaxnreg.dec", r#""threads":384"#].iter().all(|words| code.contains(words))
    });
    assert_eq!(trades.collect::<Vec<_>>(), [true; 2]);
}

#[test]
fn checks_of_tensor_memory_use_it_on_blackwell_and_pass_without_it() {
    let (device, folder) = (Device::open("sim:b200").unwrap(), tempfile::tempdir().unwrap());
    device.set_cache(Cache::in_directory(folder.path()));
    run(&device, "tensor memory");
    let entries = device.cache().entries().unwrap();
    let gemms = entries.iter().filter(|entry| entry.describe().unwrap().starts_with("gemm"));
    let codes =
        Vec::from_iter(gemms.map(|gemm| String::from_utf8_lossy(&std::fs::read(&gemm.path).unwrap()).into_owned()));
    let count = |words: &str| codes.iter().filter(|code| code.contains(words)).count();
    assert_eq!([count("tcgen05.mma.cta_group::1"), count("tcgen05.mma.cta_group::2")], [codes.len() / 2; 2]);
    // The largest of them, on the smallest GPU.
    let widest = selftest::checks().into_iter().rfind(|check| check.family() == "tensor memory").unwrap();
    assert!(matches!(widest.run(&Device::open("sim:t4").unwrap()), Outcome::Passed(_)));
}

#[test]
fn clusters_and_ping_pong_pass_from_sm_90_on_and_are_refused_before() {
    let families = ["multicast", "cluster split-K", "ping-pong"];
    for gpu in ["sim:b200", "sim:rtx5090"] {
        families.into_iter().for_each(|family| run(&Device::open(gpu).unwrap(), family));
    }
    for check in selftest::checks().into_iter().filter(|check| families.contains(&check.family())) {
        assert_eq!(check.run(&Device::open("sim:a100").unwrap()).to_string(), "refused: it needs sm_90 or later");
    }
}

#[test]
fn forced_tilings_and_graphs_pass_on_every_architecture() {
    let devices = DeviceSpec::simulated_gpus().into_iter().map(|gpu| Device::open(&format!("sim:{gpu}")).unwrap());
    let architectures = std::collections::BTreeMap::from_iter(devices.map(|device| (device.info().sm(), device)));
    for device in architectures.into_values() {
        ["wide tiles", "captured graph"].into_iter().for_each(|family| run(&device, family));
    }
}
