use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use sandbank_api::{ErrorCode, Result};
use sandbank_bucket::{
    Access, Attributes, Bucket, Condition, Content, Object, Page, Target, UploadNotes, connect,
};
use serde_json::{Value, json};

/// Large enough to go in parts.
pub const LARGE: usize = (32 << 20) + 5;

pub struct Store {
    pub name: &'static str,
    pub url: String,
    pub sources: Value,
    pub web: reqwest::Client,
    process: Child,
}

impl Store {
    pub fn start(name: &'static str) -> Self {
        let mut process = Command::new("python3")
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/stores"), name])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let line = lines.find(|line| line.as_ref().unwrap().starts_with('{'));
        let told: Value =
            serde_json::from_str(&line.expect("the store starts; see scripts/test").unwrap())
                .unwrap();
        #[allow(deprecated, reason = "it is the provider that the crate uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let web = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self {
            name,
            url: told["url"].as_str().unwrap().into(),
            sources: told["sources"].clone(),
            web,
            process,
        }
    }

    pub fn open_with(&self, way: &str, changes: Value, access: &Access) -> Mounted {
        let mut source = self.sources[way].clone();
        source.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let bucket = connect(&serde_json::from_value(source).unwrap(), access).unwrap();
        Mounted { bucket, notes: Notes::default() }
    }

    pub async fn open(&self, way: &str, prefix: &str) -> Mounted {
        let field = if self.name == "box" { "path" } else { "prefix" };
        let access =
            Access { allowed_endpoints: Some(vec![self.url.clone()]), ..Access::default() };
        let mounted = self.open_with(way, json!({field: prefix}), &access);
        mounted.bucket.check().await.unwrap();
        mounted
    }

    pub async fn fault(&self, fault: Value) {
        self.web.post(format!("{}/_fault", self.url)).body(fault.to_string()).send().await.unwrap();
    }

    /// Ends the faults. It has `requests` and `unused`.
    pub async fn report(&self) -> Value {
        let reply = self.web.get(format!("{}/_fault", self.url)).send().await.unwrap();
        serde_json::from_slice(&reply.bytes().await.unwrap()).unwrap()
    }

    pub async fn assert_faults_struck(&self) {
        let report = self.report().await;
        assert_eq!(report["unused"], 0, "{report}");
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // It ends when `wait` closes its input.
        let _ = self.process.wait();
    }
}

#[derive(Default)]
pub struct Notes(pub Mutex<BTreeSet<String>>);

impl UploadNotes for Notes {
    fn begin(&self, note: &str) -> Result<()> {
        self.0.lock().insert(note.to_owned());
        Ok(())
    }

    fn end(&self, note: &str) {
        assert!(self.0.lock().remove(note));
    }
}

pub struct Mounted {
    pub bucket: Arc<dyn Bucket>,
    pub notes: Notes,
}

fn new_attributes() -> Attributes {
    Attributes {
        mode: Some(0o100_000 | fastrand::u32(..0o1000)),
        uid: Some(1000),
        gid: Some(0),
        modified_ns: Some(1_700_000_000_000_000_000 + fastrand::i64(0..1 << 50)),
        write_id: Some(fastrand::u64(..).to_string()),
    }
}

impl Mounted {
    pub async fn put(&self, key: &str, bytes: &[u8], condition: Condition) -> Result<Object> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        file.write_all(b"beyond the size").unwrap();
        let content =
            (!bytes.is_empty()).then(|| Content { file: file.into(), size: bytes.len() as u64 });
        self.put_content(key, content, condition).await
    }

    pub async fn put_content(
        &self,
        key: &str,
        content: Option<Content>,
        condition: Condition,
    ) -> Result<Object> {
        self.bucket
            .put(
                content,
                Target { key, attributes: &new_attributes(), condition, notes: &self.notes },
            )
            .await
    }

    pub async fn create(&self, key: &str, bytes: &[u8]) -> Object {
        self.put(key, bytes, Condition::Absent)
            .await
            .unwrap_or_else(|error| panic!("{key:?}: {error}"))
    }

    pub async fn copy(&self, source: &Object, key: &str, condition: Condition) -> Result<Object> {
        self.bucket
            .copy(
                source,
                Target { key, attributes: &new_attributes(), condition, notes: &self.notes },
            )
            .await
    }

    pub async fn read(&self, object: &Object, range: Range<u64>) -> Result<Vec<u8>> {
        let chunks: Vec<_> =
            self.bucket.get(&object.key, &object.version, range).await?.try_collect().await?;
        Ok(chunks.concat())
    }

    /// The store has `object`, as a write described it, with this content.
    pub async fn assert_holds(&self, object: &Object, bytes: &[u8]) {
        let found = self.bucket.head(&object.key).await.unwrap().expect(&object.key);
        assert_eq!(found, Object { stored_ns: found.stored_ns, ..object.clone() });
        assert!(self.read(&found, 0..found.size).await.unwrap() == bytes, "{}", object.key);
    }

    pub async fn list(&self, folder: &str) -> Page {
        let mut all = self.bucket.list(folder, None).await.unwrap();
        while let Some(next) = all.next.take() {
            let page = self.bucket.list(folder, Some(&next)).await.unwrap();
            all.objects.extend(page.objects);
            all.folders.extend(page.folders);
            all.next = page.next;
        }
        all.objects.sort_by(|a, b| a.key.cmp(&b.key));
        all.folders.sort();
        all
    }
}

pub fn at(object: &Object) -> Condition {
    Condition::Version(object.version.clone())
}

pub fn keys(page: &Page) -> Vec<&str> {
    page.objects.iter().map(|object| &*object.key).collect()
}

/// Bytes whose pattern no part or range lines up with.
pub fn data(size: usize, seed: u64) -> Vec<u8> {
    let mut pattern = vec![0; 65_521];
    fastrand::Rng::with_seed(seed).fill(&mut pattern);
    let mut bytes = pattern.repeat(size / pattern.len() + 1);
    bytes.truncate(size);
    bytes
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, code: ErrorCode) -> String {
    let Err(error) = outcome else { panic!("it succeeded, in place of {code:?}") };
    assert_eq!(error.code, code, "{error}");
    assert!(
        !["dummysecret", "dummykey", "sig="].iter().any(|key| error.message.contains(key)),
        "{error}"
    );
    error.message
}
