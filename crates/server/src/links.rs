//! Signed URLs. A browser cannot add a key to a download that it streams to disk, and E2B's SDKs add
//! none to the upload of a template's files.

use axum::extract::Request;
use axum::http::{HeaderValue, Method, Uri};
use sandbank_api::{CreateLink, Error, Result, header, now_ms};

use crate::keys::{Caller, Keys, is_same_secret};
use crate::tenants::Book;

const MARK: &str = "&sandbank-link=";
/// A browser cannot set the header either.
const OPERATION_MARK: &str = "&sandbank-operation=";
const DOWNLOADS: &str = "/api/v1/";
const DOWNLOAD_VALID_MS: u64 = 60_000;
/// A client packs its files only once it has the URL.
const UPLOAD_VALID_MS: u64 = 3_600_000;
/// In place of the id of a tenant's key.
const MAIN: &str = "main";

fn signature(key: &[u8; 32], route: &str, expiry: u64) -> String {
    let key = blake3::derive_key("sandbank link", key);
    blake3::keyed_hash(&key, format!("{expiry} {route}").as_bytes()).to_string()
}

pub fn sign(request: CreateLink, caller: &Caller, book: &Book) -> Result<String> {
    let operation = request.operation.map(|id| format!("{OPERATION_MARK}{id}"));
    let route = &(request.route + &operation.unwrap_or_default());
    let is_download = |uri: Uri| {
        let path = uri.path();
        uri.query().is_some()
            && route.starts_with(DOWNLOADS)
            && (path.ends_with("/files/content") || path.ends_with("/tar"))
    };
    if route.contains('#') || !route.parse().is_ok_and(is_download) {
        return Err(Error::invalid(
            "route must start with /api/v1/, read a file's content or a tar, and have a query",
        ));
    }
    Ok(signed(route, DOWNLOAD_VALID_MS, caller, book))
}

/// For a `PUT` to a path outside the native API.
pub fn sign_upload(path: &str, caller: &Caller, book: &Book) -> String {
    signed(&format!("{path}?upload"), UPLOAD_VALID_MS, caller, book)
}

fn signed(route: &str, valid_ms: u64, caller: &Caller, book: &Book) -> String {
    let (expiry, key) = (now_ms() + valid_ms, book.key(&caller.key.into()));
    let id = key.map_or(MAIN, |key| &key.id);
    format!("{route}{MARK}{id}.{expiry}.{}", signature(&caller.key, route, expiry))
}

/// Who signed the request's URL, if that holds. The signature is then taken off it.
pub fn redeem(request: &mut Request, keys: &Keys, book: &Book) -> Option<Caller> {
    let method =
        if request.uri().path().starts_with(DOWNLOADS) { Method::GET } else { Method::PUT };
    let whole = request.uri().path_and_query().filter(|_| request.method() == method)?;
    let (route, ticket) = whole.as_str().rsplit_once(MARK)?;
    let [id, expiry, given] = ticket.split('.').collect::<Vec<_>>()[..] else { return None };
    let expiry = expiry.parse().ok().filter(|expiry| *expiry > now_ms())?;
    let mut hashes = keys.hashes().into_iter().chain(book.hash_of(id));
    let hash =
        hashes.find(|hash| is_same_secret(signature(hash.as_bytes(), route, expiry), given))?;
    let (route, operation) = route.rsplit_once(OPERATION_MARK).unwrap_or((route, ""));
    let (uri, operation) = (route.parse().ok()?, HeaderValue::from_str(operation).ok()?);
    *request.uri_mut() = uri;
    if !operation.is_empty() {
        request.headers_mut().insert(header::OPERATION, operation);
    }
    Caller::with_hash(hash, keys, book)
}
