//! The tools that `sandbank mcp` gives an agent. The comments on their arguments are read by it.

mod bounded;
mod files;
mod history;
mod log;
mod merge;
mod programs;
mod workshop;

use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use sandbank_api::{Error, Result};
use sandbank_client::Control;
use serde::de::DeserializeOwned;

pub use bounded::clipped;
use workshop::Bench;
pub use workshop::{Plan, Workshop};

trait Action: DeserializeOwned + JsonSchema + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const CHANGES_FILES: bool;

    fn act(self, bench: &Bench, control: &Control) -> Result<String>;
}

pub struct Entry {
    pub tool: Tool,
    pub call: fn(&Workshop, JsonObject, &Control) -> Result<String>,
}

pub fn all() -> [Entry; 12] {
    [
        entry::<programs::Run>(),
        entry::<files::Read>(),
        entry::<files::Write>(),
        entry::<files::Edit>(),
        entry::<files::List>(),
        entry::<programs::Search>(),
        entry::<history::Snapshot>(),
        entry::<log::Log>(),
        entry::<history::Diff>(),
        entry::<merge::Undo>(),
        entry::<history::Fork>(),
        entry::<merge::Merge>(),
    ]
}

fn entry<A: Action>() -> Entry {
    let is_read_only = !A::CHANGES_FILES && !["snapshot", "fork"].contains(&A::NAME);
    let hints = ToolAnnotations::new().read_only(is_read_only).destructive(A::CHANGES_FILES);
    let mut tool = Tool::new(A::NAME, A::DESCRIPTION, JsonObject::new())
        .with_input_schema::<A>()
        .with_annotations(hints);
    let schema = std::sync::Arc::make_mut(&mut tool.input_schema);
    schema.entry("properties").or_insert_with(|| JsonObject::new().into())["sandbox"] = serde_json::json!({
        "type": "string",
        "description": "The id of a fork to work in. The default is the first sandbox.",
    });
    Entry { tool, call: call::<A> }
}

fn call<A: Action>(
    workshop: &Workshop,
    mut arguments: JsonObject,
    control: &Control,
) -> Result<String> {
    let wrong = |error| Error::invalid(format!("the arguments are wrong: {error}"));
    let sandbox: Option<String> =
        serde_json::from_value(arguments.remove("sandbox").unwrap_or_default()).map_err(wrong)?;
    let action: A = serde_json::from_value(arguments.into()).map_err(wrong)?;
    let bench = workshop.bench(sandbox.as_deref(), control)?;
    // Or one call's changes would be told, and undone, as another's.
    let _turn = A::CHANGES_FILES.then(|| bench.take_turn());
    action.act(&bench, control)
}
