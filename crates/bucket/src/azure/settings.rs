//! From a source's fields to a client.

use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::azure::{
    AzureAccessKey, AzureCredential, AzureCredentialProvider, MicrosoftAzureBuilder, split_sas,
};
use sandbank_api::{AzureBlobSource, Error, ErrorCode, Result};

use super::Azure;
use crate::fields::{self, no_ambient_keys};
use crate::http::Http;
use crate::request::below;
use crate::{Access, endpoints};

pub fn connect(source: &AzureBlobSource, access: &Access) -> Result<Azure> {
    let account =
        source.account.as_deref().map(|name| fields::name("account", name, "")).transpose()?;
    let endpoint = match (&source.endpoint, account) {
        (Some(url), _) => endpoints::parse("endpoint", url)?,
        (None, Some(account)) => {
            endpoints::parse("account", &format!("https://{account}.blob.core.windows.net"))?
        }
        (None, None) => return Err(Error::invalid("give account or endpoint")),
    };
    let container = below(&endpoint, fields::name("container", &source.container, "-$")?);
    let http = Http::new(&container, access)?;
    let account = account.unwrap_or_default().to_owned();
    Ok(Azure { http, container, account, keys: keys(source, access)? })
}

fn keys(source: &AzureBlobSource, access: &Access) -> Result<Option<AzureCredentialProvider>> {
    let key = fields::secret("account_key", source.account_key.as_ref())?;
    let sas = fields::secret("sas_token", source.sas_token.as_ref())?;
    let identity = source.identity_client_id.as_ref();
    fields::one_way(&[
        ("account_key", key.is_some()),
        ("sas_token", sas.is_some()),
        ("identity_client_id", identity.is_some()),
    ])?;
    let account = || source.account.as_ref().ok_or_else(|| Error::invalid("account is missing"));
    let credential = match (key, sas) {
        (Some(key), _) => {
            account()?;
            let key = AzureAccessKey::try_new(&key);
            AzureCredential::AccessKey(
                key.map_err(|_| Error::invalid("account_key must be base64"))?,
            )
        }
        (_, Some(sas)) => {
            let pairs =
                split_sas(&sas).ok().filter(|pairs| pairs.iter().any(|(name, _)| name == "sig"));
            let message = "sas_token must be a URL's query, such as sv=…&sig=…";
            AzureCredential::SASToken(pairs.ok_or_else(|| Error::invalid(message))?)
        }
        _ if access.ambient => {
            let builder = match identity {
                Some(id) => MicrosoftAzureBuilder::new().with_client_id(id),
                None => MicrosoftAzureBuilder::from_env(),
            };
            let builder = std::env::var("IDENTITY_ENDPOINT")
                .into_iter()
                .fold(builder, |builder, url| builder.with_msi_endpoint(url));
            let store =
                builder.with_account(account()?).with_container_name(&source.container).build();
            return Ok(Some(store.map_err(no_ambient_keys)?.credentials().clone()));
        }
        _ if identity.is_some() => {
            let message = "identity_client_id is the server's own identity, which needs a profile with ambient";
            return Err(Error::new(ErrorCode::PermissionDenied, message));
        }
        _ => return Ok(None),
    };
    Ok(Some(Arc::new(StaticCredentialProvider::new(credential))))
}
