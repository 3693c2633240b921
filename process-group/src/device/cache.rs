//! The executor, with the modules and the small operands that it has been given.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use tpu_dist_collectives::{DType, GroupRank, Module, Operand, TensorType};

use crate::call::Call;
use crate::device::executor::Executor;
use crate::error::Result;
use crate::state::stats::Counter;

/// How many compiled modules are kept, and how many operands: a shape or a factor may change at every step.
const KEPT: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

type OperandKey = (Operand, [u8; 8]);

pub(crate) struct Compiled<P> {
    pub program: P,
    pub operand: Option<Operand>,
    pub outputs: Vec<TensorType>,
}

pub(crate) struct Cache<E: Executor> {
    pub executor: Arc<E>,
    /// By the digest of the collective and of the partition.
    programs: Mutex<LruCache<u128, Arc<Compiled<E::Program>>>>,
    /// By their bytes.
    operands: Mutex<LruCache<OperandKey, Arc<E::Buffer>>>,
}

impl<E: Executor> Cache<E> {
    pub fn new(executor: Arc<E>) -> Self {
        Self {
            executor,
            programs: Mutex::new(LruCache::new(KEPT)),
            operands: Mutex::new(LruCache::new(KEPT)),
        }
    }

    pub fn compiled(
        &self,
        key: u128,
        lower: impl FnOnce() -> Result<Module>,
        compile: impl FnOnce(&Module) -> Result<E::Program>,
    ) -> Result<Arc<Compiled<E::Program>>> {
        if let Some(compiled) = self.programs.lock().get(&key) {
            return Ok(compiled.clone());
        }
        let module = lower()?;
        let compiled = Arc::new(Compiled {
            program: compile(&module)?,
            operand: module.operand,
            outputs: module.outputs,
        });
        Counter::ModulesCompiled.add(1);
        // A core may run code of its own to drop a program, so that happens outside the lock.
        let _evicted = self.programs.lock().push(key, compiled.clone());
        Ok(compiled)
    }

    pub fn operand(&self, operand: Operand, me: GroupRank, call: &Call) -> Result<Arc<E::Buffer>> {
        let pair = |low: u32, high: u32| (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
        let (ty, bytes) = match operand {
            Operand::RankAndRoot => {
                (TensorType::new(DType::I32, [2]), pair(me.0, call.kind.root().unwrap_or(me).0))
            }
            Operand::Factor(DType::F64) => (TensorType::new(DType::F64, []), call.factor.to_le_bytes()),
            Operand::Factor(dtype) => (TensorType::new(dtype, []), pair((call.factor as f32).to_bits(), 0)),
        };
        if let Some(buffer) = self.operands.lock().get(&(operand, bytes)) {
            return Ok(buffer.clone());
        }
        let buffer = Arc::new(self.executor.upload(&ty, &bytes[..ty.count() * ty.dtype.size()])?);
        let _evicted = self.operands.lock().push((operand, bytes), buffer.clone());
        Ok(buffer)
    }
}
