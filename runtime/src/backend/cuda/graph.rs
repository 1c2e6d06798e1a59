//! The graph that an adopted stream is capturing, and what it has to keep alive.

use std::ffi::c_uint;
use std::ptr;

use cudarc::driver::sys::{self, CUgraph, CUgraphNode, CUresult, CUstream};

use super::context::Context;
use super::driver::{Versioned, call};
use super::retired::{Held, destroy};
use crate::Result;
use crate::backend::{Handle, Kept};

const STATUS_ACTIVE: c_uint = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as c_uint;
const NO_DESTRUCTOR_SYNC: c_uint = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as c_uint;

pub(super) struct Capture {
    pub id: u64,
    graph: CUgraph,
}

type GetCaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut c_uint,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut usize,
) -> CUresult;

/// `None` also for a capture that has been invalidated, in which every launch fails.
pub(super) fn being_captured(context: &Context, stream: Handle) -> Result<Option<Capture>> {
    // SAFETY: that is the signature in cuda.h.
    static GET_INFO: Versioned<GetCaptureInfo> = unsafe { Versioned::new(c"cuStreamGetCaptureInfo") };
    let mut status = 0;
    let mut capture = Capture { id: 0, graph: ptr::null_mut() };
    context.enter(|| {
        // SAFETY: the stream is live, and each pointer is a valid destination or may be null.
        GET_INFO.call(|get| unsafe {
            get(stream as CUstream, &mut status, &mut capture.id, &mut capture.graph, ptr::null_mut(), ptr::null_mut())
        })
    })?;
    Ok((status == STATUS_ACTIVE).then_some(capture))
}

impl Capture {
    /// Puts `kept` in a user object. The driver destroys that after the graph, its copies and their launches.
    pub fn hold(&self, context: &Context, kept: Kept) -> Result<()> {
        let adopted_context = context.id.filter(|_| context.is_adopted());
        let held = Box::into_raw(Box::new(Held { kept, adopted_context }));
        let mut object = ptr::null_mut();
        // SAFETY: `held` goes to the destructor or, without an object, is freed here. The graph lives until its
        // capture ends, and the reference that is released is the one that the object starts with.
        context.enter(|| unsafe {
            call!(cuUserObjectCreate(&mut object, held.cast(), Some(destroy), 1, NO_DESTRUCTOR_SYNC))
                .inspect_err(|_| drop(Box::from_raw(held)))?;
            let retained = call!(cuGraphRetainUserObject(self.graph, object, 1, 0));
            retained.and(call!(cuUserObjectRelease(object, 1)))
        })
    }
}
