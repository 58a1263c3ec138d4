//! Puts commands on streams, and runs them. Work runs only when the host waits for it or keeps asking,
//! and then only the work that this needs.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::captures::Capture;
use crate::commands::{Command, Point};
use crate::handle::Handle;
use crate::nodes::Node;
use crate::state::State;
use crate::status::{ILLEGAL_ADDRESS, INVALID_HANDLE, Outcome};
use crate::streams::Stream;

impl State {
    /// The stream that a handle names on a device. Null is that device's default stream.
    pub(crate) fn stream(&mut self, device: usize, handle: Handle) -> Outcome<&mut Stream> {
        if handle == 0 {
            return Ok(self
                .streams
                .entry(device)
                .or_insert(Stream { device, ..Stream::default() }));
        }
        let key = self.key_of(device, handle);
        let stream = self.streams.get_mut(&key).ok_or(INVALID_HANDLE)?;
        // The real driver reads freed memory here, and mostly crashes.
        assert!(stream.is_owned, "a stream was used after it was destroyed");
        Some(stream).filter(|it| it.device == device).ok_or(INVALID_HANDLE)
    }

    fn key_of(&self, device: usize, handle: Handle) -> Handle {
        if handle == 0 { device } else { *self.reused_streams.get(&handle).unwrap_or(&handle) }
    }

    pub(crate) fn push(&mut self, device: usize, handle: Handle, command: Command) -> Outcome {
        let stream = self.stream(device, handle)?;
        match &mut stream.capture {
            Some(capture) => capture.push(command)?,
            None => stream.waiting.push_back(command),
        }
        Ok(())
    }

    /// Pushes work that a capture also keeps as a node.
    pub(crate) fn push_node(
        &mut self,
        device: usize,
        handle: Handle,
        command: Command,
        node: impl FnOnce() -> Node,
    ) -> Outcome {
        self.push(device, handle, command)?;
        if let Some(Capture { graph: Some(graph), .. }) = &mut self.stream(device, handle)?.capture
        {
            graph.nodes.push(node().into());
        }
        Ok(())
    }

    pub(crate) fn end_of(&mut self, device: usize, handle: Handle) -> Outcome<Point> {
        let stream = self.stream(device, handle)?;
        if let Some(capture) = &mut stream.capture {
            return Err(capture.ruin());
        }
        let count = stream.finished + stream.waiting.len();
        Ok(Point { stream: self.key_of(device, handle), count })
    }

    pub(crate) fn has_passed(&self, point: Point) -> bool {
        self.streams[&point.stream].finished >= point.count
    }

    /// Runs what `point` needs. False if a closed gate holds some of that.
    pub(crate) fn run_to(&mut self, point: Point) -> bool {
        while !self.has_passed(point) {
            let stream = &self.streams[&point.stream];
            let (device, command) = (stream.device, stream.waiting[0].clone());
            let outcome = match command {
                _ if self.contexts[device].sticky.is_some() => Ok(true),
                Command::Run(job) => job.run(&self.memory).map(|()| true),
                Command::Wait(other) => Ok(self.run_to(other)),
                Command::Gate(word, _) if !self.memory.is_usable(word, 4) => Err(ILLEGAL_ADDRESS),
                // SAFETY: the word is mapped, and was checked to be aligned.
                Command::Gate(word, value) => Ok(value
                    <= unsafe { AtomicU32::from_ptr(word as *mut u32).load(Ordering::Acquire) }),
            };
            match outcome {
                Ok(true) => {}
                Ok(false) => return false,
                Err(error) => self.contexts[device].sticky = Some(error),
            }
            let stream = self.streams.get_mut(&point.stream).expect("streams are never removed");
            stream.waiting.pop_front();
            stream.finished += 1;
        }
        true
    }

    /// Runs all of a device's work, newest stream first. False if a closed gate holds some.
    pub(crate) fn run_everything(&mut self, device: usize) -> bool {
        self.all_ends(device).into_iter().all(|end| self.run_to(end))
    }

    /// The end of the work of each busy stream of a device, newest stream first.
    pub(crate) fn all_ends(&self, device: usize) -> Vec<Point> {
        let busy =
            self.streams.iter().filter(|(_, it)| it.device == device && !it.waiting.is_empty());
        let ends =
            busy.map(|(&stream, it)| Point { stream, count: it.finished + it.waiting.len() });
        ends.rev().collect()
    }

    pub(crate) fn captures(&mut self) -> impl Iterator<Item = &mut Capture> {
        self.streams.values_mut().filter_map(|stream| stream.capture.as_mut())
    }

    /// Starts a call that a graph could not repeat: one that allocates, frees, polls or waits.
    pub(crate) fn refuse_while_capturing(&mut self) -> Outcome {
        self.captures()
            .find(|it| it.binds_this_thread())
            .map_or(Ok(()), |capture| Err(capture.ruin()))
    }
}
