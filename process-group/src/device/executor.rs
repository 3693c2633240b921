//! The seam between the process group and a core.

use tpu_dist_collectives::{Module, TensorType, WorldRank};
use tpu_dist_topology::DeviceRecord;

use crate::call::packing::Packing;
use crate::error::Result;
use crate::runtime::host::Memory;

/// A point in a device's work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// The end of all that it has been given so far.
    BeforeLaunch,
    /// The end of this thread's newest launch.
    AfterLaunch,
}

/// Compiles and runs modules on this process's one device, in the order of the calls.
pub trait Executor: Send + Sync + 'static {
    /// A tensor on the device.
    type Buffer: Send + Sync + 'static;
    /// A compiled module.
    type Program: Send + Sync;

    /// Where this process's device stands in the device assignment that `compile` uses.
    fn position(&self) -> Result<u32>;

    /// This process's device, as that of `rank`. Unless every rank gives one, no module's form depends on the slice.
    fn device(&self, _rank: WorldRank) -> Result<Option<DeviceRecord>> {
        Ok(None)
    }

    /// Compiles for one replica, with a partition on every device of the job.
    fn compile(&self, module: &Module) -> Result<Self::Program>;

    /// Puts a tensor on the device.
    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Self::Buffer>;

    /// Launches a program. It need not wait for it.
    fn run(&self, program: &Self::Program, inputs: &[&Self::Buffer]) -> Result<Vec<Self::Buffer>>;

    /// Gives a test, which does not wait, of whether the launch that makes `result` has finished.
    fn watch(&self, result: &Self::Buffer) -> Box<dyn Fn() -> Result<bool> + Send + Sync>;

    /// Gives such a test for all the work that the device has been given so far, if the core has events. It is
    /// called after each launch, and the test from any thread. With none, `watch` and `drain` stand in.
    fn record_event(&self) -> Option<Box<dyn Fn() -> Result<bool> + Send + Sync>> {
        None
    }

    /// Runs `action` on any thread as soon as the device has reached `moment`, and after the actions before it. It must
    /// not launch what the program has deferred. A core that cannot tell drops it, and its launches are then not timed.
    /// `shown_as` is the name of a call that [is profiled](Operands::is_profiled).
    fn notify(
        &self,
        _moment: Moment,
        _shown_as: Option<&str>,
        _action: Box<dyn FnOnce() + Send>,
    ) -> Result<()> {
        Ok(())
    }

    /// Returns once every launch so far has finished or failed. It is called on a thread of its own.
    fn drain(&self);

    /// The core's transfers between devices, if it has them. [`DeviceRoute::start`](crate::DeviceRoute::start) asks
    /// once the runtime has started. With none, what no module can take goes through host memory.
    fn transfers(&self) -> Option<&dyn Transfers<Self::Buffer, Self::Program>> {
        None
    }
}

/// What a core can do without the rest of the job's devices. It is called from several threads at once.
pub trait Transfers<B, P>: Sync {
    /// Makes a buffer for another device to fill, and the descriptor that its process needs for that: 64 KiB at most.
    fn receive(&self, ty: &TensorType) -> Result<(B, Vec<u8>)>;

    /// Waits until a buffer has been filled, or computed.
    fn wait(&self, buffer: &B) -> Result<()>;

    /// Fills the buffer of `descriptor`, which has the same type, and waits until the data has left. Only
    /// [`end_transfers`](crate::end_transfers) gives a descriptor of this process's own device.
    fn send(&self, buffer: &B, descriptor: &[u8]) -> Result<()>;

    /// A buffer's elements in row-major order.
    fn download(&self, buffer: &B) -> Result<Vec<u8>>;

    /// Compiles for the devices at `positions` alone, with a partition on each. That is only ever this process's own,
    /// unless the core [`compiles_for_subgroups`](Self::compiles_for_subgroups).
    fn compile_for(&self, module: &Module, positions: &[u32]) -> Result<P>;

    /// Launches such a program. It need not wait for it.
    fn run_apart(&self, program: &P, inputs: &[&B]) -> Result<Vec<B>>;

    /// Whether some devices can run a module with collectives while the rest do not. A group then launches one, in
    /// place of a ring of transfers. It must be the same on every rank.
    fn compiles_for_subgroups(&self) -> bool {
        false
    }
}

/// A call's tensors, which can be handed over for either route.
pub trait Operands<B> {
    /// For the device: a buffer for each slot of `packing`.
    fn pack(&mut self, packing: &Packing) -> Result<Vec<B>>;

    /// For the host: copies of the inputs, and room for the outputs.
    fn stage(&mut self) -> Result<Memory>;

    /// For a ring of transfers: the same, as buffers in the default layout that keep their values whatever becomes of
    /// the tensors.
    fn pack_for_ring(&mut self, packing: &Packing) -> Result<Vec<B>> {
        self.pack(packing)
    }

    /// Where a ring's results go, from any thread, once it has ended. With nowhere, the call waits for them.
    fn destination(&mut self) -> Option<Box<dyn FnOnce(Vec<B>) + Send>> {
        None
    }

    /// Whether a profiler is watching. Every such launch is timed, where otherwise only a few are.
    fn is_profiled(&self) -> bool {
        false
    }

    /// Whether the caller will at once wait for the call, with no timeout.
    fn will_wait(&self) -> bool {
        false
    }

    /// Whether the module joins a graph whose device assignment is in rank order, not in that of
    /// [`Executor::position`].
    fn is_in_rank_order(&self) -> bool {
        false
    }
}
