//! `tpu_dist._native`, the private extension behind the Python package. `_native.pyi` lists what it offers.

mod check;
mod device;
mod errors;
mod frontend;
mod group;
mod launch;
mod mesh;
mod site;
mod tensors;
mod whole;
mod world;

use std::path::PathBuf;

use pyo3::prelude::*;

/// This process's counters.
#[pyfunction]
fn stats() -> Vec<(&'static str, u64)> {
    tpu_dist_process_group::stats()
}

/// The diagnosis of the flight records in `folder`.
#[pyfunction]
fn report(py: Python, folder: PathBuf) -> PyResult<String> {
    // This must work without torch, which the package's own exception classes need.
    py.detach(|| tpu_dist_process_group::report(&folder))
        .map_err(|error| pyo3::exceptions::PyValueError::new_err(error.to_string()))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    if let Ok(filter) = std::env::var("TPU_DIST_LOG") {
        // A program that embeds Python may have set a subscriber of its own.
        let _ = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).try_init();
    }
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("VECTOR_UNIT", tpu_dist_fabric::vector_unit())?;
    module.add("SHARED_BYTES_PER_RANK", tpu_dist_fabric::SHARED_BYTES_PER_RANK)?;
    module.add_function(wrap_pyfunction!(stats, module)?)?;
    module.add_function(wrap_pyfunction!(report, module)?)?;
    module.add_function(wrap_pyfunction!(site::skip_frames_under, module)?)?;
    module.add_function(wrap_pyfunction!(site::call_site, module)?)?;
    module.add_function(wrap_pyfunction!(tensors::are_on_tpu, module)?)?;
    module.add_class::<world::World>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<group::Work>()?;
    module.add_class::<device::Device>()?;
    module.add_class::<device::Graph>()?;
    launch::register(module)?;
    mesh::register(module)?;
    check::register(module)
}
