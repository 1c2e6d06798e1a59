//! Captures, graphs, and the user objects that they keep alive.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;

use super::{Out, exports, give};
use crate::state::{CAPTURE_MODE, Capture, Context, Graph, Handle, RELAXED, Work, find, insert, remove};
use crate::status::{Result, Status, require};

const NO_DESTRUCTOR_SYNC: u32 = 1;
const GRAPH_USER_OBJECT_MOVE: u32 = 1;

thread_local! {
    /// Whether a user object's destructor is running, which may not call the driver.
    pub(super) static IN_DESTRUCTOR: Cell<bool> = const { Cell::new(false) };
}

type Destructor = unsafe extern "C" fn(usize);

pub(crate) struct UserObject {
    pointer: usize,
    destroy: Destructor,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        IN_DESTRUCTOR.set(true);
        // SAFETY: whoever created the object asked for this call.
        unsafe { (self.destroy)(self.pointer) };
        IN_DESTRUCTOR.set(false);
    }
}

/// Takes `count` of the application's references to a user object.
fn take_references(context: &mut Context, object: Handle, count: u32) -> Result<Vec<Arc<UserObject>>> {
    let references = find(&mut context.user_objects, object)?;
    let left = references.len().checked_sub(count as usize).filter(|_| count > 0).ok_or(Status::InvalidValue)?;
    let taken = references.split_off(left);
    context.user_objects.retain(|_, references| !references.is_empty());
    Ok(taken)
}

fn status_of(capture: Option<&Capture>) -> u32 {
    capture.map_or(0, |capture| 1 + u32::from(capture.broken))
}

exports! {
    fn cuThreadExchangeStreamCaptureMode(_, mode: Option<&mut u32>) {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Status::InvalidValue)?;
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamIsCapturing(driver, stream: Handle, status: Out<u32>) {
        give(status, status_of(find(&mut driver.context()?.streams, stream)?.capture.as_ref()))
    }

    fn cuStreamGetCaptureInfo_v2(
        driver, stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, nodes: usize, node_count: usize,
    ) {
        require(nodes == 0 && node_count == 0, Status::NotSupported)?;
        let capture = find(&mut driver.context()?.streams, stream)?.capture.as_ref();
        if let Some(capture) = capture.filter(|capture| !capture.broken) {
            id.map(|id| id.write(capture.graph as u64));
            graph.map(|graph| graph.write(capture.graph));
        }
        give(status, status_of(capture))
    }

    fn cuStreamBeginCapture_v2(driver, stream: Handle, mode: u32) {
        require(stream != 0, Status::CaptureUnsupported)?;
        require(mode <= RELAXED, Status::InvalidValue)?;
        let context = driver.context()?;
        let capture = &mut find(&mut context.streams, stream)?.capture;
        require(capture.is_none(), Status::IllegalState)?;
        let graph = insert(&mut context.graphs, Graph::default());
        *capture = Some(Capture { thread: thread::current().id(), mode, broken: false, graph, work: Vec::new() });
        Ok(())
    }

    fn cuStreamEndCapture(driver, stream: Handle, handle: Out<Handle>) {
        let context = driver.context()?;
        let capture = find(&mut context.streams, stream)?.capture.take().ok_or(Status::IllegalState)?;
        let graph = context.graphs.remove(&capture.graph).ok_or(Status::InvalidHandle)?;
        require(capture.mode == RELAXED || capture.thread == thread::current().id(), Status::CaptureWrongThread)?;
        require(!capture.broken, Status::CaptureInvalidated)?;
        context.graphs.insert(capture.graph, Graph { work: capture.work, ..graph });
        give(handle, capture.graph)
    }

    fn cuGraphInstantiateWithFlags(driver, executable: Out<Handle>, graph: Handle, _flags: u64) {
        let context = driver.context()?;
        let graph = find(&mut context.graphs, graph)?.clone();
        give(executable, insert(&mut context.executables, graph))
    }

    fn cuGraphLaunch(driver, executable: Handle, stream: Handle) {
        let context = driver.context()?;
        context.forbid_capture(stream)?;
        let Graph { work, objects } = find(&mut context.executables, executable)?.clone();
        work.into_iter().chain([Work::Release(objects)]).try_for_each(|work| context.queue(stream, work))
    }

    fn cuUserObjectCreate(
        driver, object: Out<Handle>, pointer: usize, destroy: Option<Destructor>, count: u32, flags: u32,
    ) {
        require(count > 0 && flags == NO_DESTRUCTOR_SYNC, Status::InvalidValue)?;
        let objects = &mut driver.context()?.user_objects;
        let created = Arc::new(UserObject { pointer, destroy: destroy.ok_or(Status::InvalidValue)? });
        give(object, insert(objects, vec![created; count as usize]))
    }

    fn cuUserObjectRelease(driver, object: Handle, count: u32) {
        take_references(driver.context()?, object, count).map(drop)
    }

    fn cuGraphRetainUserObject(driver, graph: Handle, object: Handle, count: u32, flags: u32) {
        require(count > 0 && flags <= GRAPH_USER_OBJECT_MOVE, Status::InvalidValue)?;
        let context = driver.context()?;
        let reference = find(&mut context.user_objects, object)?[0].clone();
        find(&mut context.graphs, graph)?.objects.push(reference);
        if flags == GRAPH_USER_OBJECT_MOVE { take_references(context, object, count).map(drop) } else { Ok(()) }
    }

    fn cuGraphDestroy(driver, graph: Handle) {
        remove(&mut driver.context()?.graphs, graph)
    }

    fn cuGraphExecDestroy(driver, executable: Handle) {
        remove(&mut driver.context()?.executables, executable)
    }
}
