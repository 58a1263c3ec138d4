//! The mock [device](crate::device) as a pager's back end. Time passes at every call, and a call can fail.

use std::cell::{RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;

use restow_storage::StorageError;
use restow_storage::paging::{FrameSide, Paging, PieceId};

use crate::device::{BLOCK, Device, Event, Job, Place};

type Result<T> = std::result::Result<T, StorageError>;

/// What another thread of the program does while the pager is in a call.
pub(crate) type Intruder = Rc<RefCell<Option<Box<dyn FnMut()>>>>;

pub(crate) struct BackEnd(pub(crate) Rc<RefCell<Device>>, pub(crate) Intruder);

pub(crate) struct Frame {
    /// `None` once a piece has taken the memory.
    memory: Option<usize>,
    device: Rc<RefCell<Device>>,
}

impl Drop for Frame {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.filter(|_| !std::thread::panicking()) {
            let mut device = self.device.borrow_mut();
            assert!(!device.is_in_a_job(memory), "a frame was dropped during its copy");
            device.memories.remove(&memory);
        }
    }
}

impl BackEnd {
    /// Starts a call that can fail.
    fn call(&self) -> Result<RefMut<'_, Device>> {
        if let Ok(Some(intrude)) = self.1.try_borrow_mut().as_deref_mut() {
            intrude();
        }
        let mut device = self.0.borrow_mut();
        device.let_time_pass();
        device.counts.calls += 1;
        match device.failing_calls.contains(&device.counts.calls) {
            true => Err(StorageError::Driver("a planned failure".into())),
            false => Ok(device),
        }
    }

    fn frame(&self, memory: usize) -> Frame {
        Frame { memory: Some(memory), device: self.0.clone() }
    }
}

impl Paging for BackEnd {
    type Frame = Frame;
    type Event = Event;

    fn start(&self) -> Vec<PieceId> {
        let mut device = self.0.borrow_mut();
        device.is_paged = true;
        let mut pieces: Vec<_> = device.places.values().map(|it| it.piece).collect();
        pieces.sort_by_key(|it| it.serial);
        pieces.dedup();
        pieces
    }

    fn pieces_behind(&self, addresses: Range<u64>) -> Vec<PieceId> {
        let device = self.0.borrow();
        device.places_behind(&addresses).iter().map(|it| device.places[it].piece).collect()
    }

    fn is_backed(&self, piece: PieceId) -> bool {
        self.0.borrow().pieces.get(&piece.serial).is_some_and(|it| it.memory.is_some())
    }

    fn unit(&self) -> u64 {
        BLOCK
    }

    fn can_pack(&self) -> bool {
        !self.0.borrow().packed_eighths.is_empty()
    }

    fn changes(&self) -> u64 {
        self.0.borrow().changes
    }

    fn device_bytes(&self) -> u64 {
        self.0.borrow().bytes_on(FrameSide::Device)
    }

    fn detach(&self, piece: PieceId) -> Result<Option<Frame>> {
        drop(self.call()?);
        self.0.borrow_mut().places.values_mut().for_each(|it| it.is_mapped &= it.piece != piece);
        // A failure here leaves the piece with its memory, and unmapped.
        let mut device = self.call()?;
        // The storage may have made a view of it meanwhile.
        device.places.values_mut().for_each(|it| it.is_mapped &= it.piece != piece);
        let memory = device.pieces.get_mut(&piece.serial).map(|it| it.memory.take());
        Ok(memory.map(|it| self.frame(it.expect("only a backed piece is detached"))))
    }

    fn attach(&self, piece: PieceId, mut frame: Frame) -> Option<Frame> {
        let mut device = self.0.borrow_mut();
        device.let_time_pass();
        let memory = frame.memory.unwrap();
        assert!(!device.is_in_a_job(memory), "a frame was attached during its copy");
        assert_eq!(device.memories[&memory].words.len() as u64 * crate::device::WORD, piece.size);
        let Some(piece) = device.pieces.get_mut(&piece.serial) else { return Some(frame) };
        assert_eq!(std::mem::replace(&mut piece.memory, frame.memory.take()), None);
        None
    }

    fn open(&self, addresses: Range<u64>) -> Result<()> {
        let starts = self.0.borrow().places_behind(&addresses);
        for start in starts {
            let device = &mut *self.call()?;
            let is_backed = |it: &&mut Place| device.pieces[&it.piece.serial].memory.is_some();
            let place = device.places.get_mut(&start).filter(is_backed);
            place.ok_or(StorageError::Invalid("a vacant piece was opened"))?.is_mapped = true;
        }
        Ok(())
    }

    fn create_frame(&self, size: u64, side: FrameSide) -> Result<Frame> {
        let mut device = self.call()?;
        let held = device.bytes_on(FrameSide::Device) + size;
        if side == FrameSide::Host {
            device.counts.host_frames += 1;
        } else {
            assert!(held <= device.limit, "the pager went over its limit");
            if held > device.capacity {
                device.counts.driver_refusals += 1;
                return Err(StorageError::OutOfMemory);
            }
        }
        Ok(self.frame(device.create_memory(size, side)))
    }

    unsafe fn save(&self, frame: &Frame, host: &[Range<u64>]) -> Result<Event> {
        Ok(self.call()?.queue(0, Job::Save(frame.memory.unwrap(), host.to_vec())))
    }

    unsafe fn load(&self, frame: &Frame, host: &[Range<u64>]) -> Result<Event> {
        Ok(self.call()?.queue(1, Job::Load(frame.memory.unwrap(), host.to_vec())))
    }

    unsafe fn examine(&self, frame: &Frame, prints: u64, size_at: Option<u64>) -> Result<Event> {
        Ok(self.call()?.queue(2, Job::Examine(frame.memory.unwrap(), prints, size_at)))
    }

    unsafe fn pack(&self, plain: &Frame, packed: &Frame) -> Result<Event> {
        Ok(self.call()?.queue(2, Job::Pack(plain.memory.unwrap(), packed.memory.unwrap())))
    }

    unsafe fn unpack(&self, packed: &Frame, plain: &Frame) -> Result<Event> {
        Ok(self.call()?.queue(3, Job::Unpack(plain.memory.unwrap(), packed.memory.unwrap())))
    }

    fn has_passed(&self, &(stream, jobs): &Event) -> Result<bool> {
        Ok(self.call()?.streams[stream].finished >= jobs)
    }
}
