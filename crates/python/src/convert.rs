//! Python values to requests, and replies and errors to Python values.
//!
//! Written by hand, not with `pythonize`, because `bytes` must become a path's wire form, and a
//! long list must be handed over an item at a time so that other threads keep running.

use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyList, PyString};
use sandbank_api::{Error, RawPath, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};

/// No request nests deeper. The bound keeps a list that holds itself from overflowing the stack.
const MAX_DEPTH: usize = 8;

/// The exception from `sandbank.errors` that stands for `error`.
pub fn exception(error: Error) -> PyErr {
    let made = Python::attach(|py| {
        let fields = Reply::of(Ok(error)).map_err(|error| PyTypeError::new_err(error.message))?;
        let errors = py.import("sandbank.errors")?;
        Ok(PyErr::from_value(errors.call_method1("_from_reply", (fields,))?))
    });
    made.unwrap_or_else(|failure: PyErr| failure)
}

pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let convert = |seconds| {
        Duration::try_from_secs_f64(seconds).map_err(|_| {
            exception(Error::invalid(format!("a timeout of {seconds} seconds is out of range")))
        })
    };
    seconds.map(convert).transpose()
}

/// A request from Python. A field that is `None` keeps its default.
pub struct Request(Value);

impl Request {
    pub fn parse<T: DeserializeOwned>(self) -> Result<T> {
        serde_path_to_error::deserialize(self.0).map_err(|error| Error::invalid(error.to_string()))
    }
}

impl FromPyObject<'_, '_> for Request {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        to_json(&object, "the request", 0).map(Self)
    }
}

fn to_json(object: &Bound<'_, PyAny>, field: &str, depth: usize) -> PyResult<Value> {
    let invalid = |fault| exception(Error::invalid(format!("{field} {fault}")));
    if depth > MAX_DEPTH {
        Err(invalid("is nested too deeply"))
    } else if object.is_none() {
        Ok(Value::Null)
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Ok(RawPath::from(bytes.as_bytes()).to_wire().into())
    } else if let Ok(text) = object.cast::<PyString>() {
        Ok(text.to_str().map_err(|_| invalid("is not valid Unicode"))?.into())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Ok(flag.is_true().into())
    } else if let Ok(list) = object.cast::<PyList>() {
        list.iter().map(|item| to_json(&item, field, depth + 1)).collect()
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let mut fields = Map::new();
        for (name, value) in dict.iter().filter(|(_, value)| depth > 0 || !value.is_none()) {
            let name: String = name.extract().map_err(|_| invalid("has a key that is not text"))?;
            let value = to_json(&value, &name, depth + 1)?;
            fields.insert(name, value);
        }
        Ok(fields.into())
    } else if let Ok(number) = object.cast::<PyFloat>() {
        Number::from_f64(number.value()).map(Value::Number).ok_or_else(|| invalid("must be finite"))
    } else if let Ok(number) = object.extract::<i128>() {
        Number::from_i128(number).map(Value::Number).ok_or_else(|| invalid("is out of range"))
    } else {
        Err(PyTypeError::new_err(format!("{field} cannot be a {}", object.get_type().name()?)))
    }
}

/// A reply for Python. If it is a list, it becomes an iterator.
pub struct Reply(Value);

impl Reply {
    pub fn of(outcome: Result<impl Serialize>) -> Result<Self> {
        serde_json::to_value(outcome?).map(Self).map_err(|error| Error::internal(error.to_string()))
    }
}

impl<'py> IntoPyObject<'py> for Reply {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Value::Array(items) => Items(items.into_iter()).into_bound_py_any(py),
            value => from_json(py, value),
        }
    }
}

#[pyclass]
struct Items(std::vec::IntoIter<Value>);

#[pymethods]
impl Items {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self) -> Option<Reply> {
        self.0.next().map(Reply)
    }
}

fn from_json(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(whole), _) => whole.into_bound_py_any(py),
            (_, Some(whole)) => whole.into_bound_py_any(py),
            _ => number.as_f64().into_bound_py_any(py),
        },
        Value::String(text) => text.into_bound_py_any(py),
        Value::Array(items) => {
            let items = items.into_iter().map(|item| from_json(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Object(fields) => {
            let dict = PyDict::new(py);
            for (name, value) in fields {
                dict.set_item(name, from_json(py, value)?)?;
            }
            Ok(dict.into_any())
        }
    }
}
