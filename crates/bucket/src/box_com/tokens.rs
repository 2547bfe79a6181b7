//! Box's access tokens, and the refresh tokens that each work only once.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use chrono::Utc;
use reqwest::{Method, Url};
use ring::digest::{SHA256, digest};
use sandbank_api::{Context, Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::http::{Http, Signer};
use crate::jwt::SigningKey;
use crate::request::{Request, encode, garbled};

const FORMAT: u32 = 1;
const EXPIRY_MARGIN_S: i64 = 120;
/// Box allows 60.
const ASSERTION_LIFE_S: i64 = 45;

/// Mounts that began with one refresh token share what has become of it.
static ROTATED: parking_lot::Mutex<BTreeMap<String, Arc<Mutex<Held>>>> =
    parking_lot::Mutex::new(BTreeMap::new());

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Held {
    format: u32,
    access_token: Option<String>,
    refresh_token: Option<String>,
    expires_s: Option<i64>,
}

impl Held {
    pub fn new(access_token: Option<String>, refresh_token: Option<String>) -> Self {
        Self { format: FORMAT, access_token, refresh_token, expires_s: None }
    }
}

pub enum Grant {
    Refresh,
    App { kind: &'static str, subject: String, key: Option<Box<SigningKey>> },
}

pub struct Renewal {
    pub http: Http,
    pub url: Url,
    pub client_id: String,
    pub client_secret: String,
    pub grant: Grant,
}

#[derive(Clone)]
pub struct Tokens {
    held: Arc<Mutex<Held>>,
    renewal: Option<Arc<Renewal>>,
    file: Option<PathBuf>,
}

impl Tokens {
    pub fn new(held: Held, renewal: Option<Renewal>, folder: Option<&Path>) -> Result<Self> {
        let renewal = renewal.map(Arc::new);
        let (Some(first), Some(app)) = (&held.refresh_token, &renewal) else {
            return Ok(Self { held: Arc::new(Mutex::new(held)), renewal, file: None });
        };
        // With the URL in it, a token is never sent to another endpoint than the one that gave it.
        let origin = json!([app.url.as_str(), app.client_id, app.client_secret, first]).to_string();
        let name = format!(
            "box-{}.json",
            BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, origin.as_bytes()))
        );
        let file = folder.map(|folder| folder.join(&name));
        let held = file.as_deref().map(load).transpose()?.flatten().unwrap_or(held);
        let held = ROTATED.lock().entry(name).or_insert_with(|| Arc::new(Mutex::new(held))).clone();
        Ok(Self { held, renewal, file })
    }

    pub async fn access_token(&self) -> Result<String> {
        let mut held = self.held.clone().lock_owned().await;
        let is_fresh =
            held.expires_s.is_none_or(|end| Utc::now().timestamp() < end - EXPIRY_MARGIN_S);
        let renewal = match (&held.access_token, &self.renewal) {
            (Some(token), _) if is_fresh => return Ok(token.clone()),
            (_, renewal) => {
                renewal.clone().ok_or_else(|| Error::invalid("there is no access token"))?
            }
        };
        let file = self.file.clone();
        // In a task, since a call that was dropped half way would lose the only valid token.
        let task = tokio::spawn(async move {
            *held = renewal.renew(&held).await?;
            if let Some(file) = file {
                let kept = held.clone();
                let saving = tokio::task::spawn_blocking(move || save(&file, &kept));
                saving.await.typed()?.during("keeping Box's new refresh token")?;
            }
            held.access_token.clone().ok_or_else(|| garbled("access token"))
        });
        task.await.typed()?
    }

    /// Whether another token can be had in place of the one that Box refused.
    pub async fn refused(&self, authorization: &[u8]) -> bool {
        let mut held = self.held.lock().await;
        if self.renewal.is_some() {
            held.access_token.take_if(|token| authorization.ends_with(token.as_bytes()));
        }
        self.renewal.is_some()
    }
}

fn load(file: &Path) -> Result<Option<Held>> {
    let text = match std::fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.during(file.display())?,
    };
    let damaged = |_| Error::new(ErrorCode::Corrupt, format!("{} is damaged", file.display()));
    let value: Value = serde_json::from_slice(&text).map_err(damaged)?;
    if let Some(format) = value["format"].as_u64().filter(|format| *format > FORMAT.into()) {
        let message = format!("{} has format {format}, from a newer release", file.display());
        return Err(Error::new(ErrorCode::Unsupported, message));
    }
    serde_json::from_value(value).map_err(damaged)
}

fn save(file: &Path, held: &Held) -> std::io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    let folder = file.parent().unwrap_or(file);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // It is made with mode 0600.
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(json!(held).to_string().as_bytes())?;
    new.as_file().sync_all()?;
    new.persist(file)?;
    std::fs::File::open(folder)?.sync_all()
}

struct Asking<'a>(&'a Renewal, &'a Held);

/// Each try gets a form of its own, since Box takes an assertion only once.
#[async_trait]
impl Signer for Asking<'_> {
    async fn sign(&self, request: Request) -> Result<Request> {
        let Self(app, held) = self;
        let assertion;
        let mut form = vec![("client_id", &*app.client_id), ("client_secret", &app.client_secret)];
        match &app.grant {
            Grant::Refresh => form.extend([
                ("grant_type", "refresh_token"),
                ("refresh_token", held.refresh_token.as_deref().unwrap_or_default()),
            ]),
            Grant::App { kind, subject, key: None } => form.extend([
                ("grant_type", "client_credentials"),
                ("box_subject_type", kind),
                ("box_subject_id", subject),
            ]),
            Grant::App { kind, subject, key: Some(key) } => {
                assertion = key.sign(&json!({
                    "iss": app.client_id,
                    "sub": subject,
                    "box_sub_type": kind,
                    "aud": "https://api.box.com/oauth2/token",
                    "jti": format!("{:032x}", fastrand::u128(..)),
                    "exp": app.http.now().timestamp() + ASSERTION_LIFE_S,
                }))?;
                form.extend([
                    ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
                    ("assertion", &assertion),
                ]);
            }
        }
        let form: Vec<_> =
            form.iter().map(|(name, value)| format!("{name}={}", encode(value))).collect();
        Ok(request.header("content-type", "application/x-www-form-urlencoded").body(form.join("&")))
    }

    fn signs_time(&self) -> bool {
        matches!(self.0.grant, Grant::App { key: Some(_), .. })
    }
}

impl Renewal {
    async fn renew(&self, held: &Held) -> Result<Held> {
        let reply = self
            .http
            .send(Request::new(Method::POST, self.url.clone()), &Asking(self, held))
            .await?;
        let answer: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        let text = |name: &str| answer[name].as_str().map(str::to_owned);
        let name = text("error").unwrap_or_default();
        match (reply.status, text("access_token")) {
            (200, token @ Some(_)) => Ok(Held {
                expires_s: answer["expires_in"]
                    .as_i64()
                    .map(|life| Utc::now().timestamp().saturating_add(life)),
                ..Held::new(token, text("refresh_token").or(held.refresh_token.clone()))
            }),
            (400..=403, _) => {
                Err(reply.explained(&name, ErrorCode::PermissionDenied, "Box refuses to sign in"))
            }
            _ => Err(reply.failure(&name)),
        }
    }
}
