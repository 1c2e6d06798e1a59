//! Times the simulator on the instruction mix of a 16 x 4096 x 4096 int4 GEMM: a `cp.async` ring of three stages,
//! `ldmatrix`, decoding by `lop3`, `mma` and group scales. Run it on one core to see CPU time.

use std::fmt::Write;
use std::time::Instant;

use bittile_sim::{Gpu, Launch, Machine, Module};

const SIZE: u64 = 4096;
/// A stage holds 16 x 128 activations, then 128 x 128 weights.
const STAGE: u32 = 4096 + 8192;

fn refill() -> String {
    let mut ptx = String::from("setp.lt.u32 %p, %next, 32; rem.u32 %a, %next, 3; mad.lo.u32 %a, %a, 12288, %own;");
    for (i, source) in ["%x", "%x+2048", "%w", "%w+2048", "%w+4096", "%w+6144"].iter().enumerate() {
        writeln!(ptx, "@%p cp.async.cg.shared.global [%a+{}], [{source}], 16;", 2048 * i).unwrap();
    }
    ptx + "cp.async.commit_group; add.u64 %x, %x, 4096; add.u64 %w, %w, 8192; add.u32 %next, %next, 1;\n"
}

/// One step of 16 along k, for a warp's 32 columns.
fn multiply(step: u32) -> String {
    let mut ptx = format!("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%b0, %b1, %b2, %b3}}, [%rows+{}];", 512 * step);
    if step.is_multiple_of(2) {
        writeln!(ptx, "ld.shared.v4.b32 {{%q0, %q1, %q2, %q3}}, [%a+{}];", 4096 + 1024 * step).unwrap();
    }
    for tile in 0..2 {
        for r in 0..4 {
            let word = 2 * (step % 2) + tile;
            write!(ptx, "shr.u32 %v{r}, %q{word}, {}; lop3.b32 %v{r}, %v{r}, 0xf000f, 0x64006400, 0xea;", 4 * r)
                .unwrap();
            writeln!(ptx, "sub.f16x2 %v{r}, %v{r}, %bias; mul.f16x2 %v{r}, %v{r}, %scale;").unwrap();
        }
        for half in 0..2 {
            let sums = (0..4).map(|i| format!("%s{}", 8 * tile + 4 * half + i)).collect::<Vec<_>>().join(", ");
            let (shape, b) = ("m16n8k16.row.col.f32.f16.f16.f32", format!("%b{}, %b{}", 2 * half, 2 * half + 1));
            writeln!(ptx, "mma.sync.aligned.{shape} {{{sums}}}, {{%v0, %v1, %v2, %v3}}, {{{b}}}, {{{sums}}};").unwrap();
        }
    }
    ptx
}

fn kernel() -> String {
    let (refill, steps) = (refill(), (0..8).map(multiply).collect::<String>());
    let clear: String = (0..16).map(|i| format!("mov.b32 %s{i}, 0;")).collect();
    let store: String = (0..16).map(|i| format!("st.global.f32 [%y+{}], %s{i};", 512 * i)).collect();
    format!(
        ".version 7.0 .target sm_80 .address_size 64 .extern .shared .align 16 .b8 ring[];
        .entry gemm(.param .u64 x, .param .u64 w, .param .u64 y) {{
            .reg .pred %p; .reg .b64 %x, %w, %y;
            .reg .b32 %t, %block, %base, %own, %a, %rows, %k, %next, %bias, %scale, %s<16>, %b<4>, %q<4>, %v<4>;
            ld.param.u64 %x, [x]; ld.param.u64 %w, [w]; ld.param.u64 %y, [y];
            mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %base, ring; mad.lo.u32 %own, %t, 16, %base;
            mad.wide.u32 %x, %t, 16, %x; mad.wide.u32 %w, %t, 16, %w; mad.wide.u32 %w, %block, 262144, %w;
            mad.wide.u32 %y, %t, 4, %y; mad.wide.u32 %y, %block, 8192, %y;
            mov.b32 %bias, 0x64086408; mov.b32 %scale, 0x38003800; mov.b32 %k, 0; mov.b32 %next, 0;
            {clear} {refill} {refill}
            LOOP: cp.async.wait_group 1; bar.sync 0; {refill}
            rem.u32 %a, %k, 3; and.b32 %rows, %t, 31; mad.lo.u32 %rows, %rows, 16, %base;
            mad.lo.u32 %rows, %a, {STAGE}, %rows; mad.lo.u32 %a, %a, {STAGE}, %own;
            {steps}
            add.u32 %k, %k, 1; setp.lt.u32 %p, %k, 32; @%p bra LOOP;
            {store}
        }}"
    )
}

fn main() -> bittile_sim::Result<()> {
    let (entry, machine) = (Module::parse(&kernel())?.entry("gemm")?, Machine::new(Gpu::ALL[1]));
    let mut params = Vec::new();
    for bytes in [16 * SIZE * 2, SIZE * SIZE / 2, 16 * SIZE * 4] {
        let address = machine.alloc(bytes)?;
        machine.write(address, &vec![0x3c; bytes as usize])?;
        params.extend(address.to_le_bytes());
    }
    let mut launch = Launch::new([SIZE as u32 / 128, 1, 1], [128, 1, 1]);
    launch.dynamic_shared_bytes = 3 * STAGE;
    for (name, hazards, profile) in
        [("values only", false, false), ("hazards", true, false), ("hazards and profile", true, true)]
    {
        (launch.hazards, launch.profile) = (hazards, profile);
        let start = Instant::now();
        let report = machine.launch(&entry, &launch, &params)?;
        println!("{name}: {:.3} s", start.elapsed().as_secs_f64());
        assert_eq!(report.hazards, []);
        if let Some(profile) = report.profile {
            println!("{} warp instructions, {} of them mma", profile.warp_instructions, profile.instructions["mma"]);
        }
    }
    Ok(())
}
