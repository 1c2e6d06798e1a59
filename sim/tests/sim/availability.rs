//! An instruction is refused on a target or in a PTX version that lacks it.

use bittile_sim::Module;

use crate::kernel::kernel;

/// An instruction, the oldest target and version that have it, and a target and a version that do not.
#[rustfmt::skip]
const NEWER: &[(&str, [&str; 4])] = &[
    ("cp.async.ca.shared.global [smem], [%in], 4;", ["sm_80", "7.0", "sm_75", ""]),
    ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [smem];", ["sm_75", "6.5", "sm_70", "6.4"]),
    ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [smem], {%r0};", ["sm_90", "7.8", "sm_89", ""]),
    ("fma.rn.bf16x2 %r0, %r1, %r1, %r1;", ["sm_80", "7.0", "sm_75", ""]),
    ("mul.bf16x2 %r0, %r1, %r1;", ["sm_90", "7.8", "sm_89", ""]),
    ("max.NaN.f32 %r0, %r1, %r1;", ["sm_80", "7.0", "sm_75", ""]),
    ("cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r1;", ["sm_89", "8.1", "sm_86", "8.0"]),
    ("cvt.rn.f16x2.e2m1x2 %r0, %c0;", ["sm_100a", "8.6", "sm_100", ""]),
    ("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%r0, %r1}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r0, %r1};", ["sm_80", "7.0", "sm_75", ""]),
    ("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%r0, %r1, %r2, %r3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r0, %r1, %r2, %r3};", ["sm_89", "8.4", "sm_86", "8.3"]),
    ("wgmma.fence.sync.aligned;", ["sm_90a", "8.0", "sm_90", ""]),
    ("wgmma.fence.sync.aligned;", ["sm_90a", "8.7", "sm_120a", ""]),
    ("elect.sync _|%p0, -1;", ["sm_90", "8.0", "sm_89", "7.8"]),
    ("griddepcontrol.wait;", ["sm_90", "7.8", "sm_80", ""]),
    ("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [smem], [%in], 16, [bars];", ["sm_90", "8.6", "sm_89", "8.5"]),
];

#[test]
fn instructions_need_their_target_and_version() {
    for &(body, [target, version, older_target, older_version]) in NEWER {
        let parse = |target, version| {
            Module::parse(&kernel(32, body).with(|k| (k.target, k.version) = (target, version)).ptx())
        };
        assert!(parse(target, version).is_ok(), "{body}");
        let error = parse(older_target, version).unwrap_err();
        assert!(error.to_string().contains(&format!("the target is {older_target}")), "{error}");
        assert_eq!(error.line(), Some(kernel(32, body).line_of(body)));
        if !older_version.is_empty() {
            let error = parse(target, older_version).unwrap_err();
            assert!(error.to_string().contains(&format!("needs PTX version {version}")), "{error}");
        }
    }
}
