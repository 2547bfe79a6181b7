//! Code that runs in a Jupyter kernel, which keeps its state from one run to the next.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::{CommandInfo, Error, RawPath};

/// The template that has kernels. Until it is built, its name stands for the `host` image.
pub const CODE_TEMPLATE: &str = "code-interpreter-v1";
/// The name of the exception for a kernel that ended during a run.
pub const KERNEL_DIED: &str = "KernelDied";

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RunCode {
    pub code: String,
    /// A kernel's name or language, whose default context is used. The default is `python`.
    pub language: Option<String>,
    /// The id of a context, in place of `language`.
    pub context: Option<String>,
    /// Set for this run alone.
    pub env: BTreeMap<String, String>,
    /// Interrupt the code after this many seconds.
    pub timeout: Option<f64>,
    /// Take a snapshot before the run and another after it. A tracked sandbox always does.
    pub track: bool,
}

/// One line of a run's stream.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CodeEvent {
    /// Before any output. It describes the run's step in the log.
    Started(Box<CommandInfo>),
    Stdout(String),
    Stderr(String),
    Result(Box<CodeResult>),
    /// What the code raised.
    Exception(CodeException),
    Keepalive {},
    /// Last, after all output.
    Finished(Box<CodeOutcome>),
    /// Last, if the run could not be seen to its end.
    Error(Error),
}

/// One value, in each of the forms that the kernel gave. JSON is kept as text, so that keys stay in
/// their order and numbers keep their digits.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct CodeResult {
    /// It is the value of the last expression, and not something that was displayed.
    pub is_main_result: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub html: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub markdown: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub svg: Option<String>,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub png: Option<String>,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jpeg: Option<String>,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pdf: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latex: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub javascript: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    pub json: Option<Box<RawValue>>,
    /// A table: each column's name, and its values.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub data: Option<Box<RawValue>>,
    /// A figure's type, title, axes and points.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub chart: Option<Box<RawValue>>,
    /// Any other forms, by media type.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub extra: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CodeException {
    pub name: String,
    pub value: String,
    /// Plain text, with no colours.
    pub traceback: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CodeOutcome {
    /// Its step in the log. The exit code is 1 if the code raised an exception, and otherwise 0.
    pub command: CommandInfo,
    pub context: String,
    /// The kernel's number for this run, from 1.
    pub count: Option<u64>,
}

/// One kernel, with variables of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CodeContext {
    /// For a language's default context, the language.
    pub id: String,
    pub language: String,
    /// Where its kernel starts.
    pub cwd: RawPath,
    pub user: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateContext {
    /// A kernel's name or language. The default is `python`.
    pub language: Option<String>,
    /// The default is the sandbox's.
    pub cwd: Option<RawPath>,
    /// The default is the sandbox's.
    pub user: Option<String>,
}
