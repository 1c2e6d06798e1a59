//! What the hardware and the driver refuse, and the host's view of memory.

use bittile_sim::FaultKind::{Misaligned, OutOfBounds};
use bittile_sim::{Error, Gpu, Machine, Module, TensorMap};

use crate::kernel::{Kernel, kernel};

#[test]
fn accesses_stay_aligned_and_in_bounds() {
    kernel(1, "ld.global.u32 %r0, [%in+32768];").faults(OutOfBounds, "the 32768 bytes from");
    kernel(1, "st.global.u8 [%out+-1], 0;").faults(OutOfBounds, "global");
    kernel(1, "mov.b64 %d1, -16; ld.global.v2.u64 {%d2, %d3}, [%d1];").faults(OutOfBounds, "global");
    kernel(1, "ld.shared.u32 %r0, [%t];").faults(OutOfBounds, "shared address 0x0");
    kernel(1, "ld.shared.u32 %r0, [bars+32];").faults(OutOfBounds, "shared");
    kernel(1, ".local .b32 own[2]; st.local.u32 [own+8], 0;").faults(OutOfBounds, "local");
    kernel(1, "ld.param.u32 %r0, [output+8];").faults(OutOfBounds, "param");
    kernel(1, "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%in+8];").faults(Misaligned, "multiple of 16");
    kernel(1, "atom.shared.add.u32 %r0, [smem+2], 1;").faults(Misaligned, "multiple of 4");
    kernel(32, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%mine];").faults(Misaligned, "multiple of 16");
    kernel(1, "cp.async.cg.shared.global [smem+8], [%in], 16;").faults(Misaligned, "multiple of 16");
    let unused = kernel(
        32,
        "setp.lt.u32 %p1, %t, 8; selp.b32 %r1, %s, 0, %p1; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r1];",
    );
    assert!(unused.run().is_ok());
    unused.with(|kernel| kernel.target = "sm_75").faults(OutOfBounds, "shared");
}

#[test]
fn a_fault_names_its_line_and_its_thread() {
    let overrun = kernel(64, "\nst.global.u32 [%slot+32608], 0;");
    let Err(Error::Fault { line, thread, .. }) = overrun.run() else { panic!("no fault") };
    assert_eq!((line, thread.thread), (overrun.line_of("32608"), 40));
}

#[test]
fn launches_keep_the_limits_of_the_gpu_and_the_kernel() {
    let refusal = |change: fn(&mut Kernel)| kernel(64, "").with(change).run().err().unwrap().to_string();
    assert!(refusal(|k| k.launch.grid = [0, 1, 1]).contains("the grid [0, 1, 1]"));
    assert!(refusal(|k| k.launch.grid = [1, 65536, 1]).contains("the grid"));
    assert!(refusal(|k| k.launch.block = [1, 1, 65]).contains("the block"));
    assert!(refusal(|k| k.launch.block = [64, 32, 1]).contains("2048 threads"));
    assert!(refusal(|k| k.directives = ".maxntid 32").contains("the most is 32"));
    assert!(refusal(|k| k.directives = ".reqntid 32, 2").contains("requires [32, 2, 1]"));
    assert!(refusal(|k| k.launch.dynamic_shared_bytes = 227 * 1024 - 16415).contains("has 232448"));
    assert!(kernel(64, "").with(|k| k.launch.dynamic_shared_bytes = 227 * 1024 - 16416).run().is_ok());

    let (hopper, b200) = (kernel(1, ""), Machine::new(Gpu::named("B200").unwrap()));
    assert!(matches!(hopper.launch_on(&b200, 0, 0), Err(Error::WrongTarget { .. })));
    let portable = hopper.with(|kernel| kernel.target = "sm_90");
    assert!(portable.launch_on(&b200, 0, 0).is_ok());
    let module = Module::parse(&portable.ptx()).unwrap();
    assert!(module.check(Gpu::named("a100").unwrap()).is_err());
    assert!(module.entry("other").unwrap_err().to_string().contains("it has: test"));
    let error = b200.launch(&module.entries()[0], &portable.launch, &[0; 8]).unwrap_err();
    assert!(error.to_string().contains("takes 144"), "{error}");
}

#[test]
fn memory_is_counted_and_bounded() {
    let machine = Machine::with_capacity(Gpu::ALL[0], 1000);
    let (a, b) = (machine.alloc(600).unwrap(), machine.alloc(300).unwrap());
    assert!(matches!(machine.alloc(101), Err(Error::OutOfMemory { requested: 101, available: 100 })));
    assert_eq!(machine.allocation(b + 299), Some(b..b + 300));
    assert!(machine.write(b + 299, &[0; 2]).is_err() && machine.copy(a, b, u64::MAX).is_err());
    assert!(machine.free(a + 1).is_err());
    machine.free(a).unwrap();
    assert!(machine.free(a).is_err() && machine.read(a, &mut [0]).is_err());
    assert_eq!((machine.memory().current, machine.memory().peak), (300, 900));
}

#[test]
fn huge_allocations_work_past_32_bit_offsets() {
    let machine = Machine::new(Gpu::named("h100").unwrap());
    let (input, output) = (machine.alloc(30 << 30).unwrap(), machine.alloc(30 << 30).unwrap());
    machine.fill(input + (4 << 30), 1 << 30, 7).unwrap();
    let copy = kernel(
        1,
        "add.u64 %in, %in, 0x120000000; add.u64 %out, %out, 0x700000000; ld.global.u32 %r0, [%in]; st.global.u32 [%out], %r0;",
    );
    assert!(copy.launch_on(&machine, input, output).unwrap().hazards.is_empty());
    let mut bytes = [0; 6];
    machine.read(output + (28 << 30) - 1, &mut bytes).unwrap();
    assert_eq!(bytes, [0xff, 7, 7, 7, 7, 0xff]);
}

#[test]
fn tensor_maps_keep_the_rules_of_the_driver() {
    let (dims, strides, box_dims, element_strides) = (vec![100, 10], vec![208], vec![64, 8], vec![1, 1]);
    let valid = TensorMap {
        data_type: 6,
        address: 256,
        dims,
        strides,
        box_dims,
        element_strides,
        swizzle: 3,
        ..Default::default()
    };
    assert!(valid.encode().is_ok());
    let refusal = |change: fn(&mut TensorMap)| {
        let mut map = valid.clone();
        change(&mut map);
        map.encode().unwrap_err().to_string()
    };
    assert!(refusal(|map| map.address = 8).contains("address"));
    assert!(refusal(|map| map.dims.clear()).contains("rank"));
    assert!(refusal(|map| map.strides.clear()).contains("1 strides"));
    assert!(refusal(|map| map.dims[1] = 0).contains("dimension 1"));
    assert!(refusal(|map| map.strides[0] = 200).contains("multiple of 16"));
    assert!(refusal(|map| map.strides[0] = 1 << 40).contains("below 2^40"));
    assert!(refusal(|map| map.box_dims[1] = 257).contains("box dimension 1"));
    assert!(refusal(|map| map.box_dims[0] = 4).contains("8 bytes"));
    assert!(refusal(|map| map.swizzle = 2).contains("swizzle"));
    assert!(refusal(|map| map.element_strides[1] = 9).contains("element stride"));
    assert!(refusal(|map| (map.data_type, map.oob_fill) = (1, 1)).contains("NaN"));
}
