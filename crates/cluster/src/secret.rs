//! The Secret that all nodes share: what they know each other by, and the tenants.

use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret as Object;
use kube::Api;
use kube::api::PostParams;
use sandbank_api::{Error, ErrorCode, Result, Secret, random_hex};

use crate::{Settings, ask};

const SECRET: &str = "node-secret";
const TENANTS: &str = "tenants.json";
const TRIES: usize = 20;

pub struct SharedSecret {
    api: Api<Object>,
    name: String,
    lease: Duration,
}

pub struct Common {
    pub secret: Secret,
    pub tenants: Option<Vec<u8>>,
}

fn field<'a>(object: &'a Object, name: &str) -> Option<&'a [u8]> {
    object.data.as_ref()?.get(name).map(|bytes| &*bytes.0)
}

impl SharedSecret {
    pub(crate) fn new(api: Api<Object>, settings: &Settings) -> Self {
        Self { api, name: settings.name.clone(), lease: settings.lease }
    }

    /// The first node to come fills it in.
    pub async fn read(&self) -> Result<Common> {
        let object =
            self.change(SECRET, |old| Ok(old.is_none().then(|| random_hex(32).into()))).await?;
        let secret = String::from_utf8_lossy(field(&object, SECRET).unwrap_or_default());
        Ok(Common {
            secret: secret.into_owned().into(),
            tenants: field(&object, TENANTS).map(Vec::from),
        })
    }

    /// `revise` is asked again if another node was quicker. Gives the new document.
    pub async fn change_tenants(
        &self,
        revise: impl Fn(Option<&[u8]>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let object = self.change(TENANTS, |old| revise(old).map(Some)).await?;
        Ok(field(&object, TENANTS).unwrap_or_default().into())
    }

    async fn change(
        &self,
        name: &str,
        revise: impl Fn(Option<&[u8]>) -> Result<Option<Vec<u8>>>,
    ) -> Result<Object> {
        for _ in 0..TRIES {
            let mut object = ask(self.lease, self.api.get(&self.name)).await?;
            let Some(new) = revise(field(&object, name))? else { return Ok(object) };
            object.data.get_or_insert_default().insert(name.into(), ByteString(new));
            match ask(self.lease, self.api.replace(&self.name, &PostParams::default(), &object))
                .await
            {
                Err(error) if error.code == ErrorCode::Busy => {}
                changed => return changed,
            }
        }
        Err(Error::new(ErrorCode::Busy, "the cluster's Secret keeps changing; try again"))
    }
}
