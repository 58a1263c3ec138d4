//! Matrices of `f32`, and the operations on them.
//!
//! An operation reserves its result before it resolves anything, since reserving may submit the
//! batch and move what it used. Shapes are asserted, and they keep each kernel inside its buffers.

use std::fmt;

use restow::{Access, Config, Error, Handle, Manager, Result};
use restow_vulkan::VulkanStorage;

use crate::Device;
use crate::kernels::{Kernel, Launch};
use crate::memory::{Glue, Graph};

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

/// Records tensor operations for one device. Each panics on shapes that do not suit it, and
/// returns the manager's errors.
pub struct Runtime {
    glue: Glue,
    in_place: u64,
}

#[expect(clippy::missing_errors_doc, reason = "they are the same for all, and said on the type")]
impl Runtime {
    /// A runtime that holds no memory yet. Unless it `may_move`, no request moves anything.
    pub fn new(device: &Device, config: Config, may_move: bool) -> Result<Self> {
        Ok(Self { glue: Glue::new(device, config, may_move)?, in_place: 0 })
    }

    /// Its memory manager, for scopes, reports and cleanups.
    pub fn manager(&self) -> &Manager<VulkanStorage> {
        &self.glue.manager
    }

    /// How many operations have reused an operand's memory for their result.
    pub fn in_place(&self) -> u64 {
        self.in_place
    }

    /// Hands what has been recorded to the device.
    pub fn submit(&mut self) -> Result<()> {
        self.glue.submit()
    }

    /// A tensor with unspecified values.
    pub fn empty(&mut self, [rows, columns]: [u32; 2], label: &str) -> Result<Tensor> {
        let count = rows.checked_mul(columns).expect("kernels index with 32 bits");
        Ok(Tensor { handle: self.glue.reserve(4 * u64::from(count), label)?, rows, columns })
    }

    /// Rows of `columns` values from the host. They travel on the second stream.
    pub fn upload(&mut self, values: &[f32], columns: u32, label: &str) -> Result<Tensor> {
        let count = u32::try_from(values.len()).expect("kernels index with 32 bits");
        assert!(count.is_multiple_of(columns), "{count} values are not rows of {columns}");
        let handle = self.glue.upload(bytemuck::cast_slice(values), label)?;
        Ok(Tensor { handle, rows: count / columns, columns })
    }

    /// Waits for a tensor's values.
    pub fn read(&mut self, tensor: &Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; tensor.count() as usize];
        self.glue.read(&tensor.handle, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// Uniform values around 0, which depend on `seed` alone.
    pub fn random(
        &mut self,
        shape: [u32; 2],
        variance: f32,
        seed: u32,
        label: &str,
    ) -> Result<Tensor> {
        let (result, bound) = (self.empty(shape, label)?, (3.0 * variance).sqrt());
        self.map(Op::Random, result.count(), bound, [seed, 0], [&result; 3])?;
        Ok(result)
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
        self.map(Op::Copy, count, 0.0, [from, to], [source, source, target])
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
        let result = self.empty([m, n], "product")?;
        let arguments = &[m, n, k, a.strides[0], a.strides[1], b.strides[0], b.strides[1]];
        let groups = [n / TILE, m.div_ceil(TILE)];
        let launch = Launch { kernel: Kernel::Matmul, groups, arguments };
        self.launch(launch, [a.tensor, b.tensor, &result], Access::Overwrite).map(|()| result)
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
        let parts = self.empty([heads * chunks, TILE + 1], "attention")?;

        let arguments = &[tokens, width, row * queries.columns];
        let launch = Launch { kernel: Kernel::Attend, groups: [heads, chunks], arguments };
        self.launch(launch, [queries, cache, &parts], Access::Overwrite)?;
        let arguments = &[chunks, row * width];
        let launch = Launch { kernel: Kernel::Merge, groups: [heads, 1], arguments };
        self.launch(launch, [&parts, &parts, target], Access::Write)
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
        self.launch(launch, [logits, embeddings, target], Access::Overwrite)
    }

    /// Records what `work` does without running it. Each [replay](Self::replay) reads the same
    /// tensors afresh, and refills those that `work` made.
    pub fn capture<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(Graph, T)> {
        self.glue.begin_capture()?;
        let made = work(self);
        Ok((self.glue.end_capture()?, made?))
    }

    /// Runs one of this runtime's captures.
    pub fn replay(&mut self, graph: &Graph) -> Result<()> {
        assert!(self.glue.recording.is_none(), "a capture cannot replay another");
        self.glue.replay(graph)
    }

    /// Works in `a`'s memory if nobody else can see it.
    fn elementwise(&mut self, op: Op, a: Tensor, scale: f32, b: Option<&Tensor>) -> Result<Tensor> {
        let b = b.unwrap_or(&a);
        assert_eq!(a.shape(), b.shape());
        let fresh = if self.glue.can_mut(&a.handle) {
            None
        } else {
            Some(self.empty(a.shape(), "elementwise")?)
        };
        self.in_place += u64::from(fresh.is_none());
        self.map(op, a.count(), scale, [0, 0], [&a, b, fresh.as_ref().unwrap_or(&a)])?;
        Ok(fresh.unwrap_or(a))
    }

    fn map(
        &mut self,
        op: Op,
        count: u32,
        scale: f32,
        [from, to]: [u32; 2],
        tensors: [&Tensor; 3],
    ) -> Result<()> {
        let arguments = &[op as u32, count, scale.to_bits(), from, to];
        let groups = [count.div_ceil(GROUP_ELEMENTS), 1];
        let access = if count == tensors[2].count() { Access::Overwrite } else { Access::Write };
        self.launch(Launch { kernel: Kernel::Map, groups, arguments }, tensors, access)
    }

    fn partial_sums(&mut self, a: &Tensor, squared: bool) -> Result<Tensor> {
        let groups = [a.count().div_ceil(GROUP_ELEMENTS), 1];
        let sums = self.empty(groups, "sum")?;
        let launch =
            Launch { kernel: Kernel::Sum, groups, arguments: &[a.count(), squared.into()] };
        self.launch(launch, [a, a, &sums], Access::Overwrite).map(|()| sums)
    }

    /// Runs a kernel that reads two tensors, and has `access` to a third.
    fn launch(&mut self, launch: Launch<'_>, tensors: [&Tensor; 3], access: Access) -> Result<()> {
        let [a, b, result] = tensors.map(|tensor| &tensor.handle);
        let operands = [(a, Access::Read), (b, Access::Read), (result, access)];
        let _resident = self.glue.make_resident(&operands)?;
        let buffers = [
            self.glue.resolve(a, Access::Read)?,
            self.glue.resolve(b, Access::Read)?,
            self.glue.resolve(result, access)?,
        ];
        let (size, limit) = (buffers.map(|buffer| buffer.range), self.manager().limits());
        if size.iter().any(|&size| size > limit.max_binding_size)
            || launch.groups.iter().any(|&groups| groups > MOST_GROUPS)
        {
            return Err(Error::Invalid("a tensor is too large for one dispatch on this device"));
        }
        // SAFETY: each operation has checked its shapes, and the batch or capture keeps the buffers.
        Ok(unsafe { self.glue.compute.commands.dispatch(launch, &buffers) }?)
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("manager", self.manager()).finish_non_exhaustive()
    }
}
