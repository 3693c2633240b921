//! The table of settings, for Python.

use std::ffi::OsString;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use tpu_dist_settings::form::Value;
use tpu_dist_settings::{Env, vars};

use crate::mesh::invalid;

/// The value of the variable `name`, if it is `given` so. `None` means that it is unset.
#[pyfunction]
fn parse_setting(py: Python, name: &str, given: OsString) -> PyResult<Py<PyAny>> {
    let row = vars::TABLE.iter().find(|row| row.name() == name);
    let row = row.ok_or_else(|| PyKeyError::new_err(format!("{name} is not in the table of settings")))?;
    match row.read(&given).map_err(invalid)? {
        None => Ok(py.None()),
        Some(Value::Switch(is_on)) => is_on.into_py_any(py),
        Some(Value::Number(number)) => number.into_py_any(py),
        Some(Value::Seconds(seconds)) => seconds.into_py_any(py),
        Some(Value::Text(text)) => text.into_py_any(py),
        Some(Value::List(items)) => items.into_py_any(py),
    }
}

#[derive(IntoPyObject)]
struct Row {
    name: &'static str,
    expected: String,
    default: Option<&'static str>,
}

#[pyfunction]
fn settings_table() -> Vec<Row> {
    let rows = vars::TABLE.iter();
    rows.map(|row| Row { name: row.name(), expected: row.expected(), default: row.default() }).collect()
}

/// A sentence for each unknown `TPU_DIST_` variable. A bad value is a `ValueError`.
#[pyfunction]
fn audit_settings() -> PyResult<Vec<String>> {
    let env = Env::of_process();
    tpu_dist_settings::check(&env).map_err(invalid)?;
    Ok(tpu_dist_settings::unknown_names(&env).into_iter().map(tpu_dist_settings::describe_unknown).collect())
}

pub(crate) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(parse_setting, module)?)?;
    module.add_function(wrap_pyfunction!(settings_table, module)?)?;
    module.add_function(wrap_pyfunction!(audit_settings, module)?)
}
