//! Modules, functions and the linker. A "cubin" here is a short header that names the GPU, followed by the PTX.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};

use bittile_sim::Module;
use parking_lot::Mutex;

use super::{Out, exports, give};
use crate::settings::SETTINGS;
use crate::state::{Function, Handle, Linker, LoadedModule, find, insert, remove};
use crate::status::{Result, Status, require};

const CUBIN_MAGIC: &str = "\x7fELF";
const SHARED_BYTES_WITHOUT_OPT_IN: u32 = 48 << 10;

const JIT_ERROR_LOG_BUFFER: u32 = 5;
const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
const JIT_TARGET: u32 = 9;
const ACCELERATED_TARGET_BASE: usize = 0x10000;
const JIT_INPUT_PTX: u32 = 1;
const FUNC_SHARED_SIZE_BYTES: u32 = 1;
const FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;

/// # Safety
/// `to` must have room for `len` bytes.
pub(super) unsafe fn write_c_string(to: *mut c_char, len: usize, text: &str) {
    let Some(room) = len.checked_sub(1) else { return };
    let text = &text.as_bytes()[..text.len().min(room)];
    // SAFETY: the text was cut to leave room for its terminator.
    unsafe {
        to.copy_from(text.as_ptr().cast(), text.len());
        to.add(text.len()).write(0);
    }
}

/// # Safety
/// There must be `count` options and values.
unsafe fn option(count: u32, options: *const u32, values: *const usize, wanted: u32) -> Option<usize> {
    // SAFETY: `i` is below `count`.
    (0..count as usize).find_map(|i| unsafe { (*options.add(i) == wanted).then(|| *values.add(i)) })
}

/// The caller's buffer for the assembler's complaints.
#[derive(Clone, Copy)]
pub(crate) struct ErrorLog {
    address: usize,
    len: usize,
}

impl ErrorLog {
    /// # Safety
    /// There must be `count` options and values, and the buffer that they name must outlive the result.
    unsafe fn from_options(count: u32, options: *const u32, values: *const usize) -> Self {
        // SAFETY: passed on to the caller.
        let value = |wanted| unsafe { option(count, options, values, wanted) };
        let (address, len) = value(JIT_ERROR_LOG_BUFFER).zip(value(JIT_ERROR_LOG_BUFFER_SIZE_BYTES)).unwrap_or((0, 0));
        Self { address, len }
    }

    fn fail(self, status: Status, message: impl ToString) -> Status {
        // SAFETY: `from_options` was promised a live buffer of this length.
        unsafe { write_c_string(self.address as *mut c_char, self.len, &message.to_string()) };
        status
    }
}

fn parse(ptx: &str, log: ErrorLog) -> Result<Module> {
    // Each text is parsed once, so that benchmarks of a warm start do not time the simulator's parser.
    static PARSED: Mutex<BTreeMap<String, Module>> = Mutex::new(BTreeMap::new());
    if let Some(module) = PARSED.lock().get(ptx) {
        return Ok(module.clone());
    }
    let parsed = Module::parse(ptx).and_then(|module| module.check(SETTINGS.gpu).map(|()| module));
    let module = parsed.map_err(|error| log.fail(Status::InvalidPtx, error))?;
    PARSED.lock().insert(ptx.to_owned(), module.clone());
    Ok(module)
}

fn assemble(ptx: &str, log: ErrorLog) -> Result<Module> {
    let module = parse(ptx, log)?;
    if module.version() > SETTINGS.max_ptx_version() {
        return Err(log.fail(Status::UnsupportedPtxVersion, "unsupported .version"));
    }
    Ok(module)
}

fn cubin_header() -> String {
    format!("{CUBIN_MAGIC}{:?}\n", SETTINGS.gpu.compute_capability)
}

/// # Safety
/// `text` must be a C string that outlives the result.
unsafe fn text<'a>(text: *const c_char) -> Result<&'a str> {
    require(!text.is_null(), Status::InvalidValue)?;
    // SAFETY: passed on to the caller.
    unsafe { CStr::from_ptr(text) }.to_str().or(Err(Status::InvalidImage))
}

exports! {
    fn cuModuleLoadDataEx(
        driver, module: Out<Handle>, image: *const c_char, count: u32, options: *const u32, values: *const usize,
    ) {
        let context = driver.context_outside_capture()?;
        // SAFETY: PTX and this driver's cubins both end in a zero, and the caller gives `count` options.
        let (image, log) = unsafe { (text(image)?, ErrorLog::from_options(count, options, values)) };
        let (parsed, ptx) = if image.starts_with(CUBIN_MAGIC) {
            let ptx = image.strip_prefix(&cubin_header()).ok_or(Status::NoBinaryForGpu)?;
            (parse(ptx, log).or(Err(Status::InvalidImage))?, ptx)
        } else {
            (assemble(image, log)?, image)
        };
        give(module, insert(&mut context.modules, LoadedModule { parsed, ptx: ptx.to_owned() }))
    }

    fn cuModuleUnload(driver, module: Handle) {
        let context = driver.context_outside_capture()?;
        // It waits for the whole context, and the documentation exempts no mode of capture from the rule against that.
        let streams: Vec<Handle> = context.streams.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| context.forbid_capture(stream))?;
        context.drain_where(|_, _| true)?;
        context.functions.retain(|_, function| function.module != module);
        remove(&mut context.modules, module)
    }

    fn cuModuleGetFunction(driver, function: Out<Handle>, module: Handle, name: *const c_char) {
        let context = driver.context()?;
        // SAFETY: the caller passes a C string.
        let entry = find(&mut context.modules, module)?.parsed.entry(unsafe { text(name) }?)?;
        let known = context.functions.iter().find(|(_, f)| f.module == module && f.entry.name() == entry.name());
        if let Some((&handle, _)) = known {
            return give(function, handle);
        }
        let max_dynamic_shared_bytes = SHARED_BYTES_WITHOUT_OPT_IN.saturating_sub(entry.static_shared_bytes());
        give(function, insert(&mut context.functions, Function { module, entry, max_dynamic_shared_bytes }))
    }

    fn cuFuncGetAttribute(driver, value: Out<u32>, attribute: u32, function: Handle) {
        let function = find(&mut driver.context()?.functions, function)?;
        match attribute {
            FUNC_SHARED_SIZE_BYTES => give(value, function.entry.static_shared_bytes()),
            FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES => give(value, function.max_dynamic_shared_bytes),
            _ => Err(Status::InvalidValue),
        }
    }

    fn cuFuncSetAttribute(driver, function: Handle, attribute: u32, value: c_int) {
        let function = find(&mut driver.context()?.functions, function)?;
        let room = SETTINGS.gpu.shared_bytes_per_block - function.entry.static_shared_bytes();
        require(attribute == FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES && value as u32 <= room, Status::InvalidValue)?;
        function.max_dynamic_shared_bytes = value as u32;
        Ok(())
    }

    fn cuLinkCreate_v2(driver, count: u32, options: *const u32, values: *const usize, linker: Out<Handle>) {
        // SAFETY: the caller gives `count` options, and keeps them valid while the linker lives.
        let (log, target) =
            unsafe { (ErrorLog::from_options(count, options, values), option(count, options, values, JIT_TARGET)) };
        give(linker, insert(&mut driver.context()?.linkers, Linker { log, target, cubin: None }))
    }

    fn cuLinkAddData_v2(
        driver, linker: Handle, kind: u32, data: *const u8, len: usize,
        _name: *const c_char, _count: u32, _options: *const u32, _values: *const usize,
    ) {
        let linker = find(&mut driver.context()?.linkers, linker)?;
        require(kind == JIT_INPUT_PTX && linker.cubin.is_none(), Status::NotSupported)?;
        // SAFETY: the caller gives `len` readable bytes.
        let terminated = CStr::from_bytes_until_nul(unsafe { std::slice::from_raw_parts(data, len) });
        let ptx = terminated.or(Err(Status::InvalidValue))?.to_string_lossy();
        let (major, minor) = SETTINGS.gpu.compute_capability;
        let specific = ACCELERATED_TARGET_BASE + (10 * major + minor) as usize;
        if assemble(&ptx, linker.log)?.target().ends_with('a') && linker.target != Some(specific) {
            return Err(linker.log.fail(Status::InvalidPtx, "an `a` target needs CU_JIT_TARGET"));
        }
        linker.cubin = Some(format!("{}{ptx}\0", cubin_header()).into_bytes());
        Ok(())
    }

    fn cuLinkComplete(driver, linker: Handle, address: Out<*const u8>, len: Out<usize>) {
        let cubin = find(&mut driver.context()?.linkers, linker)?.cubin.as_ref().ok_or(Status::InvalidValue)?;
        give(address, cubin.as_ptr()).and(give(len, cubin.len()))
    }

    fn cuLinkDestroy(driver, linker: Handle) {
        remove(&mut driver.context()?.linkers, linker)
    }
}
