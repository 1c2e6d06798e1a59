//! What holds for every command.

use std::fs::File;

use bittile_test_driver::TestDriver;

use crate::common::*;

#[test]
fn every_command_has_an_example_in_its_help() {
    let help = bittile(&["--help"]).succeeds().stdout;
    let listing = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> = listing.filter_map(|line| line.split_whitespace().next()).filter(|c| *c != "help").collect();
    assert!(commands.contains(&"replay"), "{help}");
    for command in commands {
        let help = bittile(&[command, "--help"]).succeeds().stdout;
        assert!(help.contains("Example") && help.contains(&format!("  bittile {command}")), "{help}");
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    for (args, words) in [
        (&[][..], "Usage"),
        (&["frobnicate"], "frobnicate"),
        (&["dequantize", "model"], "--output"),
        (&["doctor", "--device", "sim:v100"], "t4, a100, rtx4090, h100, h200, b200, rtx5090"),
    ] {
        assert_eq!(bittile(args).fails(2, words).stdout, "");
    }
}

#[test]
fn closed_pipes_change_no_status() {
    let driver = TestDriver::absent();
    for (args, status) in [(&["doctor"][..], 0), (&["--help"], 0), (&["doctor", "--device", "cuda"], 1)] {
        let closed = || std::io::pipe().unwrap().1;
        let exit = driver.command(BITTILE).args(args).stdout(closed()).stderr(closed()).status().unwrap();
        assert_eq!(exit.code(), Some(status), "{args:?}");
    }
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure() {
    let (driver, full) = (TestDriver::absent(), File::options().write(true).open("/dev/full").unwrap());
    let output = driver.command(BITTILE).arg("doctor").stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to standard output"));
}
