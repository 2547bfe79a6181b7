//! What a request is about, which decides the node that answers it.

use axum::extract::Request;
use axum::http::Method;
use percent_encoding::percent_decode_str;

use crate::e2b::traffic::ID_HEADER;
use crate::inbound::Address;
use crate::routes::{Node, Table};

#[derive(Default)]
pub struct Aim {
    pub node: Node,
    /// What the request names, if `node` is that of a sandbox or a volume.
    pub subject: Option<Subject>,
    pub takes_token: bool,
}

/// A sandbox or a volume, by its id or its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub is_volume: bool,
    pub name: String,
}

pub fn of(request: &Request, table: &Table) -> Aim {
    let sandbox = |name: String| Subject { is_volume: false, name };
    let field = |name: &str| {
        let mut fields = form_urlencoded::parse(request.uri().query()?.as_bytes());
        fields.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    };
    // A sandbox's ports, and E2B's envd, come before all routes.
    let by_header = || Some(request.headers().get(ID_HEADER)?.to_str().ok()?.to_owned());
    if let Some(name) = Address::of(request).map(|address| address.sandbox).or_else(by_header) {
        return Aim { node: Node::OfSandbox, subject: Some(sandbox(name)), takes_token: true };
    } else if request.uri().path() == "/files" && field("signature").is_some() {
        return Aim { node: Node::OfSigner, subject: None, takes_token: true };
    }

    let Ok(found) = table.at(request.uri().path()) else { return Aim::default() };
    let is_head = request.method() == Method::HEAD;
    let method = if is_head { Method::GET } else { request.method().clone() };
    let route = found.value.iter().find(|one| one.method == method);
    let Some(route) = route else { return Aim::default() };
    let first = found.params.iter().next();
    let first = first.map(|(_, value)| percent_decode_str(value).decode_utf8_lossy().into_owned());
    let subject = match route.node {
        Node::OfSandbox => first.map(sandbox),
        Node::OfSandboxWithin(find) => {
            first.as_deref().and_then(find).map(str::to_owned).map(sandbox)
        }
        Node::OfSandboxInQuery(name) => field(name).map(sandbox),
        Node::OfVolume => first.map(|name| Subject { is_volume: true, name }),
        // Its answers have no lists to merge.
        Node::AllListing(_) if is_head => return Aim::default(),
        _ => None,
    };
    Aim { node: route.node, subject, takes_token: route.takes_token }
}
