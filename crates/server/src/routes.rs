//! A router that takes a route only with the [`Node`] that answers it in a cluster.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::handler::Handler;
use axum::http::Method;
use axum::response::Response;
use axum::routing::{self, MethodRouter, Route};
use sandbank_engine::Engine;
use tower::{Layer, Service};
use utoipa::openapi::OpenApi;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

type State = Arc<Engine>;

/// Which node of a cluster answers a route. A server on its own answers all.
#[derive(Clone, Copy, Default)]
pub enum Node {
    /// The one that was asked, once it has a lease.
    #[default]
    Any,
    /// The one that was asked, even with no lease.
    This,
    /// The one with the sandbox that the path's first parameter names.
    OfSandbox,
    /// The same, where this function finds the sandbox's name in that parameter.
    OfSandboxWithin(fn(&str) -> Option<&str>),
    /// The one with the sandbox that this field of the query names. Without the field, any.
    OfSandboxInQuery(&'static str),
    /// The one with the volume that the path's first parameter names.
    OfVolume,
    /// The one that ran the operation.
    OfOperation,
    /// The one with the sandbox that signed a URL for E2B's envd.
    OfSigner,
    /// The one that runs the build of a template that the path names.
    OfBuild,
    ForNewSandbox,
    ForNewVolume,
    /// All of them, and their lists are merged.
    AllListing(Listing),
    /// All of them. It is not found only if none finds it.
    AllRemoving,
}

#[derive(Clone, Copy)]
pub enum Listing {
    /// An array, in the order of these fields. The last tells one item from another.
    Ascending([&'static str; 2]),
    Descending([&'static str; 2]),
    E2bPages,
    /// With the field that holds the items, and the one that orders them by default.
    VercelPages(&'static str, &'static str),
}

#[derive(Clone)]
pub struct Declared {
    pub method: Method,
    pub node: Node,
    /// It needs no key, but a token that only its node can check.
    pub takes_token: bool,
}

#[derive(Clone, Default)]
pub struct Routes {
    router: Router<State>,
    description: OpenApi,
    /// With each one's path.
    declared: Vec<(String, Declared)>,
}

macro_rules! methods {
    ($($name:ident: $method:expr),*) => {$(
        pub fn $name<T: 'static>(self, path: &str, node: Node, handler: impl Handler<T, State>) -> Self {
            self.route(path, $method, node, routing::$name(handler))
        }
    )*};
}

macro_rules! layers {
    ($($name:ident),*) => {$(
        pub fn $name<L, S>(self, layer: L) -> Self
        where
            L: Layer<Route, Service = S> + Clone + Send + Sync + 'static,
            S: Service<Request, Response = Response, Error = Infallible, Future: Send + 'static>,
            S: Clone + Send + Sync + 'static,
        {
            Self { router: self.router.$name(layer), ..self }
        }
    )*};
}

impl Routes {
    pub fn new() -> Self {
        Self::default()
    }

    methods!(
        get: Method::GET, post: Method::POST, put: Method::PUT,
        patch: Method::PATCH, delete: Method::DELETE
    );
    layers!(layer, route_layer);

    fn route(mut self, path: &str, method: Method, node: Node, to: MethodRouter<State>) -> Self {
        self.declared.push((path.to_owned(), Declared { method, node, takes_token: false }));
        Self { router: self.router.route(path, to), ..self }
    }

    /// Adds handlers whose path and methods are in their OpenAPI descriptions.
    pub fn routes(self, node: Node, handlers: UtoipaMethodRouter<State>) -> Self {
        let (router, description) = OpenApiRouter::default().routes(handlers).split_for_parts();
        let mut declared = Vec::new();
        for (path, item) in &description.paths.paths {
            let methods = [
                (Method::GET, &item.get),
                (Method::POST, &item.post),
                (Method::PUT, &item.put),
                (Method::PATCH, &item.patch),
                (Method::DELETE, &item.delete),
            ];
            for (method, _) in methods.into_iter().filter(|(_, described)| described.is_some()) {
                declared.push((path.clone(), Declared { method, node, takes_token: false }));
            }
        }
        self.merge(Self { router, description, declared })
    }

    /// Says of the routes so far that they take a token in place of a key.
    pub fn taking_tokens(mut self) -> Self {
        self.declared.iter_mut().for_each(|(_, declared)| declared.takes_token = true);
        self
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.description.merge(other.description);
        self.declared.extend(other.declared);
        Self { router: self.router.merge(other.router), ..self }
    }

    pub fn nest(mut self, prefix: &str, other: Self) -> Self {
        let below = |(path, declared): (String, _)| {
            (format!("{prefix}{}", path.trim_end_matches('/')), declared)
        };
        self.declared.extend(other.declared.into_iter().map(below));
        let description = self.description.nest(prefix, other.description);
        Self { router: self.router.nest(prefix, other.router), description, ..self }
    }

    /// The answers to a path that no route has, and to a method that its route does not take.
    pub fn fallbacks<T: 'static, U: 'static>(
        self,
        path: impl Handler<T, State>,
        method: impl Handler<U, State>,
    ) -> Self {
        Self { router: self.router.fallback(path).method_not_allowed_fallback(method), ..self }
    }

    pub fn take_description(&mut self) -> OpenApi {
        std::mem::take(&mut self.description)
    }

    pub fn into_router(self) -> Router<State> {
        self.router
    }

    pub fn into_table(self) -> Table {
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        for (path, declared) in self.declared {
            by_path.entry(path).or_default().push(declared);
        }
        let mut table = Table::new();
        for (path, declared) in by_path {
            table.insert(path, declared).expect("axum has put these paths in such a table");
        }
        table
    }
}

/// What is declared for each path. It is axum's own matcher, so both find the same route.
pub type Table = matchit::Router<Vec<Declared>>;
