//! The program's allocations: making them, freeing them, and finding them for the stock runtime.

use std::ops::Range;
use std::sync::Arc;

use cubecl_common::bytes::Bytes;
use cubecl_core::zspace::striding::try_check_contiguous_row_major_strides;
use cubecl_environment::backtrace::BackTrace;
use cubecl_runtime::server::{self, BufferBinding, CopyDescriptor, IoError, ServerError};
use restow::{
    Access, Binding, Config, Handle, Lifetime, Manager, Request, Resident, Resolved, Stream,
};

use crate::back_end::SharedBackEnd;
use crate::copies::Copies;
use crate::error::Error;
use crate::host_memory;
use crate::kernels;
use crate::order::{Kind, Lane, Source};
use crate::pages::Pages;
use crate::refusals::{Cause, Refusals, StandIn, server_error};
use crate::stock::Stock;
use crate::stock_server::{narrowed, slice};
use crate::table::{Allocation, Search, Table};
use crate::taints::{Tainted, Taints};
use crate::work::{Operand, OperandRef, PerOperand};

/// Drops are looked for whenever this fraction of the live bytes has been allocated since the last look.
const SEARCH_FRACTION: u64 = 64;
/// At a peak it is this fraction, which is the most by which dropped bytes can raise that peak.
const SEARCH_FRACTION_AT_PEAK: u64 = 1024;

pub(crate) struct Memory {
    pub(crate) stock: Stock,
    pub(crate) manager: Manager<Pages>,
    pub(crate) copies: Copies,
    /// The stock runtime's queue, as the manager knows it while the [order](crate::order) is tracking.
    stream: Stream,
    pub(crate) refusals: Refusals,
    pub(crate) known: Known,
    /// Whether restow has ever marked an allocation as failed. Until then none is looked for.
    has_marked: bool,
}

/// What is known to be live.
#[derive(Debug, Default)]
pub(crate) struct Known {
    pub(crate) table: Table,
    taints: Taints,
    /// These count what was dropped since the last search.
    bytes: u64,
    peak_bytes: u64,
    bytes_since_search: u64,
}

impl Known {
    fn free_dropped(&mut self, stock: &Stock, search: Search) {
        self.bytes -= self.table.free_dropped(search);
        self.bytes_since_search = 0;
        self.taints.release(stock);
    }

    /// A peak must not count dropped bytes, or the manager would plan for too much.
    fn wants_search(&self, size: u64) -> bool {
        if self.bytes.saturating_add(size) > self.peak_bytes {
            return self.bytes_since_search.saturating_add(size)
                > self.bytes / SEARCH_FRACTION_AT_PEAK;
        }
        self.bytes_since_search > self.bytes / SEARCH_FRACTION
    }

    fn add(&mut self, size: u64) {
        self.bytes += size;
        self.bytes_since_search += size;
        self.peak_bytes = self.peak_bytes.max(self.bytes);
    }
}

/// A handle with memory, or else what stands in for it.
type Found = Result<Handle, BufferBinding>;

impl Memory {
    pub(crate) fn new(
        stock: Stock,
        back_end: SharedBackEnd,
        config: Config,
    ) -> Result<Self, Error> {
        let config = config.spill_by_default(host_memory::for_spilling());
        let mut manager = Manager::new(Pages::new(stock.clone(), back_end.clone()), config)?;
        let [copies, fetch, copy_out] = [None, Some(Lane::ToDevice), Some(Lane::ToHost)]
            .map(|lane| Copies::new(&stock, &back_end, lane));
        copies.try_out(manager.limits().alignment)?;
        if stock.order.has_lanes() && manager.report().host_cap.is_some() {
            manager = manager.with_spill_queues(fetch, copy_out)?;
        }
        let stream = manager.stream(stock.clock(Source::Stock(Kind::Launch)))?;
        let (refusals, known) = Default::default();
        Ok(Self { stock, manager, copies, stream, refusals, known, has_marked: false })
    }

    pub(crate) fn free_all_dropped(&mut self) {
        self.known.free_dropped(&self.stock, Search::All);
    }

    /// Runs a call of the manager's that may want room. Before it is refused, every drop is looked for.
    fn with_room<T>(&mut self, call: impl Fn(&mut Self) -> restow::Result<T>) -> restow::Result<T> {
        let outcome = call(self).or_else(|error| match error {
            restow::Error::Full(_) => {
                self.free_all_dropped();
                self.take_over_failures();
                call(self)
            }
            other => Err(other),
        });
        self.stock.return_dropped_pages();
        outcome
    }

    /// Makes an allocation, and gives it memory at once. A refusal stays with it.
    pub(crate) fn allocate(
        &mut self,
        owner: server::Handle,
        lifetime: Lifetime,
    ) -> Result<(), ServerError> {
        let (size, stream) = (owner.size(), owner.stream);
        match self.reserve(size, lifetime) {
            Ok(handle) => {
                self.known.table.insert(owner.memory, size, lifetime, stream, Some(handle));
                Ok(())
            }
            Err(error) => {
                self.known.table.insert(owner.memory.clone(), size, lifetime, stream, None);
                let stand_in = self.refuse_for_good(&owner.binding(), &error);
                self.check_places(vec![stand_in])
            }
        }
    }

    /// Gives an allocation its memory, unless it has some. A refusal stays with it.
    pub(crate) fn find(&mut self, binding: &BufferBinding) -> Found {
        let Some(allocation) = self.known.table.get(&binding.memory) else {
            let (reason, backtrace) = ("restow did not allocate it".into(), BackTrace::capture());
            return Err(
                self.stand_in(ServerError::from(IoError::NotFound { reason, backtrace }).into())
            );
        };
        let (size, lifetime) = match allocation {
            Allocation { refusal: Some(stand_in), .. } => return Err(stand_in.clone()),
            Allocation { handle: Some(handle), .. } => return Ok(handle.clone()),
            Allocation { size, lifetime, .. } => (*size, *lifetime),
        };
        let reserved = self.reserve(size, lifetime);
        let handle = reserved.map_err(|error| self.refuse_for_good(binding, &error))?;
        let allocation = self.known.table.get(&binding.memory).expect("the binding keeps it");
        Ok(allocation.handle.insert(handle).clone())
    }

    fn reserve(&mut self, size: u64, lifetime: Lifetime) -> restow::Result<Handle> {
        self.known.table.note_operation();
        if self.known.wants_search(size) {
            self.known.free_dropped(&self.stock, Search::Affordable);
        }
        // The manager has a short path for a request that names nothing but its size.
        let request = match lifetime {
            Lifetime::Transient => Request::new(size).addressable(),
            _ => Request::new(size).addressable().lifetime(lifetime),
        };
        let reserved = self.with_room(|Self { manager, copies, known, stock, stream, .. }| {
            // Without a stream, the host would wait for the copies that make room.
            let request = if stock.order.is_tracking() { request.stream(stream) } else { request };
            manager.reserve_reclaiming(request, copies, || {
                known.free_dropped(stock, Search::Affordable)
            })
        });
        reserved.inspect(|_| self.known.add(size))
    }

    /// Leaves an allocation without memory, and returns what stands in for it from now on.
    fn refuse_for_good(&mut self, binding: &BufferBinding, error: &restow::Error) -> BufferBinding {
        let stand_in = self.refuse(binding, error);
        self.fail(binding, &stand_in);
        stand_in
    }

    /// What stands in for an allocation that got no place on the device.
    fn refuse(&mut self, binding: &BufferBinding, error: &restow::Error) -> BufferBinding {
        let number = self.known.table.get(&binding.memory).map_or(0, |it| it.number);
        let cause = self.refusals.cause_of(error, number, binding.size);
        self.stand_in(cause)
    }

    pub(crate) fn stand_in(&mut self, cause: Cause) -> BufferBinding {
        self.refusals.stand_in(&self.stock, cause)
    }

    /// Marks bytes that the stock runtime cannot, since they are on the host or nowhere.
    pub(crate) fn fail(&mut self, binding: &BufferBinding, stand_in: &BufferBinding) {
        let Some(allocation) = self.known.table.get(&binding.memory) else { return };
        let cause = Arc::new(StandIn(stand_in.clone()));
        let mark = |handle| self.manager.mark_failed_with(handle, binding.range(), cause).ok();
        match allocation.handle.as_ref().and_then(mark) {
            Some(()) => self.has_marked = true,
            None => _ = allocation.refusal.get_or_insert_with(|| stand_in.clone()),
        }
    }

    /// Where the operands of one piece of work lie. The work must be handed over before any other call here.
    /// An operand that could not be had on the device gets a stand-in, for which the stock runtime refuses
    /// the work.
    pub(crate) fn locate(&mut self, operands: &[OperandRef<'_>]) -> PerOperand<BufferBinding> {
        self.known.table.note_operation();
        self.note_uses_of_tainted(operands.iter().map(|it| (it.binding, Some(it.binding.range()))));
        self.locate_if_ready(operands).unwrap_or_else(|| self.make_ready_and_locate(operands))
    }

    /// The short way, for operands that are all on the device.
    fn locate_if_ready(&self, operands: &[OperandRef<'_>]) -> Option<PerOperand<BufferBinding>> {
        let mut wanted = PerOperand::new();
        for operand in operands {
            wanted.push((self.known.table.placed(&operand.binding.memory)?, operand.access));
        }
        let _resident = match self.manager.follows_operations() {
            true => Some(self.manager.try_make_resident(&wanted).ok()??),
            false => None,
        };
        self.locate_together(&wanted, operands)
    }

    #[cold]
    fn make_ready_and_locate(&mut self, operands: &[OperandRef<'_>]) -> PerOperand<BufferBinding> {
        let found: Vec<_> = operands.iter().map(|it| self.find(it.binding)).collect();
        let uses = found.iter().zip(operands);
        let wanted = uses.clone().filter_map(|(found, it)| Some((found.as_ref().ok()?, it.access)));
        let wanted: Vec<_> = wanted.collect();
        let fetched = self.fetch(&wanted);
        if fetched.is_ok()
            && wanted.len() == operands.len()
            && let Some(places) = self.locate_together(&wanted, operands)
        {
            return places;
        }

        let locate = |(found, operand): (&Found, &OperandRef<'_>)| {
            let handle = match found {
                Ok(handle) => handle,
                Err(stand_in) => return stand_in.clone(),
            };
            self.locate_one(handle, operand).unwrap_or_else(|error| {
                let stand_in =
                    self.refuse(operand.binding, fetched.as_ref().err().unwrap_or(&error));
                if operand.is_result {
                    self.fail(operand.binding, &stand_in);
                }
                stand_in
            })
        };
        uses.map(locate).collect()
    }

    /// Resolves resident operands, or returns `None` if any has failed or cannot be resolved.
    fn locate_together(
        &self,
        wanted: &[(&Handle, Access)],
        operands: &[OperandRef<'_>],
    ) -> Option<PerOperand<BufferBinding>> {
        if self.has_marked && wanted.iter().any(|(handle, _)| !self.marks(handle).is_empty()) {
            return None;
        }
        let Self { manager, stream, stock, .. } = self;
        let resolved = if stock.order.is_tracking() {
            let mut batch = manager.begin(stream).ok()?;
            let resolved = manager.resolve_all_in(&mut batch, wanted).ok()?;
            manager.submit(batch, |waits, end| stock.order.before_launch(waits, end.value)).ok()?;
            resolved
        } else {
            manager.resolve_all(wanted).ok()?
        };
        let mut places = PerOperand::new();
        for (at, operand) in resolved.into_iter().zip(operands) {
            places.push(place(at, operand.binding.range()));
        }
        Some(places)
    }

    /// The bytes that a read asks for, if they are on the host and lie end to end.
    pub(crate) fn read_parked(
        &mut self,
        what: &CopyDescriptor,
    ) -> Option<Result<Bytes, ServerError>> {
        let handle = self.find(&what.handle).ok()?;
        let is_parked = self.manager.location(&handle) == Err(restow::Error::Parked);
        let is_contiguous =
            || try_check_contiguous_row_major_strides(&what.shape, &what.strides).is_ok();
        (is_parked && is_contiguous()).then(|| {
            let mut bytes = vec![0; what.shape.iter().product::<usize>() * what.elem_size];
            let read =
                self.manager.read(&handle, what.handle.range().start, &mut bytes, &mut self.copies);
            read.map(|()| Bytes::from_bytes_vec(bytes)).map_err(|error| server_error(&error))
        })
    }

    fn fetch(&mut self, operands: &[(&Handle, Access)]) -> restow::Result<Resident> {
        self.with_room(|Self { manager, copies, known, stock, .. }| {
            // All work has been submitted. What was dropped should not be carried to the host.
            let look_for_drops = || {
                known.free_dropped(stock, Search::Affordable);
                Ok(())
            };
            Ok(manager.prepare(operands, &[], copies, look_for_drops)?.0)
        })
    }

    fn locate_one(
        &mut self,
        handle: &Handle,
        operand: &OperandRef<'_>,
    ) -> restow::Result<BufferBinding> {
        let marks = self.marks(handle);
        // Marked bytes cannot be resolved for reading. An overwrite stays one, since it was not fetched.
        let is_refused = operand.access == Access::Read && !marks.is_empty();
        let access = if is_refused { Access::Write } else { operand.access };
        let whole = self.whole(handle, access)?;
        if !marks.is_empty() {
            // The stock runtime takes them over, now that it can.
            let exact_bytes = match &marks[..] {
                [(bytes, _)] => Some(bytes.clone()).filter(|it| *it == operand.binding.range()),
                _ => None,
            };
            for (bytes, stand_in) in marks {
                kernels::pass_on_failure(&self.stock, stand_in, slice(&whole, bytes));
            }
            self.manager.clear_failure(handle, ..)?;
            self.known.taints.note_use(handle.id(), exact_bytes.clone());
            self.note_failures_of(operand.binding, exact_bytes);
        }
        Ok(slice(&whole, operand.binding.range()))
    }

    /// Has the stock runtime take over the marks of pinned allocations, so that a replay can clear them.
    pub(crate) fn hand_over_marks(&mut self, bindings: &[BufferBinding]) {
        if self.has_marked {
            let operands = bindings.iter().map(|it| Operand::input(it, Access::Write));
            self.locate(&operands.collect::<Vec<_>>());
        }
    }

    /// All of an allocation that is on the device, with its padding.
    pub(crate) fn whole(&self, handle: &Handle, access: Access) -> restow::Result<BufferBinding> {
        let at = self.manager.resolve_for(handle, access)?;
        let padded = at.size.max(1).next_multiple_of(self.manager.limits().alignment);
        Ok(place(at, 0..padded))
    }

    /// The bytes that restow has marked, each with its stand-in.
    fn marks(&self, handle: &Handle) -> Vec<(Range<u64>, BufferBinding)> {
        let failures = self.has_marked.then(|| self.manager.failures(handle).ok()).flatten();
        let stand_in = |it: restow::Failure| {
            Some((it.range(), it.cause().downcast_ref::<StandIn>()?.0.clone()))
        };
        failures.into_iter().flatten().filter_map(stand_in).collect()
    }

    /// Call for the operands of work that the stock runtime may have failed, before anything moves.
    pub(crate) fn note_failures(&mut self, bindings: &[BufferBinding]) {
        bindings.iter().for_each(|it| self.note_failures_of(it, Some(it.range())));
        // One allocation may be among them twice, with different bytes.
        self.note_uses_of_tainted(bindings.iter().map(|it| (it, Some(it.range()))));
    }

    /// The same for a graph's allocations, of which any bytes may have failed.
    pub(crate) fn note_failures_anywhere_in(&mut self, bindings: &[BufferBinding]) {
        bindings.iter().for_each(|it| self.note_failures_of(it, None));
    }

    fn note_failures_of(&mut self, binding: &BufferBinding, exact_bytes: Option<Range<u64>>) {
        let Some(handle) = self.known.table.placed(&binding.memory) else { return };
        if self.known.taints.place_of(handle.id()).is_none()
            && let Ok(place) = self.whole(handle, Access::Write)
            && self.stock.check(vec![place.clone()]).is_err()
            && let Ok(pin) = self.manager.bind(handle)
        {
            let owner = binding.memory.downgrade();
            self.known.taints.insert(Tainted { pin, place, owner, exact_bytes });
        }
    }

    fn note_uses_of_tainted<'a>(
        &mut self,
        uses: impl Iterator<Item = (&'a BufferBinding, Option<Range<u64>>)>,
    ) {
        let Known { table, taints, .. } = &mut self.known;
        if !taints.is_empty() {
            for (binding, bytes) in uses {
                table.placed(&binding.memory).inspect(|it| taints.note_use(it.id(), bytes));
            }
        }
    }

    /// Turns the stock runtime's failures into marks of the manager's, so that their allocations can leave.
    fn take_over_failures(&mut self) {
        let alignment = self.manager.limits().alignment;
        // Clearing a failure binds its bytes, and writes a word of them.
        let can_clear =
            |it: &Range<u64>| it.start.is_multiple_of(alignment) && it.end >= it.start + 4;
        for (tainted, bytes) in self.known.taints.take_exact(can_clear) {
            let failed = slice(&tainted.place, bytes.clone());
            let Err(error) = self.check_places(vec![failed.clone()]) else { continue };
            let cause = Arc::new(StandIn(self.stand_in(error.into())));
            if self.manager.mark_failed_with(tainted.pin.handle(), bytes, cause).is_ok() {
                self.has_marked = true;
                kernels::clear_failures(&self.stock, failed);
            } else {
                self.known.taints.insert(tainted);
            }
        }
    }

    /// Whether failed work has left any of these bytes wrong. It fetches nothing.
    pub(crate) fn check<'a>(
        &mut self,
        bindings: impl IntoIterator<Item = &'a BufferBinding>,
    ) -> Result<(), ServerError> {
        let mut suspects = Vec::new();
        for binding in bindings {
            let asked = binding.range();
            match self.find(binding) {
                Err(stand_in) => suspects.push(stand_in),
                Ok(handle) => {
                    let marks = self.marks(&handle).into_iter();
                    let marks =
                        marks.filter(|(it, _)| it.start.max(asked.start) < it.end.min(asked.end));
                    suspects.extend(marks.map(|(_, stand_in)| stand_in));
                    let tainted = self.known.taints.place_of(handle.id());
                    suspects.extend(tainted.map(|whole| slice(whole, asked)));
                }
            }
        }
        if suspects.is_empty() { Ok(()) } else { self.check_places(suspects) }
    }

    pub(crate) fn check_places(&self, places: Vec<BufferBinding>) -> Result<(), ServerError> {
        self.stock.check(places).map_err(|error| self.refusals.explain(error))
    }

    /// Keeps an allocation that was just [located](Self::locate) alive and in place.
    pub(crate) fn pin(&mut self, binding: &BufferBinding) -> Result<Binding, ServerError> {
        self.stock.order.expect_unseen_work();
        self.note_uses_of_tainted([(binding, None)].into_iter());
        match self.find(binding) {
            Ok(handle) => self.manager.bind(&handle).map_err(|error| server_error(&error)),
            Err(stand_in) => Err(self.check_places(vec![stand_in]).expect_err("it has no memory")),
        }
    }

    /// Runs a call that gives memory back, and waits until the driver has it.
    pub(crate) fn give_back<T>(
        &mut self,
        call: impl FnOnce(&Manager<Pages>, &mut Copies) -> restow::Result<T>,
    ) -> restow::Result<T> {
        self.free_all_dropped();
        self.take_over_failures();
        self.known.peak_bytes = self.known.bytes;
        let outcome = call(&self.manager, &mut self.copies);
        self.stock.clean();
        outcome.and_then(|value| self.manager.synchronize().map(|()| value))
    }
}

/// Some bytes of a resolved allocation, as the stock runtime knows them.
fn place(at: Resolved<Option<BufferBinding>>, bytes: Range<u64>) -> BufferBinding {
    let page = at.buffer.expect("device memory lies in a page of the stock runtime's");
    narrowed(page, at.offset + bytes.start..at.offset + bytes.end)
}
