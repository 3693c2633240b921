//! The seam between the process group and a core.

use tpu_dist_collectives::{Module, TensorType};

use crate::{Memory, Packing, Result};

/// Compiles and runs modules on this process's one device, in the order of the calls.
pub trait Executor: Send + Sync + 'static {
    /// A tensor on the device.
    type Buffer: Send + Sync + 'static;
    /// A compiled module.
    type Program: Send + Sync;

    /// Where this process's device stands in the device assignment that `compile` uses.
    fn position(&self) -> Result<u32>;

    /// Compiles for one replica, with a partition on every device of the job.
    fn compile(&self, module: &Module) -> Result<Self::Program>;

    /// Puts a small tensor on the device.
    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Self::Buffer>;

    /// Launches a program. It need not wait for it.
    fn run(&self, program: &Self::Program, inputs: &[&Self::Buffer]) -> Result<Vec<Self::Buffer>>;

    /// Gives a test, which does not wait, of whether the launch that makes `result` has finished.
    fn watch(&self, result: &Self::Buffer) -> Box<dyn Fn() -> Result<bool> + Send + Sync>;

    /// Returns once every launch so far has finished or failed. It is called on a thread of its own, to tell
    /// whether the device is stuck.
    fn drain(&self);
}

/// A call's tensors, which can be handed over for either route.
pub trait Operands<B> {
    /// For the device: a buffer for each slot of `packing`.
    fn pack(&mut self, packing: &Packing) -> Result<Vec<B>>;

    /// For the host: copies of the inputs, and room for the outputs.
    fn stage(&mut self) -> Result<Memory>;

    /// Whether the caller will at once wait for the call, with no timeout.
    fn will_wait(&self) -> bool {
        false
    }
}
