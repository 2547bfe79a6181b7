//! `sandbank._native`: the Rust client, as the `sandbank` Python package calls it.
//!
//! Nothing here is public to Python users. Requests arrive and replies leave as plain dicts with
//! the fields of `sandbank_api`. The interpreter's lock is never held while waiting.

mod call;
mod client;
mod command;
mod convert;
mod files;
mod handles;
mod sandbox;
mod streams;

use pyo3::prelude::*;

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    sandbank_api::parse_size(text).map_err(convert::exception)
}

#[pyfunction]
fn path_from_wire(text: &str) -> Vec<u8> {
    sandbank_api::RawPath::from_wire(text).into_bytes()
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", sandbank_api::VERSION)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)?;
    module.add_function(wrap_pyfunction!(path_from_wire, module)?)?;
    module.add_class::<call::Token>()?;
    module.add_class::<sandbox::Batch>()?;
    module.add_class::<client::Client>()
}
