//! A place for a store, with a way to its objects that goes around it.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ClientOptions, HeaderMap, ObjectStore, ObjectStoreExt};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use sandbank_api::{Result, random_hex};
use sandbank_store::Store;
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub const SECRET: &str = "dummysecret";

struct Minio {
    process: Child,
    builder: AmazonS3Builder,
    client: AmazonS3,
    runtime: Runtime,
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub struct Site {
    minio: Option<Minio>,
    pub url: String,
    pub options: BTreeMap<String, String>,
    pub scratch: TempDir,
}

fn is_ready(address: &str) -> std::io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(
        format!("GET /minio/health/cluster HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes(),
    )?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    Ok(status.ends_with(b"200"))
}

impl Site {
    pub fn folder() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let url = format!("file://{}/store", scratch.path().display());
        Self { minio: None, url, options: BTreeMap::new(), scratch }
    }

    pub fn bucket() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        fs::create_dir_all(scratch.path().join("minio/bucket")).unwrap();
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, console] = listeners.map(|it| it.local_addr().unwrap().to_string());
        let options = [
            ("endpoint", &*format!("http://{address}")),
            ("region", "us-east-1"),
            ("access_key_id", "dummykey"),
            ("secret_access_key", SECRET),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let _ = rustls_provider().install_default();
        let builder = AmazonS3Builder::new().with_bucket_name("bucket").with_allow_http(true);
        let builder = options.iter().fold(builder, |builder, (name, value)| {
            builder.with_config(name.parse().unwrap(), value)
        });
        let (client, runtime) = (builder.clone().build().unwrap(), Runtime::new().unwrap());

        let process =
            Command::new(Path::new(env!("CARGO_TARGET_TMPDIR")).join("../tools/bin/minio"))
                .args(["server", "--quiet", "--address", &address, "--console-address", &console])
                .args(["--certs-dir", "certs", "minio"])
                .envs(
                    ["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"]
                        .map(|it| (it, "off")),
                )
                .envs([("MINIO_ROOT_USER", "dummykey"), ("MINIO_ROOT_PASSWORD", SECRET)])
                .current_dir(&scratch)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .expect("MinIO is missing; scripts/develop installs it");
        let minio = Some(Minio { process, builder, client, runtime });
        wait_until("MinIO to start", || is_ready(&address).unwrap_or(false));
        Self { minio, url: "s3://bucket/a/store".into(), options: options.into(), scratch }
    }

    /// As a server of its own would, with an empty cache.
    pub fn try_open(&self) -> Result<Store> {
        Store::open(
            &self.url,
            &self.options,
            &self.scratch.path().join("caches").join(random_hex(8)),
        )
    }

    pub fn open(&self) -> Store {
        self.try_open().unwrap()
    }

    /// Returns once the signal has reached every thread. Until then, MinIO may still answer.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.minio.as_ref().unwrap().process);
        kill_process(pid, signal).unwrap();
        let change = WaitIdOptions::STOPPED | WaitIdOptions::CONTINUED | WaitIdOptions::EXITED;
        waitid(WaitId::Pid(pid), change | WaitIdOptions::NOWAIT).unwrap();
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.scratch.path().join("store").join(key)
    }

    pub fn keys(&self, group: &str) -> Vec<String> {
        let names: Vec<String> = match &self.minio {
            Some(Minio { client, runtime, .. }) => {
                let listed = runtime.block_on(client.list_with_delimiter(Some(&object(group))));
                let listed = listed.unwrap();
                let all = listed.objects.iter().map(|it| &it.location);
                all.chain(&listed.common_prefixes).map(|it| it.filename().unwrap().into()).collect()
            }
            None => {
                let entries = fs::read_dir(self.path(group)).unwrap();
                entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
            }
        };
        names.iter().map(|name| format!("{group}/{name}")).collect()
    }

    pub fn get(&self, key: &str) -> Vec<u8> {
        match &self.minio {
            Some(Minio { client, runtime, .. }) => runtime
                .block_on(async { client.get(&object(key)).await?.bytes().await })
                .unwrap()
                .into(),
            None => fs::read(self.path(key)).unwrap(),
        }
    }

    pub fn put(&self, key: &str, bytes: &[u8]) {
        match &self.minio {
            Some(Minio { client, runtime, .. }) => {
                runtime.block_on(client.put(&object(key), bytes.to_vec().into())).unwrap();
            }
            None => {
                fs::create_dir_all(self.path(key).parent().unwrap()).unwrap();
                fs::write(self.path(key), bytes).unwrap();
            }
        }
    }

    /// When the bucket says that the object was written, in seconds since the Unix epoch.
    pub fn written_at(&self, key: &str) -> i64 {
        let Minio { client, runtime, .. } = self.minio.as_ref().unwrap();
        runtime.block_on(client.head(&object(key))).unwrap().last_modified.timestamp()
    }

    /// Puts an empty object that looks `age` old, by the header that MinIO's replication uses.
    pub fn put_aged(&self, key: &str, age: Duration) {
        let Minio { builder, client, runtime, .. } = self.minio.as_ref().unwrap();
        let now = runtime.block_on(async {
            client.put(&object("clock"), "".into()).await?;
            client.head(&object("clock")).await
        });
        let then = (now.unwrap().last_modified - age).to_rfc3339();
        let mut headers = HeaderMap::new();
        headers.insert("x-minio-source-mtime", then.parse().unwrap());
        let options = ClientOptions::new().with_allow_http(true).with_default_headers(headers);
        let client = builder.clone().with_client_options(options).build().unwrap();
        runtime.block_on(client.put(&object(key), "".into())).unwrap();
    }

    pub fn delete(&self, key: &str) {
        match &self.minio {
            Some(Minio { client, runtime, .. }) => {
                runtime.block_on(client.delete(&object(key))).unwrap()
            }
            None => fs::remove_file(self.path(key)).unwrap(),
        }
    }

    /// The keys and bytes of the packs, smallest first.
    pub fn packs(&self) -> Vec<(String, Vec<u8>)> {
        let mut packs: Vec<_> =
            self.keys("packs").iter().map(|key| (key.clone(), self.get(key))).collect();
        packs.sort_by_key(|(_, bytes)| bytes.len());
        packs
    }

    pub fn pack_bytes(&self) -> u64 {
        self.packs().iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }
}

#[allow(deprecated, reason = "it is the one that the store uses")]
fn rustls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn object(key: &str) -> object_store::path::Path {
    format!("a/store/{key}").into()
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
