//! From a source's fields to a client.

use sandbank_api::{BoxSource, Error, ErrorCode, Result};
use serde_json::Value;

use super::BoxCom;
use super::tokens::{Grant, Held, Renewal, Tokens};
use crate::http::Http;
use crate::jwt::SigningKey;
use crate::request::below;
use crate::{Access, endpoints, fields};

const CONFIG: &str = "config_credentials";

pub fn connect(source: &BoxSource, access: &Access) -> Result<BoxCom> {
    let host =
        |own| endpoints::parse("endpoint_url", source.endpoint_url.as_deref().unwrap_or(own));
    let (api, upload) = (host("https://api.box.com")?, host("https://upload.box.com")?);
    let http = Http::new(&api, access)?;
    let root = fields::name("root_folder_id", source.root_folder_id.as_deref().unwrap_or("0"), "")?;
    let as_user =
        source.impersonate.as_deref().map(|id| fields::name("impersonate", id, "")).transpose()?;
    if !matches!(source.box_sub_type.as_deref(), None | Some("user" | "enterprise")) {
        return Err(Error::invalid("box_sub_type must be user or enterprise"));
    }

    let config =
        source.config_credentials.as_ref().map(|text| fields::json(CONFIG, text)).transpose()?;
    let (held, grant) = sign_in(source, config.as_ref())?;
    let is_that_user = matches!(&grant, Some(Grant::App { kind: "user", subject, .. }) if as_user == Some(subject));
    let renewal = |grant| {
        let setting = |given: Option<String>, field: &str, pointer| match (given, &config) {
            (Some(given), _) => Ok(given),
            (None, Some(config)) => fields::text_at(CONFIG, config, pointer).map(str::to_owned),
            (None, None) => {
                Err(Error::invalid(format!("{field} is needed to get new tokens from Box")))
            }
        };
        let secret = fields::secret("client_secret", source.client_secret.as_ref())?;
        Ok::<_, Error>(Renewal {
            client_id: setting(source.client_id.clone(), "client_id", "/boxAppSettings/clientID")?,
            client_secret: setting(secret, "client_secret", "/boxAppSettings/clientSecret")?,
            http: http.clone(),
            url: below(&api, "oauth2/token"),
            grant,
        })
    };
    Ok(BoxCom {
        tokens: Tokens::new(held, grant.map(renewal).transpose()?, access.token_folder.as_deref())?,
        api: below(&api, "2.0"),
        upload: below(&upload, "api/2.0"),
        root: root.to_owned(),
        as_user: as_user.filter(|_| !is_that_user).map(str::to_owned),
        owned_by: source.owned_by.clone(),
        ids: Default::default(),
        http,
    })
}

fn sign_in(source: &BoxSource, config: Option<&Value>) -> Result<(Held, Option<Grant>)> {
    let access_token = fields::secret("access_token", source.access_token.as_ref())?;
    fields::one_way(&[
        ("access_token", access_token.is_some()),
        ("token", source.token.is_some()),
        (CONFIG, config.is_some()),
    ])?;
    if access_token.is_some() {
        return Ok((Held::new(access_token, None), None));
    }
    if let Some(token) = &source.token {
        let token = fields::json("token", token)?;
        let text = |pointer| fields::text_at("token", &token, pointer).map(str::to_owned);
        return Ok(match text("/refresh_token") {
            Ok(refresh) => {
                (Held::new(text("/access_token").ok(), Some(refresh)), Some(Grant::Refresh))
            }
            Err(_) => (Held::new(Some(text("/access_token")?), None), None),
        });
    }
    if config.is_none() && source.client_secret.is_none() {
        return Err(Error::invalid(
            "give access_token, token, config_credentials, or client_id and client_secret",
        ));
    }
    let setting = |pointer| fields::text_at(CONFIG, config?, pointer).ok();
    let (user, enterprise) =
        (setting("/userID").or(source.impersonate.as_deref()), setting("/enterpriseID"));
    let (kind, subject) = match (source.box_sub_type.as_deref(), user, enterprise) {
        (None | Some("enterprise"), _, Some(enterprise)) => ("enterprise", enterprise),
        (None | Some("user"), Some(user), _) => ("user", user),
        _ => {
            return Err(Error::invalid(
                "an app signs in as a user, whose id is impersonate, or with box_sub_type enterprise \
                 as the enterpriseID in config_credentials",
            ));
        }
    };
    let key = config.map(signing_key).transpose()?.flatten();
    Ok((Held::new(None, None), Some(Grant::App { kind, subject: subject.to_owned(), key })))
}

fn signing_key(config: &Value) -> Result<Option<Box<SigningKey>>> {
    let Ok(pem) = fields::text_at(CONFIG, config, "/boxAppSettings/appAuth/privateKey") else {
        return Ok(None);
    };
    if pem.contains("ENCRYPTED") {
        let message = "the privateKey in config_credentials is encrypted. Save it as key.pem, and put in \
                       its place what `openssl pkey -in key.pem` prints once given the passphrase";
        return Err(Error::new(ErrorCode::Unsupported, message));
    }
    let id = fields::text_at(CONFIG, config, "/boxAppSettings/appAuth/publicKeyID")?;
    Ok(Some(Box::new(SigningKey::new(CONFIG, id, pem)?)))
}
