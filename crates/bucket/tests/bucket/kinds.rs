//! What only one kind of store has.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use sandbank_api::ErrorCode::*;
use sandbank_bucket::Condition::{Absent, Any};
use sandbank_bucket::{Access, Content, Target, connect};
use serde_json::json;

use crate::support::*;

/// A request to MinIO's bucket from another tool.
fn curl(store: &Store, path: &str, options: &[&str]) -> String {
    let output = Command::new("curl")
        .args([
            "-fsS",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            "dummykey:dummysecret",
        ])
        .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        .args(options)
        .arg(format!("{}/{}{path}", store.url, store.sources["keys"]["bucket"].as_str().unwrap()))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The next such request is refused by a clock that is an hour ahead.
async fn refuse_as_skewed(store: &Store, pattern: &str, status: u16) {
    let date = (chrono::Utc::now() + chrono::TimeDelta::hours(1)).to_rfc2822();
    let headers = json!({"date": date, "x-ms-error-code": "AuthenticationFailed"});
    store
        .fault(json!({"match": pattern, "do": "answer", "status": status, "headers": headers}))
        .await;
}

/// The second try goes by that clock, so the store refuses it, and the third by the store's.
async fn assert_clock_is_followed(store: &Store, mounted: &Mounted, pattern: &str, status: u16) {
    store.report().await;
    refuse_as_skewed(store, pattern, status).await;
    assert_eq!(mounted.bucket.head("skewed").await.unwrap(), None);
    let report = store.report().await;
    let requests = report["requests"].as_array().unwrap();
    let tries = requests.iter().filter(|line| line.as_str().unwrap().contains(pattern));
    assert_eq!(tries.count(), 3, "{report}");
}

pub async fn minio(store: &Store) {
    let mounted = store.open("keys", "own").await;
    others_metadata_is_kept(store, &mounted).await;
    no_upload_is_abandoned(store, &mounted).await;
    named_failures(store, &mounted).await;
    assert_clock_is_followed(store, &mounted, "/skewed", 403).await;

    let object = mounted.create("page.html", b"<p>").await;
    assert!(curl(store, "/own/page.html", &["-I"]).contains("text/html"));
    let failure = "<Error><Code>InternalError</Code></Error>";
    store.fault(json!({"match": "^PUT", "do": "answer", "status": 200, "body": failure})).await;
    mounted.assert_holds(&mounted.copy(&object, "copy", Absent).await.unwrap(), b"<p>").await;

    // As Ceph does, with a version that is right.
    store.fault(json!({"match": "^PUT", "do": "answer", "status": 412})).await;
    mounted
        .assert_holds(&mounted.put("page.html", b"new", at(&object)).await.unwrap(), b"new")
        .await;

    store.fault(json!({"match": "^PUT", "do": "answer", "status": 501})).await;
    mounted.assert_holds(&mounted.create("plain", b"x").await, b"x").await;
    assert_fails(mounted.put("plain", b"y", Absent).await, VersionConflict);

    store.fault(json!({"match": "metadata=true", "do": "answer", "status": 403})).await;
    assert!(keys(&mounted.list("").await).contains(&"copy"));
    let region = json!({"x-amz-bucket-region": "eu-west-1"});
    store.fault(json!({"match": "", "do": "answer", "status": 301, "headers": region})).await;
    mounted.bucket.check().await.unwrap();
    store.assert_faults_struck().await;

    let anonymous = json!({"access_key_id": null, "secret_access_key": null});
    assert_fails(
        store.open_with("keys", anonymous, &Access::default()).bucket.check().await,
        PermissionDenied,
    );
    copy_in_parts(store, &store.open("keys", "own").await).await;
}

#[tokio::test]
async fn the_bucket_is_in_the_host_and_the_requester_pays() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n").unwrap();
        head
    });
    let source = json!({
        "kind": "s3",
        "bucket": "data",
        "endpoint_url": format!("http://localhost:{port}"),
        "force_path_style": false,
        "requester_pays": true,
        "access_key_id": "dummykey",
        "secret_access_key": "dummysecret",
    });
    let bucket = connect(&serde_json::from_value(source).unwrap(), &Access::default()).unwrap();
    assert_eq!(bucket.head("a b").await.unwrap(), None);
    let head = server.join().unwrap();
    assert_eq!(head[0], "HEAD /a%20b HTTP/1.1");
    assert!(head.contains(&format!("host: data.localhost:{port}")), "{head:?}");
    assert!(head.contains(&"x-amz-request-payer: requester".to_owned()), "{head:?}");
    assert!(head.iter().any(|line| line.contains(";x-amz-request-payer, Signature=")), "{head:?}");
}

async fn others_metadata_is_kept(store: &Store, mounted: &Mounted) {
    let headers = ["content-type: text/odd", "x-amz-meta-colour: red", "x-amz-meta-mode: 33261"];
    let options: Vec<_> =
        headers.iter().flat_map(|header| ["-H", header]).chain(["-XPUT", "-dx"]).collect();
    curl(store, "/own/theirs", &options);
    let theirs = mounted.bucket.head("theirs").await.unwrap().unwrap();
    assert_eq!(theirs.attributes.as_ref().unwrap().mode, Some(0o100_755));
    mounted.copy(&theirs, "theirs", at(&theirs)).await.unwrap();
    let now = curl(store, "/own/theirs", &["-I"]);
    assert_eq!(headers.map(|header| now.contains(header)), [true, true, false], "{now}");
}

async fn no_upload_is_abandoned(store: &Store, mounted: &Mounted) {
    let uploads = || curl(store, "?prefix=own%2Fparts&uploads=", &[]).matches("<Upload>").count();
    let bytes = data(LARGE, 4);
    for (fault, left) in [("^POST .*uploads=", 5), ("partNumber=2|^DELETE", 1)] {
        let action = if left == 1 { "reset" } else { "lose" };
        store.fault(json!({"match": fault, "do": action, "times": 99})).await;
        assert_fails(mounted.put("parts", &bytes, Any).await, Unavailable);
        store.report().await;
        assert_eq!(uploads(), left);
        let notes = std::mem::take(&mut *mounted.notes.0.lock());
        for note in notes.iter().chain(&notes) {
            mounted.bucket.abandon(note).await.unwrap();
        }
        assert_eq!((uploads(), mounted.bucket.head("parts").await.unwrap()), (0, None));
    }
    store.fault(json!({"match": "^POST .*uploads=", "do": "lose"})).await;
    mounted.create("parts", &bytes).await;
    assert_eq!((uploads(), mounted.notes.0.lock().len()), (0, 0));
}

async fn named_failures(store: &Store, mounted: &Mounted) {
    let answer = async |pattern: &str, status: u16, name: &str| {
        let body = format!("<Error><Code>{name}</Code></Error>");
        store
            .fault(json!({"match": pattern, "do": "answer", "status": status, "body": body}))
            .await;
    };
    for (status, name) in [
        (400, "ThrottlingException"),
        (400, "ClientDisconnect"),
        (409, "ConditionalRequestConflict"),
    ] {
        answer("^PUT", status, name).await;
        mounted.create(name, b"x").await;
    }

    for name in ["ExpiredToken", "ExpiredRequest"] {
        answer("^HEAD", 400, name).await;
        answer("^GET", 400, name).await;
        assert!(
            assert_fails(mounted.bucket.head("any").await, PermissionDenied).contains("expired")
        );
    }

    answer("^POST .*uploadId", 409, "ConditionalRequestConflict").await;
    assert_fails(mounted.put("raced", &data(LARGE, 5), Absent).await, Unavailable);
    assert!(mounted.notes.0.lock().is_empty());
    store.assert_faults_struck().await;
}

async fn copy_in_parts(store: &Store, mounted: &Mounted) {
    let (file, size) = (tempfile::tempfile().unwrap(), (256 << 20) + 2);
    std::os::unix::fs::FileExt::write_all_at(&file, b"tail", size - 4).unwrap();
    let source = mounted
        .put_content("huge", Some(Content { file: file.into(), size }), Absent)
        .await
        .unwrap();
    let copy = mounted.copy(&source, "huge copy", Absent).await.unwrap();
    assert_eq!(
        mounted.bucket.head("huge copy").await.unwrap().unwrap().attributes,
        copy.attributes
    );
    assert_eq!(mounted.read(&copy, size - 5..size).await.unwrap(), b"\0tail");

    // The source is there at the first look, and gone once its parts are copied.
    let r2 = store.open("r2", "own").await;
    store.fault(json!({"match": "^HEAD .*/huge$"})).await;
    store.fault(json!({"match": "^HEAD .*/huge$", "do": "answer", "status": 404})).await;
    assert_fails(r2.copy(&source, "mixed", Absent).await, VersionConflict);
    store.assert_faults_struck().await;
    assert_eq!(r2.bucket.head("mixed").await.unwrap(), None);
    assert!(r2.notes.0.lock().is_empty());
}

pub async fn azurite(store: &Store) {
    let field = |name: &str| store.sources["sas"][name].as_str().unwrap();
    let url =
        format!("{}/{}/own/bare?{}", field("endpoint"), field("container"), field("sas_token"));
    let request = store
        .web
        .put(url)
        .header("x-ms-blob-type", "BlockBlob")
        .header("x-ms-meta-hdi_isfolder", "true");
    request.header("content-length", "0").send().await.unwrap().error_for_status().unwrap();

    let mounted = store.open("keys", "own").await;
    let page = mounted.list("").await;
    assert_eq!((page.objects, page.folders), (vec![], vec!["bare/".to_owned()]));
    assert_eq!(mounted.bucket.head("bare").await.unwrap(), None);
    let marker = mounted.list("bare/").await.objects.pop().unwrap();
    let marker = mounted.copy(&marker, "bare/", at(&marker)).await.unwrap();
    mounted.assert_holds(&marker, b"").await;
    mounted.bucket.delete("bare/", Some(&marker.version)).await.unwrap();
    assert!(!mounted.bucket.has_folder("bare/").await.unwrap());

    let long = mounted.create(&"日".repeat(230), b"long").await;
    store.fault(json!({"match": "^PUT", "do": "answer", "status": 400})).await;
    mounted.assert_holds(&mounted.copy(&long, "short", Absent).await.unwrap(), b"long").await;
    store.assert_faults_struck().await;

    refuse_as_skewed(store, "^GET", 403).await;
    assert!(assert_fails(mounted.bucket.check().await, PermissionDenied).contains("clock"));
}

pub async fn google_mock(store: &Store) {
    let mounted = store.open("keys", "own").await;
    for key in ["a\u{fffe}", "a\u{ffff}"] {
        assert_fails(mounted.bucket.check_key(key), InvalidPath);
    }
}

pub async fn box_mock(store: &Store) {
    let mounted = store.open("keys", "own").await;
    let object = mounted.create("name", b"content").await;
    assert_fails(mounted.put("NAME", b"x", Absent).await, InvalidPath);

    // The content arrives and its attributes do not, so the caller tries again.
    let attributes = object.attributes.as_ref().unwrap();
    let target = Target { key: "name", attributes, condition: at(&object), notes: &mounted.notes };
    store.fault(json!({"match": "/metadata/global", "do": "reset", "times": 5})).await;
    assert_fails(mounted.bucket.put(None, target.clone()).await, Unavailable);
    mounted.assert_holds(&mounted.bucket.put(None, target).await.unwrap(), b"").await;
    let object = mounted.put("name", b"content", Any).await.unwrap();

    let listing =
        r#"{"entries": [{"type": "folder", "id": "7", "name": "full", "size": 1.07e+10}]}"#;
    store.fault(json!({"match": "/items", "do": "answer", "status": 200, "body": listing})).await;
    assert_eq!(
        store.open_with("keys", json!({}), &Access::default()).list("").await.folders,
        ["full/"]
    );

    let others = store.open_with("keys", json!({"owned_by": "nobody"}), &Access::default());
    assert!(others.list("").await.folders.is_empty());

    let elsewhere = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let location =
        json!({"location": format!("http://{}/file?sig=1", elsewhere.local_addr().unwrap())});
    store
        .fault(
            json!({"match": "^GET .*/content", "do": "answer", "status": 302, "headers": location}),
        )
        .await;
    assert!(
        assert_fails(mounted.read(&object, 0..7).await, PermissionDenied)
            .contains("allowed endpoints")
    );

    let app = store.open_with("jwt", json!({}), &Access::default());
    assert_clock_is_followed(store, &app, "/oauth2/token", 400).await;

    // The source's own refresh token was used up by the contract's tests.
    let folder = tempfile::tempdir().unwrap();
    let access = Access { token_folder: Some(folder.path().into()), ..Access::default() };
    for way in ["refresh", "jwt", "refresh"] {
        let mounted = store.open_with(way, json!({}), &access);
        store.web.post(format!("{}/_expire", store.url)).send().await.unwrap();
        tokio::try_join!(mounted.bucket.check(), mounted.bucket.check()).unwrap();
    }
    let kept: Vec<_> =
        folder.path().read_dir().unwrap().map(|entry| entry.unwrap().metadata().unwrap()).collect();
    assert_eq!(
        kept.iter().map(|file| file.permissions().mode() & 0o777).collect::<Vec<_>>(),
        [0o600]
    );
}
