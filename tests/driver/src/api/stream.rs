//! Streams and events.

use super::{Out, exports, give};
use crate::state::{Context, Event, Handle, Stream, Work, current_context, find, insert, remove};
use crate::status::{Result, Status, require};

fn complete(context: &mut Context, event: Handle) -> Result {
    match *find(&mut context.events, event)? {
        Event::Queued { stream } => context.drain(stream),
        _ => Ok(()),
    }
}

fn time_of(context: &mut Context, event: Handle) -> Result<f64> {
    match *find(&mut context.events, event)? {
        Event::Fresh => Err(Status::InvalidHandle),
        Event::Queued { .. } => Err(Status::NotReady),
        Event::Done { microseconds } => Ok(microseconds),
    }
}

exports! {
    fn cuStreamCreate(driver, handle: Out<Handle>, flags: u32) {
        require(flags <= 1, Status::InvalidValue)?;
        let mut stream = Stream::default();
        stream.non_blocking = flags == 1;
        give(handle, insert(&mut driver.context()?.streams, stream))
    }

    fn cuStreamDestroy_v2(driver, stream: Handle) {
        let context = driver.context()?;
        require(stream != 0, Status::InvalidHandle)?;
        context.drain(stream)?;
        remove(&mut context.streams, stream)
    }

    fn cuStreamGetCtx(driver, stream: Handle, context: Out<Handle>) {
        if driver.context()?.streams.contains_key(&stream) {
            return give(context, current_context());
        }
        let owner = driver.contexts.iter().find(|(_, context)| context.streams.contains_key(&stream));
        give(context, *owner.ok_or(Status::InvalidHandle)?.0)
    }

    fn cuStreamSynchronize(driver, stream: Handle) {
        let context = driver.context_outside_capture()?;
        context.forbid_capture(stream)?;
        context.drain(stream)
    }

    fn cuStreamWaitEvent(driver, stream: Handle, event: Handle, _flags: u32) {
        let context = driver.context()?;
        context.forbid_capture(stream)?;
        complete(context, event)
    }

    fn cuEventCreate(driver, event: Out<Handle>, _flags: u32) {
        give(event, insert(&mut driver.context()?.events, Event::Fresh))
    }

    fn cuEventDestroy_v2(driver, event: Handle) {
        remove(&mut driver.context()?.events, event)
    }

    fn cuEventRecord(driver, event: Handle, stream: Handle) {
        let context = driver.context()?;
        context.forbid_capture(stream)?;
        *find(&mut context.events, event)? = Event::Queued { stream };
        context.queue(stream, Work::Record(event))
    }

    fn cuEventSynchronize(driver, event: Handle) {
        complete(driver.context_outside_capture()?, event)
    }

    fn cuEventElapsedTime(driver, milliseconds: Out<f32>, start: Handle, end: Handle) {
        let context = driver.context()?;
        give(milliseconds, ((time_of(context, end)? - time_of(context, start)?) / 1e3) as f32)
    }
}
