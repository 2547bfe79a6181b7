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
    /// No such request has arrived in the last `known_for_ms` milliseconds; of one sent earlier, the
    /// server can say nothing. After a cancel, the request is refused if it still arrives.
    NotSeen {
        known_for_ms: u64,
    },
}

/// Asks about an operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OperationQuery {
    /// Answer only once the operation has ended.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wait: bool,
}
