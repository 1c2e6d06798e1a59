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
fn forced_tilings_and_graphs_pass_on_every_gpu() {
    for gpu in DeviceSpec::simulated_gpus() {
        let device = Device::open(&format!("sim:{gpu}")).unwrap();
        ["wide tiles", "captured graph"].into_iter().for_each(|family| run(&device, family));
    }
}
