//! What the trait promises, with a store that behaves.

use futures_util::{StreamExt, stream};
use sandbank_api::ErrorCode::*;
use sandbank_bucket::Condition::{Absent, Any};
use sandbank_bucket::{Access, Content};
use serde_json::json;

use crate::support::*;

pub async fn all(store: &Store) {
    for way in store.sources.as_object().unwrap().keys() {
        let mounted = store.open(way, &format!("way {way}")).await;
        conditional_puts(&mounted).await;
        copies(&mounted).await;
        deletes(&mounted).await;
        folders(&mounted).await;
    }
    odd_keys(store).await;
    many_pages(store).await;
    large_objects(store).await;
    refusals(store).await;
}

async fn conditional_puts(mounted: &Mounted) {
    assert_eq!(mounted.bucket.head("put").await.unwrap(), None);
    let first = mounted.create("put", b"first").await;
    assert_eq!(mounted.read(&first, 1..4).await.unwrap(), b"irs");
    assert_fails(mounted.put("put", b"first", Absent).await, VersionConflict);
    mounted.assert_holds(&first, b"first").await;

    let second = mounted.put("put", b"second", at(&first)).await.unwrap();
    assert_fails(mounted.put("put", b"stale", at(&first)).await, VersionConflict);
    assert_fails(mounted.put("missing", b"stale", at(&first)).await, VersionConflict);
    assert_fails(mounted.read(&first, 0..5).await, VersionConflict);
    assert!(mounted.read(&second, 2..9).await.is_err());
    mounted.assert_holds(&second, b"second").await;
    mounted.assert_holds(&mounted.put("put", b"", Any).await.unwrap(), b"").await;
}

async fn copies(mounted: &Mounted) {
    let (source, other) =
        (mounted.create("from é+%", b"source").await, mounted.create("other", b"other").await);
    mounted.assert_holds(&mounted.copy(&source, "new/to", Absent).await.unwrap(), b"source").await;
    assert_fails(mounted.copy(&source, "other", Absent).await, VersionConflict);
    assert_fails(mounted.copy(&source, "other", at(&source)).await, VersionConflict);
    assert_fails(mounted.copy(&source, "missing", at(&other)).await, VersionConflict);
    mounted.assert_holds(&other, b"other").await;
    mounted
        .assert_holds(&mounted.copy(&source, "other", at(&other)).await.unwrap(), b"source")
        .await;

    let changed = mounted.copy(&source, &source.key, at(&source)).await.unwrap();
    assert_ne!(changed.attributes, source.attributes);
    mounted.assert_holds(&changed, b"source").await;
    mounted.put(&source.key, b"newer", Any).await.unwrap();
    assert_fails(mounted.copy(&changed, "missing", Absent).await, VersionConflict);
}

async fn deletes(mounted: &Mounted) {
    let old = mounted.create("delete", b"old").await;
    let new = mounted.put("delete", b"new", Any).await.unwrap();
    assert_fails(mounted.bucket.delete("delete", Some(&old.version)).await, VersionConflict);
    mounted.assert_holds(&new, b"new").await;
    for version in [Some(&*new.version), Some(&new.version), None] {
        mounted.bucket.delete("delete", version).await.unwrap();
        assert_eq!(mounted.bucket.head("delete").await.unwrap(), None);
    }
    assert_fails(mounted.read(&new, 0..3).await, VersionConflict);
}

async fn folders(mounted: &Mounted) {
    let bucket = &mounted.bucket;
    assert!(!bucket.has_folder("d/").await.unwrap());
    assert!(mounted.list("d/").await.objects.is_empty());
    let marker = mounted.create("d/", b"").await;
    assert_fails(mounted.put("d/", b"", Absent).await, VersionConflict);
    let marker = mounted.copy(&marker, "d/", at(&marker)).await.unwrap();
    mounted.assert_holds(&marker, b"").await;
    assert_eq!(keys(&mounted.list("d/").await), ["d/"]);
    assert!(bucket.has_folder("d/").await.unwrap());
    assert_eq!(bucket.head("d").await.unwrap(), None);

    let moved = mounted.copy(&marker, "e/", Absent).await.unwrap();
    mounted.assert_holds(&moved, b"").await;
    bucket.delete("e/", Some(&moved.version)).await.unwrap();
    assert!(!bucket.has_folder("e/").await.unwrap());

    let file = mounted.create("d/file", b"inside").await;
    mounted.create("d/deep/er/file", b"deeper").await;
    mounted.create("d/deep/", b"").await;
    let page = mounted.list("d/").await;
    assert_eq!((keys(&page), &page.folders), (vec!["d/", "d/file"], &vec!["d/deep/".to_owned()]));
    for listed in page.objects {
        let mut found = bucket.head(&listed.key).await.unwrap().unwrap();
        found.attributes.take_if(|_| listed.attributes.is_none());
        assert_eq!(listed, found);
    }
    bucket.delete("d/", None).await.unwrap();
    mounted.assert_holds(&file, b"inside").await;
}

async fn odd_keys(store: &Store) {
    let mounted = store.open("keys", "/odd +%/").await;
    let mut held = Vec::new();
    let always =
        ["a b", "a+b", "a%20b", "100%", "é日本", "a&b<c>\"'", "q?x=1#f", "a:b;c,d*~", ".hidden"];
    for key in always.into_iter().chain([
        " edge ",
        "tab\t",
        "line\nbreak",
        "bell\u{7}",
        "a\\b",
        "🙂",
        "dot.",
    ]) {
        if mounted.bucket.check_key(key).is_err() && !always.contains(&key) {
            assert_fails(mounted.put(key, b"x", Any).await, InvalidPath);
            continue;
        }
        mounted.assert_holds(&mounted.create(key, key.as_bytes()).await, key.as_bytes()).await;
        held.push(key);
    }
    held.sort_unstable();
    let page = mounted.list("").await;
    assert_eq!(keys(&page).into_iter().filter(|key| !key.is_empty()).collect::<Vec<_>>(), held);
    // Only Google's XML API lists no metadata.
    assert!(
        page.objects.iter().all(|object| object.attributes.is_some()) || store.name == "google"
    );

    for key in ["..", "../escape", "a/./b", &"x".repeat(1025)] {
        assert_fails(mounted.put(key, b"x", Any).await, InvalidPath);
        assert_eq!(mounted.bucket.head(key).await.unwrap(), None);
    }
    assert_fails(store.open("keys", "").await.put("", b"", Any).await, InvalidPath);
}

async fn many_pages(store: &Store) {
    let mounted = &store.open("keys", "pages").await;
    let names: Vec<_> = (0..1003).map(|number| format!("many/{number:04} +")).collect();
    stream::iter(&names)
        .for_each_concurrent(8, async |name| drop(mounted.create(name, b"").await))
        .await;
    assert!(mounted.bucket.list("many/", None).await.unwrap().next.is_some());
    let page = mounted.list("many/").await;
    assert_eq!(keys(&page).into_iter().filter(|key| *key != "many/").collect::<Vec<_>>(), names);
}

async fn large_objects(store: &Store) {
    let (mounted, bytes) = (store.open("keys", "large").await, data(LARGE, 1));
    let small = mounted.create("file", b"small").await;
    let large = mounted.put("file", &bytes, at(&small)).await.unwrap();
    assert_fails(mounted.put("file", &bytes[1..], Absent).await, VersionConflict);
    assert_fails(mounted.put("file", &bytes[1..], at(&small)).await, VersionConflict);
    let short = Content { file: tempfile::tempfile().unwrap().into(), size: 1 << 20 };
    assert_fails(mounted.put_content("file", Some(short), Any).await, SizeMismatch);
    mounted.assert_holds(&large, &bytes).await;
    assert!(mounted.notes.0.lock().is_empty());
    assert_fails(mounted.bucket.abandon(r#"{"format":2}"#).await, Unsupported);
}

async fn refusals(store: &Store) {
    let (place, key) = match store.name {
        "box" => ("root_folder_id", "access_token"),
        "azurite" => ("container", "account_key"),
        _ => ("bucket", "secret_access_key"),
    };
    let check =
        async |changes| store.open_with("keys", changes, &Access::default()).bucket.check().await;
    assert_fails(check(json!({place: "404404"})).await, NotFound);
    assert_fails(check(json!({key: "dummysecret0"})).await, PermissionDenied);
}
