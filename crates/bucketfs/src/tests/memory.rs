//! A bucket in memory, whose requests overtake each other and fail as a seed decides.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result};
use sandbank_bucket::{Attributes, Bucket, Condition, Content, Object, Page, Target};

pub const PAGE: usize = 3;
pub const LONGEST_KEY: usize = 300;

#[derive(Default)]
pub struct Memory(pub Mutex<Store>);

#[derive(Default)]
pub struct Store {
    pub objects: BTreeMap<String, (Object, Bytes)>,
    pub open_uploads: BTreeSet<String>,
    pub requests: Vec<String>,
    /// Of 100 changes, how many are refused, and as many again are made but not answered.
    pub failing: u64,
    /// Changes to keys that start with this fail.
    pub refuses: Option<String>,
    /// As S3 does it. Otherwise each write makes a new version, and listings have attributes.
    pub versions_by_content: bool,
    /// The next copy fails as on Azure: it leaves an empty object with the new attributes.
    pub spoils_a_copy: bool,
    pub dice: u64,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn conflict() -> Error {
    Error::new(ErrorCode::VersionConflict, "the condition failed")
}

impl Store {
    fn roll(&mut self, sides: u64) -> u64 {
        self.dice = hash(self.dice);
        self.dice % sides
    }

    pub fn write(&mut self, key: &str, data: impl Into<Bytes>, attributes: Attributes) -> Object {
        let data = data.into();
        let version = if self.versions_by_content { hash(&data) } else { self.roll(u64::MAX) };
        let (size, version, attributes) =
            (data.len() as u64, version.to_string(), Some(attributes));
        let object = Object { key: key.into(), size, version, stored_ns: 0, attributes };
        self.objects.insert(key.into(), (object.clone(), data));
        object
    }

    fn write_if(&mut self, data: Bytes, target: &Target) -> Result<Object> {
        let now = self.objects.get(target.key).map(|(object, _)| &object.version);
        match &target.condition {
            Condition::Absent if now.is_some() => Err(conflict()),
            Condition::Version(version) if now != Some(version) => Err(conflict()),
            _ => Ok(self.write(target.key, data, target.attributes.clone())),
        }
    }

    fn content(&self, key: &str, version: &str) -> Result<Bytes> {
        let found = self.objects.get(key).filter(|(object, _)| object.version == version);
        found.map(|(_, data)| data.clone()).ok_or_else(conflict)
    }
}

impl Memory {
    async fn dawdle(&self) {
        let turns = self.0.lock().roll(6);
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
    }

    async fn request<T>(&self, name: &str, key: &str, work: impl FnOnce(&mut Store) -> T) -> T {
        self.0.lock().requests.push(format!("{name} {key}"));
        self.dawdle().await;
        let answer = work(&mut self.0.lock());
        self.dawdle().await;
        answer
    }

    async fn change<T>(
        &self,
        name: &str,
        key: &str,
        work: impl FnOnce(&mut Store) -> Result<T>,
    ) -> Result<T> {
        self.request(name, key, |store| {
            let down = Error::new(ErrorCode::Unavailable, "the store is down");
            let is_refused = store.refuses.as_ref().is_some_and(|start| key.starts_with(start));
            if is_refused || store.roll(100) < store.failing {
                return Err(down);
            }
            let answer = work(store)?;
            if store.roll(100) < store.failing { Err(down) } else { Ok(answer) }
        })
        .await
    }

    pub fn set(&self, key: &str, text: &str) {
        self.0.lock().write(key, text.to_owned(), Attributes::default());
    }

    pub fn texts(&self) -> BTreeMap<String, String> {
        let text = |data: &Bytes| String::from_utf8_lossy(data).into_owned();
        self.0.lock().objects.iter().map(|(key, (_, data))| (key.clone(), text(data))).collect()
    }

    pub fn take_requests(&self, name: &str) -> Vec<String> {
        let all = std::mem::take(&mut self.0.lock().requests);
        all.into_iter().filter(|request| request.starts_with(name)).collect()
    }
}

fn read(content: &Option<Content>) -> Bytes {
    let Some(content) = content else { return Bytes::new() };
    let mut data = vec![0; content.size as usize];
    content.file.read_exact_at(&mut data, 0).unwrap();
    data.into()
}

#[async_trait]
impl Bucket for Memory {
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    fn check_key(&self, key: &str) -> Result<()> {
        let fits = key.len() <= LONGEST_KEY && !key.contains('\n');
        fits.then_some(()).ok_or_else(|| Error::new(ErrorCode::InvalidPath, "not a key"))
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Page> {
        self.request("list", folder, |store| {
            let below = store.objects.keys().filter_map(|key| key.strip_prefix(folder));
            let names = below.map(|rest| rest.find('/').map_or(rest, |slash| &rest[..=slash]));
            let names: BTreeSet<_> = names.filter(|name| Some(*name) > page).collect();
            let mut page = Page::default();
            for name in names.iter().take(PAGE) {
                let key = format!("{folder}{name}");
                if name.ends_with('/') {
                    page.folders.push(key);
                } else {
                    let mut object = store.objects[&key].0.clone();
                    object.attributes.take_if(|_| store.versions_by_content);
                    page.objects.push(object);
                }
                page.next = (names.len() > PAGE).then(|| name.to_string());
            }
            Ok(page)
        })
        .await
    }

    async fn has_folder(&self, folder: &str) -> Result<bool> {
        let has = |store: &mut Store| store.objects.keys().any(|key| key.starts_with(folder));
        Ok(self.request("probe", folder, has).await)
    }

    async fn head(&self, key: &str) -> Result<Option<Object>> {
        Ok(self.request("head", key, |store| Some(store.objects.get(key)?.0.clone())).await)
    }

    async fn get(
        &self,
        key: &str,
        version: &str,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let data = self.request("get", key, |store| store.content(key, version)).await?;
        let mut data = data.slice(range.start as usize..range.end as usize);
        Ok(stream::iter([Ok(data.split_to(data.len() / 3)), Ok(data)]).boxed())
    }

    async fn put(&self, content: Option<Content>, target: Target<'_>) -> Result<Object> {
        let (data, note) =
            (read(&content), format!("{} {}", target.key, self.0.lock().roll(u64::MAX)));
        target.notes.begin(&note)?;
        self.0.lock().open_uploads.insert(note.clone());
        let stored =
            self.change("put", target.key, |store| store.write_if(data.clone(), &target)).await;
        assert_eq!(data, read(&content), "{} changed while it was sent", target.key);
        if stored.is_ok() {
            self.0.lock().open_uploads.remove(&note);
            target.notes.end(&note);
        }
        stored
    }

    async fn copy(&self, source: &Object, target: Target<'_>) -> Result<Object> {
        let copy = |store: &mut Store| {
            if std::mem::take(&mut store.spoils_a_copy) {
                store.write_if(Bytes::new(), &target)?;
                return Err(Error::new(ErrorCode::Unavailable, "the copy failed"));
            }
            store.write_if(store.content(&source.key, &source.version)?, &target)
        };
        self.change("copy", target.key, copy).await
    }

    async fn delete(&self, key: &str, version: Option<&str>) -> Result<()> {
        self.change("delete", key, |store| {
            if let Some(version) = version.filter(|_| store.objects.contains_key(key)) {
                store.content(key, version)?;
            }
            store.objects.remove(key);
            Ok(())
        })
        .await
    }

    async fn abandon(&self, note: &str) -> Result<()> {
        self.0.lock().open_uploads.remove(note);
        Ok(())
    }
}
