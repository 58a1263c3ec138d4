//! Matrices of `f32`, and the operations on them.
//!
//! Each operation ends in [`Runtime::launch`]. Shapes are asserted, and they keep each kernel inside its buffers.

use std::fmt;

use ash::vk;
use restow::{Access, Capture, Config, Error, Handle, Manager, NewPages, Request, Result};
use restow_vulkan::VulkanStorage;

use crate::Device;
use crate::kernels::{Kernel, Launch};
use crate::memory::{self, Memory, descriptor};

/// As in map.comp and sum.comp.
const GROUP_ELEMENTS: u32 = 4096;
/// The side of matmul.comp's tile, and attend.comp's head and chunk.
pub(crate) const TILE: u32 = 64;
/// The groups that every device allows along one axis.
const MOST_GROUPS: u32 = 65_535;

/// A row-major matrix. Clones share its memory, and no operation changes it under another owner,
/// apart from those named `_into`.
#[derive(Clone, Debug)]
pub struct Tensor {
    handle: Handle,
    rows: u32,
    columns: u32,
}

/// A factor of a product.
#[derive(Clone, Copy, Debug)]
pub struct Factor<'a> {
    tensor: &'a Tensor,
    shape: [u32; 2],
    strides: [u32; 2],
}

impl Tensor {
    /// Its rows and columns.
    pub fn shape(&self) -> [u32; 2] {
        [self.rows, self.columns]
    }

    /// Its transpose, for a product.
    pub fn t(&self) -> Factor<'_> {
        Factor { tensor: self, shape: [self.columns, self.rows], strides: [1, self.columns] }
    }

    fn count(&self) -> u32 {
        self.rows * self.columns
    }
}

impl<'a> From<&'a Tensor> for Factor<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { tensor, shape: tensor.shape(), strides: [tensor.columns, 1] }
    }
}

/// The operations of map.comp, in its order.
#[derive(Clone, Copy)]
enum Op {
    Copy,
    AddScaled,
    Softsign,
    SoftsignBack,
    Random,
}

/// Where a kernel writes.
#[derive(Clone, Copy)]
enum Target<'a> {
    /// A new tensor of this shape and label.
    New([u32; 2], &'a str),
    Existing(&'a Tensor, Access),
}

/// A reusable command buffer, what keeps the addresses in it good, and the stream that it was recorded for.
#[derive(Debug)]
pub struct Graph(Capture, vk::CommandBuffer, usize);

fn request([rows, columns]: [u32; 2], label: &str) -> Request<'_> {
    let count = rows.checked_mul(columns).expect("kernels index with 32 bits");
    Request::new(4 * u64::from(count)).label(label)
}

/// Records tensor operations for one device. Each panics on shapes that do not suit it, and
/// returns the manager's errors.
pub struct Runtime {
    memory: Memory,
    /// The stream that operations go to.
    lane: usize,
    may_move: bool,
    in_place: u64,
}

#[expect(clippy::missing_errors_doc, reason = "they are the same for all, and said on the type")]
impl Runtime {
    /// A runtime that holds no memory yet. Unless it `may_move`, no request moves anything.
    pub fn new(device: &Device, config: Config, may_move: bool) -> Result<Self> {
        Ok(Self { memory: memory::open(device, config)?, lane: 0, may_move, in_place: 0 })
    }

    /// Its memory manager, for scopes, reports and cleanups.
    pub fn manager(&self) -> &Manager<VulkanStorage> {
        self.memory.manager()
    }

    /// How many operations have reused an operand's memory for their result.
    pub fn in_place(&self) -> u64 {
        self.in_place
    }

    /// Hands what has been recorded to the device.
    pub fn submit(&mut self) -> Result<()> {
        self.memory.submit()
    }

    /// Records `work` on the second stream, so that it runs beside what the first has been given.
    pub fn beside<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let lane = std::mem::replace(&mut self.lane, 1);
        let made = work(self);
        self.lane = lane;
        made
    }

    /// A tensor with unspecified values.
    pub fn empty(&mut self, shape @ [rows, columns]: [u32; 2], label: &str) -> Result<Tensor> {
        let stream = self.memory.stream(self.lane)?;
        let request = request(shape, label).stream(&stream).wait(true);
        let handle = if self.may_move {
            self.memory.reserve(self.lane, request)?
        } else if let Some(handle) = self.manager().try_reserve(request)? {
            handle
        } else {
            self.memory.with_queue(|manager, _| manager.reserve(request))?
        };
        Ok(Tensor { handle, rows, columns })
    }

    /// Rows of `columns` values from the host.
    pub fn upload(&mut self, values: &[f32], columns: u32, label: &str) -> Result<Tensor> {
        let count = u32::try_from(values.len()).expect("kernels index with 32 bits");
        assert!(count.is_multiple_of(columns), "{count} values are not rows of {columns}");
        let tensor = self.empty([count / columns, columns], label)?;
        self.memory.write(&tensor.handle, 0, bytemuck::cast_slice(values))?;
        Ok(tensor)
    }

    /// Adds rows to a tensor that has no clone, and keeps its values.
    pub fn add_rows(&mut self, tensor: &mut Tensor, rows: u32) -> Result<()> {
        assert!(tensor.handle.can_mut(), "a clone would keep the old shape");
        let count =
            (tensor.rows + rows).checked_mul(tensor.columns).expect("kernels index with 32 bits");
        self.memory.resize(&tensor.handle, 4 * u64::from(count))?;
        tensor.rows += rows;
        Ok(())
    }

    /// Waits for a tensor's values.
    pub fn read(&mut self, tensor: &Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; tensor.count() as usize];
        self.memory.read(&tensor.handle, 0, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// Uniform values around 0, which depend on `seed` alone.
    pub fn random(
        &mut self,
        shape: [u32; 2],
        variance: f32,
        seed: u32,
        label: &str,
    ) -> Result<Tensor> {
        let (count, bound) = (shape[0] * shape[1], (3.0 * variance).sqrt());
        self.map(Op::Random, count, bound, [seed, 0], &[], Target::New(shape, label))
    }

    /// `a + scale * b`.
    pub fn add(&mut self, a: Tensor, scale: f32, b: &Tensor) -> Result<Tensor> {
        self.elementwise(Op::AddScaled, a, scale, Some(b))
    }

    /// `a / (1 + |a|)`.
    pub fn softsign(&mut self, a: Tensor) -> Result<Tensor> {
        self.elementwise(Op::Softsign, a, 0.0, None)
    }

    /// Takes a gradient back through the [`softsign`](Self::softsign) that gave `output`.
    pub fn softsign_back(&mut self, gradient: Tensor, output: &Tensor) -> Result<Tensor> {
        self.elementwise(Op::SoftsignBack, gradient, 0.0, Some(output))
    }

    /// Copies `count` values between two tensors, starting at the given one of each.
    pub fn copy_into(
        &mut self,
        (target, to): (&Tensor, u32),
        (source, from): (&Tensor, u32),
        count: u32,
    ) -> Result<()> {
        for (tensor, start) in [(target, to), (source, from)] {
            assert!(start.checked_add(count).is_some_and(|end| end <= tensor.count()));
        }
        let access = if count == target.count() { Access::Overwrite } else { Access::Write };
        let target = Target::Existing(target, access);
        self.map(Op::Copy, count, 0.0, [from, to], &[source], target).map(drop)
    }

    /// The product, whose columns must be a multiple of 64.
    pub fn matmul<'a>(
        &mut self,
        a: impl Into<Factor<'a>>,
        b: impl Into<Factor<'a>>,
    ) -> Result<Tensor> {
        let (a, b) = (a.into(), b.into());
        let ([m, k], [b_rows, n]) = (a.shape, b.shape);
        assert!(k == b_rows && n.is_multiple_of(TILE), "{:?} times {:?}", a.shape, b.shape);
        let arguments = &[m, n, k, a.strides[0], a.strides[1], b.strides[0], b.strides[1]];
        let groups = [n / TILE, m.div_ceil(TILE)];
        let launch = Launch { kernel: Kernel::Matmul, groups, arguments };
        self.launch(launch, &[a.tensor, b.tensor], Target::New([m, n], "product"))
    }

    /// The sum of the squares, as a tensor of one value.
    pub fn sum_of_squares(&mut self, a: &Tensor) -> Result<Tensor> {
        let mut sums = self.partial_sums(a, true)?;
        while sums.count() > 1 {
            sums = self.partial_sums(&sums, false)?;
        }
        Ok(sums)
    }

    /// Attention with heads of 64, into `row` of `target`. The query starts that row of `queries`.
    /// Each of the cache's first `tokens` rows is a key and then a value.
    pub fn attend_into(
        &mut self,
        target: &Tensor,
        row: u32,
        queries: &Tensor,
        (cache, tokens): (&Tensor, u32),
    ) -> Result<()> {
        let width = target.columns;
        assert!(width.is_multiple_of(TILE) && cache.columns == 2 * width && tokens <= cache.rows);
        assert!(queries.columns.is_multiple_of(width) && row < queries.rows.min(target.rows));
        let (heads, chunks) = (width / TILE, tokens.div_ceil(TILE));
        let parts = Target::New([heads * chunks, TILE + 1], "attention");

        let arguments = &[tokens, width, row * queries.columns];
        let launch = Launch { kernel: Kernel::Attend, groups: [heads, chunks], arguments };
        let parts = self.launch(launch, &[queries, cache], parts)?;
        let arguments = &[chunks, row * width];
        let launch = Launch { kernel: Kernel::Merge, groups: [heads, 1], arguments };
        self.launch(launch, &[&parts], Target::Existing(target, Access::Write)).map(drop)
    }

    /// Fills each row of `target` with the embedding of the token that has that row's largest logit.
    pub fn sample_into(
        &mut self,
        target: &Tensor,
        logits: &Tensor,
        embeddings: &Tensor,
    ) -> Result<()> {
        assert_eq!(target.shape(), [logits.rows, embeddings.columns]);
        assert_eq!(logits.columns, embeddings.rows);
        let arguments = &embeddings.shape();
        let launch = Launch { kernel: Kernel::Sample, groups: [target.rows, 1], arguments };
        let target = Target::Existing(target, Access::Overwrite);
        self.launch(launch, &[logits, embeddings], target).map(drop)
    }

    /// Records what `work` does without running it. Each [replay](Self::replay) reads the same
    /// tensors afresh, and refills those that `work` made.
    pub fn capture<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(Graph, T)> {
        self.memory.begin_capture(NewPages::Allow)?;
        self.memory.commands(self.lane).begin_reusable()?;
        let made = work(self);
        let (capture, commands) =
            (self.memory.end_capture()?, self.memory.commands(self.lane).end()?);
        Ok((Graph(capture, commands, self.lane), made?))
    }

    /// Runs one of this runtime's captures.
    pub fn replay(&mut self, &Graph(ref capture, commands, lane): &Graph) -> Result<()> {
        self.memory.replay(lane, capture)?;
        // SAFETY: the capture kept its addresses good until now, and the lane does from here on.
        Ok(unsafe { self.memory.commands(lane).execute(commands) }?)
    }

    /// Works in `a`'s memory if nobody else can see it.
    fn elementwise(&mut self, op: Op, a: Tensor, scale: f32, b: Option<&Tensor>) -> Result<Tensor> {
        let b = b.unwrap_or(&a);
        assert_eq!(a.shape(), b.shape());
        let target = if self.memory.can_mut(&a.handle) {
            self.in_place += 1;
            Target::Existing(&a, Access::Overwrite)
        } else {
            Target::New(a.shape(), "elementwise")
        };
        self.map(op, a.count(), scale, [0, 0], &[&a, b], target)
    }

    fn map(
        &mut self,
        op: Op,
        count: u32,
        scale: f32,
        [from, to]: [u32; 2],
        inputs: &[&Tensor],
        target: Target<'_>,
    ) -> Result<Tensor> {
        let arguments = &[op as u32, count, scale.to_bits(), from, to];
        let groups = [count.div_ceil(GROUP_ELEMENTS), 1];
        self.launch(Launch { kernel: Kernel::Map, groups, arguments }, inputs, target)
    }

    fn partial_sums(&mut self, a: &Tensor, squared: bool) -> Result<Tensor> {
        let groups = [a.count().div_ceil(GROUP_ELEMENTS), 1];
        let launch =
            Launch { kernel: Kernel::Sum, groups, arguments: &[a.count(), squared.into()] };
        self.launch(launch, &[a], Target::New(groups, "sum"))
    }

    /// Runs a kernel that reads up to two tensors, and returns the tensor that it writes.
    fn launch(
        &mut self,
        launch: Launch<'_>,
        inputs: &[&Tensor],
        target: Target<'_>,
    ) -> Result<Tensor> {
        let shape @ [rows, columns] = match target {
            // `prepare` may move, so a runtime that must not reserves its result beforehand.
            Target::New(shape, label) if !self.may_move => {
                let result = self.empty(shape, label)?;
                return self.launch(launch, inputs, Target::Existing(&result, Access::Overwrite));
            }
            Target::New(shape, _) => shape,
            Target::Existing(tensor, _) => tensor.shape(),
        };
        let too_large = |[rows, columns]: [u32; 2]| {
            4 * u64::from(rows) * u64::from(columns) > self.manager().limits().max_binding_size
        };
        if inputs.iter().map(|it| it.shape()).chain([shape]).any(too_large)
            || launch.groups.iter().any(|&groups| groups > MOST_GROUPS)
        {
            return Err(Error::Invalid("a tensor is too large for one dispatch on this device"));
        }
        let mut operands: Vec<_> = inputs.iter().map(|it| (&it.handle, Access::Read)).collect();
        let mut results = Vec::new();
        match target {
            Target::New(shape, label) => results.push(request(shape, label)),
            Target::Existing(tensor, access) => operands.push((&tensor.handle, access)),
        }
        let mut operation = self.memory.prepare(self.lane, &operands, &results)?;
        let places = &operation.places;
        // Every kernel binds two inputs and a target. An input that it lacks is not read.
        let last = places.len() - 1;
        let buffers = [0, last.saturating_sub(1), last].map(|at| descriptor(&places[at]));
        // SAFETY: each operation has checked its shapes, and the lane or the capture keeps the buffers.
        unsafe { self.memory.commands(self.lane).dispatch(launch, &buffers) }?;
        let handle = operation.results.pop().unwrap_or_else(|| operands[last].0.clone());
        Ok(Tensor { handle, rows, columns })
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("manager", self.manager()).finish_non_exhaustive()
    }
}
