//! A group's earlier calls. One that comes again is known by a glance at its tensors, and is not described anew.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tpu_dist_process_group::{Kind, Prepared};

use crate::device::Device;
use crate::group::Group;
use crate::operands::Shapes;

/// Past either, a group starts again. A call has a count for each member's part, and this many are about 16 MiB.
const MOST_PLANS: usize = 2048;
const MOST_PARTS: usize = 1 << 20;
/// How many plans may differ in nothing but what their guards tell apart. They are tried in turn.
const MOST_ALIKE: usize = 8;

/// All that a plan depends on, beside what its guard checks.
#[derive(PartialEq, Eq, Hash)]
pub struct Signature {
    pub kind: Kind,
    pub factor_bits: u64,
    pub timeout: Option<Duration>,
    pub site: Arc<str>,
    pub is_dispatched: bool,
    /// The size of each tensor's storage, which says whether the tensor is all of it.
    pub storage_bytes: Vec<usize>,
}

pub struct Plan {
    /// The `check` of one of torch's `TensorGuards`. In one call it compares the tensors' classes, dtypes, devices,
    /// shapes, strides and dispatch keys, and the keys that the thread includes.
    pub guard: Py<PyAny>,
    pub prepared: Prepared,
    /// With none, the tensors are contiguous in host memory.
    pub device: Option<Py<Device>>,
    pub shapes: Option<Arc<Shapes>>,
}

#[derive(Default)]
struct Kept {
    /// Newest first.
    alike: HashMap<Signature, Arc<[Arc<Plan>]>>,
    /// Of all that were added.
    plans: usize,
    parts: usize,
}

#[pyclass(frozen)]
pub struct Plans {
    pub group: Py<Group>,
    kept: Mutex<Kept>,
}

#[pymethods]
impl Plans {
    #[new]
    fn new(group: Py<Group>) -> Self {
        Self { group, kept: Mutex::default() }
    }

    fn __len__(&self) -> usize {
        self.kept.lock().alike.values().map(|alike| alike.len()).sum()
    }
}

impl Plans {
    pub fn find(&self, signature: &Signature, tensors: &Bound<PyTuple>) -> PyResult<Option<Arc<Plan>>> {
        let Some(alike) = self.kept.lock().alike.get(signature).cloned() else { return Ok(None) };
        for plan in alike.iter() {
            if plan.guard.bind(tensors.py()).call1(tensors)?.is_truthy()? {
                return Ok(Some(plan.clone()));
            }
        }
        Ok(None)
    }

    pub fn add(&self, signature: Signature, plan: Arc<Plan>) {
        let mut kept = self.kept.lock();
        let is_full = kept.plans >= MOST_PLANS || kept.parts >= MOST_PARTS;
        let old = is_full.then(|| std::mem::take(&mut *kept));
        kept.plans += 1;
        kept.parts += plan.prepared.parts();
        let alike = kept.alike.entry(signature).or_default();
        let newest = [plan].into_iter().chain(alike.iter().cloned()).take(MOST_ALIKE).collect();
        let replaced = std::mem::replace(alike, newest);
        // Dropping a Python object may run any code, so that comes after the lock.
        drop((kept, old, replaced));
    }
}
