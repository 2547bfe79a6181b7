//! What the trait promises when the store or the network misbehaves.

use sandbank_api::ErrorCode::*;
use sandbank_bucket::Condition::{Absent, Any};
use serde_json::json;

use crate::support::*;

pub async fn all(store: &Store) {
    let mounted = store.open("keys", "faults").await;
    mounted.create("first", b"").await;
    brief_faults(store, &mounted).await;
    spoilt_reads(store, &mounted).await;
    lost_replies(store, &mounted).await;
    outage(store, &mounted).await;
}

async fn brief_faults(store: &Store, mounted: &Mounted) {
    for fault in [
        json!({"match": "", "do": "answer", "status": 503, "times": 2}),
        json!({"match": "", "do": "answer", "status": 429, "headers": {"retry-after": "0"}}),
        json!({"match": "", "do": "answer", "status": 520}),
        json!({"match": "", "do": "reset", "times": 2}),
    ] {
        store.fault(fault).await;
        mounted.assert_holds(&mounted.put("brief", b"kept", Any).await.unwrap(), b"kept").await;
        store.assert_faults_struck().await;
    }
    store
        .fault(json!({"match": "^GET", "do": "answer", "status": 200, "body": "<html></html>"}))
        .await;
    assert_fails(mounted.bucket.list("", None).await, Unavailable);
}

async fn spoilt_reads(store: &Store, mounted: &Mounted) {
    let bytes = data(300_000, 2);
    let object = mounted.create("read", &bytes).await;
    let download = "^GET .*(/read$|/download/)";
    store.fault(json!({"match": download, "do": "truncate", "times": 7})).await;
    assert!(mounted.read(&object, 7..299_000).await.unwrap() == bytes[7..299_000]);
    store.assert_faults_struck().await;

    let version = json!({"etag": object.version, "x-goog-generation": object.version});
    let mut other_range = version.clone();
    other_range["content-range"] = "bytes 0-7/300000".into();
    for (status, headers) in
        [(200, json!({})), (200, version), (206, other_range), (500, json!({}))]
    {
        let body = "<Error/>";
        store.fault(json!({"match": download, "do": "answer", "status": status, "headers": headers, "body": body})).await;
        match mounted.read(&object, 8..16).await {
            Ok(read) => assert_eq!(read, bytes[8..16]),
            Err(error) => assert_eq!(error.code, Unavailable, "{error}"),
        }
        store.assert_faults_struck().await;
    }
}

async fn lost_replies(store: &Store, mounted: &Mounted) {
    let lose = async |pattern: &str| store.fault(json!({"match": pattern, "do": "lose"})).await;
    lose("^(PUT|POST)").await;
    let first = mounted.create("lost", b"one").await;
    lose("^(PUT|POST)").await;
    let second = mounted.put("lost", b"two", at(&first)).await.unwrap();
    lose("^(PUT|POST)").await;
    mounted.assert_holds(&mounted.copy(&second, "lost copy", Absent).await.unwrap(), b"two").await;
    lose("^DELETE").await;
    mounted.bucket.delete("lost", Some(&second.version)).await.unwrap();
    store.assert_faults_struck().await;
    if store.name == "google" {
        return;
    }

    let bytes = data(LARGE, 3);
    lose("^PUT .*(partNumber|blockid|upload_sessions)").await;
    if store.name == "box" {
        // For longer than a request is tried.
        store.fault(json!({"match": "/commit", "do": "answer", "status": 202, "times": 5})).await;
    }
    lose("^POST .*uploadId|blocklist|/commit").await;
    mounted.assert_holds(&mounted.create("lost parts", &bytes).await, &bytes).await;
    store.assert_faults_struck().await;
    assert!(mounted.notes.0.lock().is_empty());
}

async fn outage(store: &Store, mounted: &Mounted) {
    let old = mounted.create("outage", b"old").await;
    let body = "<Error><Code>InternalError</Code><Message>dummykey</Message></Error>";
    store.fault(json!({"match": "^(PUT|POST)", "do": "answer", "status": 500, "body": body, "times": 99})).await;
    assert_fails(mounted.put("outage", b"new", at(&old)).await, Unavailable);
    store.report().await;
    mounted.assert_holds(&old, b"old").await;
}

#[tokio::test]
async fn a_silent_store_fails_the_check() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let source = json!({"kind": "azure_blob", "container": "c", "endpoint": url, "sas_token": "sig=dummysecret"});
    let bucket =
        sandbank_bucket::connect(&serde_json::from_value(source).unwrap(), &Default::default())
            .unwrap();
    assert_fails(bucket.check().await, Timeout);
}
