//! What the OpenAPI description says of every route, added in one place.

use sandbank_api::frame::{FrameKind, MEDIA_TYPE};
use sandbank_api::{CommandEvent, Compression, Error, ImportRules, Overwrite, VERSION, header};
use serde_json::{Value, json};
use utoipa::OpenApi;

/// Types that appear only in queries, streams and errors.
#[derive(OpenApi)]
#[openapi(components(schemas(Error, CommandEvent, Compression, ImportRules, Overwrite)))]
struct OtherTypes;

pub fn complete(mut routes: utoipa::openapi::OpenApi) -> Value {
    routes.merge(OtherTypes::openapi());
    let mut description = json!(routes);
    description["info"] = json!({
        "title": "Sandbank",
        "version": VERSION,
        "description": "Sandboxes for AI agents that look after their files.",
        "license": { "name": "Apache-2.0", "identifier": "Apache-2.0" },
    });
    description["components"]["securitySchemes"] =
        json!({ "key": { "type": "http", "scheme": "bearer" } });
    description["components"]["schemas"]["CommandFrame"] = command_frame();
    description["security"] = json!([{ "key": [] }]);
    for (path, methods) in description["paths"].as_object_mut().into_iter().flatten() {
        for (method, route) in methods.as_object_mut().into_iter().flatten() {
            complete_route(path, method, route);
        }
    }
    description
}

/// A frame is binary, so its schema only names the parts, and the prose gives their layout.
fn command_frame() -> Value {
    let kinds = [FrameKind::Stdout, FrameKind::Stderr, FrameKind::Event].map(|kind| kind as u8);
    json!({
        "description": "A command's stream is a row of frames. Each is binary: one byte of `kind`, \
            four bytes of big-endian `length`, and the `payload`. The first frame is the event \
            `started`, and the last is `exited` or `error`; a stream that ends without one has \
            broken. To go on, ask for the output with an `offset` of all bytes of both outputs so \
            far, plus those that `dropped` events counted. A silent stream has a `keepalive` \
            event every 15 seconds. Pass over kinds and events that you do not know.",
        "type": "object",
        "required": ["kind", "length", "payload"],
        "properties": {
            "kind": {
                "description": "1 is standard output, 2 standard error, and 3 an event.",
                "type": "integer",
                "enum": kinds,
            },
            "length": { "description": "Of the payload, in bytes.", "type": "integer" },
            "payload": {
                "description": "Bytes of output, which may end within a character, or an event in JSON.",
                "oneOf": [
                    { "type": "string", "contentMediaType": "application/octet-stream" },
                    { "$ref": "#/components/schemas/CommandEvent" },
                ],
            },
        },
    })
}

fn complete_route(path: &str, method: &str, route: &mut Value) {
    let text = json!({ "type": "string" });
    let mut parameters = route["parameters"].as_array().cloned().unwrap_or_default();
    for parameter in &mut parameters {
        // Every option has a default.
        parameter["required"] = (parameter["name"] == "path" && path.contains("/files/")).into();
    }
    for name in path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
        parameters.push(json!({ "name": name, "in": "path", "required": true, "schema": text }));
    }
    if (method != "get" && !path.contains("/operations/"))
        || ["/tar", "/diff", "/patch"].iter().any(|end| path.ends_with(end))
    {
        parameters.push(json!({
            "name": header::OPERATION,
            "in": "header",
            "description": "An id of the caller's choice, by which to ask about this call or cancel it.",
            "schema": { "type": "string", "pattern": "^[A-Za-z0-9_-]{8,64}$" },
        }));
    }
    route["parameters"] = parameters.into();
    // These share their handlers with a sandbox's, and each id must be unique.
    if let Some(id) = route["operationId"].as_str().filter(|_| path.contains("/{volume}/")) {
        route["operationId"] = format!("{id}_in_volume").into();
    }
    if let Some(frames) =
        route.pointer_mut("/responses/200/content").and_then(|content| content.get_mut(MEDIA_TYPE))
    {
        frames["schema"] = json!({ "$ref": "#/components/schemas/CommandFrame" });
    }
    if route["responses"]["200"]["description"].as_str().is_none_or(str::is_empty) {
        route["responses"]["200"]["description"] = "Success.".into();
    }
    route["responses"]["default"] = json!({
        "description": "A failure. Unless `partial` is set, nothing was changed.",
        "content": { "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } },
    });
}
