//! Every public path and signature of the release, as a program that must go on compiling. None of it runs.
//! `write_interface.py` wrote it from the release's source. Never edit it.
#![allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]

macro_rules! implements {
    ($type:ty: $($bounds:tt)*) => {
        const _: () = {
            const fn need<This: ?Sized + $($bounds)*>() {}
            need::<$type>();
        };
    };
}

mod Argument_struct {
use {bittile::Argument as _};
fn f0<'a>(a: &bittile::Argument<'a>) { match a { bittile::Argument { .. } => {  } } }
fn f1<'a>() { fn need<'a, This: ?Sized + std::marker::Send>() {} need::<bittile::Argument<'a>>(); }
fn f2<'a>() { fn need<'a, This: ?Sized + std::marker::Sync>() {} need::<bittile::Argument<'a>>(); }
fn f3<'a>() { fn need<'a, This: ?Sized + std::marker::Unpin>() {} need::<bittile::Argument<'a>>(); }
fn f4<'a>() { fn need<'a, This: ?Sized + std::clone::Clone>() {} need::<bittile::Argument<'a>>(); }
fn f5<'a>() { fn need<'a, This: ?Sized + std::marker::Copy>() {} need::<bittile::Argument<'a>>(); }
fn f6<'a>() { fn need<'a, This: ?Sized + std::fmt::Debug>() {} need::<bittile::Argument<'a>>(); }
fn f7<'a>() { fn need<'a, This: ?Sized + std::convert::From<&'a bittile::Tensor>>() {} need::<bittile::Argument<'a>>(); }
fn f8<'a>() { fn need<'a, This: ?Sized + std::convert::From<&'a mut bittile::Tensor>>() {} need::<bittile::Argument<'a>>(); }
fn f9<'a>() { fn need<'a, This: ?Sized + std::convert::From<&'a bittile::DeviceWeights>>() {} need::<bittile::Argument<'a>>(); }
fn f10<'a>() { fn need<'a, This: ?Sized + std::convert::From<i32>>() {} need::<bittile::Argument<'a>>(); }
fn f11<'a>() { fn need<'a, This: ?Sized + std::convert::From<f32>>() {} need::<bittile::Argument<'a>>(); }
fn f12<'a>() { fn need<'a, This: ?Sized + std::convert::From<&'a bittile::QuantizedTensor>>() {} need::<bittile::Argument<'a>>(); }
fn f13<'a>() { fn need<'a, This: ?Sized + std::convert::From<&'a mut bittile::QuantizedTensor>>() {} need::<bittile::Argument<'a>>(); }
fn f14<'a, A: std::convert::Into<bittile::Argument<'a>>>() { fn need<'a, A: std::convert::Into<bittile::Argument<'a>>, This: ?Sized + std::convert::From<std::option::Option<A>>>() {} need::<A, bittile::Argument<'a>>(); }
}

mod Buffer_struct {
use {bittile::Buffer as _};
fn f0(a: &bittile::Buffer) { match a { bittile::Buffer { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: usize) -> bittile::Result<bittile::Buffer> { <bittile::Buffer>::new(a0, a1) }
fn f2(a0: &bittile::Device, a1: usize) -> bittile::Result<bittile::Buffer> { <bittile::Buffer>::zeros(a0, a1) }
fn f3(a0: &bittile::Device, a1: &[u8]) -> bittile::Result<bittile::Buffer> { <bittile::Buffer>::from_bytes(a0, a1) }
unsafe fn f4(a0: &bittile::Device, a1: u64, a2: usize) -> bittile::Buffer { <bittile::Buffer>::adopt(a0, a1, a2) }
fn f5<'this>(a0: &'this bittile::Buffer) -> &'this bittile::Device { <bittile::Buffer>::device(a0) }
fn f6(a0: &bittile::Buffer) -> u64 { <bittile::Buffer>::address(a0) }
fn f7(a0: &bittile::Buffer) -> usize { <bittile::Buffer>::len(a0) }
fn f8(a0: &bittile::Buffer) -> bool { <bittile::Buffer>::is_empty(a0) }
fn f9(a0: &bittile::Buffer, a1: &bittile::Stream, a2: usize, a3: &[u8]) -> bittile::Result<()> { <bittile::Buffer>::upload(a0, a1, a2, a3) }
fn f10(a0: &bittile::Buffer, a1: &bittile::Stream, a2: usize, a3: &mut [u8]) -> bittile::Result<()> { <bittile::Buffer>::download(a0, a1, a2, a3) }
fn f11(a0: &bittile::Buffer, a1: &bittile::Stream) -> bittile::Result<std::vec::Vec<u8>> { <bittile::Buffer>::to_vec(a0, a1) }
fn f12(a0: &bittile::Buffer, a1: &bittile::Stream, a2: usize, a3: usize, a4: u8) -> bittile::Result<()> { <bittile::Buffer>::fill(a0, a1, a2, a3, a4) }
fn f13(a0: &bittile::Buffer, a1: &bittile::Stream) -> bittile::Result<()> { <bittile::Buffer>::poison(a0, a1) }
fn f14(a0: &bittile::Buffer, a1: &bittile::Stream, a2: usize, a3: &bittile::Buffer, a4: usize, a5: usize) -> bittile::Result<()> { <bittile::Buffer>::copy_from(a0, a1, a2, a3, a4, a5) }
implements!(bittile::Buffer: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod Bundle_struct {
use {bittile::Bundle as _};
fn f0(a: &bittile::Bundle) { match a { bittile::Bundle { .. } => {  } } }
fn f1() -> bittile::Bundle { <bittile::Bundle>::new() }
fn f2(a0: &mut bittile::Bundle, a1: &bittile::Cache, a2: &bittile::DeviceInfo, a3: &[&dyn bittile::tune::Search]) -> bittile::Result<()> { <bittile::Bundle>::add(a0, a1, a2, a3) }
fn f3(a0: &mut bittile::Bundle, a1: &bittile::Cache, a2: &bittile::DeviceInfo, a3: &bittile::Family, a4: bittile::Tiling) -> bittile::Result<()> { <bittile::Bundle>::add_variant(a0, a1, a2, a3, a4) }
fn f4(a0: &bittile::Bundle) -> usize { <bittile::Bundle>::variant_count(a0) }
fn f5(a0: &bittile::Bundle, a1: bittile::tune::Basis) -> usize { <bittile::Bundle>::choice_count(a0, a1) }
fn f6(a0: &bittile::Bundle, a1: impl std::convert::AsRef<std::path::Path>) -> bittile::Result<()> { <bittile::Bundle>::save(a0, a1) }
fn f7(a0: impl std::convert::AsRef<std::path::Path>) -> bittile::Result<bittile::Bundle> { <bittile::Bundle>::open(a0) }
fn f8<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::Bundle>(); }
implements!(bittile::Bundle: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + serde::Serialize);
}

mod Cache_struct {
use {bittile::Cache as _};
fn f0(a: &bittile::Cache) { match a { bittile::Cache { .. } => {  } } }
fn f1(a0: &bittile::Cache) -> bittile::Result<std::vec::Vec<bittile::CacheEntry>> { <bittile::Cache>::entries(a0) }
fn f2(a0: &bittile::Cache, a1: u64) -> bittile::Result<std::vec::Vec<bittile::CacheEntry>> { <bittile::Cache>::prune(a0, a1) }
fn f3() -> bittile::Cache { <bittile::Cache>::global() }
fn f4(a0: impl std::convert::Into<std::path::PathBuf>) -> bittile::Cache { <bittile::Cache>::in_directory(a0) }
fn f5() -> bittile::Cache { <bittile::Cache>::in_memory() }
fn f6<'this>(a0: &'this bittile::Cache) -> std::option::Option<&'this std::path::Path> { <bittile::Cache>::directory(a0) }
fn f7(a0: &bittile::Cache) -> bittile::CacheCounts { <bittile::Cache>::counts(a0) }
fn f8(a0: &bittile::Cache, a1: bittile::Bundle) { <bittile::Cache>::add_bundle(a0, a1) }
fn f9<K: >(a0: &bittile::Cache, a1: &bittile::DeviceInfo, a2: &dyn bittile::tune::Search, a3: impl std::ops::FnMut(bittile::Tiling) -> bittile::Result<K>) -> bittile::Result<K> { <bittile::Cache>::choose::<K>(a0, a1, a2, a3) }
implements!(bittile::Cache: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod CacheCounts_struct {
use {bittile::CacheCounts as _};
fn f0(a: &bittile::CacheCounts) { match a { bittile::CacheCounts { compiled: f0, cached: f1, .. } => { let _: [&usize; 1] = [f0]; let _: [&usize; 1] = [f1]; } } }
implements!(bittile::CacheCounts: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::default::Default + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize);
}

mod CacheEntry_struct {
use {bittile::CacheEntry as _};
fn f0(a: &bittile::CacheEntry) { match a { bittile::CacheEntry { kind: f0, path: f1, bytes: f2, used: f3, .. } => { let _: [&bittile::EntryKind; 1] = [f0]; let _: [&std::path::PathBuf; 1] = [f1]; let _: [&u64; 1] = [f2]; let _: [&std::time::SystemTime; 1] = [f3]; } } }
fn f1(a0: &bittile::CacheEntry) -> std::option::Option<std::string::String> { <bittile::CacheEntry>::describe(a0) }
implements!(bittile::CacheEntry: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod CostModel_struct {
use {bittile::CostModel as _};
fn f0(a: &bittile::CostModel) { match a { bittile::CostModel { .. } => {  } } }
fn f1(a0: &bittile::DeviceInfo, a1: bittile::Target) -> bittile::CostModel { <bittile::CostModel>::new(a0, a1) }
fn f2(a0: &bittile::CostModel) -> u32 { <bittile::CostModel>::multiprocessors(a0) }
fn f3(a0: &bittile::CostModel, a1: &bittile::Workload, a2: bittile::Tiling) -> bool { <bittile::CostModel>::uses_warpgroups(a0, a1, a2) }
fn f4(a0: &bittile::CostModel, a1: &bittile::Workload, a2: bittile::Tiling) -> u32 { <bittile::CostModel>::resident_blocks(a0, a1, a2) }
fn f5(a0: &bittile::CostModel, a1: &bittile::Workload, a2: bittile::Tiling) -> std::option::Option<f64> { <bittile::CostModel>::cycles(a0, a1, a2) }
implements!(bittile::CostModel: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod DType_enum {
use {bittile::DType as _, bittile::formats::DType as _, bittile::prelude::DType as _};
fn f0(a: &bittile::DType) { match a { bittile::DType::F32 {  } => {  } bittile::DType::F16 {  } => {  } bittile::DType::Bf16 {  } => {  } bittile::DType::I32 {  } => {  } bittile::DType::I8 {  } => {  } bittile::DType::U8 {  } => {  } bittile::DType::I4 {  } => {  } bittile::DType::E4m3 {  } => {  } bittile::DType::E5m2 {  } => {  } bittile::DType::E2m1 {  } => {  } bittile::DType::E8m0 {  } => {  } _ => {} } }
const fn f1(a0: bittile::DType) -> u32 { <bittile::DType>::bits(a0) }
const fn f2(a0: bittile::DType) -> bool { <bittile::DType>::is_float(a0) }
const fn f3(a0: bittile::DType, a1: usize) -> usize { <bittile::DType>::bytes_for(a0, a1) }
fn f4(a0: bittile::DType) -> f32 { <bittile::DType>::max_value(a0) }
fn f5(a0: bittile::DType, a1: u32) -> f32 { <bittile::DType>::decode(a0, a1) }
fn f6(a0: bittile::DType, a1: f32) -> u32 { <bittile::DType>::encode(a0, a1) }
fn f7(a0: bittile::DType, a1: f32) -> f32 { <bittile::DType>::round(a0, a1) }
fn f8<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::DType>(); }
implements!(bittile::DType: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + std::cmp::PartialOrd + std::cmp::Ord + serde::Serialize + std::fmt::Display + std::str::FromStr<Err = bittile::formats::Error>);
}

mod Device_struct {
use {bittile::Device as _, bittile::prelude::Device as _};
fn f0(a: &bittile::Device) { match a { bittile::Device { .. } => {  } } }
fn f1(a0: &str) -> bittile::Result<bittile::Device> { <bittile::Device>::open(a0) }
fn f2(a0: &bittile::DeviceSpec) -> bittile::Result<bittile::Device> { <bittile::Device>::from_spec(a0) }
fn f3() -> bittile::Result<bittile::Device> { <bittile::Device>::open_default() }
unsafe fn f4(a0: *mut std::ffi::c_void) -> bittile::Result<bittile::Device> { <bittile::Device>::adopt(a0) }
fn f5() -> bittile::Result<u32> { <bittile::Device>::gpu_count() }
fn f6<'this>(a0: &'this bittile::Device) -> &'this bittile::DeviceInfo { <bittile::Device>::info(a0) }
fn f7(a0: &bittile::Device) -> bool { <bittile::Device>::is_simulated(a0) }
fn f8(a0: &bittile::Device) -> usize { <bittile::Device>::memory_in_use(a0) }
fn f9(a0: &bittile::Device) -> bittile::Cache { <bittile::Device>::cache(a0) }
fn f10(a0: &bittile::Device, a1: bittile::Cache) { <bittile::Device>::set_cache(a0, a1) }
fn f11(a0: &bittile::Device, a1: bool) { <bittile::Device>::set_hazard_checks(a0, a1) }
fn f12(a0: &bittile::Device) -> bittile::Result<()> { <bittile::Device>::start_profile(a0) }
fn f13(a0: &bittile::Device) -> std::vec::Vec<bittile::LaunchProfile> { <bittile::Device>::take_profile(a0) }
implements!(bittile::Device: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::cmp::PartialEq + std::cmp::Eq + std::fmt::Display + std::fmt::Debug);
}

mod DeviceInfo_struct {
use {bittile::DeviceInfo as _};
fn f0(a: &bittile::DeviceInfo) { match a { bittile::DeviceInfo { spec: f0, name: f1, compute_capability: f2, sm_count: f3, shared_bytes_per_block: f4, shared_bytes_per_sm: f5, memory_bytes: f6, driver_version: f7, max_ptx_version: f8, .. } => { let _: [&bittile::DeviceSpec; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; let _: [&bittile::Version; 1] = [f2]; let _: [&u32; 1] = [f3]; let _: [&u32; 1] = [f4]; let _: [&u32; 1] = [f5]; let _: [&u64; 1] = [f6]; let _: [&std::option::Option<bittile::Version>; 1] = [f7]; let _: [&bittile::Version; 1] = [f8]; } } }
fn f1(a0: &bittile::DeviceInfo) -> u32 { <bittile::DeviceInfo>::sm(a0) }
fn f2(a0: &bittile::DeviceInfo) -> bittile::Result<bittile::Target> { <bittile::DeviceInfo>::target(a0) }
implements!(bittile::DeviceInfo: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + serde::Serialize);
}

mod DeviceSpec_enum {
use {bittile::DeviceSpec as _};
fn f0(a: &bittile::DeviceSpec) { match a { bittile::DeviceSpec::Cuda { 0: f0 } => { let _: [&u32; 1] = [f0]; } bittile::DeviceSpec::Sim { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } _ => {} } }
fn f1() -> std::vec::Vec<&'static str> { <bittile::DeviceSpec>::simulated_gpus() }
implements!(bittile::DeviceSpec: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + std::str::FromStr<Err = bittile::Error> + std::fmt::Display + serde::Serialize);
}

mod DeviceWeights_struct {
use {bittile::DeviceWeights as _, bittile::prelude::DeviceWeights as _};
fn f0(a: &bittile::DeviceWeights) { match a { bittile::DeviceWeights { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: &bittile::formats::QuantizedMatrix, a2: bittile::DType) -> bittile::Result<bittile::DeviceWeights> { <bittile::DeviceWeights>::new(a0, a1, a2) }
fn f2(a0: &bittile::Device, a1: &[bittile::formats::QuantizedMatrix], a2: bittile::DType) -> bittile::Result<bittile::DeviceWeights> { <bittile::DeviceWeights>::stack(a0, a1, a2) }
fn f3(a0: &bittile::Device, a1: bittile::lang::WeightsSpec) -> bittile::Result<bittile::DeviceWeights> { <bittile::DeviceWeights>::allocate(a0, a1) }
fn f4(a0: &[bittile::formats::QuantizedMatrix], a1: bittile::DType) -> bittile::Result<bittile::lang::WeightsSpec> { <bittile::DeviceWeights>::spec_of(a0, a1) }
fn f5(a0: &bittile::DeviceWeights) -> bittile::lang::WeightsSpec { <bittile::DeviceWeights>::spec(a0) }
fn f6<'this>(a0: &'this bittile::DeviceWeights) -> &'this bittile::Device { <bittile::DeviceWeights>::device(a0) }
fn f7<'this>(a0: &'this bittile::DeviceWeights) -> &'this [std::option::Option<bittile::Buffer>; 4] { <bittile::DeviceWeights>::buffers(a0) }
fn f8(a0: &bittile::DeviceWeights) -> usize { <bittile::DeviceWeights>::bytes(a0) }
fn f9(a0: &bittile::DeviceWeights, a1: &bittile::Stream, a2: &[bittile::formats::QuantizedMatrix]) -> bittile::Result<()> { <bittile::DeviceWeights>::reload(a0, a1, a2) }
fn f10(a0: &bittile::DeviceWeights, a1: &bittile::Stream, a2: usize, a3: &bittile::formats::QuantizedMatrix) -> bittile::Result<()> { <bittile::DeviceWeights>::reload_expert(a0, a1, a2, a3) }
fn f11(a0: &bittile::DeviceWeights, a1: &bittile::Stream, a2: usize, a3: &[bittile::formats::GlobalScale]) -> bittile::Result<bittile::formats::QuantizedMatrix> { <bittile::DeviceWeights>::read_back(a0, a1, a2, a3) }
implements!(bittile::DeviceWeights: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod Diagnostic_struct {
use {bittile::Diagnostic as _};
fn f0(a: &bittile::Diagnostic) { match a { bittile::Diagnostic { location: f0, message: f1, help: f2, .. } => { let _: [&std::option::Option<&'static std::panic::Location<'static>>; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; let _: [&std::option::Option<std::string::String>; 1] = [f2]; } } }
fn f1(a0: impl std::convert::Into<std::string::String>) -> bittile::Diagnostic { <bittile::Diagnostic>::new(a0) }
fn f2(a0: &'static std::panic::Location<'static>, a1: impl std::convert::Into<std::string::String>) -> bittile::Diagnostic { <bittile::Diagnostic>::at(a0, a1) }
fn f3(a0: bittile::Diagnostic, a1: impl std::convert::Into<std::string::String>) -> bittile::Diagnostic { <bittile::Diagnostic>::help(a0, a1) }
implements!(bittile::Diagnostic: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::fmt::Display + std::error::Error);
}

mod EntryKind_enum {
use {bittile::EntryKind as _};
fn f0(a: &bittile::EntryKind) { match a { bittile::EntryKind::Kernel {  } => {  } bittile::EntryKind::Cubin {  } => {  } bittile::EntryKind::Tuning {  } => {  } _ => {} } }
fn f1(a0: bittile::EntryKind) -> &'static str { <bittile::EntryKind>::name(a0) }
implements!(bittile::EntryKind: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + std::cmp::PartialOrd + std::cmp::Ord);
}

mod Error_enum {
use {bittile::Error as _};
fn f0(a: &bittile::Error) { match a { bittile::Error::UnknownDevice { name: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::Error::NoGpu { reason: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::Error::DriverTooOld { found: f0, required: f1 } => { let _: [&bittile::Version; 1] = [f0]; let _: [&bittile::Version; 1] = [f1]; } bittile::Error::MissingSymbol { symbol: f0 } => { let _: [&&'static str; 1] = [f0]; } bittile::Error::Driver { call: f0, code: f1, message: f2 } => { let _: [&&'static str; 1] = [f0]; let _: [&u32; 1] = [f1]; let _: [&std::string::String; 1] = [f2]; } bittile::Error::OutOfMemory { requested: f0, free: f1 } => { let _: [&u64; 1] = [f0]; let _: [&u64; 1] = [f1]; } bittile::Error::PtxTooNew { required: f0, supported: f1 } => { let _: [&bittile::Version; 1] = [f0]; let _: [&bittile::Version; 1] = [f1]; } bittile::Error::InvalidPtx { message: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::Error::NoSuchKernel { name: f0, available: f1 } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::vec::Vec<std::string::String>; 1] = [f1]; } bittile::Error::BadLaunch { kernel: f0, reason: f1 } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; } bittile::Error::Fault { kernel: f0, location: f1, message: f2 } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::option::Option<std::string::String>; 1] = [f1]; let _: [&std::string::String; 1] = [f2]; } bittile::Error::Hazards { kernel: f0, hazards: f1 } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::vec::Vec<bittile::Hazard>; 1] = [f1]; } bittile::Error::Capturing { action: f0 } => { let _: [&&'static str; 1] = [f0]; } bittile::Error::WrongDevice { what: f0, expected: f1, found: f2 } => { let _: [&&'static str; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; let _: [&std::string::String; 1] = [f2]; } bittile::Error::OutOfBounds { offset: f0, len: f1, size: f2 } => { let _: [&usize; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&usize; 1] = [f2]; } bittile::Error::InvalidArgument { message: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::Error::Unsupported { what: f0 } => { let _: [&&'static str; 1] = [f0]; } bittile::Error::File { path: f0, message: f1 } => { let _: [&std::path::PathBuf; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; } bittile::Error::Compile { 0: f0 } => { let _: [&bittile::Diagnostic; 1] = [f0]; } bittile::Error::MissingVariant { variant: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::Error::Refused { 0: f0 } => { let _: [&bittile::Refusal; 1] = [f0]; } bittile::Error::NotPrepared { call: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::Error::Format { 0: f0 } => { let _: [&bittile::formats::Error; 1] = [f0]; } _ => {} } }
implements!(bittile::Error: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug + std::error::Error + std::fmt::Display + std::convert::From<bittile::Diagnostic> + std::convert::From<bittile::Refusal> + std::convert::From<bittile::formats::Error>);
}

mod Event_struct {
use {bittile::Event as _};
fn f0(a: &bittile::Event) { match a { bittile::Event { .. } => {  } } }
fn f1(a0: &bittile::Device) -> bittile::Result<bittile::Event> { <bittile::Event>::new(a0) }
fn f2<'this>(a0: &'this bittile::Event) -> &'this bittile::Device { <bittile::Event>::device(a0) }
fn f3(a0: &bittile::Event, a1: &bittile::Stream) -> bittile::Result<()> { <bittile::Event>::record(a0, a1) }
fn f4(a0: &bittile::Event, a1: &bittile::Event) -> bittile::Result<std::time::Duration> { <bittile::Event>::elapsed_since(a0, a1) }
implements!(bittile::Event: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug);
}

mod Family_struct {
use {bittile::Family as _};
fn f0(a: &bittile::Family) { match a { bittile::Family { .. } => {  } } }
fn f1(a0: &bittile::Family) -> &'static str { <bittile::Family>::name(a0) }
fn f2(a0: &bittile::Family) -> std::vec::Vec<bittile::Tiling> { <bittile::Family>::space(a0) }
fn f3(a0: &bittile::Family, a1: bittile::Target, a2: bittile::Tiling) -> bittile::Result<bittile::Traced> { <bittile::Family>::trace(a0, a1, a2) }
fn f4(a0: &bittile::Family, a1: &bittile::Device, a2: bittile::Tiling) -> bittile::Result<bittile::Variant> { <bittile::Family>::build(a0, a1, a2) }
fn f5(a0: &bittile::Family, a1: &bittile::Device, a2: &[bittile::Argument<'_>]) -> bittile::Result<bittile::Variant> { <bittile::Family>::prepare(a0, a1, a2) }
fn f6(a0: &bittile::Family, a1: &bittile::Device, a2: &[bittile::Argument<'_>]) -> bittile::Result<bittile::tune::KernelTuning> { <bittile::Family>::tuning(a0, a1, a2) }
implements!(bittile::Family: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod Function_struct {
use {bittile::Function as _};
fn f0(a: &bittile::Function) { match a { bittile::Function { .. } => {  } } }
fn f1<'this>(a0: &'this bittile::Function) -> &'this str { <bittile::Function>::name(a0) }
fn f2<'this>(a0: &'this bittile::Function) -> &'this bittile::Device { <bittile::Function>::device(a0) }
fn f3<'this>(a0: &'this bittile::Function) -> bittile::Params<'this> { <bittile::Function>::params(a0) }
implements!(bittile::Function: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod Graph_struct {
use {bittile::Graph as _};
fn f0(a: &bittile::Graph) { match a { bittile::Graph { .. } => {  } } }
fn f1(a0: &bittile::Graph) -> bittile::Result<()> { <bittile::Graph>::replay(a0) }
implements!(bittile::Graph: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug);
}

mod Hazard_struct {
use {bittile::Hazard as _};
fn f0(a: &bittile::Hazard) { match a { bittile::Hazard { kind: f0, ptx_line: f1, location: f2, other_location: f3, message: f4, .. } => { let _: [&&'static str; 1] = [f0]; let _: [&u32; 1] = [f1]; let _: [&std::option::Option<std::string::String>; 1] = [f2]; let _: [&std::option::Option<std::string::String>; 1] = [f3]; let _: [&std::string::String; 1] = [f4]; } } }
implements!(bittile::Hazard: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize + std::fmt::Display);
}

mod Launch_struct {
use {bittile::Launch as _};
fn f0(a: &bittile::Launch) { match a { bittile::Launch { grid: f0, block: f1, shared_bytes: f2, dependent: f3, .. } => { let _: [&[u32; 3]; 1] = [f0]; let _: [&[u32; 3]; 1] = [f1]; let _: [&u32; 1] = [f2]; let _: [&bool; 1] = [f3]; } } }
fn f1(a0: [u32; 3], a1: [u32; 3]) -> bittile::Launch { <bittile::Launch>::new(a0, a1) }
fn f2(a0: bittile::Launch, a1: u32) -> bittile::Launch { <bittile::Launch>::shared_bytes(a0, a1) }
fn f3(a0: bittile::Launch, a1: bool) -> bittile::Launch { <bittile::Launch>::dependent(a0, a1) }
implements!(bittile::Launch: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod LaunchProfile_struct {
use {bittile::LaunchProfile as _};
fn f0(a: &bittile::LaunchProfile) { match a { bittile::LaunchProfile { kernel: f0, grid: f1, block: f2, shared_bytes: f3, counters: f4, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&[u32; 3]; 1] = [f1]; let _: [&[u32; 3]; 1] = [f2]; let _: [&u32; 1] = [f3]; let _: [&bittile_sim::Profile; 1] = [f4]; } } }
implements!(bittile::LaunchProfile: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + serde::Serialize);
}

mod Linear_struct {
use {bittile::Linear as _, bittile::kernels::Linear as _, bittile::prelude::Linear as _};
fn f0(a: &bittile::Linear) { match a { bittile::Linear { .. } => {  } } }
fn f1(a0: &bittile::Linear, a1: &bittile::Stream, a2: &bittile::formats::Layer) -> bittile::Result<()> { <bittile::Linear>::reload(a0, a1, a2) }
fn f2(a0: &bittile::Linear, a1: &bittile::Stream, a2: &bittile::kernels::CheckpointTensors) -> bittile::Result<()> { <bittile::Linear>::reload_from_device(a0, a1, a2) }
fn f3(a0: &bittile::Linear, a1: &bittile::Stream) -> bittile::Result<bittile::formats::Layer> { <bittile::Linear>::read_back(a0, a1) }
fn f4(a0: &bittile::Device, a1: &bittile::formats::Layer) -> bittile::Result<bittile::Linear> { <bittile::Linear>::new(a0, a1) }
fn f5(a0: &bittile::Device, a1: &bittile::formats::Layer, a2: bittile::LinearOptions) -> bittile::Result<bittile::Linear> { <bittile::Linear>::with_options(a0, a1, a2) }
fn f6<'this>(a0: &'this bittile::Linear) -> &'this str { <bittile::Linear>::name(a0) }
fn f7<'this>(a0: &'this bittile::Linear) -> &'this bittile::Device { <bittile::Linear>::device(a0) }
fn f8<'this>(a0: &'this bittile::Linear) -> &'this bittile::kernels::LinearPlan { <bittile::Linear>::plan(a0) }
fn f9<'this>(a0: &'this bittile::Linear) -> &'this bittile::DeviceWeights { <bittile::Linear>::weights(a0) }
fn f10(a0: &bittile::Linear, a1: std::ops::RangeInclusive<usize>) -> bittile::Result<()> { <bittile::Linear>::prepare(a0, a1) }
fn f11(a0: &bittile::Linear, a1: &bittile::Tensor, a2: &bittile::Tensor) -> bittile::Result<()> { <bittile::Linear>::prepare_for(a0, a1, a2) }
fn f12(a0: &bittile::Linear, a1: &bittile::QuantizedTensor, a2: &bittile::Tensor) -> bittile::Result<()> { <bittile::Linear>::prepare_quantized(a0, a1, a2) }
fn f13(a0: &bittile::Linear, a1: usize) -> usize { <bittile::Linear>::workspace_bytes(a0, a1) }
fn f14(a0: &bittile::Linear, a1: usize) -> std::option::Option<bittile::Tiling> { <bittile::Linear>::tiling(a0, a1) }
fn f15(a0: &bittile::Linear, a1: &bittile::Stream, a2: &bittile::Tensor, a3: &mut bittile::Tensor, a4: &bittile::Buffer) -> bittile::Result<()> { <bittile::Linear>::forward(a0, a1, a2, a3, a4) }
fn f16(a0: &bittile::Linear, a1: &bittile::Stream, a2: &bittile::QuantizedTensor, a3: &mut bittile::Tensor, a4: &bittile::Buffer) -> bittile::Result<()> { <bittile::Linear>::forward_quantized(a0, a1, a2, a3, a4) }
fn f17(a0: &bittile::Linear, a1: &bittile::Stream, a2: &bittile::Tensor) -> bittile::Result<bittile::Tensor> { <bittile::Linear>::run(a0, a1, a2) }
implements!(bittile::Linear: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug);
}

mod LinearOptions_struct {
use {bittile::LinearOptions as _, bittile::kernels::LinearOptions as _};
fn f0(a: &bittile::LinearOptions) { match a { bittile::LinearOptions { batch_invariant: f0, tiling: f1, .. } => { let _: [&bool; 1] = [f0]; let _: [&std::option::Option<bittile::Tiling>; 1] = [f1]; } } }
fn f1(a0: bittile::LinearOptions, a1: bool) -> bittile::LinearOptions { <bittile::LinearOptions>::batch_invariant(a0, a1) }
fn f2(a0: bittile::LinearOptions, a1: bittile::Tiling) -> bittile::LinearOptions { <bittile::LinearOptions>::tiling(a0, a1) }
implements!(bittile::LinearOptions: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::default::Default + std::cmp::PartialEq + std::cmp::Eq);
}

mod Module_struct {
use {bittile::Module as _};
fn f0(a: &bittile::Module) { match a { bittile::Module { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: &str) -> bittile::Result<bittile::Module> { <bittile::Module>::load(a0, a1) }
fn f2(a0: &bittile::Device, a1: &str) -> bittile::Result<std::option::Option<std::vec::Vec<u8>>> { <bittile::Module>::assemble(a0, a1) }
unsafe fn f3(a0: &bittile::Device, a1: &str, a2: &[u8]) -> bittile::Result<bittile::Module> { <bittile::Module>::load_cubin(a0, a1, a2) }
fn f4(a0: &bittile::Module, a1: &str) -> bittile::Result<bittile::Function> { <bittile::Module>::function(a0, a1) }
fn f5(a0: &bittile::Module, a1: &str, a2: bittile::SourceMap) -> bittile::Result<bittile::Function> { <bittile::Module>::function_with_source(a0, a1, a2) }
implements!(bittile::Module: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod Moe_struct {
use {bittile::Moe as _, bittile::kernels::Moe as _, bittile::kernels::moe::Moe as _, bittile::prelude::Moe as _};
fn f0(a: &bittile::Moe) { match a { bittile::Moe { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: &bittile::formats::MoeBlock) -> bittile::Result<bittile::Moe> { <bittile::Moe>::new(a0, a1) }
fn f2(a0: &bittile::Device, a1: &bittile::formats::MoeBlock, a2: bittile::MoeOptions) -> bittile::Result<bittile::Moe> { <bittile::Moe>::with_options(a0, a1, a2) }
fn f3<'this>(a0: &'this bittile::Moe) -> &'this str { <bittile::Moe>::name(a0) }
fn f4<'this>(a0: &'this bittile::Moe) -> &'this bittile::Device { <bittile::Moe>::device(a0) }
fn f5<'this>(a0: &'this bittile::Moe) -> &'this bittile::kernels::MoePlan { <bittile::Moe>::plan(a0) }
fn f6<'this>(a0: &'this bittile::Moe) -> impl std::iter::Iterator<Item = &'this bittile::DeviceWeights> { <bittile::Moe>::weights(a0) }
fn f7(a0: &bittile::Moe, a1: std::ops::RangeInclusive<usize>) -> bittile::Result<()> { <bittile::Moe>::prepare(a0, a1) }
fn f8(a0: &bittile::Moe, a1: &bittile::Tensor, a2: std::option::Option<&bittile::kernels::DeviceRouting>, a3: &bittile::Tensor) -> bittile::Result<()> { <bittile::Moe>::prepare_for(a0, a1, a2, a3) }
fn f9(a0: &bittile::Moe, a1: usize) -> usize { <bittile::Moe>::workspace_bytes(a0, a1) }
fn f10(a0: &bittile::Moe, a1: &bittile::Stream, a2: &bittile::Tensor, a3: &mut bittile::Tensor, a4: &bittile::Buffer) -> bittile::Result<()> { <bittile::Moe>::forward(a0, a1, a2, a3, a4) }
fn f11(a0: &bittile::Moe, a1: &bittile::Stream, a2: &bittile::Tensor, a3: &bittile::kernels::DeviceRouting, a4: &mut bittile::Tensor, a5: &bittile::Buffer) -> bittile::Result<()> { <bittile::Moe>::forward_routed(a0, a1, a2, a3, a4, a5) }
fn f12(a0: &bittile::Moe, a1: &bittile::Stream, a2: &bittile::Tensor, a3: &mut bittile::kernels::DeviceRouting, a4: &bittile::Buffer) -> bittile::Result<()> { <bittile::Moe>::route(a0, a1, a2, a3, a4) }
fn f13(a0: &bittile::Moe, a1: &bittile::Stream, a2: &bittile::Tensor, a3: std::option::Option<&bittile::kernels::DeviceRouting>) -> bittile::Result<(bittile::Tensor, bittile::kernels::DeviceRouting)> { <bittile::Moe>::run(a0, a1, a2, a3) }
fn f14(a0: &bittile::Moe, a1: &bittile::Stream, a2: &bittile::formats::MoeBlock) -> bittile::Result<()> { <bittile::Moe>::reload(a0, a1, a2) }
fn f15(a0: &bittile::Moe, a1: &bittile::Stream, a2: bittile::kernels::moe::ExpertId, a3: &bittile::formats::Expert) -> bittile::Result<()> { <bittile::Moe>::reload_expert(a0, a1, a2, a3) }
fn f16(a0: &bittile::Moe, a1: &bittile::Stream, a2: bittile::kernels::moe::ExpertId, a3: bittile::kernels::moe::Projection, a4: &bittile::kernels::CheckpointTensors) -> bittile::Result<()> { <bittile::Moe>::reload_from_device(a0, a1, a2, a3, a4) }
fn f17(a0: &bittile::Moe, a1: &bittile::Stream, a2: bittile::kernels::moe::ExpertId) -> bittile::Result<bittile::formats::Expert> { <bittile::Moe>::read_back(a0, a1, a2) }
implements!(bittile::Moe: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug);
}

mod MoeOptions_struct {
use {bittile::MoeOptions as _, bittile::kernels::MoeOptions as _, bittile::kernels::moe::MoeOptions as _};
fn f0(a: &bittile::MoeOptions) { match a { bittile::MoeOptions { batch_invariant: f0, tilings: f1, .. } => { let _: [&bool; 1] = [f0]; let _: [&std::option::Option<[bittile::Tiling; 2]>; 1] = [f1]; } } }
fn f1(a0: bittile::MoeOptions, a1: bool) -> bittile::MoeOptions { <bittile::MoeOptions>::batch_invariant(a0, a1) }
fn f2(a0: bittile::MoeOptions, a1: bittile::Tiling, a2: bittile::Tiling) -> bittile::MoeOptions { <bittile::MoeOptions>::tilings(a0, a1, a2) }
implements!(bittile::MoeOptions: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::default::Default + std::cmp::PartialEq + std::cmp::Eq);
}

mod Param_trait {
use {bittile::Param as _};
fn f0<This: bittile::Param>(a0: &This) -> impl std::convert::AsRef<[u8]> { <This as bittile::Param>::bytes(a0) }
fn f1() { fn need<This: ?Sized + bittile::Param>() {} need::<&'static [u8]>(); }
fn f2() { fn need<This: ?Sized + bittile::Param>() {} need::<&'static bittile::TensorMap>(); }
implements!(u32: bittile::Param);
implements!(i32: bittile::Param);
implements!(u64: bittile::Param);
implements!(i64: bittile::Param);
implements!(f32: bittile::Param);
struct Own; impl bittile::Param for Own { fn bytes(self: &Self) -> impl std::convert::AsRef<[u8]> { &[][..] } }
}

mod Params_struct {
use {bittile::Params as _};
fn f0<'a>(a: &bittile::Params<'a>) { match a { bittile::Params { .. } => {  } } }
fn f1<'this, 'a>(a0: &'this mut bittile::Params<'a>, a1: impl bittile::Param) -> bittile::Result<&'this mut bittile::Params<'a>> { <bittile::Params<'a>>::push(a0, a1) }
fn f2<'this, 'a>(a0: &'this bittile::Params<'a>) -> &'this [u8] { <bittile::Params<'a>>::as_bytes(a0) }
fn f3<'a>() { fn need<'a, This: ?Sized + std::marker::Send>() {} need::<bittile::Params<'a>>(); }
fn f4<'a>() { fn need<'a, This: ?Sized + std::marker::Sync>() {} need::<bittile::Params<'a>>(); }
fn f5<'a>() { fn need<'a, This: ?Sized + std::marker::Unpin>() {} need::<bittile::Params<'a>>(); }
fn f6<'a>() { fn need<'a, This: ?Sized + std::fmt::Debug>() {} need::<bittile::Params<'a>>(); }
}

mod Ptx_struct {
use {bittile::Ptx as _};
fn f0(a: &bittile::Ptx) { match a { bittile::Ptx { text: f0, operations: f1 } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::vec::Vec<(u32, u32)>; 1] = [f1]; } } }
fn f1<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::Ptx>(); }
implements!(bittile::Ptx: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize);
}

mod QuantizedTensor_struct {
use {bittile::QuantizedTensor as _, bittile::prelude::QuantizedTensor as _};
fn f0(a: &bittile::QuantizedTensor) { match a { bittile::QuantizedTensor { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: bittile::lang::ActivationsSpec, a2: usize) -> bittile::Result<bittile::QuantizedTensor> { <bittile::QuantizedTensor>::new(a0, a1, a2) }
fn f2(a0: bittile::lang::ActivationsSpec, a1: usize) -> usize { <bittile::QuantizedTensor>::bytes_needed(a0, a1) }
fn f3(a0: &bittile::Buffer, a1: usize, a2: bittile::lang::ActivationsSpec, a3: usize) -> bittile::Result<bittile::QuantizedTensor> { <bittile::QuantizedTensor>::in_buffer(a0, a1, a2, a3) }
fn f4(a0: bittile::QuantizedTensor, a1: bittile::Tensor, a2: bittile::lang::InputGroups) -> bittile::Result<bittile::QuantizedTensor> { <bittile::QuantizedTensor>::with_group_scales(a0, a1, a2) }
fn f5(a0: bittile::QuantizedTensor, a1: bittile::Tensor) -> bittile::Result<bittile::QuantizedTensor> { <bittile::QuantizedTensor>::with_row_scales(a0, a1) }
fn f6(a0: bittile::QuantizedTensor, a1: bittile::Tensor) -> bittile::Result<bittile::QuantizedTensor> { <bittile::QuantizedTensor>::with_zero_points(a0, a1) }
fn f7<'this>(a0: &'this bittile::QuantizedTensor) -> &'this bittile::Tensor { <bittile::QuantizedTensor>::values(a0) }
fn f8<'this>(a0: &'this bittile::QuantizedTensor) -> std::option::Option<(&'this bittile::Tensor, bittile::lang::InputGroups)> { <bittile::QuantizedTensor>::group_scales(a0) }
fn f9<'this>(a0: &'this bittile::QuantizedTensor) -> std::option::Option<&'this bittile::Tensor> { <bittile::QuantizedTensor>::row_scales(a0) }
fn f10<'this>(a0: &'this bittile::QuantizedTensor) -> std::option::Option<&'this bittile::Tensor> { <bittile::QuantizedTensor>::zero_points(a0) }
fn f11(a0: &bittile::QuantizedTensor) -> bittile::Result<bittile::lang::ActivationsSpec> { <bittile::QuantizedTensor>::spec(a0) }
fn f12() { fn need<This: ?Sized + std::convert::From<&'static bittile::Tensor>>() {} need::<bittile::QuantizedTensor>(); }
implements!(bittile::QuantizedTensor: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::convert::From<bittile::Tensor>);
}

mod Refusal_enum {
use {bittile::Refusal as _};
fn f0(a: &bittile::Refusal) { match a { bittile::Refusal::NoBf16 { target: f0 } => { let _: [&bittile::Target; 1] = [f0]; } bittile::Refusal::CodeOutOfRange { code: f0, dtype: f1 } => { let _: [&bittile::formats::Code; 1] = [f0]; let _: [&bittile::DType; 1] = [f1]; } bittile::Refusal::InputGroup { size: f0, largest: f1 } => { let _: [&u32; 1] = [f0]; let _: [&u32; 1] = [f1]; } bittile::Refusal::UnboundedZeroPoint {  } => {  } bittile::Refusal::ReorderedInputGroups {  } => {  } bittile::Refusal::BatchDependentScale {  } => {  } bittile::Refusal::NoTiling {  } => {  } _ => {} } }
implements!(bittile::Refusal: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::error::Error + std::fmt::Display);
}

mod Result_type_alias {
use {bittile::Result as _};
fn f0<T: , E: >(a: bittile::Result<T, E>) -> std::result::Result<T, E> { a }
}

mod RowRange_struct {
use {bittile::RowRange as _, bittile::tune::RowRange as _, bittile::kernels::RowRange as _};
fn f0(a: &bittile::RowRange) { match a { bittile::RowRange { .. } => {  } } }
fn f1() -> impl std::iter::Iterator<Item = bittile::RowRange> { <bittile::RowRange>::all() }
fn f2(a0: usize) -> bittile::RowRange { <bittile::RowRange>::of(a0) }
fn f3(a0: bittile::RowRange) -> std::ops::RangeInclusive<usize> { <bittile::RowRange>::rows(a0) }
fn f4(a0: bittile::RowRange) -> bool { <bittile::RowRange>::is_open(a0) }
fn f5(a0: bittile::RowRange) -> usize { <bittile::RowRange>::typical(a0) }
implements!(bittile::RowRange: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + std::cmp::PartialOrd + std::cmp::Ord + std::fmt::Display);
}

mod Scheduled_struct {
use {bittile::Scheduled as _};
fn f0(a: &bittile::Scheduled) { match a { bittile::Scheduled { .. } => {  } } }
fn f1<'this>(a0: &'this bittile::Scheduled) -> &'this bittile::Summary { <bittile::Scheduled>::summary(a0) }
fn f2(a0: &bittile::Scheduled) -> std::result::Result<std::string::String, bittile::Diagnostic> { <bittile::Scheduled>::llvm_ir(a0) }
fn f3(a0: &bittile::Scheduled) -> std::result::Result<bittile::Ptx, bittile::Diagnostic> { <bittile::Scheduled>::ptx(a0) }
implements!(bittile::Scheduled: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug + std::fmt::Display);
}

mod SourceMap_struct {
use {bittile::SourceMap as _};
fn f0(a: &bittile::SourceMap) { match a { bittile::SourceMap { .. } => {  } } }
fn f1<'this>(a0: &'this bittile::SourceMap, a1: u32) -> std::option::Option<&'this str> { <bittile::SourceMap>::locate(a0, a1) }
implements!(bittile::SourceMap: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + std::iter::FromIterator<(u32, std::string::String)>);
}

mod Stream_struct {
use {bittile::Stream as _, bittile::prelude::Stream as _};
fn f0(a: &bittile::Stream) { match a { bittile::Stream { .. } => {  } } }
fn f1() { let _: usize = <bittile::Stream>::COUNTERS; }
fn f2(a0: &bittile::Device) -> bittile::Result<bittile::Stream> { <bittile::Stream>::new(a0) }
unsafe fn f3(a0: &bittile::Device, a1: *mut std::ffi::c_void) -> bittile::Result<bittile::Stream> { <bittile::Stream>::adopt(a0, a1) }
fn f4<'this>(a0: &'this bittile::Stream) -> &'this bittile::Device { <bittile::Stream>::device(a0) }
fn f5(a0: &bittile::Stream) -> bittile::Result<()> { <bittile::Stream>::synchronize(a0) }
fn f6(a0: &bittile::Stream, a1: &bittile::Event) -> bittile::Result<()> { <bittile::Stream>::wait(a0, a1) }
fn f7<'this>(a0: &'this bittile::Stream) -> bittile::Result<&'this bittile::Buffer> { <bittile::Stream>::counters(a0) }
unsafe fn f8(a0: &bittile::Stream, a1: &bittile::Function, a2: &bittile::Launch, a3: &[u8]) -> bittile::Result<()> { <bittile::Stream>::launch(a0, a1, a2, a3) }
fn f9<E: std::convert::From<bittile::Error>>(a0: &bittile::Stream, a1: impl std::ops::FnOnce() -> bittile::Result<(), E>) -> bittile::Result<bittile::Graph, E> { <bittile::Stream>::capture::<E>(a0, a1) }
fn f10(a0: &bittile::Stream, a1: &bittile::Buffer) { <bittile::Stream>::keep_alive(a0, a1) }
implements!(bittile::Stream: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod Summary_struct {
use {bittile::Summary as _};
fn f0(a: &bittile::Summary) { match a { bittile::Summary { instructions: f0, registers: f1, loop_instructions: f2, .. } => { let _: [&std::vec::Vec<std::string::String>; 1] = [f0]; let _: [&u32; 1] = [f1]; let _: [&u32; 1] = [f2]; } } }
fn f1<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::Summary>(); }
implements!(bittile::Summary: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + std::cmp::PartialEq + serde::Serialize);
}

mod Swizzle_enum {
use {bittile::Swizzle as _};
fn f0(a: &bittile::Swizzle) { match a { bittile::Swizzle::None {  } => {  } bittile::Swizzle::Bytes32 {  } => {  } bittile::Swizzle::Bytes64 {  } => {  } bittile::Swizzle::Bytes128 {  } => {  } _ => {} } }
implements!(bittile::Swizzle: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod Target_struct {
use {bittile::Target as _};
fn f0(a: &bittile::Target) { match a { bittile::Target { .. } => {  } } }
fn f1(a0: u32, a1: u32) -> std::result::Result<bittile::Target, bittile::Diagnostic> { <bittile::Target>::new(a0, a1) }
fn f2(a0: &bittile::Target) -> u32 { <bittile::Target>::shared_bytes_per_block(a0) }
fn f3(a0: &bittile::Target) -> bool { <bittile::Target>::has_warpgroup_mma(a0) }
fn f4(a0: &bittile::Target, a1: bittile::DType) -> std::option::Option<u32> { <bittile::Target>::promotion_interval(a0, a1) }
fn f5(a0: &bittile::Target, a1: bittile::DType) -> bool { <bittile::Target>::multiplies(a0, a1) }
fn f6(a0: &bittile::Target, a1: bittile::DType, a2: bittile::DType, a3: u32) -> bool { <bittile::Target>::scales_in_mma(a0, a1, a2, a3) }
fn f7(a0: &bittile::Target, a1: bittile::formats::Code, a2: bool, a3: bittile::DType) -> bool { <bittile::Target>::decodes(a0, a1, a2, a3) }
fn f8<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::Target>(); }
implements!(bittile::Target: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize + std::fmt::Display);
}

mod Tensor_struct {
use {bittile::Tensor as _, bittile::prelude::Tensor as _};
fn f0(a: &bittile::Tensor) { match a { bittile::Tensor { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: bittile::DType, a2: [usize; 2]) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::new(a0, a1, a2) }
fn f2(a0: &bittile::Device, a1: bittile::DType, a2: [usize; 2]) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::zeros(a0, a1, a2) }
fn f3(a0: &bittile::Device, a1: bittile::DType, a2: [usize; 2], a3: &[u8]) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::from_bytes(a0, a1, a2, a3) }
fn f4(a0: &bittile::Device, a1: &bittile::formats::HostTensor) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::from_host(a0, a1) }
fn f5(a0: &bittile::Device, a1: bittile::DType, a2: [usize; 2], a3: &[f32]) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::from_f32(a0, a1, a2, a3) }
fn f6(a0: bittile::Buffer, a1: usize, a2: bittile::DType, a3: [usize; 2], a4: usize) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::from_buffer(a0, a1, a2, a3, a4) }
unsafe fn f7(a0: &bittile::Device, a1: u64, a2: bittile::DType, a3: [usize; 2], a4: usize) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::adopt(a0, a1, a2, a3, a4) }
fn f8<'this>(a0: &'this bittile::Tensor) -> &'this bittile::Device { <bittile::Tensor>::device(a0) }
fn f9<'this>(a0: &'this bittile::Tensor) -> &'this bittile::Buffer { <bittile::Tensor>::buffer(a0) }
fn f10(a0: &bittile::Tensor) -> usize { <bittile::Tensor>::byte_offset(a0) }
fn f11(a0: &bittile::Tensor) -> u64 { <bittile::Tensor>::address(a0) }
fn f12(a0: &bittile::Tensor) -> bittile::DType { <bittile::Tensor>::dtype(a0) }
fn f13(a0: &bittile::Tensor) -> usize { <bittile::Tensor>::rows(a0) }
fn f14(a0: &bittile::Tensor) -> usize { <bittile::Tensor>::cols(a0) }
fn f15(a0: &bittile::Tensor) -> [usize; 2] { <bittile::Tensor>::shape(a0) }
fn f16(a0: &bittile::Tensor) -> usize { <bittile::Tensor>::row_stride(a0) }
fn f17(a0: &bittile::Tensor) -> usize { <bittile::Tensor>::row_stride_bytes(a0) }
fn f18(a0: &bittile::Tensor) -> usize { <bittile::Tensor>::row_bytes(a0) }
fn f19(a0: &bittile::Tensor) -> bool { <bittile::Tensor>::is_empty(a0) }
fn f20(a0: &bittile::Tensor) -> bool { <bittile::Tensor>::is_contiguous(a0) }
fn f21(a0: &bittile::Tensor, a1: impl std::ops::RangeBounds<usize>) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::slice_rows(a0, a1) }
fn f22(a0: &bittile::Tensor, a1: impl std::ops::RangeBounds<usize>) -> bittile::Result<bittile::Tensor> { <bittile::Tensor>::slice_cols(a0, a1) }
fn f23(a0: &bittile::Tensor, a1: &bittile::Stream, a2: &[u8]) -> bittile::Result<()> { <bittile::Tensor>::upload(a0, a1, a2) }
fn f24(a0: &bittile::Tensor, a1: &bittile::Stream) -> bittile::Result<std::vec::Vec<u8>> { <bittile::Tensor>::to_bytes(a0, a1) }
fn f25(a0: &bittile::Tensor, a1: &bittile::Stream) -> bittile::Result<bittile::formats::HostTensor> { <bittile::Tensor>::to_host(a0, a1) }
fn f26(a0: &bittile::Tensor, a1: &bittile::Stream) -> bittile::Result<std::vec::Vec<f32>> { <bittile::Tensor>::to_f32(a0, a1) }
fn f27(a0: &bittile::Tensor) -> bittile::Result<bittile::lang::MatrixSpec> { <bittile::Tensor>::spec(a0) }
implements!(bittile::Tensor: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod TensorMap_struct {
use {bittile::TensorMap as _};
fn f0(a: &bittile::TensorMap) { match a { bittile::TensorMap { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: &bittile::TensorMapSpec) -> bittile::Result<bittile::TensorMap> { <bittile::TensorMap>::encode(a0, a1) }
fn f2<'this>(a0: &'this bittile::TensorMap) -> &'this [u8; 128] { <bittile::TensorMap>::as_bytes(a0) }
implements!(bittile::TensorMap: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod TensorMapSpec_struct {
use {bittile::TensorMapSpec as _};
fn f0(a: &bittile::TensorMapSpec) { match a { bittile::TensorMapSpec { element: f0, element_strides: f1, interleave: f2, swizzle: f3, l2_promotion: f4, fill: f5, .. } => { let _: [&u32; 1] = [f0]; let _: [&[u32; 5]; 1] = [f1]; let _: [&u32; 1] = [f2]; let _: [&u32; 1] = [f3]; let _: [&u32; 1] = [f4]; let _: [&u32; 1] = [f5]; } } }
fn f1(a0: u32, a1: u64, a2: &[u64], a3: &[u64], a4: &[u32]) -> bittile::Result<bittile::TensorMapSpec> { <bittile::TensorMapSpec>::new(a0, a1, a2, a3, a4) }
fn f2(a0: &bittile::Tensor, a1: [u32; 2], a2: bittile::Swizzle) -> bittile::Result<bittile::TensorMapSpec> { <bittile::TensorMapSpec>::tiles(a0, a1, a2) }
implements!(bittile::TensorMapSpec: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod Tiling_struct {
use {bittile::Tiling as _, bittile::prelude::Tiling as _};
fn f0(a: &bittile::Tiling) { match a { bittile::Tiling { m: f0, n: f1, k: f2, warps: f3, stages: f4, blocks: f5, split: f6, persistent: f7, batch_invariant: f8, .. } => { let _: [&i32; 1] = [f0]; let _: [&i32; 1] = [f1]; let _: [&i32; 1] = [f2]; let _: [&i32; 1] = [f3]; let _: [&i32; 1] = [f4]; let _: [&i32; 1] = [f5]; let _: [&i32; 1] = [f6]; let _: [&i32; 1] = [f7]; let _: [&bool; 1] = [f8]; } } }
fn f1(a0: i32, a1: i32, a2: i32) -> bittile::Tiling { <bittile::Tiling>::new(a0, a1, a2) }
fn f2(a0: bittile::Tiling, a1: i32) -> bittile::Tiling { <bittile::Tiling>::warps(a0, a1) }
fn f3(a0: bittile::Tiling, a1: i32) -> bittile::Tiling { <bittile::Tiling>::stages(a0, a1) }
fn f4(a0: bittile::Tiling, a1: i32) -> bittile::Tiling { <bittile::Tiling>::blocks(a0, a1) }
fn f5(a0: bittile::Tiling, a1: i32) -> bittile::Tiling { <bittile::Tiling>::split(a0, a1) }
fn f6(a0: bittile::Tiling, a1: i32) -> bittile::Tiling { <bittile::Tiling>::persistent(a0, a1) }
fn f7(a0: bittile::Tiling, a1: bool) -> bittile::Tiling { <bittile::Tiling>::batch_invariant(a0, a1) }
fn f8<'de>() where bittile::Tiling: std::default::Default { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() where bittile::Tiling: std::default::Default {} need::<bittile::Tiling>(); }
implements!(bittile::Tiling: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + std::cmp::PartialOrd + std::cmp::Ord + serde::Serialize + std::default::Default + std::fmt::Display);
}

mod Traced_struct {
use {bittile::Traced as _};
fn f0(a: &bittile::Traced) { match a { bittile::Traced { .. } => {  } } }
fn f1(a0: &bittile::Traced) -> std::result::Result<bittile::Scheduled, bittile::Diagnostic> { <bittile::Traced>::schedule(a0) }
fn f2(a0: &bittile::Traced, a1: u32) -> std::option::Option<&'static std::panic::Location<'static>> { <bittile::Traced>::location(a0, a1) }
implements!(bittile::Traced: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::fmt::Display);
}

mod Variant_struct {
use {bittile::Variant as _};
fn f0(a: &bittile::Variant) { match a { bittile::Variant { .. } => {  } } }
fn f1<'this>(a0: &'this bittile::Variant) -> &'this bittile::Family { <bittile::Variant>::family(a0) }
fn f2<'this>(a0: &'this bittile::Variant) -> &'this bittile::Device { <bittile::Variant>::device(a0) }
fn f3(a0: &bittile::Variant) -> bittile::Tiling { <bittile::Variant>::tiling(a0) }
fn f4<'this>(a0: &'this bittile::Variant) -> &'this bittile::Summary { <bittile::Variant>::summary(a0) }
fn f5<'this>(a0: &'this bittile::Variant) -> &'this str { <bittile::Variant>::ptx(a0) }
fn f6(a0: &bittile::Variant, a1: &bittile::Stream, a2: &[bittile::Argument<'_>]) -> bittile::Result<()> { <bittile::Variant>::launch(a0, a1, a2) }
implements!(bittile::Variant: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod Version_struct {
use {bittile::Version as _};
fn f0(a: &bittile::Version) { match a { bittile::Version { major: f0, minor: f1 } => { let _: [&u32; 1] = [f0]; let _: [&u32; 1] = [f1]; } } }
const fn f1(a0: u32, a1: u32) -> bittile::Version { <bittile::Version>::new(a0, a1) }
implements!(bittile::Version: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::cmp::PartialOrd + std::cmp::Ord + std::hash::Hash + std::fmt::Display + serde::Serialize);
}

mod Workload_struct {
use {bittile::Workload as _};
fn f0(a: &bittile::Workload) { match a { bittile::Workload { m: f0, n: f1, k: f2, matrices: f3, weight_bits: f4, operand_bits: f5, decodes: f6, scales_sums_every: f7, keeps_total: f8, .. } => { let _: [&u32; 1] = [f0]; let _: [&u32; 1] = [f1]; let _: [&u32; 1] = [f2]; let _: [&u32; 1] = [f3]; let _: [&f64; 1] = [f4]; let _: [&u32; 1] = [f5]; let _: [&bool; 1] = [f6]; let _: [&std::option::Option<u32>; 1] = [f7]; let _: [&bool; 1] = [f8]; } } }
fn f1(a0: [u32; 3], a1: f64, a2: u32) -> bittile::Workload { <bittile::Workload>::new(a0, a1, a2) }
fn f2(a0: bittile::Target, a1: u32, a2: bittile::lang::ActivationsSpec, a3: bittile::lang::WeightsSpec) -> bittile::Workload { <bittile::Workload>::of(a0, a1, a2, a3) }
fn f3(a0: &bittile::Workload, a1: bittile::Tiling) -> u64 { <bittile::Workload>::tiles(a0, a1) }
implements!(bittile::Workload: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq);
}

mod device_fn_proc_attribute {
use {bittile::device_fn as _, bittile::prelude::device_fn as _};
}

mod formats_module {
use {bittile::formats as _};
}

mod formats_Activation_enum {
use {bittile::formats::Activation as _};
fn f0(a: &bittile::formats::Activation) { match a { bittile::formats::Activation::Silu {  } => {  } bittile::formats::Activation::Gelu {  } => {  } bittile::formats::Activation::GeluTanh {  } => {  } bittile::formats::Activation::ClampedSwiglu { limit: f0, alpha: f1 } => { let _: [&f32; 1] = [f0]; let _: [&f32; 1] = [f1]; } _ => {} } }
implements!(bittile::formats::Activation: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + serde::Serialize);
}

mod formats_Checkpoint_struct {
use {bittile::formats::Checkpoint as _, bittile::prelude::Checkpoint as _};
fn f0(a: &bittile::formats::Checkpoint) { match a { bittile::formats::Checkpoint { .. } => {  } } }
fn f1(a0: &bittile::formats::Checkpoint) -> std::vec::Vec<std::string::String> { <bittile::formats::Checkpoint>::moe_names(a0) }
fn f2(a0: &bittile::formats::Checkpoint, a1: &str) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::Checkpoint>::moe(a0, a1) }
fn f3(a0: &bittile::formats::Checkpoint, a1: &str) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::Checkpoint>::routed_moe(a0, a1) }
fn f4() { let _: u64 = <bittile::formats::Checkpoint>::MAX_CONFIG_BYTES; }
fn f5() { let _: u64 = <bittile::formats::Checkpoint>::MAX_INDEX_BYTES; }
fn f6() { let _: usize = <bittile::formats::Checkpoint>::MAX_EXPERTS; }
fn f7(a0: impl std::convert::AsRef<std::path::Path>) -> bittile::formats::Result<bittile::formats::Checkpoint> { <bittile::formats::Checkpoint>::open(a0) }
fn f8<'this>(a0: &'this bittile::formats::Checkpoint) -> &'this std::path::Path { <bittile::formats::Checkpoint>::folder(a0) }
fn f9(a0: &bittile::formats::Checkpoint) -> bittile::formats::Format { <bittile::formats::Checkpoint>::format(a0) }
fn f10(a0: &bittile::formats::Checkpoint) -> bittile::DType { <bittile::formats::Checkpoint>::dtype(a0) }
fn f11(a0: &bittile::formats::Checkpoint) -> std::vec::Vec<std::string::String> { <bittile::formats::Checkpoint>::layer_names(a0) }
fn f12(a0: &bittile::formats::Checkpoint, a1: &str) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Checkpoint>::layer(a0, a1) }
fn f13(a0: &bittile::formats::Checkpoint) -> std::vec::Vec<std::string::String> { <bittile::formats::Checkpoint>::tensor_names(a0) }
fn f14(a0: &bittile::formats::Checkpoint, a1: &str) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::Checkpoint>::tensor(a0, a1) }
fn f15(a0: &bittile::formats::Checkpoint, a1: impl std::convert::AsRef<std::path::Path>) -> bittile::formats::Result<()> { <bittile::formats::Checkpoint>::dequantize_to(a0, a1) }
implements!(bittile::formats::Checkpoint: std::marker::Send + std::marker::Sync + std::marker::Unpin + bittile::formats::check::WeightSource + std::fmt::Debug);
}

mod formats_Code_enum {
use {bittile::formats::Code as _};
fn f0(a: &bittile::formats::Code) { match a { bittile::formats::Code::Int { bits: f0 } => { let _: [&u8; 1] = [f0]; } bittile::formats::Code::Float { exponent: f0, mantissa: f1 } => { let _: [&u8; 1] = [f0]; let _: [&u8; 1] = [f1]; } bittile::formats::Code::Codebook { 0: f0 } => { let _: [&bittile::formats::Codebook; 1] = [f0]; } _ => {} } }
fn f1() { let _: bittile::formats::Code = <bittile::formats::Code>::E4M3; }
fn f2() { let _: bittile::formats::Code = <bittile::formats::Code>::E5M2; }
fn f3() { let _: bittile::formats::Code = <bittile::formats::Code>::E2M3; }
fn f4() { let _: bittile::formats::Code = <bittile::formats::Code>::E3M2; }
fn f5() { let _: bittile::formats::Code = <bittile::formats::Code>::E2M1; }
const fn f6(a0: bittile::formats::Code) -> u32 { <bittile::formats::Code>::bits(a0) }
fn f7(a0: bittile::formats::Code, a1: u8) -> f32 { <bittile::formats::Code>::value(a0, a1) }
fn f8(a0: bittile::formats::Code) -> f32 { <bittile::formats::Code>::max_magnitude(a0) }
fn f9(a0: bittile::formats::Code, a1: f32) -> u8 { <bittile::formats::Code>::nearest(a0, a1) }
fn f10(a0: bittile::formats::Code) -> std::option::Option<u8> { <bittile::formats::Code>::zero_code(a0) }
fn f11<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::Code>(); }
implements!(bittile::formats::Code: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize + std::fmt::Display + std::str::FromStr<Err = bittile::formats::Error>);
}

mod formats_Codebook_struct {
use {bittile::formats::Codebook as _};
fn f0(a: &bittile::formats::Codebook) { match a { bittile::formats::Codebook { .. } => {  } } }
const fn f1(a0: [f32; 16]) -> bittile::formats::Codebook { <bittile::formats::Codebook>::new(a0) }
fn f2(a0: &bittile::formats::Codebook) -> [f32; 16] { <bittile::formats::Codebook>::values(a0) }
fn f3<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::Codebook>(); }
implements!(bittile::formats::Codebook: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize + std::fmt::Display + std::fmt::Debug);
}

mod formats_Error_enum {
use {bittile::formats::Error as _};
fn f0(a: &bittile::formats::Error) { match a { bittile::formats::Error::Scheme { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::formats::Error::Invalid { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::formats::Error::Unsupported { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::formats::Error::Limit { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::formats::Error::NotFound { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::formats::Error::Io { 0: f0 } => { let _: [&std::io::Error; 1] = [f0]; } bittile::formats::Error::InFile { path: f0, cause: f1 } => { let _: [&std::path::PathBuf; 1] = [f0]; let _: [&std::boxed::Box<bittile::formats::Error>; 1] = [f1]; } bittile::formats::Error::InLayer { layer: f0, cause: f1 } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::boxed::Box<bittile::formats::Error>; 1] = [f1]; } _ => {} } }
fn f1<'this>(a0: &'this bittile::formats::Error) -> &'this bittile::formats::Error { <bittile::formats::Error>::cause(a0) }
implements!(bittile::formats::Error: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug + std::error::Error + std::fmt::Display + std::convert::From<std::io::Error>);
}

mod formats_Expert_struct {
use {bittile::formats::Expert as _};
fn f0(a: &bittile::formats::Expert) { match a { bittile::formats::Expert { gate: f0, up: f1, down: f2, stored_as: f3, .. } => { let _: [&bittile::formats::Layer; 1] = [f0]; let _: [&bittile::formats::Layer; 1] = [f1]; let _: [&bittile::formats::Layer; 1] = [f2]; let _: [&bittile::formats::GateUp; 1] = [f3]; } } }
fn f1(a0: bittile::formats::Layer, a1: bittile::formats::Layer, a2: bittile::formats::Layer) -> bittile::formats::Result<bittile::formats::Expert> { <bittile::formats::Expert>::new(a0, a1, a2) }
fn f2(a0: &bittile::formats::Expert) -> usize { <bittile::formats::Expert>::inner(a0) }
fn f3(a0: &bittile::formats::Expert, a1: bittile::formats::Rank) -> bittile::formats::Result<bittile::formats::Expert> { <bittile::formats::Expert>::shard(a0, a1) }
implements!(bittile::formats::Expert: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_Format_enum {
use {bittile::formats::Format as _};
fn f0(a: &bittile::formats::Format) { match a { bittile::formats::Format::Unquantized {  } => {  } bittile::formats::Format::CompressedTensors {  } => {  } bittile::formats::Format::Gptq {  } => {  } bittile::formats::Format::Awq {  } => {  } bittile::formats::Format::Fp8 {  } => {  } bittile::formats::Format::Mxfp4 {  } => {  } bittile::formats::Format::ModelOpt {  } => {  } _ => {} } }
implements!(bittile::formats::Format: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + std::fmt::Display);
}

mod formats_GateUp_enum {
use {bittile::formats::GateUp as _};
fn f0(a: &bittile::formats::GateUp) { match a { bittile::formats::GateUp::Apart {  } => {  } bittile::formats::GateUp::Stacked {  } => {  } bittile::formats::GateUp::Interleaved {  } => {  } _ => {} } }
implements!(bittile::formats::GateUp: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod formats_GlobalScale_enum {
use {bittile::formats::GlobalScale as _};
fn f0(a: &bittile::formats::GlobalScale) { match a { bittile::formats::GlobalScale::Multiply { 0: f0 } => { let _: [&f32; 1] = [f0]; } bittile::formats::GlobalScale::Divide { 0: f0 } => { let _: [&f32; 1] = [f0]; } } }
fn f1(a0: bittile::formats::GlobalScale, a1: f32) -> f32 { <bittile::formats::GlobalScale>::apply(a0, a1) }
fn f2(a0: bittile::formats::GlobalScale) -> f32 { <bittile::formats::GlobalScale>::multiplier(a0) }
implements!(bittile::formats::GlobalScale: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq);
}

mod formats_Granularity_enum {
use {bittile::formats::Granularity as _};
fn f0(a: &bittile::formats::Granularity) { match a { bittile::formats::Granularity::Tensor {  } => {  } bittile::formats::Granularity::Channel {  } => {  } bittile::formats::Granularity::Group { 0: f0 } => { let _: [&u32; 1] = [f0]; } bittile::formats::Granularity::Block { rows: f0, cols: f1 } => { let _: [&u32; 1] = [f0]; let _: [&u32; 1] = [f1]; } _ => {} } }
const fn f1(a0: bittile::formats::Granularity) -> std::option::Option<u32> { <bittile::formats::Granularity>::rows(a0) }
const fn f2(a0: bittile::formats::Granularity) -> std::option::Option<u32> { <bittile::formats::Granularity>::cols(a0) }
fn f3(a0: bittile::formats::Granularity, a1: usize, a2: usize) -> [usize; 2] { <bittile::formats::Granularity>::scale_shape(a0, a1, a2) }
fn f4<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::Granularity>(); }
implements!(bittile::formats::Granularity: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_GroupScales_struct {
use {bittile::formats::GroupScales as _};
fn f0(a: &bittile::formats::GroupScales) { match a { bittile::formats::GroupScales { size: f0, dtype: f1, per_panel: f2, .. } => { let _: [&u32; 1] = [f0]; let _: [&bittile::DType; 1] = [f1]; let _: [&bool; 1] = [f2]; } } }
fn f1<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::GroupScales>(); }
implements!(bittile::formats::GroupScales: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_HostTensor_struct {
use {bittile::formats::HostTensor as _};
fn f0(a: &bittile::formats::HostTensor) { match a { bittile::formats::HostTensor { .. } => {  } } }
fn f1(a0: &bittile::formats::HostTensor) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::HostTensor>::to_fractal_nz(a0) }
fn f2(a0: &bittile::formats::HostTensor, a1: usize, a2: usize) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::HostTensor>::from_fractal_nz(a0, a1, a2) }
fn f3(a0: bittile::DType, a1: &[usize], a2: std::vec::Vec<u8>) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::HostTensor>::new(a0, a1, a2) }
fn f4(a0: bittile::DType, a1: &[usize], a2: &[f32]) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::HostTensor>::from_f32(a0, a1, a2) }
fn f5(a0: &[usize], a1: &[i32]) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::HostTensor>::from_i32(a0, a1) }
fn f6(a0: &bittile::formats::HostTensor) -> bittile::DType { <bittile::formats::HostTensor>::dtype(a0) }
fn f7<'this>(a0: &'this bittile::formats::HostTensor) -> &'this [usize] { <bittile::formats::HostTensor>::shape(a0) }
fn f8(a0: &bittile::formats::HostTensor) -> usize { <bittile::formats::HostTensor>::len(a0) }
fn f9(a0: &bittile::formats::HostTensor) -> bool { <bittile::formats::HostTensor>::is_empty(a0) }
fn f10<'this>(a0: &'this bittile::formats::HostTensor) -> &'this [u8] { <bittile::formats::HostTensor>::bytes(a0) }
fn f11(a0: &bittile::formats::HostTensor) -> std::vec::Vec<f32> { <bittile::formats::HostTensor>::to_f32(a0) }
fn f12(a0: &bittile::formats::HostTensor) -> std::vec::Vec<f64> { <bittile::formats::HostTensor>::to_f64(a0) }
fn f13(a0: &bittile::formats::HostTensor) -> bittile::formats::Result<std::vec::Vec<i32>> { <bittile::formats::HostTensor>::to_i32(a0) }
fn f14(a0: &bittile::formats::HostTensor, a1: bittile::DType) -> bittile::formats::HostTensor { <bittile::formats::HostTensor>::cast(a0, a1) }
fn f15(a0: &bittile::formats::HostTensor, a1: usize) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::HostTensor>::index(a0, a1) }
fn f16(a0: &bittile::formats::HostTensor, a1: &[usize]) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::HostTensor>::reshape(a0, a1) }
implements!(bittile::formats::HostTensor: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::cmp::PartialEq + std::cmp::Eq + std::fmt::Debug);
}

mod formats_InputGranularity_enum {
use {bittile::formats::InputGranularity as _};
fn f0(a: &bittile::formats::InputGranularity) { match a { bittile::formats::InputGranularity::Tensor {  } => {  } bittile::formats::InputGranularity::Token {  } => {  } bittile::formats::InputGranularity::Group { 0: f0 } => { let _: [&u32; 1] = [f0]; } _ => {} } }
fn f1<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::InputGranularity>(); }
implements!(bittile::formats::InputGranularity: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_InputScheme_struct {
use {bittile::formats::InputScheme as _};
fn f0(a: &bittile::formats::InputScheme) { match a { bittile::formats::InputScheme { dtype: f0, granularity: f1, dynamic: f2, symmetric: f3, rounding: f4, .. } => { let _: [&bittile::DType; 1] = [f0]; let _: [&bittile::formats::InputGranularity; 1] = [f1]; let _: [&bool; 1] = [f2]; let _: [&bool; 1] = [f3]; let _: [&bittile::formats::Rounding; 1] = [f4]; } } }
fn f1(a0: &bittile::formats::InputScheme, a1: &[f32], a2: usize, a3: &bittile::formats::StaticInput) -> bittile::formats::Result<bittile::formats::QuantizedInput> { <bittile::formats::InputScheme>::quantize(a0, a1, a2, a3) }
fn f2(a0: &bittile::formats::InputScheme) -> bittile::formats::Result<()> { <bittile::formats::InputScheme>::validate(a0) }
const fn f3(a0: bittile::DType, a1: bittile::formats::InputGranularity, a2: bittile::formats::Rounding) -> bittile::formats::InputScheme { <bittile::formats::InputScheme>::dynamic(a0, a1, a2) }
const fn f4(a0: bittile::DType) -> bittile::formats::InputScheme { <bittile::formats::InputScheme>::fixed(a0) }
fn f5<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::InputScheme>(); }
implements!(bittile::formats::InputScheme: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_Layer_struct {
use {bittile::formats::Layer as _, bittile::prelude::Layer as _};
fn f0(a: &bittile::formats::Layer) { match a { bittile::formats::Layer { name: f0, scheme: f1, weights: f2, bias: f3, input: f4, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&bittile::formats::Scheme; 1] = [f1]; let _: [&bittile::formats::QuantizedMatrix; 1] = [f2]; let _: [&std::option::Option<std::vec::Vec<f32>>; 1] = [f3]; let _: [&bittile::formats::StaticInput; 1] = [f4]; } } }
fn f1(a0: bittile::formats::Scheme, a1: bittile::formats::QuantizedMatrix) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::new(a0, a1) }
fn f2(a0: bittile::formats::Layer, a1: std::vec::Vec<f32>) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::with_bias(a0, a1) }
fn f3(a0: bittile::formats::Layer, a1: bittile::formats::StaticInput) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::with_input(a0, a1) }
fn f4(a0: bittile::formats::Layer, a1: bittile::DType, a2: bittile::DType) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::with_types(a0, a1, a2) }
fn f5(a0: &bittile::formats::Layer) -> bittile::formats::Result<()> { <bittile::formats::Layer>::validate(a0) }
fn f6(a0: &bittile::formats::Layer, a1: std::ops::Range<usize>) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::slice_rows(a0, a1) }
fn f7(a0: &bittile::formats::Layer, a1: std::ops::Range<usize>) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::slice_cols(a0, a1) }
fn f8(a0: &bittile::formats::Layer, a1: bittile::formats::Split, a2: bittile::formats::Rank) -> bittile::formats::Result<std::ops::Range<usize>> { <bittile::formats::Layer>::shard_range(a0, a1, a2) }
fn f9(a0: &bittile::formats::Layer, a1: bittile::formats::Split, a2: bittile::formats::Rank) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::shard(a0, a1, a2) }
fn f10(a0: &[bittile::formats::Layer]) -> bittile::formats::Result<bittile::formats::Layer> { <bittile::formats::Layer>::fuse(a0) }
implements!(bittile::formats::Layer: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_MatrixBuilder_struct {
use {bittile::formats::MatrixBuilder as _};
fn f0(a: &bittile::formats::MatrixBuilder) { match a { bittile::formats::MatrixBuilder { .. } => {  } } }
fn f1(a0: bittile::formats::MatrixBuilder, a1: &bittile::formats::HostTensor) -> bittile::formats::Result<bittile::formats::MatrixBuilder> { <bittile::formats::MatrixBuilder>::fractal_nz_codes(a0, a1) }
fn f2(a0: bittile::formats::MatrixBuilder, a1: std::vec::Vec<u8>) -> bittile::formats::MatrixBuilder { <bittile::formats::MatrixBuilder>::codes(a0, a1) }
fn f3(a0: bittile::formats::MatrixBuilder, a1: &bittile::formats::HostTensor) -> bittile::formats::MatrixBuilder { <bittile::formats::MatrixBuilder>::packed_codes(a0, a1) }
fn f4(a0: bittile::formats::MatrixBuilder, a1: std::vec::Vec<f32>) -> bittile::formats::MatrixBuilder { <bittile::formats::MatrixBuilder>::scales(a0, a1) }
fn f5(a0: bittile::formats::MatrixBuilder, a1: std::vec::Vec<u8>) -> bittile::formats::MatrixBuilder { <bittile::formats::MatrixBuilder>::zeros(a0, a1) }
fn f6(a0: bittile::formats::MatrixBuilder, a1: std::vec::Vec<i32>) -> bittile::formats::MatrixBuilder { <bittile::formats::MatrixBuilder>::group_index(a0, a1) }
fn f7(a0: bittile::formats::MatrixBuilder, a1: std::vec::Vec<bittile::formats::GlobalScale>) -> bittile::formats::MatrixBuilder { <bittile::formats::MatrixBuilder>::global_scales(a0, a1) }
fn f8(a0: bittile::formats::MatrixBuilder) -> bittile::formats::Result<bittile::formats::QuantizedMatrix> { <bittile::formats::MatrixBuilder>::build(a0) }
implements!(bittile::formats::MatrixBuilder: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_MoeBlock_struct {
use {bittile::formats::MoeBlock as _};
fn f0(a: &bittile::formats::MoeBlock) { match a { bittile::formats::MoeBlock { name: f0, router: f1, activation: f2, experts: f3, expert_map: f4, shared: f5, plain_shared: f6, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&bittile::formats::Router; 1] = [f1]; let _: [&bittile::formats::Activation; 1] = [f2]; let _: [&std::vec::Vec<bittile::formats::Expert>; 1] = [f3]; let _: [&std::vec::Vec<i32>; 1] = [f4]; let _: [&std::option::Option<bittile::formats::Expert>; 1] = [f5]; let _: [&std::option::Option<bittile::formats::PlainExpert>; 1] = [f6]; } } }
fn f1(a0: bittile::formats::Router, a1: bittile::formats::Activation, a2: std::vec::Vec<bittile::formats::Expert>, a3: std::option::Option<bittile::formats::Expert>) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::MoeBlock>::new(a0, a1, a2, a3) }
fn f2(a0: bittile::formats::Router, a1: bittile::formats::Activation, a2: std::vec::Vec<bittile::formats::Expert>, a3: std::vec::Vec<i32>, a4: std::option::Option<bittile::formats::Expert>) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::MoeBlock>::with_map(a0, a1, a2, a3, a4) }
fn f3(a0: &bittile::formats::MoeBlock) -> usize { <bittile::formats::MoeBlock>::hidden(a0) }
fn f4(a0: &bittile::formats::MoeBlock) -> bittile::formats::Result<()> { <bittile::formats::MoeBlock>::validate(a0) }
fn f5(a0: bittile::formats::MoeBlock, a1: bittile::DType, a2: bittile::DType) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::MoeBlock>::with_types(a0, a1, a2) }
fn f6(a0: &bittile::formats::MoeBlock, a1: &[usize]) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::MoeBlock>::select_experts(a0, a1) }
fn f7(a0: &bittile::formats::MoeBlock, a1: bittile::formats::Rank) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::MoeBlock>::shard_experts(a0, a1) }
fn f8(a0: &bittile::formats::MoeBlock, a1: bittile::formats::Rank) -> bittile::formats::Result<bittile::formats::MoeBlock> { <bittile::formats::MoeBlock>::shard_inner(a0, a1) }
implements!(bittile::formats::MoeBlock: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_NF4_constant {
use {bittile::formats::NF4 as _};
fn f0() { let _: &bittile::formats::Codebook = &bittile::formats::NF4; }
}

mod formats_PackedLayout_struct {
use {bittile::formats::PackedLayout as _};
fn f0(a: &bittile::formats::PackedLayout) { match a { bittile::formats::PackedLayout { code: f0, operand: f1, groups: f2, zero_points: f3, row_scales: f4, .. } => { let _: [&bittile::formats::Code; 1] = [f0]; let _: [&bittile::DType; 1] = [f1]; let _: [&std::option::Option<bittile::formats::GroupScales>; 1] = [f2]; let _: [&bool; 1] = [f3]; let _: [&bool; 1] = [f4]; } } }
fn f1() { let _: u32 = <bittile::formats::PackedLayout>::VERSION; }
fn f2<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::PackedLayout>(); }
implements!(bittile::formats::PackedLayout: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_PlainExpert_struct {
use {bittile::formats::PlainExpert as _};
fn f0(a: &bittile::formats::PlainExpert) { match a { bittile::formats::PlainExpert { name: f0, weights: f1, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&[bittile::formats::HostTensor; 3]; 1] = [f1]; } } }
fn f1(a0: impl std::convert::Into<std::string::String>, a1: [bittile::formats::HostTensor; 3]) -> bittile::formats::Result<bittile::formats::PlainExpert> { <bittile::formats::PlainExpert>::new(a0, a1) }
fn f2(a0: &bittile::formats::PlainExpert) -> usize { <bittile::formats::PlainExpert>::inner(a0) }
fn f3(a0: &bittile::formats::PlainExpert, a1: bittile::formats::Rank) -> bittile::formats::Result<bittile::formats::PlainExpert> { <bittile::formats::PlainExpert>::shard(a0, a1) }
implements!(bittile::formats::PlainExpert: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_QuantizedInput_struct {
use {bittile::formats::QuantizedInput as _};
fn f0(a: &bittile::formats::QuantizedInput) { match a { bittile::formats::QuantizedInput { scheme: f0, cols: f1, groups: f2, codes: f3, scales: f4, effective_scales: f5, zeros: f6, .. } => { let _: [&bittile::formats::InputScheme; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&usize; 1] = [f2]; let _: [&std::vec::Vec<u8>; 1] = [f3]; let _: [&std::vec::Vec<f32>; 1] = [f4]; let _: [&std::vec::Vec<f32>; 1] = [f5]; let _: [&std::vec::Vec<i32>; 1] = [f6]; } } }
fn f1(a0: &bittile::formats::QuantizedInput) -> std::vec::Vec<f32> { <bittile::formats::QuantizedInput>::dequantize(a0) }
implements!(bittile::formats::QuantizedInput: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq);
}

mod formats_QuantizedMatrix_struct {
use {bittile::formats::QuantizedMatrix as _, bittile::prelude::QuantizedMatrix as _};
fn f0(a: &bittile::formats::QuantizedMatrix) { match a { bittile::formats::QuantizedMatrix { .. } => {  } } }
fn f1(a0: &bittile::formats::QuantizedMatrix) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::QuantizedMatrix>::fractal_nz_codes(a0) }
fn f2(a0: bittile::formats::WeightScheme, a1: usize, a2: usize) -> bittile::formats::MatrixBuilder { <bittile::formats::QuantizedMatrix>::builder(a0, a1, a2) }
fn f3(a0: bittile::formats::WeightScheme, a1: usize, a2: usize, a3: u64) -> bittile::formats::Result<bittile::formats::QuantizedMatrix> { <bittile::formats::QuantizedMatrix>::random(a0, a1, a2, a3) }
fn f4(a0: bittile::formats::WeightScheme, a1: usize, a2: usize, a3: &[f32]) -> bittile::formats::Result<bittile::formats::QuantizedMatrix> { <bittile::formats::QuantizedMatrix>::quantize(a0, a1, a2, a3) }
fn f5(a0: &bittile::formats::QuantizedMatrix, a1: std::ops::Range<usize>) -> bittile::formats::Result<bittile::formats::QuantizedMatrix> { <bittile::formats::QuantizedMatrix>::slice_rows(a0, a1) }
fn f6(a0: &bittile::formats::QuantizedMatrix, a1: std::ops::Range<usize>) -> bittile::formats::Result<bittile::formats::QuantizedMatrix> { <bittile::formats::QuantizedMatrix>::slice_cols(a0, a1) }
fn f7(a0: &[bittile::formats::QuantizedMatrix]) -> bittile::formats::Result<bittile::formats::QuantizedMatrix> { <bittile::formats::QuantizedMatrix>::fuse(a0) }
fn f8() { let _: usize = <bittile::formats::QuantizedMatrix>::MAX_EXTENT; }
fn f9(a0: &bittile::formats::QuantizedMatrix) -> bittile::formats::WeightScheme { <bittile::formats::QuantizedMatrix>::scheme(a0) }
fn f10(a0: &bittile::formats::QuantizedMatrix) -> usize { <bittile::formats::QuantizedMatrix>::rows(a0) }
fn f11(a0: &bittile::formats::QuantizedMatrix) -> usize { <bittile::formats::QuantizedMatrix>::cols(a0) }
fn f12(a0: &bittile::formats::QuantizedMatrix) -> usize { <bittile::formats::QuantizedMatrix>::group_count(a0) }
fn f13(a0: &bittile::formats::QuantizedMatrix, a1: std::ops::Range<usize>) -> bittile::formats::Result<std::vec::Vec<u8>> { <bittile::formats::QuantizedMatrix>::codes(a0, a1) }
fn f14(a0: &bittile::formats::QuantizedMatrix) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::QuantizedMatrix>::packed_codes(a0) }
fn f15(a0: &bittile::formats::QuantizedMatrix, a1: std::ops::Range<usize>) -> bittile::formats::Result<std::vec::Vec<f32>> { <bittile::formats::QuantizedMatrix>::scales(a0, a1) }
fn f16(a0: &bittile::formats::QuantizedMatrix, a1: std::ops::Range<usize>) -> bittile::formats::Result<std::option::Option<std::vec::Vec<u8>>> { <bittile::formats::QuantizedMatrix>::zeros(a0, a1) }
fn f17(a0: &bittile::formats::QuantizedMatrix) -> std::option::Option<std::vec::Vec<bittile::formats::GlobalScale>> { <bittile::formats::QuantizedMatrix>::global_scales(a0) }
fn f18(a0: &bittile::formats::QuantizedMatrix) -> bittile::formats::Result<std::vec::Vec<f32>> { <bittile::formats::QuantizedMatrix>::dequantize(a0) }
fn f19(a0: &bittile::formats::QuantizedMatrix, a1: std::ops::Range<usize>) -> bittile::formats::Result<std::vec::Vec<f32>> { <bittile::formats::QuantizedMatrix>::dequantize_rows(a0, a1) }
implements!(bittile::formats::QuantizedMatrix: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_Rank_struct {
use {bittile::formats::Rank as _};
fn f0(a: &bittile::formats::Rank) { match a { bittile::formats::Rank { index: f0, count: f1 } => { let _: [&usize; 1] = [f0]; let _: [&usize; 1] = [f1]; } } }
fn f1(a0: bittile::formats::Rank, a1: usize) -> bittile::formats::Result<std::ops::Range<usize>> { <bittile::formats::Rank>::share(a0, a1) }
implements!(bittile::formats::Rank: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash);
}

mod formats_Result_type_alias {
use {bittile::formats::Result as _};
fn f0<T: , E: >(a: bittile::formats::Result<T, E>) -> std::result::Result<T, E> { a }
}

mod formats_Rounding_enum {
use {bittile::formats::Rounding as _};
fn f0(a: &bittile::formats::Rounding) { match a { bittile::formats::Rounding::Standard {  } => {  } bittile::formats::Rounding::Vllm {  } => {  } bittile::formats::Rounding::DeepGemm {  } => {  } bittile::formats::Rounding::DeepGemmUe8m0 {  } => {  } bittile::formats::Rounding::Mx {  } => {  } bittile::formats::Rounding::Nvfp4 {  } => {  } bittile::formats::Rounding::ModelOptNvfp4 {  } => {  } _ => {} } }
fn f1() { let _: f32 = <bittile::formats::Rounding>::TINY_SCALE; }
const fn f2(a0: bittile::formats::Rounding) -> bittile::DType { <bittile::formats::Rounding>::scale_type(a0) }
const fn f3(a0: bittile::formats::Rounding) -> bool { <bittile::formats::Rounding>::has_global_scale(a0) }
fn f4<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::Rounding>(); }
implements!(bittile::formats::Rounding: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_Router_struct {
use {bittile::formats::Router as _};
fn f0(a: &bittile::formats::Router) { match a { bittile::formats::Router { name: f0, weight: f1, bias: f2, choice_bias: f3, kind: f4, top_k: f5, scale: f6, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&bittile::formats::HostTensor; 1] = [f1]; let _: [&std::option::Option<std::vec::Vec<f32>>; 1] = [f2]; let _: [&std::option::Option<std::vec::Vec<f32>>; 1] = [f3]; let _: [&bittile::formats::RouterKind; 1] = [f4]; let _: [&usize; 1] = [f5]; let _: [&f32; 1] = [f6]; } } }
fn f1(a0: bittile::formats::HostTensor, a1: bittile::formats::RouterKind, a2: usize) -> bittile::formats::Router { <bittile::formats::Router>::new(a0, a1, a2) }
fn f2(a0: usize, a1: usize, a2: usize) -> bittile::formats::Result<bittile::formats::Router> { <bittile::formats::Router>::external(a0, a1, a2) }
fn f3(a0: &bittile::formats::Router) -> usize { <bittile::formats::Router>::experts(a0) }
fn f4(a0: &bittile::formats::Router) -> usize { <bittile::formats::Router>::hidden(a0) }
fn f5(a0: &bittile::formats::Router) -> bittile::formats::Result<()> { <bittile::formats::Router>::validate(a0) }
implements!(bittile::formats::Router: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_RouterKind_enum {
use {bittile::formats::RouterKind as _};
fn f0(a: &bittile::formats::RouterKind) { match a { bittile::formats::RouterKind::SoftmaxThenTopK { renormalize: f0 } => { let _: [&bool; 1] = [f0]; } bittile::formats::RouterKind::TopKThenSoftmax {  } => {  } bittile::formats::RouterKind::GroupedSigmoid { groups: f0, kept_groups: f1, renormalize: f2 } => { let _: [&usize; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&bool; 1] = [f2]; } bittile::formats::RouterKind::External {  } => {  } _ => {} } }
implements!(bittile::formats::RouterKind: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_Routing_struct {
use {bittile::formats::Routing as _};
fn f0(a: &bittile::formats::Routing) { match a { bittile::formats::Routing { top_k: f0, ids: f1, weights: f2 } => { let _: [&usize; 1] = [f0]; let _: [&std::vec::Vec<i32>; 1] = [f1]; let _: [&std::vec::Vec<f32>; 1] = [f2]; } } }
implements!(bittile::formats::Routing: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq);
}

mod formats_ScaleLayout_enum {
use {bittile::formats::ScaleLayout as _};
fn f0(a: &bittile::formats::ScaleLayout) { match a { bittile::formats::ScaleLayout::RowMajor {  } => {  } bittile::formats::ScaleLayout::ColumnMajor {  } => {  } bittile::formats::ScaleLayout::PackedUe8m0 {  } => {  } } }
const fn f1(a0: bittile::formats::ScaleLayout) -> bittile::DType { <bittile::formats::ScaleLayout>::dtype(a0) }
const fn f2(a0: bittile::formats::ScaleLayout, a1: usize, a2: usize) -> [usize; 2] { <bittile::formats::ScaleLayout>::stored_shape(a0, a1, a2) }
fn f3(a0: bittile::formats::ScaleLayout, a1: &bittile::formats::HostTensor) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::ScaleLayout>::store(a0, a1) }
fn f4(a0: bittile::formats::ScaleLayout, a1: &bittile::formats::HostTensor, a2: usize, a3: usize) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::ScaleLayout>::load(a0, a1, a2, a3) }
fn f5<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::ScaleLayout>(); }
implements!(bittile::formats::ScaleLayout: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::str::FromStr<Err = bittile::formats::Error> + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_Scheme_struct {
use {bittile::formats::Scheme as _, bittile::prelude::Scheme as _};
fn f0(a: &bittile::formats::Scheme) { match a { bittile::formats::Scheme { weights: f0, input: f1, dtype: f2, out: f3, .. } => { let _: [&bittile::formats::WeightScheme; 1] = [f0]; let _: [&std::option::Option<bittile::formats::InputScheme>; 1] = [f1]; let _: [&bittile::DType; 1] = [f2]; let _: [&bittile::DType; 1] = [f3]; } } }
fn f1() -> std::vec::Vec<(std::string::String, bittile::formats::Scheme)> { <bittile::formats::Scheme>::presets() }
fn f2(a0: &bittile::formats::Scheme) -> bittile::formats::Result<()> { <bittile::formats::Scheme>::validate(a0) }
const fn f3(a0: bittile::formats::WeightScheme, a1: bittile::DType) -> bittile::formats::Scheme { <bittile::formats::Scheme>::weight_only(a0, a1) }
fn f4<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::Scheme>(); }
implements!(bittile::formats::Scheme: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::str::FromStr<Err = bittile::formats::Error> + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_Split_enum {
use {bittile::formats::Split as _};
fn f0(a: &bittile::formats::Split) { match a { bittile::formats::Split::N {  } => {  } bittile::formats::Split::K {  } => {  } } }
implements!(bittile::formats::Split: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + std::fmt::Display);
}

mod formats_StaticInput_struct {
use {bittile::formats::StaticInput as _};
fn f0(a: &bittile::formats::StaticInput) { match a { bittile::formats::StaticInput { scale: f0, zero: f1, global: f2 } => { let _: [&f32; 1] = [f0]; let _: [&i32; 1] = [f1]; let _: [&f32; 1] = [f2]; } } }
fn f1(a0: &bittile::formats::StaticInput, a1: &bittile::formats::InputScheme) -> bittile::formats::Result<()> { <bittile::formats::StaticInput>::validate(a0, a1) }
implements!(bittile::formats::StaticInput: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::default::Default);
}

mod formats_TensorFile_struct {
use {bittile::formats::TensorFile as _};
fn f0(a: &bittile::formats::TensorFile) { match a { bittile::formats::TensorFile { .. } => {  } } }
fn f1() { let _: u64 = <bittile::formats::TensorFile>::MAX_HEADER_BYTES; }
fn f2(a0: impl std::convert::AsRef<std::path::Path>) -> bittile::formats::Result<bittile::formats::TensorFile> { <bittile::formats::TensorFile>::open(a0) }
fn f3<'this>(a0: &'this bittile::formats::TensorFile) -> &'this std::path::Path { <bittile::formats::TensorFile>::path(a0) }
fn f4(a0: &bittile::formats::TensorFile) -> std::vec::Vec<std::string::String> { <bittile::formats::TensorFile>::names(a0) }
fn f5(a0: &bittile::formats::TensorFile, a1: &str) -> bittile::formats::Result<bittile::formats::HostTensor> { <bittile::formats::TensorFile>::get(a0, a1) }
fn f6(a0: impl std::convert::AsRef<std::path::Path>, a1: &[(&str, &bittile::formats::HostTensor)]) -> bittile::formats::Result<()> { <bittile::formats::TensorFile>::write(a0, a1) }
implements!(bittile::formats::TensorFile: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug);
}

mod formats_WeightScheme_struct {
use {bittile::formats::WeightScheme as _};
fn f0(a: &bittile::formats::WeightScheme) { match a { bittile::formats::WeightScheme { code: f0, granularity: f1, scale_type: f2, zero_point: f3, global_scale: f4, .. } => { let _: [&bittile::formats::Code; 1] = [f0]; let _: [&bittile::formats::Granularity; 1] = [f1]; let _: [&bittile::DType; 1] = [f2]; let _: [&bool; 1] = [f3]; let _: [&bool; 1] = [f4]; } } }
fn f1(a0: &bittile::formats::WeightScheme) -> bittile::formats::Result<()> { <bittile::formats::WeightScheme>::validate(a0) }
const fn f2(a0: bittile::formats::Code, a1: bittile::formats::Granularity, a2: bittile::DType) -> bittile::formats::WeightScheme { <bittile::formats::WeightScheme>::new(a0, a1, a2) }
fn f3<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::formats::WeightScheme>(); }
implements!(bittile::formats::WeightScheme: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod formats_check_module {
use {bittile::formats::check as _};
}

mod formats_check_ChecksumReport_struct {
use {bittile::formats::check::ChecksumReport as _};
fn f0(a: &bittile::formats::check::ChecksumReport) { match a { bittile::formats::check::ChecksumReport { version: f0, ranks: f1, per_engine_checksum: f2, .. } => { let _: [&u32; 1] = [f0]; let _: [&std::vec::Vec<bittile::formats::check::RankChecksums>; 1] = [f1]; let _: [&std::string::String; 1] = [f2]; } } }
fn f1(a0: std::vec::Vec<bittile::formats::check::RankChecksums>) -> bittile::formats::check::ChecksumReport { <bittile::formats::check::ChecksumReport>::new(a0) }
implements!(bittile::formats::check::ChecksumReport: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize);
}

mod formats_check_Comparison_struct {
use {bittile::formats::check::Comparison as _};
fn f0(a: &bittile::formats::check::Comparison) { match a { bittile::formats::check::Comparison { success: f0, compared: f1, failures: f2, skipped: f3, skipped_differences: f4, warnings: f5, .. } => { let _: [&bool; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&std::vec::Vec<bittile::formats::check::Difference>; 1] = [f2]; let _: [&usize; 1] = [f3]; let _: [&std::vec::Vec<bittile::formats::check::Difference>; 1] = [f4]; let _: [&std::vec::Vec<std::string::String>; 1] = [f5]; } } }
implements!(bittile::formats::check::Comparison: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + serde::Serialize + std::fmt::Display);
}

mod formats_check_Difference_struct {
use {bittile::formats::check::Difference as _};
fn f0(a: &bittile::formats::check::Difference) { match a { bittile::formats::check::Difference { name: f0, problem: f1, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&bittile::formats::check::Problem; 1] = [f1]; } } }
implements!(bittile::formats::check::Difference: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + serde::Serialize + std::fmt::Display);
}

mod formats_check_Entry_enum {
use {bittile::formats::check::Entry as _};
fn f0(a: &bittile::formats::check::Entry) { match a { bittile::formats::check::Entry::Quantized { 0: f0 } => { let _: [&bittile::formats::QuantizedMatrix; 1] = [f0]; } bittile::formats::check::Entry::Plain { 0: f0 } => { let _: [&bittile::formats::HostTensor; 1] = [f0]; } _ => {} } }
fn f1(a0: &bittile::formats::check::Entry) -> std::vec::Vec<usize> { <bittile::formats::check::Entry>::shape(a0) }
fn f2(a0: &bittile::formats::check::Entry, a1: u64) -> bittile::formats::Result<bittile::formats::check::Entry> { <bittile::formats::check::Entry>::scrambled(a0, a1) }
implements!(bittile::formats::check::Entry: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod formats_check_Options_struct {
use {bittile::formats::check::Options as _};
fn f0(a: &bittile::formats::check::Options) { match a { bittile::formats::check::Options { skip: f0, allow_quant_error: f1, .. } => { let _: [&std::vec::Vec<std::string::String>; 1] = [f0]; let _: [&bool; 1] = [f1]; } } }
fn f1(a0: bittile::formats::check::Options, a1: impl std::convert::Into<std::string::String>) -> bittile::formats::check::Options { <bittile::formats::check::Options>::skip(a0, a1) }
fn f2(a0: &bittile::formats::check::Options, a1: &str) -> bool { <bittile::formats::check::Options>::skips(a0, a1) }
implements!(bittile::formats::check::Options: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default);
}

mod formats_check_ParallelismInfo_struct {
use {bittile::formats::check::ParallelismInfo as _};
fn f0(a: &bittile::formats::check::ParallelismInfo) { match a { bittile::formats::check::ParallelismInfo { role: f0, tp_rank: f1, tp_size: f2, dp_rank: f3, dp_size: f4, pp_rank: f5, pp_size: f6, rank: f7, size: f8, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&usize; 1] = [f2]; let _: [&usize; 1] = [f3]; let _: [&usize; 1] = [f4]; let _: [&usize; 1] = [f5]; let _: [&usize; 1] = [f6]; let _: [&usize; 1] = [f7]; let _: [&usize; 1] = [f8]; } } }
fn f1(a0: &str, a1: bittile::formats::Rank) -> bittile::formats::check::ParallelismInfo { <bittile::formats::check::ParallelismInfo>::tensor_parallel(a0, a1) }
implements!(bittile::formats::check::ParallelismInfo: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize + std::default::Default);
}

mod formats_check_Problem_enum {
use {bittile::formats::check::Problem as _};
fn f0(a: &bittile::formats::check::Problem) { match a { bittile::formats::check::Problem::Values { max_error: f0, mean_error: f1, over_tolerance: f2, elements: f3 } => { let _: [&f64; 1] = [f0]; let _: [&f64; 1] = [f1]; let _: [&usize; 1] = [f2]; let _: [&usize; 1] = [f3]; } bittile::formats::check::Problem::Shape { first: f0, second: f1 } => { let _: [&std::vec::Vec<usize>; 1] = [f0]; let _: [&std::vec::Vec<usize>; 1] = [f1]; } bittile::formats::check::Problem::OnlyInFirst {  } => {  } bittile::formats::check::Problem::OnlyInSecond {  } => {  } bittile::formats::check::Problem::Unreadable { reason: f0 } => { let _: [&std::string::String; 1] = [f0]; } _ => {} } }
implements!(bittile::formats::check::Problem: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + serde::Serialize);
}

mod formats_check_RankChecksums_struct {
use {bittile::formats::check::RankChecksums as _};
fn f0(a: &bittile::formats::check::RankChecksums) { match a { bittile::formats::check::RankChecksums { checksums: f0, per_gpu_checksum: f1, parallelism_info: f2, warnings: f3, .. } => { let _: [&std::collections::BTreeMap<std::string::String, std::string::String>; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; let _: [&std::vec::Vec<bittile::formats::check::ParallelismInfo>; 1] = [f2]; let _: [&std::vec::Vec<std::string::String>; 1] = [f3]; } } }
implements!(bittile::formats::check::RankChecksums: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize);
}

mod formats_check_Snapshot_struct {
use {bittile::formats::check::Snapshot as _};
fn f0(a: &bittile::formats::check::Snapshot) { match a { bittile::formats::check::Snapshot { .. } => {  } } }
fn f1(a0: &dyn bittile::formats::check::WeightSource) -> bittile::formats::Result<bittile::formats::check::Snapshot> { <bittile::formats::check::Snapshot>::of(a0) }
fn f2(a0: &mut bittile::formats::check::Snapshot, a1: impl std::convert::Into<std::string::String>, a2: bittile::formats::check::Entry) { <bittile::formats::check::Snapshot>::insert(a0, a1, a2) }
fn f3(a0: &mut bittile::formats::check::Snapshot, a1: &bittile::formats::Layer) { <bittile::formats::check::Snapshot>::insert_layer(a0, a1) }
fn f4(a0: &mut bittile::formats::check::Snapshot, a1: &bittile::formats::check::Options, a2: u64) -> bittile::formats::Result<std::vec::Vec<std::string::String>> { <bittile::formats::check::Snapshot>::scramble(a0, a1, a2) }
implements!(bittile::formats::check::Snapshot: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + bittile::formats::check::WeightSource);
}

mod formats_check_WeightSource_trait {
use {bittile::formats::check::WeightSource as _};
fn f0<This: bittile::formats::check::WeightSource>(a0: &This) -> std::vec::Vec<std::string::String> { <This as bittile::formats::check::WeightSource>::names(a0) }
fn f1<This: bittile::formats::check::WeightSource>(a0: &This, a1: &str) -> bittile::formats::Result<bittile::formats::check::Entry> { <This as bittile::formats::check::WeightSource>::entry(a0, a1) }
struct Own; impl bittile::formats::check::WeightSource for Own { fn names(self: &Self) -> std::vec::Vec<std::string::String> { todo!() } fn entry(self: &Self, name: &str) -> bittile::formats::Result<bittile::formats::check::Entry> { todo!() } }
}

mod formats_check_checksum_function {
use {bittile::formats::check::checksum as _};
fn f0(a0: &[(bittile::formats::check::ParallelismInfo, &dyn bittile::formats::check::WeightSource)], a1: &bittile::formats::check::Options) -> bittile::formats::Result<bittile::formats::check::RankChecksums> { bittile::formats::check::checksum(a0, a1) }
}

mod formats_check_compare_function {
use {bittile::formats::check::compare as _};
fn f0(a0: &dyn bittile::formats::check::WeightSource, a1: &dyn bittile::formats::check::WeightSource, a2: &bittile::formats::check::Options) -> bittile::formats::check::Comparison { bittile::formats::check::compare(a0, a1, a2) }
}

mod formats_reference_module {
use {bittile::formats::reference as _};
}

mod formats_reference_activate_function {
use {bittile::formats::reference::activate as _};
fn f0(a0: bittile::formats::Activation, a1: f64, a2: f64) -> f64 { bittile::formats::reference::activate(a0, a1, a2) }
}

mod formats_reference_expert_function {
use {bittile::formats::reference::expert as _};
fn f0(a0: &bittile::formats::Expert, a1: bittile::formats::Activation, a2: &[f32]) -> bittile::formats::Result<std::vec::Vec<f64>> { bittile::formats::reference::expert(a0, a1, a2) }
}

mod formats_reference_linear_function {
use {bittile::formats::reference::linear as _};
fn f0(a0: &bittile::formats::Layer, a1: &[f32]) -> bittile::formats::Result<std::vec::Vec<f64>> { bittile::formats::reference::linear(a0, a1) }
}

mod formats_reference_matmul_function {
use {bittile::formats::reference::matmul as _};
fn f0(a0: &[f64], a1: &bittile::formats::QuantizedMatrix) -> bittile::formats::Result<std::vec::Vec<f64>> { bittile::formats::reference::matmul(a0, a1) }
}

mod formats_reference_moe_function {
use {bittile::formats::reference::moe as _};
fn f0(a0: &bittile::formats::MoeBlock, a1: &[f32], a2: &bittile::formats::Routing) -> bittile::formats::Result<std::vec::Vec<f64>> { bittile::formats::reference::moe(a0, a1, a2) }
}

mod formats_reference_relative_l2_function {
use {bittile::formats::reference::relative_l2 as _};
fn f0<A: std::marker::Copy + std::convert::Into<f64>, B: std::marker::Copy + std::convert::Into<f64>>(a0: &[A], a1: &[B]) -> f64 { bittile::formats::reference::relative_l2::<A, B>(a0, a1) }
}

mod formats_reference_route_function {
use {bittile::formats::reference::route as _};
fn f0(a0: &bittile::formats::Router, a1: &[f32]) -> bittile::formats::Result<bittile::formats::Routing> { bittile::formats::reference::route(a0, a1) }
}

mod formats_reference_router_logits_function {
use {bittile::formats::reference::router_logits as _};
fn f0(a0: &bittile::formats::Router, a1: &[f32]) -> bittile::formats::Result<std::vec::Vec<f64>> { bittile::formats::reference::router_logits(a0, a1) }
}

mod kernels_module {
use {bittile::kernels as _};
}

mod kernels_CheckpointLayout_enum {
use {bittile::kernels::CheckpointLayout as _};
fn f0(a: &bittile::kernels::CheckpointLayout) { match a { bittile::kernels::CheckpointLayout::CompressedTensors {  } => {  } bittile::kernels::CheckpointLayout::ModelOpt {  } => {  } bittile::kernels::CheckpointLayout::Gptq {  } => {  } bittile::kernels::CheckpointLayout::GptqV2 {  } => {  } bittile::kernels::CheckpointLayout::Awq {  } => {  } bittile::kernels::CheckpointLayout::CompressedTensorsPadded {  } => {  } bittile::kernels::CheckpointLayout::GptqPlanar {  } => {  } _ => {} } }
implements!(bittile::kernels::CheckpointLayout: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod kernels_CheckpointTensors_struct {
use {bittile::kernels::CheckpointTensors as _};
fn f0(a: &bittile::kernels::CheckpointTensors) { match a { bittile::kernels::CheckpointTensors { layout: f0, codes: f1, scales: f2, zeros: f3, global_scale: f4, bias: f5, input: f6, .. } => { let _: [&bittile::kernels::CheckpointLayout; 1] = [f0]; let _: [&bittile::Tensor; 1] = [f1]; let _: [&bittile::Tensor; 1] = [f2]; let _: [&std::option::Option<bittile::Tensor>; 1] = [f3]; let _: [&std::option::Option<bittile::Tensor>; 1] = [f4]; let _: [&std::option::Option<bittile::Tensor>; 1] = [f5]; let _: [&std::option::Option<bittile::formats::StaticInput>; 1] = [f6]; } } }
fn f1(a0: bittile::kernels::CheckpointLayout, a1: bittile::Tensor, a2: bittile::Tensor) -> bittile::kernels::CheckpointTensors { <bittile::kernels::CheckpointTensors>::new(a0, a1, a2) }
implements!(bittile::kernels::CheckpointTensors: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod kernels_DeviceRouting_struct {
use {bittile::kernels::DeviceRouting as _, bittile::kernels::moe::DeviceRouting as _};
fn f0(a: &bittile::kernels::DeviceRouting) { match a { bittile::kernels::DeviceRouting { ids: f0, weights: f1 } => { let _: [&bittile::Tensor; 1] = [f0]; let _: [&bittile::Tensor; 1] = [f1]; } } }
fn f1(a0: &bittile::Device, a1: usize, a2: usize) -> bittile::Result<bittile::kernels::DeviceRouting> { <bittile::kernels::DeviceRouting>::new(a0, a1, a2) }
fn f2(a0: &bittile::Device, a1: &bittile::formats::Routing) -> bittile::Result<bittile::kernels::DeviceRouting> { <bittile::kernels::DeviceRouting>::from_host(a0, a1) }
fn f3(a0: &bittile::kernels::DeviceRouting, a1: &bittile::Stream) -> bittile::Result<bittile::formats::Routing> { <bittile::kernels::DeviceRouting>::to_host(a0, a1) }
implements!(bittile::kernels::DeviceRouting: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod kernels_GroupedLinear_struct {
use {bittile::kernels::GroupedLinear as _, bittile::kernels::moe::GroupedLinear as _};
fn f0(a: &bittile::kernels::GroupedLinear) { match a { bittile::kernels::GroupedLinear { .. } => {  } } }
fn f1(a0: &bittile::Device, a1: &[bittile::formats::Layer]) -> bittile::Result<bittile::kernels::GroupedLinear> { <bittile::kernels::GroupedLinear>::new(a0, a1) }
fn f2(a0: &bittile::Device, a1: &[bittile::formats::Layer], a2: bittile::LinearOptions) -> bittile::Result<bittile::kernels::GroupedLinear> { <bittile::kernels::GroupedLinear>::with_options(a0, a1, a2) }
fn f3<'this>(a0: &'this bittile::kernels::GroupedLinear) -> &'this bittile::Device { <bittile::kernels::GroupedLinear>::device(a0) }
fn f4(a0: &bittile::kernels::GroupedLinear) -> [usize; 3] { <bittile::kernels::GroupedLinear>::shape(a0) }
fn f5<'this>(a0: &'this bittile::kernels::GroupedLinear) -> &'this bittile::DeviceWeights { <bittile::kernels::GroupedLinear>::weights(a0) }
fn f6(a0: &bittile::kernels::GroupedLinear, a1: &bittile::Tensor, a2: bittile::kernels::Grouping<'_>, a3: &bittile::Tensor) -> bittile::Result<()> { <bittile::kernels::GroupedLinear>::prepare_for(a0, a1, a2, a3) }
fn f7(a0: &bittile::kernels::GroupedLinear, a1: &bittile::QuantizedTensor, a2: bittile::kernels::Grouping<'_>, a3: &bittile::Tensor) -> bittile::Result<()> { <bittile::kernels::GroupedLinear>::prepare_quantized(a0, a1, a2, a3) }
fn f8(a0: &bittile::kernels::GroupedLinear) -> bittile::Result<std::vec::Vec<std::boxed::Box<dyn bittile::tune::Search>>> { <bittile::kernels::GroupedLinear>::searches(a0) }
fn f9(a0: &bittile::kernels::GroupedLinear, a1: usize) -> usize { <bittile::kernels::GroupedLinear>::workspace_bytes(a0, a1) }
fn f10(a0: &bittile::kernels::GroupedLinear, a1: &bittile::Stream, a2: &bittile::Tensor, a3: bittile::kernels::Grouping<'_>, a4: &mut bittile::Tensor, a5: &bittile::Buffer) -> bittile::Result<()> { <bittile::kernels::GroupedLinear>::forward(a0, a1, a2, a3, a4, a5) }
fn f11(a0: &bittile::kernels::GroupedLinear, a1: &bittile::Stream, a2: &bittile::QuantizedTensor, a3: bittile::kernels::Grouping<'_>, a4: &mut bittile::Tensor, a5: &bittile::Buffer) -> bittile::Result<()> { <bittile::kernels::GroupedLinear>::forward_quantized(a0, a1, a2, a3, a4, a5) }
fn f12(a0: &bittile::kernels::GroupedLinear, a1: &bittile::Stream, a2: usize, a3: &bittile::formats::Layer) -> bittile::Result<()> { <bittile::kernels::GroupedLinear>::reload_expert(a0, a1, a2, a3) }
implements!(bittile::kernels::GroupedLinear: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug);
}

mod kernels_Grouping_enum {
use {bittile::kernels::Grouping as _, bittile::kernels::moe::Grouping as _};
fn f0<'a>(a: &bittile::kernels::Grouping<'a>) { match a { bittile::kernels::Grouping::Indexed { ids: f0, weights: f1 } => { let _: [&&'a bittile::Tensor; 1] = [f0]; let _: [&std::option::Option<&'a bittile::Tensor>; 1] = [f1]; } bittile::kernels::Grouping::Contiguous { offsets: f0 } => { let _: [&&'a bittile::Tensor; 1] = [f0]; } bittile::kernels::Grouping::Masked { counts: f0, expected_rows: f1 } => { let _: [&&'a bittile::Tensor; 1] = [f0]; let _: [&usize; 1] = [f1]; } _ => {} } }
fn f1<'a>() { fn need<'a, This: ?Sized + std::marker::Send>() {} need::<bittile::kernels::Grouping<'a>>(); }
fn f2<'a>() { fn need<'a, This: ?Sized + std::marker::Sync>() {} need::<bittile::kernels::Grouping<'a>>(); }
fn f3<'a>() { fn need<'a, This: ?Sized + std::marker::Unpin>() {} need::<bittile::kernels::Grouping<'a>>(); }
fn f4<'a>() { fn need<'a, This: ?Sized + std::clone::Clone>() {} need::<bittile::kernels::Grouping<'a>>(); }
fn f5<'a>() { fn need<'a, This: ?Sized + std::marker::Copy>() {} need::<bittile::kernels::Grouping<'a>>(); }
fn f6<'a>() { fn need<'a, This: ?Sized + std::fmt::Debug>() {} need::<bittile::kernels::Grouping<'a>>(); }
}

mod kernels_InputPlan_struct {
use {bittile::kernels::InputPlan as _};
fn f0(a: &bittile::kernels::InputPlan) { match a { bittile::kernels::InputPlan { scheme: f0, values: f1, group: f2, layout: f3, .. } => { let _: [&bittile::formats::InputScheme; 1] = [f0]; let _: [&bittile::DType; 1] = [f1]; let _: [&std::option::Option<u32>; 1] = [f2]; let _: [&std::option::Option<bittile::formats::ScaleLayout>; 1] = [f3]; } } }
fn f1(a0: bittile::formats::InputScheme, a1: bittile::formats::ScaleLayout) -> bittile::Result<bittile::kernels::InputPlan> { <bittile::kernels::InputPlan>::native(a0, a1) }
fn f2(a0: &bittile::kernels::InputPlan, a1: u32) -> bittile::lang::ActivationsSpec { <bittile::kernels::InputPlan>::spec(a0, a1) }
implements!(bittile::kernels::InputPlan: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod kernels_LinearPlan_struct {
use {bittile::kernels::LinearPlan as _};
fn f0(a: &bittile::kernels::LinearPlan) { match a { bittile::kernels::LinearPlan { .. } => {  } } }
fn f1(a0: &bittile::DeviceInfo, a1: &bittile::formats::Layer, a2: bittile::LinearOptions) -> bittile::Result<bittile::kernels::LinearPlan> { <bittile::kernels::LinearPlan>::new(a0, a1, a2) }
fn f2(a0: &bittile::DeviceInfo, a1: bittile::formats::Scheme, a2: [usize; 2], a3: bittile::LinearOptions) -> bittile::Result<bittile::kernels::LinearPlan> { <bittile::kernels::LinearPlan>::for_shape(a0, a1, a2, a3) }
fn f3<'this>(a0: &'this bittile::kernels::LinearPlan) -> &'this bittile::kernels::Plan { <bittile::kernels::LinearPlan>::arithmetic(a0) }
fn f4(a0: &bittile::kernels::LinearPlan) -> bittile::LinearOptions { <bittile::kernels::LinearPlan>::options(a0) }
fn f5(a0: &bittile::kernels::LinearPlan) -> [usize; 2] { <bittile::kernels::LinearPlan>::shape(a0) }
fn f6(a0: &bittile::kernels::LinearPlan) -> bittile::lang::WeightsSpec { <bittile::kernels::LinearPlan>::weights(a0) }
fn f7(a0: &bittile::kernels::LinearPlan) -> bool { <bittile::kernels::LinearPlan>::gathers_columns(a0) }
fn f8(a0: &bittile::kernels::LinearPlan, a1: bittile::RowRange) -> std::vec::Vec<bittile::Tiling> { <bittile::kernels::LinearPlan>::candidates(a0, a1) }
fn f9(a0: &bittile::kernels::LinearPlan, a1: bittile::Tiling) -> bittile::Family { <bittile::kernels::LinearPlan>::gemm(a0, a1) }
fn f10(a0: &bittile::kernels::LinearPlan, a1: bittile::RowRange) -> bittile::Result<(bittile::Tiling, bittile::Traced)> { <bittile::kernels::LinearPlan>::untuned(a0, a1) }
fn f11(a0: &bittile::kernels::LinearPlan, a1: bittile::RowRange) -> std::vec::Vec<(bittile::Family, bittile::Tiling)> { <bittile::kernels::LinearPlan>::input_kernels(a0, a1) }
implements!(bittile::kernels::LinearPlan: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod kernels_LinearTuning_struct {
use {bittile::kernels::LinearTuning as _};
fn f0(a: &bittile::kernels::LinearTuning) { match a { bittile::kernels::LinearTuning { .. } => {  } } }
fn f1(a0: &bittile::DeviceInfo, a1: &bittile::formats::Layer, a2: bittile::LinearOptions, a3: impl std::iter::IntoIterator<Item = bittile::RowRange>) -> bittile::Result<std::vec::Vec<bittile::kernels::LinearTuning>> { <bittile::kernels::LinearTuning>::new(a0, a1, a2, a3) }
implements!(bittile::kernels::LinearTuning: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + bittile::tune::Search + bittile::tune::Tunable);
}

mod kernels_LiveLayers_struct {
use {bittile::kernels::LiveLayers as _};
fn f0<'a>(a: &bittile::kernels::LiveLayers<'a>) { match a { bittile::kernels::LiveLayers { .. } => {  } } }
fn f1<'a>(a0: &'a bittile::Stream) -> bittile::kernels::LiveLayers<'a> { <bittile::kernels::LiveLayers<'a>>::new(a0) }
fn f2<'a>(a0: &mut bittile::kernels::LiveLayers<'a>, a1: &'a bittile::Linear) -> bittile::Result<()> { <bittile::kernels::LiveLayers<'a>>::add(a0, a1) }
fn f3<'a>(a0: &bittile::kernels::LiveLayers<'a>, a1: &bittile::formats::check::Options, a2: u64) -> bittile::Result<std::vec::Vec<std::string::String>> { <bittile::kernels::LiveLayers<'a>>::scramble(a0, a1, a2) }
fn f4<'a>(a0: &mut bittile::kernels::LiveLayers<'a>, a1: &'a bittile::Moe) -> bittile::Result<()> { <bittile::kernels::LiveLayers<'a>>::add_moe(a0, a1) }
fn f5<'a>() { fn need<'a, This: ?Sized + std::marker::Sync>() {} need::<bittile::kernels::LiveLayers<'a>>(); }
fn f6<'a>() { fn need<'a, This: ?Sized + std::marker::Unpin>() {} need::<bittile::kernels::LiveLayers<'a>>(); }
fn f7() { fn need<This: ?Sized + bittile::formats::check::WeightSource>() {} need::<bittile::kernels::LiveLayers<'static>>(); }
}

mod kernels_MoePlan_struct {
use {bittile::kernels::MoePlan as _, bittile::kernels::moe::MoePlan as _};
fn f0(a: &bittile::kernels::MoePlan) { match a { bittile::kernels::MoePlan { .. } => {  } } }
fn f1(a0: &bittile::DeviceInfo, a1: &bittile::formats::MoeBlock, a2: bittile::MoeOptions) -> bittile::Result<bittile::kernels::MoePlan> { <bittile::kernels::MoePlan>::new(a0, a1, a2) }
fn f2(a0: &bittile::kernels::MoePlan) -> usize { <bittile::kernels::MoePlan>::hidden(a0) }
fn f3(a0: &bittile::kernels::MoePlan) -> usize { <bittile::kernels::MoePlan>::experts(a0) }
fn f4(a0: &bittile::kernels::MoePlan) -> usize { <bittile::kernels::MoePlan>::top_k(a0) }
fn f5(a0: &bittile::kernels::MoePlan) -> bittile::DType { <bittile::kernels::MoePlan>::dtype(a0) }
fn f6(a0: &bittile::kernels::MoePlan) -> bittile::DType { <bittile::kernels::MoePlan>::out(a0) }
fn f7(a0: &bittile::kernels::MoePlan) -> bittile::MoeOptions { <bittile::kernels::MoePlan>::options(a0) }
fn f8(a0: &bittile::kernels::MoePlan, a1: usize) -> bittile::Result<std::vec::Vec<bittile::kernels::moe::Step>> { <bittile::kernels::MoePlan>::steps(a0, a1) }
implements!(bittile::kernels::MoePlan: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod kernels_Plan_struct {
use {bittile::kernels::Plan as _};
fn f0(a: &bittile::kernels::Plan) { match a { bittile::kernels::Plan { scheme: f0, target: f1, operand: f2, block_scaled: f3, input: f4, .. } => { let _: [&bittile::formats::Scheme; 1] = [f0]; let _: [&bittile::Target; 1] = [f1]; let _: [&bittile::DType; 1] = [f2]; let _: [&bool; 1] = [f3]; let _: [&std::option::Option<bittile::kernels::InputPlan>; 1] = [f4]; } } }
fn f1(a0: bittile::formats::Scheme, a1: &bittile::DeviceInfo) -> bittile::Result<bittile::kernels::Plan> { <bittile::kernels::Plan>::new(a0, a1) }
implements!(bittile::kernels::Plan: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize);
}

mod kernels_Quantizer_struct {
use {bittile::kernels::Quantizer as _};
fn f0(a: &bittile::kernels::Quantizer) { match a { bittile::kernels::Quantizer { .. } => {  } } }
fn f1() { let _: usize = <bittile::kernels::Quantizer>::WORKSPACE_BYTES; }
fn f2(a0: &bittile::Device, a1: bittile::kernels::InputPlan, a2: &bittile::formats::StaticInput, a3: &bittile::Tensor) -> bittile::Result<bittile::kernels::Quantizer> { <bittile::kernels::Quantizer>::prepare(a0, a1, a2, a3) }
fn f3(a0: &bittile::kernels::Quantizer) -> bittile::lang::ActivationsSpec { <bittile::kernels::Quantizer>::spec(a0) }
fn f4(a0: &bittile::kernels::Quantizer, a1: &bittile::Stream, a2: &bittile::Tensor, a3: &mut bittile::QuantizedTensor, a4: &bittile::Buffer) -> bittile::Result<()> { <bittile::kernels::Quantizer>::forward(a0, a1, a2, a3, a4) }
implements!(bittile::kernels::Quantizer: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod kernels_gemm_module {
use {bittile::kernels::gemm as _};
}

mod kernels_gemm_Schedule_struct {
use {bittile::kernels::gemm::Schedule as _};
fn f0(a: &bittile::kernels::gemm::Schedule) { match a { bittile::kernels::gemm::Schedule { .. } => {  } } }
fn f1(a0: bittile::lang::Scalar<i32>, a1: bittile::lang::WeightsSpec, a2: bittile::Tiling) -> bittile::kernels::gemm::Schedule { <bittile::kernels::gemm::Schedule>::new(a0, a1, a2) }
fn f2(a0: u32, a1: u32) -> i32 { <bittile::kernels::gemm::Schedule>::invariant_split(a0, a1) }
fn f3(a0: usize, a1: usize, a2: bittile::Tiling) -> std::option::Option<bittile::kernels::gemm::Scratch> { <bittile::kernels::gemm::Schedule>::scratch(a0, a1, a2) }
fn f4(a0: &bittile::kernels::gemm::Schedule) -> bittile::lang::Scalar<i32> { <bittile::kernels::gemm::Schedule>::blocks(a0) }
fn f5(a0: &bittile::kernels::gemm::Schedule, a1: impl std::ops::Fn(bittile::kernels::gemm::Work)) { <bittile::kernels::gemm::Schedule>::for_each(a0, a1) }
fn f6<const W: usize>(a0: &bittile::kernels::gemm::Schedule, a1: &bittile::kernels::gemm::Work, a2: impl std::ops::Fn([bittile::lang::Scalar<i32>; 2]) -> [bittile::lang::Tile<f32>; W]) -> [bittile::lang::Tile<f32>; W] { <bittile::kernels::gemm::Schedule>::sum_over_k::<W>(a0, a1, a2) }
fn f7<const W: usize>(a0: &bittile::kernels::gemm::Schedule, a1: &bittile::kernels::gemm::Work, a2: [bittile::lang::Tile<f32>; W], a3: std::option::Option<(bittile::lang::MatrixMut<f32>, bittile::lang::Counters)>, a4: impl std::ops::Fn([bittile::lang::Tile<f32>; W])) { <bittile::kernels::gemm::Schedule>::when_complete::<W>(a0, a1, a2, a3, a4) }
implements!(bittile::kernels::gemm::Schedule: std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod kernels_gemm_Scratch_struct {
use {bittile::kernels::gemm::Scratch as _};
fn f0(a: &bittile::kernels::gemm::Scratch) { match a { bittile::kernels::gemm::Scratch { partials: f0, counters: f1, .. } => { let _: [&[usize; 2]; 1] = [f0]; let _: [&usize; 1] = [f1]; } } }
implements!(bittile::kernels::gemm::Scratch: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod kernels_gemm_TileOrder_struct {
use {bittile::kernels::gemm::TileOrder as _};
fn f0(a: &bittile::kernels::gemm::TileOrder) { match a { bittile::kernels::gemm::TileOrder { .. } => {  } } }
fn f1(a0: bittile::lang::Scalar<i32>, a1: bittile::lang::WeightsSpec, a2: bittile::Tiling) -> bittile::kernels::gemm::TileOrder { <bittile::kernels::gemm::TileOrder>::new(a0, a1, a2) }
fn f2(a0: &bittile::kernels::gemm::TileOrder) -> bittile::lang::Scalar<i32> { <bittile::kernels::gemm::TileOrder>::tiles(a0) }
fn f3(a0: &bittile::kernels::gemm::TileOrder, a1: bittile::lang::Scalar<i32>) -> [bittile::lang::Scalar<i32>; 2] { <bittile::kernels::gemm::TileOrder>::corner(a0, a1) }
implements!(bittile::kernels::gemm::TileOrder: std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod kernels_gemm_Work_struct {
use {bittile::kernels::gemm::Work as _};
fn f0(a: &bittile::kernels::gemm::Work) { match a { bittile::kernels::gemm::Work { row: f0, col: f1, rows: f2, .. } => { let _: [&bittile::lang::Scalar<i32>; 1] = [f0]; let _: [&bittile::lang::Scalar<i32>; 1] = [f1]; let _: [&bittile::lang::Scalar<i32>; 1] = [f2]; } } }
implements!(bittile::kernels::gemm::Work: std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod kernels_gemm_gemm_module {
use {bittile::kernels::gemm::gemm as _};
}

mod kernels_gemm_gemm_function {
use {bittile::kernels::gemm::gemm as _};
fn f0(a0: bittile::lang::Activations, a1: bittile::lang::Weights, a2: std::option::Option<bittile::lang::Matrix<f32>>, a3: bittile::lang::MatrixMut<bittile::lang::Any>, a4: std::option::Option<bittile::lang::MatrixMut<f32>>, a5: std::option::Option<bittile::lang::Counters>, a6: bittile::Tiling) { bittile::kernels::gemm::gemm(a0, a1, a2, a3, a4, a5, a6) }
}

mod kernels_gemm_gemm_Kernel_struct {
use {bittile::kernels::gemm::gemm::Kernel as _};
fn f0(a: &bittile::kernels::gemm::gemm::Kernel) { match a { bittile::kernels::gemm::gemm::Kernel { .. } => {  } } }
fn f1(a0: &bittile::kernels::gemm::gemm::Kernel, a1: &bittile::Stream, a2: &bittile::QuantizedTensor, a3: &bittile::DeviceWeights, a4: std::option::Option<&bittile::Tensor>, a5: &mut bittile::Tensor, a6: std::option::Option<&mut bittile::Tensor>) -> bittile::Result<()> { <bittile::kernels::gemm::gemm::Kernel>::launch(a0, a1, a2, a3, a4, a5, a6) }
implements!(bittile::kernels::gemm::gemm::Kernel: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::ops::Deref<Target = bittile::Variant>);
}

mod kernels_gemm_gemm_build_function {
use {bittile::kernels::gemm::gemm::build as _};
fn f0(a0: &bittile::Device, a1: bittile::Tiling, a2: bittile::lang::ActivationsSpec, a3: bittile::lang::WeightsSpec, a4: std::option::Option<bittile::lang::MatrixSpec>, a5: bittile::lang::MatrixSpec, a6: std::option::Option<bittile::lang::MatrixSpec>, a7: bool) -> bittile::Result<bittile::kernels::gemm::gemm::Kernel> { bittile::kernels::gemm::gemm::build(a0, a1, a2, a3, a4, a5, a6, a7) }
}

mod kernels_gemm_gemm_family_function {
use {bittile::kernels::gemm::gemm::family as _};
fn f0(a0: bittile::lang::ActivationsSpec, a1: bittile::lang::WeightsSpec, a2: std::option::Option<bittile::lang::MatrixSpec>, a3: bittile::lang::MatrixSpec, a4: std::option::Option<bittile::lang::MatrixSpec>, a5: bool) -> bittile::Family { bittile::kernels::gemm::gemm::family(a0, a1, a2, a3, a4, a5) }
}

mod kernels_gemm_gemm_prepare_function {
use {bittile::kernels::gemm::gemm::prepare as _};
fn f0(a0: &bittile::Device, a1: &bittile::QuantizedTensor, a2: &bittile::DeviceWeights, a3: std::option::Option<&bittile::Tensor>, a4: &bittile::Tensor, a5: std::option::Option<&bittile::Tensor>, a6: bool) -> bittile::Result<bittile::kernels::gemm::gemm::Kernel> { bittile::kernels::gemm::gemm::prepare(a0, a1, a2, a3, a4, a5, a6) }
}

mod kernels_gemm_gemm_prepare_with_function {
use {bittile::kernels::gemm::gemm::prepare_with as _};
fn f0(a0: &bittile::Device, a1: bittile::Tiling, a2: &bittile::QuantizedTensor, a3: &bittile::DeviceWeights, a4: std::option::Option<&bittile::Tensor>, a5: &bittile::Tensor, a6: std::option::Option<&bittile::Tensor>, a7: bool) -> bittile::Result<bittile::kernels::gemm::gemm::Kernel> { bittile::kernels::gemm::gemm::prepare_with(a0, a1, a2, a3, a4, a5, a6, a7) }
}

mod kernels_gemm_gemm_trace_function {
use {bittile::kernels::gemm::gemm::trace as _};
fn f0(a0: bittile::Target, a1: bittile::Tiling, a2: bittile::lang::ActivationsSpec, a3: bittile::lang::WeightsSpec, a4: std::option::Option<bittile::lang::MatrixSpec>, a5: bittile::lang::MatrixSpec, a6: std::option::Option<bittile::lang::MatrixSpec>, a7: bool) -> bittile::Result<bittile::Traced> { bittile::kernels::gemm::gemm::trace(a0, a1, a2, a3, a4, a5, a6, a7) }
}

mod kernels_gemm_gemm_tuning_function {
use {bittile::kernels::gemm::gemm::tuning as _};
fn f0(a0: &bittile::Device, a1: &bittile::QuantizedTensor, a2: &bittile::DeviceWeights, a3: std::option::Option<&bittile::Tensor>, a4: &bittile::Tensor, a5: std::option::Option<&bittile::Tensor>, a6: bool) -> bittile::Result<bittile::tune::KernelTuning> { bittile::kernels::gemm::gemm::tuning(a0, a1, a2, a3, a4, a5, a6) }
}

mod kernels_gemm_multiply_function {
use {bittile::kernels::gemm::multiply as _};
fn f0<const W: usize>(a0: bittile::lang::Activations, a1: bittile::lang::Tile<i32>, a2: [(bittile::lang::Weights, bittile::lang::Scalar<i32>); W], a3: [bittile::lang::Scalar<i32>; 2], a4: bittile::Tiling) -> [bittile::lang::Tile<f32>; W] { bittile::kernels::gemm::multiply::<W>(a0, a1, a2, a3, a4) }
}

mod kernels_moe_module {
use {bittile::kernels::moe as _};
}

mod kernels_moe_ExpertId_enum {
use {bittile::kernels::moe::ExpertId as _};
fn f0(a: &bittile::kernels::moe::ExpertId) { match a { bittile::kernels::moe::ExpertId::Routed { 0: f0 } => { let _: [&usize; 1] = [f0]; } bittile::kernels::moe::ExpertId::Shared {  } => {  } _ => {} } }
implements!(bittile::kernels::moe::ExpertId: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod kernels_moe_MAX_EXPERTS_constant {
use {bittile::kernels::moe::MAX_EXPERTS as _};
fn f0() { let _: &usize = &bittile::kernels::moe::MAX_EXPERTS; }
}

mod kernels_moe_MAX_TOKENS_constant {
use {bittile::kernels::moe::MAX_TOKENS as _};
fn f0() { let _: &usize = &bittile::kernels::moe::MAX_TOKENS; }
}

mod kernels_moe_MAX_TOP_K_constant {
use {bittile::kernels::moe::MAX_TOP_K as _};
fn f0() { let _: &usize = &bittile::kernels::moe::MAX_TOP_K; }
}

mod kernels_moe_MoeTuning_struct {
use {bittile::kernels::moe::MoeTuning as _};
fn f0(a: &bittile::kernels::moe::MoeTuning) { match a { bittile::kernels::moe::MoeTuning { .. } => {  } } }
fn f1(a0: &bittile::DeviceInfo, a1: &bittile::formats::MoeBlock, a2: bittile::MoeOptions, a3: impl std::iter::IntoIterator<Item = bittile::RowRange>) -> bittile::Result<std::vec::Vec<bittile::kernels::moe::MoeTuning>> { <bittile::kernels::moe::MoeTuning>::new(a0, a1, a2, a3) }
implements!(bittile::kernels::moe::MoeTuning: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + bittile::tune::Search + bittile::tune::Tunable);
}

mod kernels_moe_Projection_enum {
use {bittile::kernels::moe::Projection as _};
fn f0(a: &bittile::kernels::moe::Projection) { match a { bittile::kernels::moe::Projection::Gate {  } => {  } bittile::kernels::moe::Projection::Up {  } => {  } bittile::kernels::moe::Projection::Down {  } => {  } } }
implements!(bittile::kernels::moe::Projection: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod kernels_moe_Step_struct {
use {bittile::kernels::moe::Step as _};
fn f0(a: &bittile::kernels::moe::Step) { match a { bittile::kernels::moe::Step { kernel: f0, tile: f1, instructions: f2, .. } => { let _: [&&'static str; 1] = [f0]; let _: [&bittile::Tiling; 1] = [f1]; let _: [&std::vec::Vec<std::string::String>; 1] = [f2]; } } }
implements!(bittile::kernels::moe::Step: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + serde::Serialize);
}

mod lang_module {
use {bittile::lang as _};
}

mod lang_Activations_struct {
use {bittile::lang::Activations as _, bittile::prelude::Activations as _};
fn f0(a: &bittile::lang::Activations) { match a { bittile::lang::Activations { .. } => {  } } }
fn f1(a0: &bittile::lang::Activations) -> bittile::lang::Scalar<i32> { <bittile::lang::Activations>::rows(a0) }
fn f2(a0: &bittile::lang::Activations) -> bittile::lang::Scalar<i32> { <bittile::lang::Activations>::cols(a0) }
fn f3(a0: &bittile::lang::Activations) -> bittile::lang::ActivationsSpec { <bittile::lang::Activations>::spec(a0) }
fn f4(a0: &bittile::lang::Activations, a1: impl bittile::lang::At, a2: [i32; 2]) -> bittile::lang::Scaled { <bittile::lang::Activations>::load(a0, a1, a2) }
implements!(bittile::lang::Activations: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + bittile::lang::Param<Spec = bittile::lang::ActivationsSpec>);
}

mod lang_ActivationsMut_struct {
use {bittile::lang::ActivationsMut as _, bittile::prelude::ActivationsMut as _};
fn f0(a: &bittile::lang::ActivationsMut) { match a { bittile::lang::ActivationsMut { .. } => {  } } }
fn f1(a0: &bittile::lang::ActivationsMut, a1: impl bittile::lang::At, a2: bittile::lang::Tile<bittile::lang::Any>) { <bittile::lang::ActivationsMut>::store_values(a0, a1, a2) }
fn f2(a0: &bittile::lang::ActivationsMut, a1: impl bittile::lang::IntoTile<i32>, a2: bittile::lang::Tile<f32>) { <bittile::lang::ActivationsMut>::store_row_scales(a0, a1, a2) }
fn f3(a0: &bittile::lang::ActivationsMut, a1: impl bittile::lang::At, a2: bittile::lang::Tile<i32>) { <bittile::lang::ActivationsMut>::store_zeros(a0, a1, a2) }
fn f4(a0: &bittile::lang::ActivationsMut, a1: impl bittile::lang::At, a2: bittile::lang::Tile<f32>) { <bittile::lang::ActivationsMut>::store_scales(a0, a1, a2) }
implements!(bittile::lang::ActivationsMut: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::ops::Deref<Target = bittile::lang::Activations> + bittile::lang::Param<Spec = bittile::lang::ActivationsSpec>);
}

mod lang_ActivationsSpec_struct {
use {bittile::lang::ActivationsSpec as _, bittile::prelude::ActivationsSpec as _};
fn f0(a: &bittile::lang::ActivationsSpec) { match a { bittile::lang::ActivationsSpec { values: f0, groups: f1, row_scales: f2, zero_points: f3, .. } => { let _: [&bittile::lang::MatrixSpec; 1] = [f0]; let _: [&std::option::Option<bittile::lang::InputGroups>; 1] = [f1]; let _: [&bool; 1] = [f2]; let _: [&bool; 1] = [f3]; } } }
fn f1(a0: bittile::lang::MatrixSpec, a1: std::option::Option<bittile::lang::InputGroups>, a2: bool, a3: bool) -> bittile::lang::ActivationsSpec { <bittile::lang::ActivationsSpec>::new(a0, a1, a2, a3) }
fn f2<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::lang::ActivationsSpec>(); }
implements!(bittile::lang::ActivationsSpec: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod lang_Any_enum {
use {bittile::lang::Any as _, bittile::prelude::Any as _};
fn f0(a: &bittile::lang::Any) { match a { _ => {} } }
implements!(bittile::lang::Any: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + bittile::lang::Element);
}

mod lang_At_trait {
use {bittile::lang::At as _, bittile::prelude::At as _};
fn f0<This: bittile::lang::At>(a0: This) -> [bittile::lang::Tile<i32>; 2] { <This as bittile::lang::At>::into_tiles(a0) }
fn f1<I: bittile::lang::IntoTile<i32>>() { fn need<I: bittile::lang::IntoTile<i32>, This: ?Sized + bittile::lang::At>() {} need::<I, [I; 2]>(); }
fn f2<R: bittile::lang::IntoTile<i32>, C: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, C: bittile::lang::IntoTile<i32>, This: ?Sized + bittile::lang::At>() {} need::<R, C, (R, C)>(); }
}

mod lang_Carry_trait {
use {bittile::lang::Carry as _, bittile::prelude::Carry as _};
fn f0<T: >() { fn need<T: , This: ?Sized + bittile::lang::Carry>() {} need::<T, bittile::lang::Tile<T>>(); }
fn f1<C: bittile::lang::Carry>() { fn need<C: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<C, std::vec::Vec<C>>(); }
fn f2<C: bittile::lang::Carry>() { fn need<C: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<C, std::option::Option<C>>(); }
fn f3<C: bittile::lang::Carry, const N: usize>() { fn need<C: bittile::lang::Carry, const N: usize, This: ?Sized + bittile::lang::Carry>() {} need::<C, N, [C; N]>(); }
fn f4<A: bittile::lang::Carry, B: bittile::lang::Carry, C: bittile::lang::Carry, D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<A: bittile::lang::Carry, B: bittile::lang::Carry, C: bittile::lang::Carry, D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<A, B, C, D, E, F, G, H, I, J, K, L, (A, B, C, D, E, F, G, H, I, J, K, L)>(); }
fn f5<B: bittile::lang::Carry, C: bittile::lang::Carry, D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<B: bittile::lang::Carry, C: bittile::lang::Carry, D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<B, C, D, E, F, G, H, I, J, K, L, (B, C, D, E, F, G, H, I, J, K, L)>(); }
fn f6<C: bittile::lang::Carry, D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<C: bittile::lang::Carry, D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<C, D, E, F, G, H, I, J, K, L, (C, D, E, F, G, H, I, J, K, L)>(); }
fn f7<D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<D: bittile::lang::Carry, E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<D, E, F, G, H, I, J, K, L, (D, E, F, G, H, I, J, K, L)>(); }
fn f8<E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<E: bittile::lang::Carry, F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<E, F, G, H, I, J, K, L, (E, F, G, H, I, J, K, L)>(); }
fn f9<F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<F: bittile::lang::Carry, G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<F, G, H, I, J, K, L, (F, G, H, I, J, K, L)>(); }
fn f10<G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<G: bittile::lang::Carry, H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<G, H, I, J, K, L, (G, H, I, J, K, L)>(); }
fn f11<H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<H: bittile::lang::Carry, I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<H, I, J, K, L, (H, I, J, K, L)>(); }
fn f12<I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<I: bittile::lang::Carry, J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<I, J, K, L, (I, J, K, L)>(); }
fn f13<J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<J: bittile::lang::Carry, K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<J, K, L, (J, K, L)>(); }
fn f14<K: bittile::lang::Carry, L: bittile::lang::Carry>() { fn need<K: bittile::lang::Carry, L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<K, L, (K, L)>(); }
fn f15<L: bittile::lang::Carry>() { fn need<L: bittile::lang::Carry, This: ?Sized + bittile::lang::Carry>() {} need::<L, (L,)>(); }
implements!((): bittile::lang::Carry);
}

mod lang_Condition_struct {
use {bittile::lang::Condition as _, bittile::prelude::Condition as _};
fn f0(a: &bittile::lang::Condition) { match a { bittile::lang::Condition { .. } => {  } } }
implements!(bittile::lang::Condition: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod lang_Counters_struct {
use {bittile::lang::Counters as _, bittile::prelude::Counters as _};
fn f0(a: &bittile::lang::Counters) { match a { bittile::lang::Counters { .. } => {  } } }
fn f1(a0: &bittile::lang::Counters, a1: impl bittile::lang::IntoTile<i32>, a2: impl bittile::lang::IntoTile<i32>) -> bittile::lang::Scalar<bool> { <bittile::lang::Counters>::arrive(a0, a1, a2) }
implements!(bittile::lang::Counters: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + bittile::lang::Param<Spec = ()>);
}

mod lang_Element_trait {
use {bittile::lang::Element as _, bittile::prelude::Element as _};
fn f0<This: bittile::lang::Element>() { let _: std::option::Option<bittile::DType> = <This as bittile::lang::Element>::DTYPE; }
implements!(f32: bittile::lang::Element);
implements!(bittile::lang::f16: bittile::lang::Element);
implements!(bittile::lang::bf16: bittile::lang::Element);
implements!(i32: bittile::lang::Element);
implements!(i8: bittile::lang::Element);
implements!(u8: bittile::lang::Element);
implements!(bool: bittile::lang::Element);
}

mod lang_Float_trait {
use {bittile::lang::Float as _, bittile::prelude::Float as _};
implements!(f32: bittile::lang::Float);
implements!(bittile::lang::f16: bittile::lang::Float);
implements!(bittile::lang::bf16: bittile::lang::Float);
}

mod lang_InputGroups_struct {
use {bittile::lang::InputGroups as _, bittile::prelude::InputGroups as _};
fn f0(a: &bittile::lang::InputGroups) { match a { bittile::lang::InputGroups { size: f0, layout: f1, dtype: f2, .. } => { let _: [&u32; 1] = [f0]; let _: [&bittile::formats::ScaleLayout; 1] = [f1]; let _: [&bittile::DType; 1] = [f2]; } } }
fn f1(a0: u32, a1: bittile::formats::ScaleLayout, a2: bittile::DType) -> bittile::lang::InputGroups { <bittile::lang::InputGroups>::new(a0, a1, a2) }
fn f2<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::lang::InputGroups>(); }
implements!(bittile::lang::InputGroups: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod lang_IntoTile_trait {
use {bittile::lang::IntoTile as _, bittile::prelude::IntoTile as _};
fn f0<T: , This: bittile::lang::IntoTile<T>>(a0: This) -> bittile::lang::Tile<T> { <This as bittile::lang::IntoTile<T>>::into_tile(a0) }
fn f1<T: >() { fn need<T: , This: ?Sized + bittile::lang::IntoTile<T>>() {} need::<T, bittile::lang::Tile<T>>(); }
fn f2<T: bittile::lang::Float>() { fn need<T: bittile::lang::Float, This: ?Sized + bittile::lang::IntoTile<T>>() {} need::<T, f32>(); }
implements!(i32: bittile::lang::IntoTile<i32>);
}

mod lang_Known_trait {
use {bittile::lang::Known as _, bittile::prelude::Known as _};
fn f0<This: bittile::lang::Known>() { let _: bittile::DType = <This as bittile::lang::Known>::KNOWN; }
implements!(f32: bittile::lang::Known);
implements!(bittile::lang::f16: bittile::lang::Known);
implements!(bittile::lang::bf16: bittile::lang::Known);
implements!(i32: bittile::lang::Known);
implements!(i8: bittile::lang::Known);
implements!(u8: bittile::lang::Known);
}

mod lang_Matrix_struct {
use {bittile::lang::Matrix as _, bittile::prelude::Matrix as _};
fn f0<T: >(a: &bittile::lang::Matrix<T>) { match a { bittile::lang::Matrix { .. } => {  } } }
fn f1<T: bittile::lang::Element>(a0: &bittile::lang::Matrix<T>) -> bittile::lang::Scalar<i32> { <bittile::lang::Matrix<T>>::rows(a0) }
fn f2<T: bittile::lang::Element>(a0: &bittile::lang::Matrix<T>) -> bittile::lang::Scalar<i32> { <bittile::lang::Matrix<T>>::cols(a0) }
fn f3<T: bittile::lang::Element>(a0: &bittile::lang::Matrix<T>) -> i32 { <bittile::lang::Matrix<T>>::width(a0) }
fn f4<T: bittile::lang::Element>(a0: &bittile::lang::Matrix<T>) -> bittile::DType { <bittile::lang::Matrix<T>>::dtype(a0) }
fn f5<T: bittile::lang::Element>(a0: &bittile::lang::Matrix<T>, a1: impl bittile::lang::At, a2: [i32; 2]) -> bittile::lang::Tile<T> { <bittile::lang::Matrix<T>>::load(a0, a1, a2) }
fn f6<T: bittile::lang::Element>(a0: &bittile::lang::Matrix<T>, a1: impl bittile::lang::At) -> bittile::lang::Scalar<T> { <bittile::lang::Matrix<T>>::get(a0, a1) }
fn f7<T: bittile::lang::Element>(a0: &bittile::lang::Matrix<T>, a1: impl bittile::lang::IntoTile<i32>, a2: impl bittile::lang::IntoTile<i32>) -> bittile::lang::Matrix<T> { <bittile::lang::Matrix<T>>::narrow(a0, a1, a2) }
fn f8<T: >() { fn need<T: , This: ?Sized + std::marker::Unpin>() {} need::<T, bittile::lang::Matrix<T>>(); }
fn f9<T: std::fmt::Debug>() { fn need<T: std::fmt::Debug, This: ?Sized + std::fmt::Debug>() {} need::<T, bittile::lang::Matrix<T>>(); }
fn f10<T: >() { fn need<T: , This: ?Sized + std::clone::Clone>() {} need::<T, bittile::lang::Matrix<T>>(); }
fn f11<T: >() { fn need<T: , This: ?Sized + std::marker::Copy>() {} need::<T, bittile::lang::Matrix<T>>(); }
fn f12<T: bittile::lang::Element>() { fn need<T: bittile::lang::Element, This: ?Sized + bittile::lang::Param<Spec = bittile::lang::MatrixSpec>>() {} need::<T, bittile::lang::Matrix<T>>(); }
}

mod lang_MatrixMut_struct {
use {bittile::lang::MatrixMut as _, bittile::prelude::MatrixMut as _};
fn f0<T: >(a: &bittile::lang::MatrixMut<T>) { match a { bittile::lang::MatrixMut { .. } => {  } } }
fn f1<T: bittile::lang::Element>(a0: &bittile::lang::MatrixMut<T>, a1: impl bittile::lang::At, a2: bittile::lang::Tile<T>) { <bittile::lang::MatrixMut<T>>::store(a0, a1, a2) }
fn f2<T: bittile::lang::Element>(a0: &bittile::lang::MatrixMut<T>, a1: impl bittile::lang::IntoTile<i32>, a2: impl bittile::lang::IntoTile<i32>) -> bittile::lang::MatrixMut<T> { <bittile::lang::MatrixMut<T>>::narrow(a0, a1, a2) }
fn f3<T: bittile::lang::Number>(a0: &bittile::lang::MatrixMut<T>, a1: impl bittile::lang::At, a2: bittile::lang::Tile<T>) { <bittile::lang::MatrixMut<T>>::atomic_add(a0, a1, a2) }
fn f4<T: >() { fn need<T: , This: ?Sized + std::marker::Unpin>() {} need::<T, bittile::lang::MatrixMut<T>>(); }
fn f5<T: std::fmt::Debug>() { fn need<T: std::fmt::Debug, This: ?Sized + std::fmt::Debug>() {} need::<T, bittile::lang::MatrixMut<T>>(); }
fn f6<T: >() { fn need<T: , This: ?Sized + std::clone::Clone>() {} need::<T, bittile::lang::MatrixMut<T>>(); }
fn f7<T: >() { fn need<T: , This: ?Sized + std::marker::Copy>() {} need::<T, bittile::lang::MatrixMut<T>>(); }
fn f8<T: >() { fn need<T: , This: ?Sized + std::ops::Deref<Target = bittile::lang::Matrix<T>>>() {} need::<T, bittile::lang::MatrixMut<T>>(); }
fn f9<T: bittile::lang::Element>() { fn need<T: bittile::lang::Element, This: ?Sized + bittile::lang::Param<Spec = bittile::lang::MatrixSpec>>() {} need::<T, bittile::lang::MatrixMut<T>>(); }
}

mod lang_MatrixSpec_struct {
use {bittile::lang::MatrixSpec as _, bittile::prelude::MatrixSpec as _};
fn f0(a: &bittile::lang::MatrixSpec) { match a { bittile::lang::MatrixSpec { dtype: f0, cols: f1, align: f2, .. } => { let _: [&bittile::DType; 1] = [f0]; let _: [&u32; 1] = [f1]; let _: [&u32; 1] = [f2]; } } }
fn f1() { let _: u32 = <bittile::lang::MatrixSpec>::LARGEST_EXTENT; }
fn f2(a0: bittile::DType, a1: u32, a2: u32) -> bittile::lang::MatrixSpec { <bittile::lang::MatrixSpec>::new(a0, a1, a2) }
fn f3<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::lang::MatrixSpec>(); }
implements!(bittile::lang::MatrixSpec: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod lang_Number_trait {
use {bittile::lang::Number as _, bittile::prelude::Number as _};
implements!(f32: bittile::lang::Number);
implements!(bittile::lang::f16: bittile::lang::Number);
implements!(bittile::lang::bf16: bittile::lang::Number);
implements!(i32: bittile::lang::Number);
}

mod lang_Param_trait {
use {bittile::lang::Param as _, bittile::prelude::Param as _};
fn f0<This: bittile::lang::Param>() { let _: &<This as bittile::lang::Param>::Spec; }
fn f1<This: bittile::lang::Param>(a0: &str, a1: &This::Spec) -> This { <This as bittile::lang::Param>::declare(a0, a1) }
fn f2<T: bittile::lang::Number>() { fn need<T: bittile::lang::Number, This: ?Sized + bittile::lang::Param<Spec = ()>>() {} need::<T, bittile::lang::Scalar<T>>(); }
fn f3<P: bittile::lang::Param>() { fn need<P: bittile::lang::Param, This: ?Sized + bittile::lang::Param<Spec = std::option::Option<<P as bittile::lang::Param>::Spec>>>() {} need::<P, std::option::Option<P>>(); }
implements!(bittile::lang::Weights: bittile::lang::Param<Spec = bittile::lang::WeightsSpec>);
}

mod lang_Range_struct {
use {bittile::lang::Range as _, bittile::prelude::Range as _};
fn f0(a: &bittile::lang::Range) { match a { bittile::lang::Range { .. } => {  } } }
implements!(bittile::lang::Range: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod lang_Scalar_type_alias {
use {bittile::lang::Scalar as _, bittile::prelude::Scalar as _};
fn f0<T: >(a: bittile::lang::Scalar<T>) -> bittile::lang::Tile<T> { a }
}

mod lang_Scaled_struct {
use {bittile::lang::Scaled as _, bittile::prelude::Scaled as _};
fn f0(a: &bittile::lang::Scaled) { match a { bittile::lang::Scaled { .. } => {  } } }
fn f1(a0: bittile::lang::Tile<impl bittile::lang::Element>, a1: bittile::lang::Tile<impl bittile::lang::Element>) -> bittile::lang::Scaled { <bittile::lang::Scaled>::new(a0, a1) }
fn f2(a0: bittile::lang::Scaled) -> bittile::lang::Scaled { <bittile::lang::Scaled>::t(a0) }
fn f3(a0: bittile::lang::Scaled) -> bittile::lang::Tile<f32> { <bittile::lang::Scaled>::dequantize(a0) }
fn f4<T: bittile::lang::Element>() { fn need<T: bittile::lang::Element, This: ?Sized + std::convert::From<bittile::lang::Tile<T>>>() {} need::<T, bittile::lang::Scaled>(); }
implements!(bittile::lang::Scaled: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::convert::From<bittile::lang::WeightTile>);
}

mod lang_Tile_struct {
use {bittile::lang::Tile as _, bittile::prelude::Tile as _};
fn f0<T: >(a: &bittile::lang::Tile<T>) { match a { bittile::lang::Tile { .. } => {  } } }
fn f1<T: bittile::lang::Float>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::abs(a0) }
fn f2<T: bittile::lang::Float>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::sqrt(a0) }
fn f3<T: bittile::lang::Float>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::round(a0) }
fn f4<T: bittile::lang::Float>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::floor(a0) }
fn f5<T: bittile::lang::Float>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::recip(a0) }
fn f6<T: bittile::lang::Float>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::exp(a0) }
fn f7<T: bittile::lang::Float>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::ln(a0) }
fn f8(a0: bittile::lang::Tile<f32>) -> bittile::lang::Tile<i32> { <bittile::lang::Tile<f32>>::to_bits(a0) }
fn f9(a0: bittile::lang::Tile<i32>) -> bittile::lang::Tile<f32> { <bittile::lang::Tile<f32>>::from_bits(a0) }
fn f10<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<bool> { <bittile::lang::Tile<T>>::eq(a0, a1) }
fn f11<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<bool> { <bittile::lang::Tile<T>>::ne(a0, a1) }
fn f12<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<bool> { <bittile::lang::Tile<T>>::lt(a0, a1) }
fn f13<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<bool> { <bittile::lang::Tile<T>>::le(a0, a1) }
fn f14<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<bool> { <bittile::lang::Tile<T>>::gt(a0, a1) }
fn f15<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<bool> { <bittile::lang::Tile<T>>::ge(a0, a1) }
fn f16<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::min(a0, a1) }
fn f17<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::max(a0, a1) }
fn f18<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: impl bittile::lang::IntoTile<T>, a2: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::clamp(a0, a1, a2) }
fn f19(a0: bittile::lang::Tile<i32>, a1: impl bittile::lang::IntoTile<i32>) -> bittile::lang::Tile<i32> { <bittile::lang::Tile<i32>>::div_ceil(a0, a1) }
fn f20<T: bittile::lang::Element>(a0: bittile::lang::Tile<bool>, a1: bittile::lang::Tile<T>, a2: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<bool>>::select::<T>(a0, a1, a2) }
fn f21<T: bittile::lang::Element>(a0: bittile::lang::Tile<T>) -> [i32; 2] { <bittile::lang::Tile<T>>::shape(a0) }
fn f22<T: bittile::lang::Element>(a0: bittile::lang::Tile<T>) -> bittile::DType { <bittile::lang::Tile<T>>::dtype(a0) }
fn f23<T: bittile::lang::Element>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::t(a0) }
fn f24<T: bittile::lang::Element>(a0: bittile::lang::Tile<T>, a1: [i32; 2]) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::repeat_to(a0, a1) }
fn f25<T: bittile::lang::Element, U: bittile::lang::Known>(a0: bittile::lang::Tile<T>) -> bittile::lang::Tile<U> { <bittile::lang::Tile<T>>::cast::<U>(a0) }
fn f26<T: bittile::lang::Element>(a0: bittile::lang::Tile<T>, a1: bittile::DType) -> bittile::lang::Tile<bittile::lang::Any> { <bittile::lang::Tile<T>>::cast_to(a0, a1) }
fn f27<T: bittile::lang::Number>(a0: [i32; 2]) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::zeros(a0) }
fn f28<T: bittile::lang::Number>(a0: [i32; 2], a1: impl bittile::lang::IntoTile<T>) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::full(a0, a1) }
fn f29<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: usize) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::sum(a0, a1) }
fn f30<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: usize) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::max_along(a0, a1) }
fn f31<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: usize) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::min_along(a0, a1) }
fn f32<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: usize, a2: i32) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::sum_runs(a0, a1, a2) }
fn f33<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: usize, a2: i32) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::max_runs(a0, a1, a2) }
fn f34<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: usize, a2: i32) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::min_runs(a0, a1, a2) }
fn f35<T: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: usize) -> bittile::lang::Tile<T> { <bittile::lang::Tile<T>>::cumsum(a0, a1) }
fn f36(a0: i32) -> bittile::lang::Tile<i32> { <bittile::lang::Tile<i32>>::row_indices(a0) }
fn f37(a0: i32) -> bittile::lang::Tile<i32> { <bittile::lang::Tile<i32>>::col_indices(a0) }
fn f38(a0: bittile::lang::Tile<i32>) -> std::option::Option<i32> { <bittile::lang::Tile<i32>>::constant(a0) }
fn f39(a0: bittile::lang::Tile<i32>, a1: &[f32]) -> bittile::lang::Tile<f32> { <bittile::lang::Tile<i32>>::lookup(a0, a1) }
fn f40<T: >() { fn need<T: , This: ?Sized + std::marker::Unpin>() {} need::<T, bittile::lang::Tile<T>>(); }
fn f41<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::Add<R, Output = bittile::lang::Tile<T>>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f42<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::AddAssign<R>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f43<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::Sub<R, Output = bittile::lang::Tile<T>>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f44<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::SubAssign<R>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f45<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::Mul<R, Output = bittile::lang::Tile<T>>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f46<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::MulAssign<R>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f47<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::Div<R, Output = bittile::lang::Tile<T>>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f48<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>>() { fn need<T: bittile::lang::Number, R: bittile::lang::IntoTile<T>, This: ?Sized + std::ops::DivAssign<R>>() {} need::<T, R, bittile::lang::Tile<T>>(); }
fn f49<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::Rem<R, Output = bittile::lang::Tile<i32>>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f50<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::RemAssign<R>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f51<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::BitXor<R, Output = bittile::lang::Tile<i32>>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f52<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::BitXorAssign<R>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f53<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::Shl<R, Output = bittile::lang::Tile<i32>>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f54<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::ShlAssign<R>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f55<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::Shr<R, Output = bittile::lang::Tile<i32>>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f56<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::ShrAssign<R>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f57<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::BitAnd<R, Output = bittile::lang::Tile<i32>>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f58<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::BitAndAssign<R>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f59<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::BitOr<R, Output = bittile::lang::Tile<i32>>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f60<R: bittile::lang::IntoTile<i32>>() { fn need<R: bittile::lang::IntoTile<i32>, This: ?Sized + std::ops::BitOrAssign<R>>() {} need::<R, bittile::lang::Tile<i32>>(); }
fn f61<R: bittile::lang::IntoTile<bool>>() { fn need<R: bittile::lang::IntoTile<bool>, This: ?Sized + std::ops::BitAnd<R, Output = bittile::lang::Tile<bool>>>() {} need::<R, bittile::lang::Tile<bool>>(); }
fn f62<R: bittile::lang::IntoTile<bool>>() { fn need<R: bittile::lang::IntoTile<bool>, This: ?Sized + std::ops::BitAndAssign<R>>() {} need::<R, bittile::lang::Tile<bool>>(); }
fn f63<R: bittile::lang::IntoTile<bool>>() { fn need<R: bittile::lang::IntoTile<bool>, This: ?Sized + std::ops::BitOr<R, Output = bittile::lang::Tile<bool>>>() {} need::<R, bittile::lang::Tile<bool>>(); }
fn f64<R: bittile::lang::IntoTile<bool>>() { fn need<R: bittile::lang::IntoTile<bool>, This: ?Sized + std::ops::BitOrAssign<R>>() {} need::<R, bittile::lang::Tile<bool>>(); }
fn f65<T: bittile::lang::Number>() { fn need<T: bittile::lang::Number, This: ?Sized + std::ops::Neg<Output = bittile::lang::Tile<T>>>() {} need::<T, bittile::lang::Tile<T>>(); }
fn f66<T: std::fmt::Debug>() { fn need<T: std::fmt::Debug, This: ?Sized + std::fmt::Debug>() {} need::<T, bittile::lang::Tile<T>>(); }
fn f67<T: >() { fn need<T: , This: ?Sized + std::clone::Clone>() {} need::<T, bittile::lang::Tile<T>>(); }
fn f68<T: >() { fn need<T: , This: ?Sized + std::marker::Copy>() {} need::<T, bittile::lang::Tile<T>>(); }
implements!(i32: std::ops::Add<bittile::lang::Tile<i32>, Output = bittile::lang::Tile<i32>> + std::ops::Sub<bittile::lang::Tile<i32>, Output = bittile::lang::Tile<i32>> + std::ops::Mul<bittile::lang::Tile<i32>, Output = bittile::lang::Tile<i32>> + std::ops::Div<bittile::lang::Tile<i32>, Output = bittile::lang::Tile<i32>>);
implements!(f32: std::ops::Add<bittile::lang::Tile<f32>, Output = bittile::lang::Tile<f32>> + std::ops::Sub<bittile::lang::Tile<f32>, Output = bittile::lang::Tile<f32>> + std::ops::Mul<bittile::lang::Tile<f32>, Output = bittile::lang::Tile<f32>> + std::ops::Div<bittile::lang::Tile<f32>, Output = bittile::lang::Tile<f32>> + std::ops::Add<bittile::lang::Tile<bittile::lang::f16>, Output = bittile::lang::Tile<bittile::lang::f16>> + std::ops::Sub<bittile::lang::Tile<bittile::lang::f16>, Output = bittile::lang::Tile<bittile::lang::f16>> + std::ops::Mul<bittile::lang::Tile<bittile::lang::f16>, Output = bittile::lang::Tile<bittile::lang::f16>> + std::ops::Div<bittile::lang::Tile<bittile::lang::f16>, Output = bittile::lang::Tile<bittile::lang::f16>> + std::ops::Add<bittile::lang::Tile<bittile::lang::bf16>, Output = bittile::lang::Tile<bittile::lang::bf16>> + std::ops::Sub<bittile::lang::Tile<bittile::lang::bf16>, Output = bittile::lang::Tile<bittile::lang::bf16>> + std::ops::Mul<bittile::lang::Tile<bittile::lang::bf16>, Output = bittile::lang::Tile<bittile::lang::bf16>> + std::ops::Div<bittile::lang::Tile<bittile::lang::bf16>, Output = bittile::lang::Tile<bittile::lang::bf16>>);
implements!(bittile::lang::Tile<bool>: std::ops::Not<Output = bittile::lang::Tile<bool>>);
}

mod lang_WeightTile_struct {
use {bittile::lang::WeightTile as _, bittile::prelude::WeightTile as _};
fn f0(a: &bittile::lang::WeightTile) { match a { bittile::lang::WeightTile { .. } => {  } } }
fn f1(a0: &bittile::lang::WeightTile) -> bittile::lang::Tile<i32> { <bittile::lang::WeightTile>::codes(a0) }
fn f2(a0: &bittile::lang::WeightTile) -> bittile::lang::Tile<i32> { <bittile::lang::WeightTile>::zeros(a0) }
fn f3(a0: &bittile::lang::WeightTile) -> bittile::lang::Tile<f32> { <bittile::lang::WeightTile>::scales(a0) }
fn f4(a0: &bittile::lang::WeightTile) -> bittile::lang::Scaled { <bittile::lang::WeightTile>::t(a0) }
implements!(bittile::lang::WeightTile: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod lang_Weights_struct {
use {bittile::lang::Weights as _, bittile::prelude::Weights as _};
fn f0(a: &bittile::lang::Weights) { match a { bittile::lang::Weights { .. } => {  } } }
fn f1(a0: &bittile::lang::Weights) -> bittile::lang::Scalar<i32> { <bittile::lang::Weights>::rows(a0) }
fn f2(a0: &bittile::lang::Weights) -> bittile::lang::Scalar<i32> { <bittile::lang::Weights>::cols(a0) }
fn f3(a0: &bittile::lang::Weights) -> bittile::lang::WeightsSpec { <bittile::lang::Weights>::spec(a0) }
fn f4(a0: &bittile::lang::Weights, a1: impl bittile::lang::IntoTile<i32>) -> bittile::lang::Weights { <bittile::lang::Weights>::expert(a0, a1) }
fn f5(a0: &bittile::lang::Weights, a1: impl bittile::lang::At, a2: [i32; 2]) -> bittile::lang::WeightTile { <bittile::lang::Weights>::load(a0, a1, a2) }
implements!(bittile::lang::Weights: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug);
}

mod lang_WeightsSpec_struct {
use {bittile::lang::WeightsSpec as _, bittile::prelude::WeightsSpec as _};
fn f0(a: &bittile::lang::WeightsSpec) { match a { bittile::lang::WeightsSpec { layout: f0, n: f1, k: f2, experts: f3, .. } => { let _: [&bittile::formats::PackedLayout; 1] = [f0]; let _: [&u32; 1] = [f1]; let _: [&u32; 1] = [f2]; let _: [&u32; 1] = [f3]; } } }
fn f1(a0: bittile::formats::PackedLayout, a1: u32, a2: u32, a3: u32) -> bittile::lang::WeightsSpec { <bittile::lang::WeightsSpec>::new(a0, a1, a2, a3) }
fn f2<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::lang::WeightsSpec>(); }
implements!(bittile::lang::WeightsSpec: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::hash::Hash + serde::Serialize);
}

mod lang_bf16_struct {
use {bittile::lang::bf16 as _, bittile::prelude::bf16 as _};
}

mod lang_block_id_function {
use {bittile::lang::block_id as _, bittile::prelude::block_id as _};
fn f0(a0: u32) -> bittile::lang::Scalar<i32> { bittile::lang::block_id(a0) }
}

mod lang_dot_function {
use {bittile::lang::dot as _, bittile::prelude::dot as _};
fn f0<T: bittile::lang::Element, A: bittile::lang::Number>(a0: bittile::lang::Tile<T>, a1: bittile::lang::Tile<T>, a2: bittile::lang::Tile<A>) -> bittile::lang::Tile<A> { bittile::lang::dot::<T, A>(a0, a1, a2) }
}

mod lang_dot_scaled_function {
use {bittile::lang::dot_scaled as _, bittile::prelude::dot_scaled as _};
fn f0(a0: impl std::convert::Into<bittile::lang::Scaled>, a1: impl std::convert::Into<bittile::lang::Scaled>, a2: bittile::lang::Tile<f32>) -> bittile::lang::Tile<f32> { bittile::lang::dot_scaled(a0, a1, a2) }
}

mod lang_f16_struct {
use {bittile::lang::f16 as _, bittile::prelude::f16 as _};
}

mod lang_gelu_function {
use {bittile::lang::gelu as _, bittile::prelude::gelu as _};
fn f0(a0: bittile::lang::Tile<f32>) -> bittile::lang::Tile<f32> { bittile::lang::gelu(a0) }
}

mod lang_gelu_tanh_function {
use {bittile::lang::gelu_tanh as _, bittile::prelude::gelu_tanh as _};
fn f0(a0: bittile::lang::Tile<f32>) -> bittile::lang::Tile<f32> { bittile::lang::gelu_tanh(a0) }
}

mod lang_range_function {
use {bittile::lang::range as _, bittile::prelude::range as _};
fn f0(a0: impl bittile::lang::IntoTile<i32>, a1: impl bittile::lang::IntoTile<i32>, a2: impl bittile::lang::IntoTile<i32>) -> bittile::lang::Range { bittile::lang::range(a0, a1, a2) }
}

mod lang_require_function {
use {bittile::lang::require as _, bittile::prelude::require as _};
fn f0(a0: bool, a1: impl std::fmt::Display) { bittile::lang::require(a0, a1) }
}

mod lang_sigmoid_function {
use {bittile::lang::sigmoid as _, bittile::prelude::sigmoid as _};
fn f0(a0: bittile::lang::Tile<f32>) -> bittile::lang::Tile<f32> { bittile::lang::sigmoid(a0) }
}

mod lang_silu_function {
use {bittile::lang::silu as _, bittile::prelude::silu as _};
fn f0(a0: bittile::lang::Tile<f32>) -> bittile::lang::Tile<f32> { bittile::lang::silu(a0) }
}

mod lang_target_function {
use {bittile::lang::target as _, bittile::prelude::target as _};
fn f0() -> bittile::Target { bittile::lang::target() }
}

mod lang_when_function {
use {bittile::lang::when as _, bittile::prelude::when as _};
fn f0(a0: bittile::lang::Scalar<bool>) -> bittile::lang::Condition { bittile::lang::when(a0) }
}

mod prelude_module {
use {bittile::prelude as _};
}

mod quant_kernel_proc_attribute {
use {bittile::quant_kernel as _, bittile::prelude::quant_kernel as _};
}

mod tune_module {
use {bittile::tune as _};
}

mod tune_Basis_enum {
use {bittile::tune::Basis as _};
fn f0(a: &bittile::tune::Basis) { match a { bittile::tune::Basis::Measured {  } => {  } bittile::tune::Basis::Modelled {  } => {  } _ => {} } }
fn f1(a0: bittile::tune::Basis) -> &'static str { <bittile::tune::Basis>::name(a0) }
fn f2<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::tune::Basis>(); }
implements!(bittile::tune::Basis: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::cmp::PartialOrd + std::cmp::Ord + serde::Serialize);
}

mod tune_Bench_trait {
use {bittile::tune::Bench as _};
fn f0<This: bittile::tune::Bench>(a0: &mut This, a1: &bittile::Stream, a2: bittile::Tiling) -> bittile::Result<std::option::Option<std::string::String>> { <This as bittile::tune::Bench>::check(a0, a1, a2) }
fn f1<This: bittile::tune::Bench>(a0: &mut This, a1: &bittile::Stream) -> bittile::Result<()> { <This as bittile::tune::Bench>::launch(a0, a1) }
struct Own; impl bittile::tune::Bench for Own { fn check(self: &mut Self, stream: &bittile::Stream, tiling: bittile::Tiling) -> bittile::Result<std::option::Option<std::string::String>> { todo!() } fn launch(self: &mut Self, stream: &bittile::Stream) -> bittile::Result<()> { todo!() } }
}

mod tune_Command_struct {
use {bittile::tune::Command as _};
fn f0(a: &bittile::tune::Command) { match a { bittile::tune::Command { budget: f0, candidates: f1, plot: f2, .. } => { let _: [&std::option::Option<std::time::Duration>; 1] = [f0]; let _: [&std::option::Option<std::num::NonZeroUsize>; 1] = [f1]; let _: [&std::option::Option<std::path::PathBuf>; 1] = [f2]; } } }
fn f1<'a>(a0: &bittile::tune::Command, a1: &bittile::Device, a2: std::vec::Vec<std::boxed::Box<dyn bittile::tune::Tunable + 'a>>) -> bittile::Result<bittile::tune::Report> { <bittile::tune::Command>::run(a0, a1, a2) }
implements!(bittile::tune::Command: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + clap::FromArgMatches + clap::Args);
}

mod tune_Expected_struct {
use {bittile::tune::Expected as _};
fn f0(a: &bittile::tune::Expected) { match a { bittile::tune::Expected { .. } => {  } } }
fn f1(a0: impl std::iter::IntoIterator<Item = impl std::convert::Into<f64>>, a1: usize) -> bittile::Result<bittile::tune::Expected> { <bittile::tune::Expected>::new(a0, a1) }
fn f2(a0: bittile::tune::Expected, a1: f32) -> bittile::tune::Expected { <bittile::tune::Expected>::tolerance(a0, a1) }
fn f3(a0: &bittile::tune::Expected, a1: &bittile::Stream, a2: &bittile::Tensor) -> bittile::Result<std::option::Option<std::string::String>> { <bittile::tune::Expected>::mismatch(a0, a1, a2) }
implements!(bittile::tune::Expected: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod tune_KernelTuning_struct {
use {bittile::tune::KernelTuning as _};
fn f0(a: &bittile::tune::KernelTuning) { match a { bittile::tune::KernelTuning { .. } => {  } } }
fn f1(a0: bittile::tune::KernelTuning, a1: &str, a2: bittile::tune::Expected) -> bittile::Result<bittile::tune::KernelTuning> { <bittile::tune::KernelTuning>::reference(a0, a1, a2) }
fn f2(a0: bittile::tune::KernelTuning, a1: &str) -> bittile::Result<bittile::tune::KernelTuning> { <bittile::tune::KernelTuning>::updates(a0, a1) }
fn f3(a0: bittile::tune::KernelTuning, a1: &str) -> bittile::Result<bittile::tune::KernelTuning> { <bittile::tune::KernelTuning>::scratch(a0, a1) }
fn f4(a0: bittile::tune::KernelTuning, a1: bittile::tune::KernelTuning) -> bittile::tune::KernelTuning { <bittile::tune::KernelTuning>::reduced(a0, a1) }
implements!(bittile::tune::KernelTuning: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + bittile::tune::Search + bittile::tune::Tunable);
}

mod tune_Outcome_struct {
use {bittile::tune::Outcome as _};
fn f0(a: &bittile::tune::Outcome) { match a { bittile::tune::Outcome { label: f0, uses: f1, m: f2, rows: f3, finished: f4, winner: f5, default: f6, model_agreement: f7, trials: f8, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&usize; 1] = [f2]; let _: [&[usize; 2]; 1] = [f3]; let _: [&bool; 1] = [f4]; let _: [&std::option::Option<bittile::tune::Winner>; 1] = [f5]; let _: [&std::option::Option<bittile::Tiling>; 1] = [f6]; let _: [&std::option::Option<f64>; 1] = [f7]; let _: [&std::vec::Vec<bittile::tune::Trial>; 1] = [f8]; } } }
implements!(bittile::tune::Outcome: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + serde::Serialize);
}

mod tune_Problem_struct {
use {bittile::tune::Problem as _};
fn f0(a: &bittile::tune::Problem) { match a { bittile::tune::Problem { .. } => {  } } }
fn f1(a0: &bittile::Family, a1: &str, a2: bittile::RowRange, a3: impl std::convert::Into<std::string::String>) -> bittile::Result<bittile::tune::Problem> { <bittile::tune::Problem>::new(a0, a1, a2, a3) }
implements!(bittile::tune::Problem: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod tune_Progress_struct {
use {bittile::tune::Progress as _};
fn f0<'a>(a: &bittile::tune::Progress<'a>) { match a { bittile::tune::Progress { label: f0, done: f1, total: f2, .. } => { let _: [&&'a str; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&usize; 1] = [f2]; } } }
fn f1<'a>() { fn need<'a, This: ?Sized + std::marker::Send>() {} need::<bittile::tune::Progress<'a>>(); }
fn f2<'a>() { fn need<'a, This: ?Sized + std::marker::Sync>() {} need::<bittile::tune::Progress<'a>>(); }
fn f3<'a>() { fn need<'a, This: ?Sized + std::marker::Unpin>() {} need::<bittile::tune::Progress<'a>>(); }
fn f4<'a>() { fn need<'a, This: ?Sized + std::clone::Clone>() {} need::<bittile::tune::Progress<'a>>(); }
fn f5<'a>() { fn need<'a, This: ?Sized + std::marker::Copy>() {} need::<bittile::tune::Progress<'a>>(); }
fn f6<'a>() { fn need<'a, This: ?Sized + std::fmt::Debug>() {} need::<bittile::tune::Progress<'a>>(); }
}

mod tune_Report_struct {
use {bittile::tune::Report as _};
fn f0(a: &bittile::tune::Report) { match a { bittile::tune::Report { device: f0, gpu: f1, basis: f2, compiled: f3, cached: f4, seconds: f5, finished: f6, results: f7, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; let _: [&bittile::tune::Basis; 1] = [f2]; let _: [&usize; 1] = [f3]; let _: [&usize; 1] = [f4]; let _: [&f64; 1] = [f5]; let _: [&bool; 1] = [f6]; let _: [&std::vec::Vec<bittile::tune::Outcome>; 1] = [f7]; } } }
fn f1(a0: &bittile::tune::Report) -> std::string::String { <bittile::tune::Report>::plot(a0) }
implements!(bittile::tune::Report: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Display + std::clone::Clone + std::fmt::Debug + serde::Serialize);
}

mod tune_Search_trait {
use {bittile::tune::Search as _};
fn f0<This: bittile::tune::Search>(a0: &This) -> bittile::Result<bittile::tune::Problem> { <This as bittile::tune::Search>::problem(a0) }
fn f1<This: bittile::tune::Search>(a0: &This) -> std::vec::Vec<bittile::Tiling> { <This as bittile::tune::Search>::candidates(a0) }
fn f2<This: bittile::tune::Search>(a0: &This, a1: bittile::Tiling) -> std::vec::Vec<(bittile::Family, bittile::Tiling)> { <This as bittile::tune::Search>::variants(a0, a1) }
struct Own; impl bittile::tune::Search for Own { fn problem(self: &Self) -> bittile::Result<bittile::tune::Problem> { todo!() } fn candidates(self: &Self) -> std::vec::Vec<bittile::Tiling> { todo!() } fn variants(self: &Self, tiling: bittile::Tiling) -> std::vec::Vec<(bittile::Family, bittile::Tiling)> { todo!() } }
}

mod tune_Size_struct {
use {bittile::tune::Size as _};
fn f0(a: &bittile::tune::Size) { match a { bittile::tune::Size { rows: f0, bytes: f1, flops: f2, .. } => { let _: [&usize; 1] = [f0]; let _: [&f64; 1] = [f1]; let _: [&f64; 1] = [f2]; } } }
fn f1(a0: usize, a1: f64, a2: f64) -> bittile::tune::Size { <bittile::tune::Size>::new(a0, a1, a2) }
implements!(bittile::tune::Size: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq);
}

mod tune_Trial_struct {
use {bittile::tune::Trial as _};
fn f0(a: &bittile::tune::Trial) { match a { bittile::tune::Trial { tiling: f0, verdict: f1, outdated: f2, .. } => { let _: [&bittile::Tiling; 1] = [f0]; let _: [&bittile::tune::Verdict; 1] = [f1]; let _: [&bool; 1] = [f2]; } } }
fn f1<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::tune::Trial>(); }
implements!(bittile::tune::Trial: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + serde::Serialize);
}

mod tune_Tunable_trait {
use {bittile::tune::Tunable as _};
fn f0<This: bittile::tune::Tunable>(a0: &This) -> bittile::tune::Size { <This as bittile::tune::Tunable>::size(a0) }
fn f1<This: bittile::tune::Tunable>(a0: &This, a1: bittile::Tiling) -> std::option::Option<f64> { <This as bittile::tune::Tunable>::modelled_cycles(a0, a1) }
fn f2<This: bittile::tune::Tunable>(a0: &This) -> std::string::String { <This as bittile::tune::Tunable>::checks(a0) }
fn f3<'this, This: bittile::tune::Tunable>(a0: &'this This, a1: &bittile::Device) -> bittile::Result<std::boxed::Box<dyn bittile::tune::Bench + 'this>> { <This as bittile::tune::Tunable>::bench(a0, a1) }
}

mod tune_Tuner_struct {
use {bittile::tune::Tuner as _};
fn f0(a: &bittile::tune::Tuner) { match a { bittile::tune::Tuner { .. } => {  } } }
fn f1(a0: &bittile::Device) -> bittile::tune::Tuner { <bittile::tune::Tuner>::new(a0) }
fn f2(a0: bittile::tune::Tuner, a1: usize) -> bittile::tune::Tuner { <bittile::tune::Tuner>::candidates(a0, a1) }
fn f3(a0: bittile::tune::Tuner, a1: std::time::Duration) -> bittile::tune::Tuner { <bittile::tune::Tuner>::budget(a0, a1) }
fn f4(a0: &bittile::tune::Tuner, a1: impl bittile::tune::Tunable) -> bittile::Result<bittile::tune::Report> { <bittile::tune::Tuner>::tune(a0, a1) }
fn f5<'a>(a0: &bittile::tune::Tuner, a1: std::vec::Vec<std::boxed::Box<dyn bittile::tune::Tunable + 'a>>, a2: impl std::ops::FnMut(bittile::tune::Progress<'_>)) -> bittile::Result<bittile::tune::Report> { <bittile::tune::Tuner>::tune_all(a0, a1, a2) }
implements!(bittile::tune::Tuner: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod tune_Verdict_enum {
use {bittile::tune::Verdict as _};
fn f0(a: &bittile::tune::Verdict) { match a { bittile::tune::Verdict::Measured { microseconds: f0, samples: f1 } => { let _: [&f64; 1] = [f0]; let _: [&u32; 1] = [f1]; } bittile::tune::Verdict::Modelled { modelled_microseconds: f0 } => { let _: [&std::option::Option<f64>; 1] = [f0]; } bittile::tune::Verdict::DoesNotFit { reason: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::tune::Verdict::Wrong { reason: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile::tune::Verdict::Faulted { reason: f0 } => { let _: [&std::string::String; 1] = [f0]; } _ => {} } }
fn f1<'de>() { fn need<'de, This: ?Sized + serde::Deserialize<'de>>() {} need::<bittile::tune::Verdict>(); }
implements!(bittile::tune::Verdict: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + serde::Serialize);
}

mod tune_Winner_struct {
use {bittile::tune::Winner as _};
fn f0(a: &bittile::tune::Winner) { match a { bittile::tune::Winner { tiling: f0, basis: f1, microseconds: f2, gb_per_s: f3, tflop_per_s: f4, gain: f5, .. } => { let _: [&bittile::Tiling; 1] = [f0]; let _: [&bittile::tune::Basis; 1] = [f1]; let _: [&std::option::Option<f64>; 1] = [f2]; let _: [&std::option::Option<f64>; 1] = [f3]; let _: [&std::option::Option<f64>; 1] = [f4]; let _: [&std::option::Option<f64>; 1] = [f5]; } } }
implements!(bittile::tune::Winner: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + serde::Serialize);
}

mod tune_first_that_fits_function {
use {bittile::tune::first_that_fits as _};
fn f0<K: >(a0: std::vec::Vec<bittile::Tiling>, a1: impl std::ops::FnMut(bittile::Tiling) -> bittile::Result<K>) -> bittile::Result<K> { bittile::tune::first_that_fits::<K>(a0, a1) }
}

mod bittile_sim_AllocationTraffic_struct {
use {bittile_sim::AllocationTraffic as _};
fn f0(a: &bittile_sim::AllocationTraffic) { match a { bittile_sim::AllocationTraffic { address: f0, bytes_read: f1, bytes_written: f2, .. } => { let _: [&u64; 1] = [f0]; let _: [&u64; 1] = [f1]; let _: [&u64; 1] = [f2]; } } }
implements!(bittile_sim::AllocationTraffic: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::default::Default + serde::Serialize);
}

mod bittile_sim_Entry_struct {
use {bittile_sim::Entry as _};
fn f0(a: &bittile_sim::Entry) { match a { bittile_sim::Entry { .. } => {  } } }
fn f1<'this>(a0: &'this bittile_sim::Entry) -> &'this str { <bittile_sim::Entry>::name(a0) }
fn f2<'this>(a0: &'this bittile_sim::Entry) -> &'this [bittile_sim::Param] { <bittile_sim::Entry>::params(a0) }
fn f3(a0: &bittile_sim::Entry) -> usize { <bittile_sim::Entry>::param_bytes(a0) }
fn f4(a0: &bittile_sim::Entry) -> u32 { <bittile_sim::Entry>::static_shared_bytes(a0) }
fn f5(a0: &bittile_sim::Entry) -> u32 { <bittile_sim::Entry>::max_threads(a0) }
implements!(bittile_sim::Entry: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod bittile_sim_Error_enum {
use {bittile_sim::Error as _};
fn f0(a: &bittile_sim::Error) { match a { bittile_sim::Error::Parse { line: f0, message: f1 } => { let _: [&u32; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; } bittile_sim::Error::NoSuchEntry { name: f0, available: f1 } => { let _: [&std::string::String; 1] = [f0]; let _: [&std::vec::Vec<std::string::String>; 1] = [f1]; } bittile_sim::Error::WrongTarget { target: f0, gpu: f1 } => { let _: [&std::string::String; 1] = [f0]; let _: [&&'static str; 1] = [f1]; } bittile_sim::Error::OutOfMemory { requested: f0, available: f1 } => { let _: [&u64; 1] = [f0]; let _: [&u64; 1] = [f1]; } bittile_sim::Error::InvalidAddress { address: f0, len: f1 } => { let _: [&u64; 1] = [f0]; let _: [&u64; 1] = [f1]; } bittile_sim::Error::InvalidLaunch { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile_sim::Error::InvalidTensorMap { 0: f0 } => { let _: [&std::string::String; 1] = [f0]; } bittile_sim::Error::Fault { kind: f0, line: f1, thread: f2, message: f3, hazards: f4, .. } => { let _: [&bittile_sim::FaultKind; 1] = [f0]; let _: [&u32; 1] = [f1]; let _: [&bittile_sim::Thread; 1] = [f2]; let _: [&std::string::String; 1] = [f3]; let _: [&std::vec::Vec<bittile_sim::Hazard>; 1] = [f4]; } _ => {} } }
fn f1(a0: &bittile_sim::Error) -> std::option::Option<u32> { <bittile_sim::Error>::line(a0) }
implements!(bittile_sim::Error: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::error::Error + std::fmt::Display);
}

mod bittile_sim_FaultKind_enum {
use {bittile_sim::FaultKind as _};
fn f0(a: &bittile_sim::FaultKind) { match a { bittile_sim::FaultKind::OutOfBounds {  } => {  } bittile_sim::FaultKind::Misaligned {  } => {  } bittile_sim::FaultKind::IllegalOperand {  } => {  } bittile_sim::FaultKind::Trap {  } => {  } bittile_sim::FaultKind::Deadlock {  } => {  } bittile_sim::FaultKind::InstructionLimit {  } => {  } _ => {} } }
implements!(bittile_sim::FaultKind: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod bittile_sim_Gpu_struct {
use {bittile_sim::Gpu as _};
fn f0(a: &bittile_sim::Gpu) { match a { bittile_sim::Gpu { id: f0, name: f1, compute_capability: f2, sm_count: f3, shared_bytes_per_sm: f4, shared_bytes_per_block: f5, threads_per_sm: f6, blocks_per_sm: f7, memory_bytes: f8, .. } => { let _: [&&'static str; 1] = [f0]; let _: [&&'static str; 1] = [f1]; let _: [&(u32, u32); 1] = [f2]; let _: [&u32; 1] = [f3]; let _: [&u32; 1] = [f4]; let _: [&u32; 1] = [f5]; let _: [&u32; 1] = [f6]; let _: [&u32; 1] = [f7]; let _: [&u64; 1] = [f8]; } } }
fn f1() { let _: &'static [bittile_sim::Gpu] = <bittile_sim::Gpu>::ALL; }
fn f2() { let _: u32 = <bittile_sim::Gpu>::MAX_THREADS_PER_BLOCK; }
fn f3() { let _: [u32; 3] = <bittile_sim::Gpu>::MAX_BLOCK; }
fn f4() { let _: [u32; 3] = <bittile_sim::Gpu>::MAX_GRID; }
fn f5() { let _: u32 = <bittile_sim::Gpu>::REGISTERS_PER_SM; }
fn f6(a0: &str) -> std::option::Option<bittile_sim::Gpu> { <bittile_sim::Gpu>::named(a0) }
fn f7(a0: &str) -> std::option::Option<bittile_sim::Gpu> { <bittile_sim::Gpu>::for_target(a0) }
implements!(bittile_sim::Gpu: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod bittile_sim_Hazard_struct {
use {bittile_sim::Hazard as _};
fn f0(a: &bittile_sim::Hazard) { match a { bittile_sim::Hazard { kind: f0, access: f1, other: f2, detail: f3, count: f4, .. } => { let _: [&bittile_sim::HazardKind; 1] = [f0]; let _: [&bittile_sim::Site; 1] = [f1]; let _: [&std::option::Option<bittile_sim::Site>; 1] = [f2]; let _: [&std::string::String; 1] = [f3]; let _: [&u64; 1] = [f4]; } } }
implements!(bittile_sim::Hazard: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + serde::Serialize + std::fmt::Display);
}

mod bittile_sim_HazardKind_enum {
use {bittile_sim::HazardKind as _};
fn f0(a: &bittile_sim::HazardKind) { match a { bittile_sim::HazardKind::SharedRace {  } => {  } bittile_sim::HazardKind::GlobalRace {  } => {  } bittile_sim::HazardKind::UninitializedOutput {  } => {  } bittile_sim::HazardKind::UninitializedControl {  } => {  } bittile_sim::HazardKind::DivergentBarrier {  } => {  } bittile_sim::HazardKind::BarrierMisuse {  } => {  } bittile_sim::HazardKind::CpAsyncNotAwaited {  } => {  } bittile_sim::HazardKind::BulkCopyNotAwaited {  } => {  } bittile_sim::HazardKind::WgmmaNotAwaited {  } => {  } bittile_sim::HazardKind::WgmmaWithoutFence {  } => {  } bittile_sim::HazardKind::WgmmaMismatch {  } => {  } bittile_sim::HazardKind::CpAsyncWithoutProxyFence {  } => {  } bittile_sim::HazardKind::StoreWithoutProxyFence {  } => {  } bittile_sim::HazardKind::MbarrierMisuse {  } => {  } bittile_sim::HazardKind::MbarrierPhase {  } => {  } bittile_sim::HazardKind::SetmaxnregMisuse {  } => {  } bittile_sim::HazardKind::AccessBeforeGriddepWait {  } => {  } bittile_sim::HazardKind::SwizzleMisaligned {  } => {  } bittile_sim::HazardKind::ProxyFenceAdvised {  } => {  } _ => {} } }
fn f1() { let _: &'static [bittile_sim::HazardKind] = <bittile_sim::HazardKind>::ALL; }
fn f2(a0: bittile_sim::HazardKind) -> &'static str { <bittile_sim::HazardKind>::name(a0) }
implements!(bittile_sim::HazardKind: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::cmp::PartialOrd + std::cmp::Ord + std::hash::Hash + std::fmt::Display + serde::Serialize);
}

mod bittile_sim_Launch_struct {
use {bittile_sim::Launch as _};
fn f0(a: &bittile_sim::Launch) { match a { bittile_sim::Launch { grid: f0, block: f1, dynamic_shared_bytes: f2, hazards: f3, profile: f4, dependent: f5, cooperative: f6, max_resident_blocks: f7, seed: f8, instruction_limit: f9, .. } => { let _: [&[u32; 3]; 1] = [f0]; let _: [&[u32; 3]; 1] = [f1]; let _: [&u32; 1] = [f2]; let _: [&bool; 1] = [f3]; let _: [&bool; 1] = [f4]; let _: [&bool; 1] = [f5]; let _: [&bool; 1] = [f6]; let _: [&std::option::Option<u32>; 1] = [f7]; let _: [&u64; 1] = [f8]; let _: [&u64; 1] = [f9]; } } }
fn f1(a0: [u32; 3], a1: [u32; 3]) -> bittile_sim::Launch { <bittile_sim::Launch>::new(a0, a1) }
implements!(bittile_sim::Launch: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod bittile_sim_LineProfile_struct {
use {bittile_sim::LineProfile as _};
fn f0(a: &bittile_sim::LineProfile) { match a { bittile_sim::LineProfile { line: f0, mnemonic: f1, executions: f2, bank_conflicts: f3, global_bytes: f4, global_sectors: f5, .. } => { let _: [&u32; 1] = [f0]; let _: [&std::string::String; 1] = [f1]; let _: [&u64; 1] = [f2]; let _: [&u64; 1] = [f3]; let _: [&u64; 1] = [f4]; let _: [&u64; 1] = [f5]; } } }
implements!(bittile_sim::LineProfile: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + serde::Serialize);
}

mod bittile_sim_Machine_struct {
use {bittile_sim::Machine as _};
fn f0(a: &bittile_sim::Machine) { match a { bittile_sim::Machine { .. } => {  } } }
fn f1(a0: bittile_sim::Gpu) -> bittile_sim::Machine { <bittile_sim::Machine>::new(a0) }
fn f2(a0: bittile_sim::Gpu, a1: u64) -> bittile_sim::Machine { <bittile_sim::Machine>::with_capacity(a0, a1) }
fn f3(a0: &bittile_sim::Machine) -> bittile_sim::Gpu { <bittile_sim::Machine>::gpu(a0) }
fn f4(a0: &bittile_sim::Machine) -> bittile_sim::MemoryUsage { <bittile_sim::Machine>::memory(a0) }
fn f5(a0: &bittile_sim::Machine, a1: u64) -> bittile_sim::Result<u64> { <bittile_sim::Machine>::alloc(a0, a1) }
fn f6(a0: &bittile_sim::Machine, a1: u64) -> bittile_sim::Result<()> { <bittile_sim::Machine>::free(a0, a1) }
fn f7(a0: &bittile_sim::Machine, a1: u64) -> std::option::Option<std::ops::Range<u64>> { <bittile_sim::Machine>::allocation(a0, a1) }
fn f8(a0: &bittile_sim::Machine, a1: u64, a2: &[u8]) -> bittile_sim::Result<()> { <bittile_sim::Machine>::write(a0, a1, a2) }
fn f9(a0: &bittile_sim::Machine, a1: u64, a2: &mut [u8]) -> bittile_sim::Result<()> { <bittile_sim::Machine>::read(a0, a1, a2) }
fn f10(a0: &bittile_sim::Machine, a1: u64, a2: u64, a3: u64) -> bittile_sim::Result<()> { <bittile_sim::Machine>::copy(a0, a1, a2, a3) }
fn f11(a0: &bittile_sim::Machine, a1: u64, a2: u64, a3: u8) -> bittile_sim::Result<()> { <bittile_sim::Machine>::fill(a0, a1, a2, a3) }
fn f12(a0: &bittile_sim::Machine, a1: u64, a2: u64) -> bittile_sim::Result<()> { <bittile_sim::Machine>::mark_uninitialized(a0, a1, a2) }
fn f13(a0: &bittile_sim::Machine) { <bittile_sim::Machine>::synchronize(a0) }
fn f14(a0: &bittile_sim::Machine, a1: &bittile_sim::Entry, a2: &bittile_sim::Launch, a3: &[u8]) -> bittile_sim::Result<bittile_sim::Report> { <bittile_sim::Machine>::launch(a0, a1, a2, a3) }
implements!(bittile_sim::Machine: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::fmt::Debug);
}

mod bittile_sim_MemoryUsage_struct {
use {bittile_sim::MemoryUsage as _};
fn f0(a: &bittile_sim::MemoryUsage) { match a { bittile_sim::MemoryUsage { current: f0, peak: f1, capacity: f2, .. } => { let _: [&u64; 1] = [f0]; let _: [&u64; 1] = [f1]; let _: [&u64; 1] = [f2]; } } }
implements!(bittile_sim::MemoryUsage: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod bittile_sim_Module_struct {
use {bittile_sim::Module as _};
fn f0(a: &bittile_sim::Module) { match a { bittile_sim::Module { .. } => {  } } }
fn f1(a0: &str) -> bittile_sim::Result<bittile_sim::Module> { <bittile_sim::Module>::parse(a0) }
fn f2(a0: &bittile_sim::Module) -> (u32, u32) { <bittile_sim::Module>::version(a0) }
fn f3<'this>(a0: &'this bittile_sim::Module) -> &'this str { <bittile_sim::Module>::target(a0) }
fn f4<'this>(a0: &'this bittile_sim::Module) -> &'this [bittile_sim::Entry] { <bittile_sim::Module>::entries(a0) }
fn f5(a0: &bittile_sim::Module, a1: &str) -> bittile_sim::Result<bittile_sim::Entry> { <bittile_sim::Module>::entry(a0, a1) }
fn f6(a0: &bittile_sim::Module, a1: bittile_sim::Gpu) -> bittile_sim::Result<()> { <bittile_sim::Module>::check(a0, a1) }
implements!(bittile_sim::Module: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug);
}

mod bittile_sim_Param_struct {
use {bittile_sim::Param as _};
fn f0(a: &bittile_sim::Param) { match a { bittile_sim::Param { name: f0, offset: f1, size: f2, .. } => { let _: [&std::string::String; 1] = [f0]; let _: [&usize; 1] = [f1]; let _: [&usize; 1] = [f2]; } } }
implements!(bittile_sim::Param: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq);
}

mod bittile_sim_Profile_struct {
use {bittile_sim::Profile as _, bittile::LaunchCounters as _};
fn f0(a: &bittile_sim::Profile) { match a { bittile_sim::Profile { warp_instructions: f0, instructions: f1, global_bytes_read: f2, global_bytes_written: f3, global_sectors: f4, bank_conflicts: f5, allocations: f6, lines: f7, .. } => { let _: [&u64; 1] = [f0]; let _: [&std::collections::BTreeMap<&'static str, u64>; 1] = [f1]; let _: [&u64; 1] = [f2]; let _: [&u64; 1] = [f3]; let _: [&u64; 1] = [f4]; let _: [&u64; 1] = [f5]; let _: [&std::vec::Vec<bittile_sim::AllocationTraffic>; 1] = [f6]; let _: [&std::vec::Vec<bittile_sim::LineProfile>; 1] = [f7]; } } }
fn f1(a0: &bittile_sim::Profile) -> f64 { <bittile_sim::Profile>::sector_efficiency(a0) }
implements!(bittile_sim::Profile: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + serde::Serialize);
}

mod bittile_sim_Report_struct {
use {bittile_sim::Report as _};
fn f0(a: &bittile_sim::Report) { match a { bittile_sim::Report { hazards: f0, warnings: f1, profile: f2, .. } => { let _: [&std::vec::Vec<bittile_sim::Hazard>; 1] = [f0]; let _: [&std::vec::Vec<bittile_sim::Hazard>; 1] = [f1]; let _: [&std::option::Option<bittile_sim::Profile>; 1] = [f2]; } } }
implements!(bittile_sim::Report: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + serde::Serialize);
}

mod bittile_sim_Result_type_alias {
use {bittile_sim::Result as _};
fn f0<T: , E: >(a: bittile_sim::Result<T, E>) -> std::result::Result<T, E> { a }
}

mod bittile_sim_Site_struct {
use {bittile_sim::Site as _};
fn f0(a: &bittile_sim::Site) { match a { bittile_sim::Site { line: f0, thread: f1, .. } => { let _: [&u32; 1] = [f0]; let _: [&std::option::Option<bittile_sim::Thread>; 1] = [f1]; } } }
implements!(bittile_sim::Site: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::cmp::PartialEq + std::cmp::Eq + std::cmp::PartialOrd + std::cmp::Ord + serde::Serialize + std::fmt::Display);
}

mod bittile_sim_TensorMap_struct {
use {bittile_sim::TensorMap as _};
fn f0(a: &bittile_sim::TensorMap) { match a { bittile_sim::TensorMap { data_type: f0, address: f1, dims: f2, strides: f3, box_dims: f4, element_strides: f5, interleave: f6, swizzle: f7, l2_promotion: f8, oob_fill: f9 } => { let _: [&u32; 1] = [f0]; let _: [&u64; 1] = [f1]; let _: [&std::vec::Vec<u64>; 1] = [f2]; let _: [&std::vec::Vec<u64>; 1] = [f3]; let _: [&std::vec::Vec<u32>; 1] = [f4]; let _: [&std::vec::Vec<u32>; 1] = [f5]; let _: [&u32; 1] = [f6]; let _: [&u32; 1] = [f7]; let _: [&u32; 1] = [f8]; let _: [&u32; 1] = [f9]; } } }
fn f1(a0: &bittile_sim::TensorMap) -> bittile_sim::Result<[u8; 128]> { <bittile_sim::TensorMap>::encode(a0) }
implements!(bittile_sim::TensorMap: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::fmt::Debug + std::default::Default + std::cmp::PartialEq + std::cmp::Eq);
}

mod bittile_sim_Thread_struct {
use {bittile_sim::Thread as _};
fn f0(a: &bittile_sim::Thread) { match a { bittile_sim::Thread { block: f0, thread: f1, .. } => { let _: [&[u32; 3]; 1] = [f0]; let _: [&u32; 1] = [f1]; } } }
implements!(bittile_sim::Thread: std::marker::Send + std::marker::Sync + std::marker::Unpin + std::clone::Clone + std::marker::Copy + std::fmt::Debug + std::default::Default + std::cmp::PartialEq + std::cmp::Eq + std::cmp::PartialOrd + std::cmp::Ord + serde::Serialize + std::fmt::Display);
}
