//! What this door remembers of a sandbox that it made. It is a stored format.

use sandbank_api::random_hex;
use sandbank_engine::{DoorOptions, Note, Notes, Presets, Sandbox};
use serde::{Deserialize, Serialize};

/// The purpose of the token that opens a sandbox's ports when they are not public.
const TRAFFIC_TOKEN: &str = "e2b traffic";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Remembered {
    /// With no namespace or tag.
    pub template: String,
    /// The allow and deny lists as they were given, since the engine's are a translation.
    pub allow_out: Option<Vec<String>>,
    pub deny_out: Option<Vec<String>>,
    /// The header rules as they are shown, with no value that may be secret.
    pub rules: Option<serde_json::Value>,
    pub allow_internet_access: Option<bool>,
    pub allow_public_traffic: Option<bool>,
    pub mask_request_host: Option<String>,
    pub https_ports: Vec<u16>,
    /// The `Idempotency-Key` that it was made with, and a hash of that request.
    pub idempotency: Option<(String, String)>,
}

impl Note for Remembered {
    const KEY: &'static str = "e2b";
}

impl Remembered {
    /// For a sandbox that came in by another door, what can be said of it.
    pub fn of(sandbox: &Sandbox) -> Self {
        sandbox.door_note().unwrap_or_else(|| {
            let template = match sandbox.info().image {
                image if image == "host" => "base".into(),
                image => image,
            };
            Self { template, allow_public_traffic: Some(false), ..Self::default() }
        })
    }

    /// For a new sandbox, whose id this picks.
    pub fn options(&self) -> DoorOptions {
        let id = format!("{}{}", super::ID_PREFIX, &random_hex(7)[1..]);
        let variables = [
            ("E2B_SANDBOX", "true".into()),
            ("E2B_SANDBOX_ID", id.clone()),
            ("E2B_TEMPLATE_ID", self.template.clone()),
        ];
        let env = variables.map(|(name, value)| (name.to_owned(), value)).into();
        let notes = Notes::of(self).and(&Presets { env, has_public_ports: self.is_public() });
        DoorOptions { id: Some(id), notes, ..DoorOptions::default() }
    }

    pub fn is_public(&self) -> bool {
        self.allow_public_traffic != Some(false)
    }

    /// Any template but `base` may be the code interpreter's, whose calls on contexts carry no other.
    pub fn traffic_token(&self, sandbox: &Sandbox) -> Option<String> {
        (!self.is_public() || self.template != "base").then(|| sandbox.token(TRAFFIC_TOKEN))
    }
}
