//! The parts of a request, refused in E2B's form.

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::header::HOST;
use axum::http::request::Parts;
use sandbank_api::limits::MAX_JSON_BYTES;
use sandbank_api::{Error, SandboxState};
use sandbank_engine::{Engine, Sandbox};
use serde::de::DeserializeOwned;

use crate::body;
use crate::e2b::failure::{Failure, Outcome};
use crate::inbound::PortUrls;

/// The route's one variable part.
pub struct Id(pub String);

/// Its two variable parts.
pub struct Ids(pub String, pub String);

/// The sandbox that the route names.
pub struct Named(pub Arc<Sandbox>);

/// What follows `PORT-SANDBOX.` for this client.
pub struct Domain(pub String);

pub struct Query<T>(pub T);

/// A JSON body. An empty one counts as `{}`.
pub struct Body<T>(pub T);

impl FromRequestParts<Arc<Engine>> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Engine>) -> Outcome<Self> {
        let found = Path::from_request_parts(parts, &()).await;
        found.map(|Path(id)| Self(id)).map_err(|rejection| Failure::invalid(rejection.body_text()))
    }
}

impl FromRequestParts<Arc<Engine>> for Ids {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Engine>) -> Outcome<Self> {
        let found = Path::from_request_parts(parts, &()).await;
        let found = found.map_err(|rejection| Failure::invalid(rejection.body_text()));
        found.map(|Path((first, second))| Self(first, second))
    }
}

impl FromRequestParts<Arc<Engine>> for Named {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, engine: &Arc<Engine>) -> Outcome<Self> {
        let Id(id) = Id::from_request_parts(parts, engine).await?;
        engine.sandbox(&id).map(Self).map_err(|_| {
            Failure::not_found(format!(
                "Sandbox {id:?} doesn't exist or you don't have access to it"
            ))
        })
    }
}

impl Named {
    /// `refuse` gives the status, which E2B has differently for each call.
    pub fn running(self, action: &str, refuse: fn(String) -> Failure) -> Outcome<Arc<Sandbox>> {
        let Self(sandbox) = self;
        if sandbox.info().state == SandboxState::Running {
            return Ok(sandbox);
        }
        let id = &sandbox.id;
        Err(refuse(format!("Sandbox '{id}' is paused and cannot be {action}; resume it first")))
    }
}

impl FromRequestParts<Arc<Engine>> for Domain {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Engine>) -> Outcome<Self> {
        let urls = parts.extensions.get::<Arc<PortUrls>>();
        let urls = urls.ok_or_else(|| Error::internal("the server does not know its ports"))?;
        let host = parts.headers.get(HOST).and_then(|host| host.to_str().ok());
        Ok(Self(urls.domain_for(host.unwrap_or_default()).await?))
    }
}

impl<T: DeserializeOwned> FromRequestParts<Arc<Engine>> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Engine>) -> Outcome<Self> {
        let query = parts.uri.query().unwrap_or_default().as_bytes();
        let read =
            serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(query));
        read.map(Self).map_err(|error| Failure::invalid(format!("validation error: {error}")))
    }
}

impl<T: DeserializeOwned> FromRequest<Arc<Engine>> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, engine: &Arc<Engine>) -> Outcome<Self> {
        Ok(Self(body::json(body::chunks(request, engine), MAX_JSON_BYTES).await?))
    }
}
