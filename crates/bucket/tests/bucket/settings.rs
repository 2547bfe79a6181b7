//! Sources that are refused before any request.

use sandbank_api::ErrorCode::*;
use sandbank_bucket::{Access, connect};
use serde_json::json;

use crate::support::assert_fails;

#[test]
fn a_bad_source_is_refused_by_name() {
    let key = json!({"privateKey": "-----BEGIN ENCRYPTED PRIVATE KEY-----"});
    let encrypted = json!({"enterpriseID": "1", "boxAppSettings": {"appAuth": key}}).to_string();
    for (source, code, named) in [
        (json!({"kind": "s3"}), InvalidArgument, "bucket"),
        (json!({"kind": "s3", "bucket": ".."}), InvalidArgument, "bucket"),
        (json!({"kind": "s3", "bucket": "b", "region": "a.test/"}), InvalidArgument, "region"),
        (json!({"kind": "s3", "bucket": "b", "prefix": "a/../b"}), InvalidArgument, "prefix"),
        (
            json!({"kind": "s3", "bucket": "b", "access_key_id": "dummykey"}),
            InvalidArgument,
            "secret_access_key",
        ),
        (
            json!({"kind": "s3", "bucket": "b", "requester_pays": true}),
            InvalidArgument,
            "requester_pays",
        ),
        (
            json!({"kind": "s3", "bucket": "b", "endpoint_url": "https://a:dummysecret@a.test"}),
            InvalidArgument,
            "password",
        ),
        (json!({"kind": "r2", "bucket": "b"}), InvalidArgument, "account_id"),
        (
            json!({"kind": "gcs", "bucket": "b", "service_account_credentials": "\"dummysecret\""}),
            InvalidArgument,
            "JSON",
        ),
        (
            json!({"kind": "gcs", "bucket": "b", "access_token": "dummysecret\nx"}),
            InvalidArgument,
            "access_token",
        ),
        (
            json!({"kind": "azure_blob", "account": "a", "container": "c", "account_key": "dummysecret!"}),
            InvalidArgument,
            "base64",
        ),
        (
            json!({"kind": "azure_blob", "account": "a", "container": "c", "identity_client_id": "i"}),
            PermissionDenied,
            "ambient",
        ),
        (json!({"kind": "box"}), InvalidArgument, "access_token"),
        (
            json!({"kind": "box", "token": r#"{"refresh_token": "dummysecret"}"#}),
            InvalidArgument,
            "client_id",
        ),
        (json!({"kind": "box", "config_credentials": encrypted}), Unsupported, "openssl pkey"),
    ] {
        let message = assert_fails(
            connect(&serde_json::from_value(source).unwrap(), &Access::default()),
            code,
        );
        assert!(message.contains(named), "{message}");
    }
}

#[test]
fn every_kind_keeps_to_the_allowed_endpoints() {
    let access =
        Access { allowed_endpoints: Some(vec!["https://*.a.test".into()]), ..Access::default() };
    for source in [
        json!({"kind": "s3", "bucket": "b"}),
        json!({"kind": "r2", "bucket": "b", "account_id": "a"}),
        json!({"kind": "gcs", "bucket": "b"}),
        json!({"kind": "azure_blob", "account": "a", "container": "c"}),
        json!({"kind": "box", "access_token": "dummysecret"}),
    ] {
        assert_fails(connect(&serde_json::from_value(source).unwrap(), &access), PermissionDenied);
    }
}
