//! What a request of any front door is about, which decides the node that answers it.

use axum::extract::Request;
use percent_encoding::percent_decode_str;

use crate::e2b::traffic::ID_HEADER;
use crate::inbound::Address;

#[derive(Debug, PartialEq)]
pub enum Aim {
    /// Any node can answer.
    Anywhere,
    Owner(Subject),
    Create,
    List(Listing),
    Operation,
    RemoveImage,
    /// A URL for E2B's envd, whose signature alone tells the sandbox.
    Signed,
}

/// A sandbox or a volume, by its id or its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub is_volume: bool,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    /// An array, in the order of these fields. The last tells one item from another.
    Ascending([&'static str; 2]),
    Descending([&'static str; 2]),
    E2bPages,
    /// With the field that holds the items, and the one that orders them by default.
    VercelPages(&'static str, &'static str),
}

fn sandbox(name: &str) -> Aim {
    Aim::Owner(Subject { is_volume: false, name: name.into() })
}

fn volume(name: &str) -> Aim {
    Aim::Owner(Subject { is_volume: true, name: name.into() })
}

pub fn of(request: &Request) -> Aim {
    if let Some(address) = Address::of(request) {
        return sandbox(&address.sandbox);
    } else if let Some(id) = request.headers().get(ID_HEADER).and_then(|id| id.to_str().ok()) {
        return sandbox(id);
    }
    let parts = request.uri().path().split('/').skip(1);
    let parts: Vec<_> = parts.map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let parts: Vec<&str> = parts.iter().map(|part| &**part).collect();
    let field = |name: &str| {
        let mut fields = form_urlencoded::parse(request.uri().query()?.as_bytes());
        fields.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    };
    let named_by = |name| field(name).map_or(Aim::Anywhere, |name| sandbox(&name));
    let method = request.method().as_str();
    match &parts[..] {
        ["api", "v1", "diff" | "patch" | "snapshots"] => named_by("sandbox"),
        ["api", "v1", rest @ ..] => native(method, rest),
        ["vercel", "v2", "sandboxes", "snapshots"] => named_by("name"),
        ["vercel", rest @ ..] => vercel(method, rest),
        ["files"] if field("signature").is_some() => Aim::Signed,
        rest => e2b(method, rest),
    }
}

fn native(method: &str, parts: &[&str]) -> Aim {
    match (method, parts) {
        ("POST", ["sandboxes" | "volumes"]) => Aim::Create,
        ("GET", ["sandboxes" | "volumes"]) => {
            Aim::List(Listing::Ascending(["created_at_ms", "id"]))
        }
        ("GET", ["images"]) => Aim::List(Listing::Ascending(["names", "id"])),
        ("DELETE", ["images"]) => Aim::RemoveImage,
        (_, ["sandboxes", name, ..]) => sandbox(name),
        (_, ["volumes", name, ..]) => volume(name),
        (_, ["operations", ..]) => Aim::Operation,
        _ => Aim::Anywhere,
    }
}

fn e2b(method: &str, parts: &[&str]) -> Aim {
    match (method, parts) {
        ("POST", ["sandboxes" | "volumes"] | ["v2", "sandboxes"]) => Aim::Create,
        ("GET", ["sandboxes"]) => Aim::List(Listing::Descending(["startedAt", "sandboxID"])),
        ("GET", ["v2", "sandboxes"]) => Aim::List(Listing::E2bPages),
        ("GET", ["volumes"]) => Aim::List(Listing::Ascending(["name", "volumeID"])),
        (_, ["sandboxes", name, ..] | ["v2", "sandboxes", name, ..]) => sandbox(name),
        (_, ["volumes" | "volumecontent", name, ..]) => volume(name),
        _ => Aim::Anywhere,
    }
}

fn vercel(method: &str, parts: &[&str]) -> Aim {
    let in_session = |session: &str| session.split('_').nth(1).map_or(Aim::Anywhere, sandbox);
    let list = |title, order| Aim::List(Listing::VercelPages(title, order));
    match (method, parts) {
        ("POST", ["v3", "sandboxes"]) => Aim::Create,
        (_, ["terminals", session] | ["v2", "sandboxes", "sessions", session, ..]) => {
            in_session(session)
        }
        ("GET", ["v2", "sandboxes"]) => list("sandboxes", "createdAt"),
        ("GET", ["v2", "sandboxes", "sessions"]) => list("sessions", "requestedAt"),
        ("GET", ["v2", "sandboxes", "drives"]) => list("drives", "createdAt"),
        (_, ["v2", "sandboxes", "drives", name, ..]) => volume(name),
        (_, ["v2", "sandboxes", "snapshots", ..]) => Aim::Anywhere,
        (_, ["v2", "sandboxes", name, ..]) => sandbox(name),
        _ => Aim::Anywhere,
    }
}
