//! The executor for a core that speaks PJRT itself.

use std::sync::Arc;

use parking_lot::Mutex;
use tpu_dist_collectives::{DeviceId, Module, TensorType, WorldRank};
use tpu_dist_fabric::TICK;
use tpu_dist_pjrt::{Buffer, Client, CompileOptions, Executable, Program, Value};
use tpu_dist_topology::DeviceRecord;

use super::executor::{Executor, Transfers};
use crate::error::{Error, Result};

/// Runs modules through a PJRT client that drives one device.
pub struct PjrtExecutor {
    client: Client,
    assignment: Vec<DeviceId>,
    position: u32,
    last_result: Mutex<Option<Arc<Buffer>>>,
    compiles_for_subgroups: bool,
}

impl PjrtExecutor {
    /// Assigns the job's devices in the order of their ids.
    pub fn new(client: Client) -> Result<Self> {
        let mut assignment: Vec<DeviceId> = client.devices()?.iter().map(|device| device.id).collect();
        assignment.sort_unstable();
        let position = match &client.local_devices()?[..] {
            [own] => assignment.partition_point(|&id| id < own.id) as u32,
            several => {
                return Err(Error::Invalid(format!(
                    "a rank drives one device, but this client has {}",
                    several.len()
                )));
            }
        };
        Ok(Self {
            client,
            assignment,
            position,
            last_result: Mutex::new(None),
            compiles_for_subgroups: false,
        })
    }

    /// Says that the plugin runs a module with collectives on any subset of its devices. libtpu does only for some.
    pub fn with_subgroup_modules(self) -> Self {
        Self { compiles_for_subgroups: true, ..self }
    }
}

impl Executor for PjrtExecutor {
    type Buffer = Arc<Buffer>;
    type Program = Executable;

    fn position(&self) -> Result<u32> {
        Ok(self.position)
    }

    fn device(&self, rank: WorldRank) -> Result<Option<DeviceRecord>> {
        let Some(own) = self.client.local_devices()?.pop() else { return Ok(None) };
        let Some(Value::Ints(coords)) = own.attributes.get("coords") else { return Ok(None) };
        let number = |name: &str| match own.attributes.get(name) {
            Some(&Value::Int(number)) => number as u32,
            _ => 0,
        };
        Ok(Some(DeviceRecord {
            rank: rank.0,
            id: own.id.0,
            kind: own.kind.clone(),
            slice: number("slice_index"),
            coords: [0, 1, 2].map(|dim| coords.get(dim).map_or(0, |&at| at as u32)),
            core: number("core_on_chip"),
        }))
    }

    fn compile(&self, module: &Module) -> Result<Executable> {
        Ok(self
            .client
            .compile(Program::Mlir(module.text.as_bytes()), &CompileOptions::spmd(&self.assignment))?)
    }

    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Arc<Buffer>> {
        Ok(Arc::new(self.client.upload(0, ty, bytes)?))
    }

    fn run(&self, program: &Executable, inputs: &[&Arc<Buffer>]) -> Result<Vec<Arc<Buffer>>> {
        let results = program.run(&[inputs.iter().map(|&input| &**input).collect()])?;
        let results: Vec<_> = results.into_iter().flatten().map(Arc::new).collect();
        *self.last_result.lock() = results.first().cloned();
        Ok(results)
    }

    fn watch(&self, result: &Arc<Buffer>) -> Box<dyn Fn() -> Result<bool> + Send + Sync> {
        let result = result.clone();
        Box::new(move || Ok(result.is_ready()?))
    }

    fn drain(&self) {
        let last = self.last_result.lock().clone();
        while last.as_ref().is_some_and(|result| matches!(result.is_ready(), Ok(false))) {
            std::thread::sleep(TICK);
        }
    }

    fn transfers(&self) -> Option<&dyn Transfers<Arc<Buffer>, Executable>> {
        self.client.has_transfers().then_some(self)
    }
}

impl Transfers<Arc<Buffer>, Executable> for PjrtExecutor {
    fn receive(&self, ty: &TensorType) -> Result<(Arc<Buffer>, Vec<u8>)> {
        let (buffer, descriptor) = self.client.receive(0, ty)?;
        Ok((Arc::new(buffer), descriptor))
    }

    fn wait(&self, buffer: &Arc<Buffer>) -> Result<()> {
        Ok(buffer.wait()?)
    }

    fn send(&self, buffer: &Arc<Buffer>, descriptor: &[u8]) -> Result<()> {
        Ok(buffer.send(descriptor)?)
    }

    fn download(&self, buffer: &Arc<Buffer>) -> Result<Vec<u8>> {
        Ok(buffer.download()?)
    }

    fn compile_for(&self, module: &Module, positions: &[u32]) -> Result<Executable> {
        let devices: Vec<DeviceId> =
            positions.iter().map(|&position| self.assignment[position as usize]).collect();
        Ok(self.client.compile(Program::Mlir(module.text.as_bytes()), &CompileOptions::spmd(&devices))?)
    }

    fn run_apart(&self, program: &Executable, inputs: &[&Arc<Buffer>]) -> Result<Vec<Arc<Buffer>>> {
        self.run(program, inputs)
    }

    fn compiles_for_subgroups(&self) -> bool {
        self.compiles_for_subgroups
    }
}
