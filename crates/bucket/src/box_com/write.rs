//! Changes in Box. Content and attributes take a request each.

use reqwest::Method;
use sandbank_api::Result;
use serde_json::json;

use super::items::{FIELDS, Item, Items, name_taken, split_key};
use super::upload::Sha1;
use super::{BoxCom, checked, failure_name, parsed, with_json};
use crate::request::{Reply, conflict, garbled};
use crate::store::Store;
use crate::time::SECOND_NS;
use crate::{Condition, Content, Object, Target, download};

fn holds(target: &Target<'_>, found: Option<&Item>) -> Result<()> {
    target.condition.check(found.map(|item| item.object(target.key)).as_ref())
}

/// Whether `item` is an earlier try's upload, which never got its attributes.
fn is_unfinished(item: &Item, sha1: &str, target: &Target<'_>) -> bool {
    let modified_ns = target.attributes.modified_ns.map(|ns| ns - ns.rem_euclid(SECOND_NS));
    let is_same_time = modified_ns.is_some() && modified_ns == item.content_modified_ns();
    is_same_time && !item.is_stamped() && item.sha1.as_deref() == Some(sha1)
}

impl BoxCom {
    /// A folder without attributes counts as absent, since writing below it has made it.
    pub(super) async fn put_folder(&self, target: &Target<'_>) -> Result<Object> {
        let item = match &target.condition {
            Condition::Version(_) => self.find(target.key).await?.ok_or_else(conflict)?,
            _ => self.make_folder(&self.parent_id(target.key).await?, target.key).await?,
        };
        if item.is_stamped() || target.condition != Condition::Absent {
            holds(target, Some(&item))?;
        }
        self.stamp(&item, target).await
    }

    pub(super) async fn put_file(
        &self,
        content: Option<&Content>,
        target: &Target<'_>,
    ) -> Result<Object> {
        let sha1 = Sha1::whole(content).await?;
        // Looking for a new name would mean listing its folder, and Box refuses one that is taken.
        let is_new = target.condition == Condition::Absent;
        let old = if is_new { None } else { self.find(target.key).await? };
        if let Err(error) = holds(target, old.as_ref()) {
            let own = old.filter(|item| is_unfinished(item, &sha1.hex(), target));
            return self.stamp(&own.ok_or(error)?, target).await;
        }
        let reply = self.upload(content, &sha1, old.as_ref(), target).await?;
        let item = match reply.status {
            404 | 409 | 412 => self.own_upload(reply, &sha1.hex(), old.as_ref(), target).await?,
            _ => parsed::<Items>(&checked(reply)?)?.entries.pop().ok_or_else(|| garbled("file"))?,
        };
        self.stamp(&item, target).await
    }

    /// After a refusal: the file, if it was an earlier try of ours that stood in the way.
    async fn own_upload(
        &self,
        refusal: Reply,
        sha1: &str,
        old: Option<&Item>,
        target: &Target<'_>,
    ) -> Result<Item> {
        let is_own = |item: &Item| {
            let is_new = old.is_none_or(|old| old.version() != item.version());
            let is_same =
                refusal.was_retried && item.sha1.as_deref() == Some(sha1) && !item.is_stamped();
            is_new && (is_same || is_unfinished(item, sha1, target))
        };
        match self.find(target.key).await? {
            Some(item) if is_own(&item) => Ok(item),
            None if failure_name(&refusal) == "item_name_in_use" => Err(name_taken()),
            _ => self.checked_change(refusal).and(Err(conflict())),
        }
    }

    pub(super) async fn copy_item(&self, source: &Object, target: &Target<'_>) -> Result<Object> {
        let found = self.find(&source.key).await?;
        let item = found.filter(|item| item.version() == source.version).ok_or_else(conflict)?;
        if source.key == target.key {
            holds(target, Some(&item))?;
            return self.stamp(&item, target).await;
        }
        if item.is_folder() || target.key.ends_with('/') {
            let content = download::to_file(self, &item.object(&source.key)).await?;
            return self.put(Some(&content), target).await;
        }
        if target.condition != Condition::Absent {
            let old = self.find(target.key).await?;
            holds(target, old.as_ref())?;
            if old.is_some() {
                // Box cannot copy over a file, and removing it first could lose it.
                return self
                    .put_file(
                        Some(&download::to_file(self, &item.object(&source.key)).await?),
                        target,
                    )
                    .await;
            }
        }
        let request =
            self.request(Method::POST, &format!("{}/copy", item.path())).query("fields", FIELDS);
        let parent = self.parent_id(target.key).await?;
        let body = json!({"name": split_key(target.key).1, "parent": {"id": parent}, "version": item.file_version["id"]});
        let reply = self.send(with_json(request, body).working_on(item.size)).await?;
        let copy = match reply.status {
            409 => {
                self.own_upload(reply, item.sha1.as_deref().unwrap_or_default(), None, target)
                    .await?
            }
            _ => parsed(&self.checked_change(reply)?)?,
        };
        self.stamp(&copy, target).await
    }

    pub(super) async fn delete_item(&self, key: &str, version: Option<&str>) -> Result<()> {
        let Some(item) = self.find(key).await? else { return Ok(()) };
        if version.is_some_and(|version| version != item.version()) {
            return Err(conflict());
        }
        let mut request = self.request(Method::DELETE, &item.path());
        if item.is_folder() {
            request = request.query("recursive", "false");
        } else if let (Some(_), Some(etag)) = (version, &item.etag) {
            request = request.header("if-match", etag);
        }
        let reply = self.send(request).await?;
        self.ids.lock().remove(key);
        match &*failure_name(&reply) {
            "folder_not_empty" => Ok(()),
            _ if reply.status == 404 => Ok(()),
            _ => checked(reply).map(drop),
        }
    }
}
