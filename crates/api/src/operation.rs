//! Operations: how a client learns the outcome of a call whose reply it never saw.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum OperationStatus {
    Running,
    /// `result` is the JSON that the call replied with, or the report of an export.
    Succeeded {
        result: serde_json::Value,
    },
    /// A cancel that came in time shows here, as the code `cancelled`.
    Failed {
        error: crate::Error,
    },
    /// The request never arrived. After a cancel, it is refused if it still does.
    NotStarted,
    /// The server has restarted, or has forgotten operations of that age.
    Unknown,
}

/// Asks about an operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OperationQuery {
    /// How long ago the request was sent. Without it, `not_started` cannot be told from `unknown`.
    pub age_ms: Option<u64>,
    /// Answer only once the operation has ended. A cancel always does.
    pub wait: bool,
}
