//! The threads that parallel work runs on. Every use of rayon goes through [`in_pool`].

use std::sync::{Mutex, OnceLock, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Runs `work` where its parallel iterators have threads.
///
/// That is rayon's current pool, except in a forked process. It inherits the pool without the threads, and would wait
/// for them forever, so it gets a pool of its own.
pub fn in_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
    let process = std::process::id();
    if *FIRST_PROCESS.get_or_init(|| process) == process { work() } else { pool_of(process).install(work) }
}

/// A pool is never dropped, since that would signal threads which a child does not have.
fn pool_of(process: u32) -> &'static ThreadPool {
    static NEWEST: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let mut newest = NEWEST.lock().unwrap_or_else(PoisonError::into_inner);
    newest.take_if(|(owner, _)| *owner != process);
    let start = || ThreadPoolBuilder::new().build().expect("the system should start a thread for each core");
    newest.get_or_insert_with(|| (process, Box::leak(Box::new(start())))).1
}
