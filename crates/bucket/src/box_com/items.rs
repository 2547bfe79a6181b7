//! Box's files and folders, which have ids and no paths.

use std::time::{Duration, Instant};

use reqwest::Method;
use sandbank_api::{Error, ErrorCode, Result};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{BoxCom, checked, failure_name, parsed, with_json};
use crate::metadata::{self, TimeForm};
use crate::request::garbled;
use crate::time::parse_stored;
use crate::{Object, Target};

pub const FIELDS: &str = "type,id,name,size,etag,sha1,file_version,parent,item_status,owned_by,\
                          modified_at,content_modified_at,metadata.global.properties";
/// The property that names the version for which the others were set.
const STAMP: &str = "sandbankversion";
/// For how long a folder is taken to be where it was last seen.
const FOLDER_TRUSTED: Duration = Duration::from_secs(2);
const MAX_IDS: usize = 100_000;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Item {
    #[serde(rename = "type")]
    pub kind: String,
    pub id: String,
    pub name: String,
    #[serde(deserialize_with = "any_number")]
    pub size: u64,
    pub etag: Option<String>,
    pub sha1: Option<String>,
    pub file_version: Value,
    parent: Value,
    item_status: Option<String>,
    owned_by: Value,
    modified_at: Option<String>,
    content_modified_at: Option<String>,
    metadata: Value,
}

/// Box writes large sizes, such as a full folder's, in the form `1.2e+10`.
fn any_number<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    Ok(Option::<f64>::deserialize(from)?.unwrap_or_default().round() as u64)
}

#[derive(Deserialize)]
pub struct Items {
    pub entries: Vec<Item>,
    pub next_marker: Option<String>,
}

/// The key of the folder that holds `key`, and its name there.
pub fn split_key(key: &str) -> (&str, &str) {
    let bare = key.strip_suffix('/').unwrap_or(key);
    bare.split_at(bare.rfind('/').map_or(0, |slash| slash + 1))
}

impl Item {
    pub fn is_folder(&self) -> bool {
        self.kind == "folder"
    }

    pub fn path(&self) -> String {
        format!("{}s/{}", self.kind, self.id)
    }

    pub fn key_in(&self, folder: &str) -> String {
        format!("{folder}{}{}", self.name, if self.is_folder() { "/" } else { "" })
    }

    pub fn version(&self) -> String {
        format!("{}.{}", self.id, self.file_version["id"].as_str().unwrap_or("0"))
    }

    fn properties(&self) -> &Value {
        &self.metadata["global"]["properties"]
    }

    /// Whether a mount has set attributes for this very version.
    pub fn is_stamped(&self) -> bool {
        self.properties()[STAMP] == self.version()
    }

    pub fn content_modified_ns(&self) -> Option<i64> {
        self.content_modified_at.as_deref().and_then(parse_stored)
    }

    pub fn object(&self, key: &str) -> Object {
        let pairs = self.properties().as_object().into_iter().flatten();
        let mut attributes =
            metadata::read(key, pairs.filter_map(|(name, value)| Some((&**name, value.as_str()?))));
        if !self.is_stamped() {
            // Properties outlive the version that they were set for.
            (attributes.modified_ns, attributes.write_id) = (self.content_modified_ns(), None);
        }
        Object {
            key: key.to_owned(),
            size: if self.is_folder() { 0 } else { self.size },
            version: self.version(),
            stored_ns: self.modified_at.as_deref().and_then(parse_stored).unwrap_or_default(),
            attributes: Some(attributes),
        }
    }
}

impl BoxCom {
    pub(super) fn remember(&self, key: String, id: &str) {
        let mut ids = self.ids.lock();
        if ids.len() >= MAX_IDS {
            ids.clear();
        }
        ids.insert(key, (id.to_owned(), Instant::now()));
    }

    /// `None` if the folder is gone.
    pub(super) async fn items(
        &self,
        folder: &str,
        id: &str,
        marker: Option<&str>,
        size: u32,
    ) -> Result<Option<Items>> {
        let request = self
            .request(Method::GET, &format!("folders/{id}/items"))
            .query("fields", FIELDS)
            .query("usemarker", "true")
            .query("limit", &size.to_string())
            .query_if("marker", marker);
        let reply = self.send(request).await?;
        if reply.status == 404 && !folder.is_empty() {
            self.ids.lock().remove(folder);
            return Ok(None);
        }
        let mut items: Items = parsed(&checked(reply)?)?;
        items.next_marker.take_if(|marker| marker.is_empty());
        items.entries.retain(|item| {
            let is_owner = |login: &String| item.owned_by["login"] == **login;
            matches!(&*item.kind, "file" | "folder") && self.owned_by.as_ref().is_none_or(is_owner)
        });
        items.entries.iter().for_each(|item| self.remember(item.key_in(folder), &item.id));
        Ok(Some(items))
    }

    /// The item with `key`, as it is now, in the folder with the id `parent`.
    async fn child(&self, parent: &str, key: &str) -> Result<Option<Item>> {
        let folder = split_key(key).0;
        let known = self.ids.lock().get(key).cloned();
        if let Some((id, _)) = known {
            let kind = if key.ends_with('/') { "folders" } else { "files" };
            let reply = self
                .send(self.request(Method::GET, &format!("{kind}/{id}")).query("fields", FIELDS))
                .await?;
            if reply.status != 404 {
                let item: Item = parsed(&checked(reply)?)?;
                let is_live = item.item_status.as_deref().is_none_or(|status| status == "active");
                if is_live && item.parent["id"] == parent && item.key_in(folder) == key {
                    self.remember(key.to_owned(), &id);
                    return Ok(Some(item));
                }
            }
            self.ids.lock().remove(key);
        }
        let mut marker = None;
        while let Some(items) = self.items(folder, parent, marker.as_deref(), 1000).await? {
            let found = items.entries.into_iter().find(|item| item.key_in(folder) == key);
            if found.is_some() || items.next_marker.is_none() || items.next_marker == marker {
                return Ok(found);
            }
            marker = items.next_marker;
        }
        Ok(None)
    }

    pub(super) async fn folder_id(&self, folder: &str, is_made: bool) -> Result<Option<String>> {
        let mut id = self.root.clone();
        for (slash, _) in folder.match_indices('/') {
            let key = &folder[..=slash];
            let known = self
                .ids
                .lock()
                .get(key)
                .filter(|(_, seen)| seen.elapsed() < FOLDER_TRUSTED)
                .cloned();
            id = match known {
                Some((id, _)) => id,
                None => match self.child(&id, key).await? {
                    Some(item) => item.id,
                    None if is_made => self.make_folder(&id, key).await?.id,
                    None => return Ok(None),
                },
            };
        }
        Ok(Some(id))
    }

    /// The id of the folder that holds `key`, which is made if it is missing.
    pub(super) async fn parent_id(&self, key: &str) -> Result<String> {
        self.folder_id(split_key(key).0, true).await?.ok_or_else(|| garbled("folder"))
    }

    pub(super) async fn find(&self, key: &str) -> Result<Option<Item>> {
        match self.folder_id(split_key(key).0, false).await? {
            Some(parent) => self.child(&parent, key).await,
            None => Ok(None),
        }
    }

    /// One that is there already will do.
    pub(super) async fn make_folder(&self, parent: &str, key: &str) -> Result<Item> {
        let request = self.request(Method::POST, "folders").query("fields", FIELDS);
        let reply = self
            .send(with_json(request, json!({"name": split_key(key).1, "parent": {"id": parent}})))
            .await?;
        if failure_name(&reply) == "item_name_in_use" {
            return self.child(parent, key).await?.ok_or_else(name_taken);
        }
        let item: Item = parsed(&self.checked_change(reply)?)?;
        self.remember(key.to_owned(), &item.id);
        Ok(item)
    }

    /// Sets the attributes, and keeps other properties.
    pub(super) async fn stamp(&self, item: &Item, target: &Target<'_>) -> Result<Object> {
        self.remember(target.key.to_owned(), &item.id);
        let mut values = metadata::write(target.attributes, "", TimeForm::Date);
        values.push((STAMP.into(), item.version()));
        let request =
            |method| self.request(method, &format!("{}/metadata/global/properties", item.path()));
        let all = values.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
        let mut reply = self.send(with_json(request(Method::POST), Value::Object(all))).await?;
        if reply.status == 409 {
            let add = |name: &str, value: &str| json!({"op": "add", "path": format!("/{name}"), "value": value});
            let mut steps = Vec::new();
            // Removing what is absent fails, so each is added first.
            for name in
                metadata::OURS.iter().filter(|name| !values.iter().any(|(set, _)| set == *name))
            {
                steps.extend([add(name, "-"), json!({"op": "remove", "path": format!("/{name}")})]);
            }
            steps.extend(values.iter().map(|(name, value)| add(name, value)));
            let request = with_json(request(Method::PUT), steps.into());
            reply =
                self.send(request.header("content-type", "application/json-patch+json")).await?;
        }
        self.checked_change(reply)?;
        Ok(Object { attributes: Some(target.attributes.clone()), ..item.object(target.key) })
    }
}

pub fn name_taken() -> Error {
    let message = "Box has a file or folder of this name already, perhaps in other capitals";
    Error::new(ErrorCode::InvalidPath, message)
}
