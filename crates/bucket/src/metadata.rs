//! Attributes as an object's metadata, in the forms that s3fs and rclone read and write.

use chrono::{DateTime, SecondsFormat};
use percent_encoding::percent_decode_str;

use crate::Attributes;
use crate::request::{Reply, encode};
use crate::time::SECOND_NS;

const WRITE_ID: &str = "sandbankwrite";
/// gsutil's, which would go stale beside ours.
const GOOGLE_MTIME: &str = "goog-reserved-file-mtime";
pub const OURS: [&str; 6] = ["mode", "uid", "gid", "mtime", WRITE_ID, GOOGLE_MTIME];

const TYPE: u32 = 0o170_000;
const FILE: u32 = 0o100_000;
const FOLDER: u32 = 0o040_000;
const SYMLINK: u32 = 0o120_000;

/// rclone writes seconds on S3, as s3fs does, and dates elsewhere.
#[derive(Clone, Copy)]
pub enum TimeForm {
    Seconds,
    Date,
}

/// Each name starts with `prefix`.
pub fn write(attributes: &Attributes, prefix: &str, form: TimeForm) -> Vec<(String, String)> {
    let time = |ns: i64| match form {
        TimeForm::Seconds => {
            let sign = if ns < 0 { "-" } else { "" };
            format!("{sign}{}.{:09}", (ns / SECOND_NS).abs(), (ns % SECOND_NS).abs())
        }
        TimeForm::Date => {
            DateTime::from_timestamp_nanos(ns).to_rfc3339_opts(SecondsFormat::Nanos, true)
        }
    };
    let values = [
        // rclone reads octal; s3fs reads decimal, or octal after a zero.
        ("mode", attributes.mode.map(|mode| format!("0{mode:o}"))),
        ("uid", attributes.uid.map(|id| id.to_string())),
        ("gid", attributes.gid.map(|id| id.to_string())),
        ("mtime", attributes.modified_ns.map(time)),
        (WRITE_ID, attributes.write_id.as_deref().map(encode)),
    ];
    values
        .into_iter()
        .filter_map(|(name, value)| Some((format!("{prefix}{name}"), value?)))
        .collect()
}

/// What makes no sense is left out.
pub fn read<'a>(key: &str, metadata: impl Iterator<Item = (&'a str, &'a str)>) -> Attributes {
    let mut attributes = Attributes::default();
    for (name, value) in metadata {
        match &*name.to_ascii_lowercase() {
            "mode" => attributes.mode = parse_mode(value, key.ends_with('/')),
            "uid" => attributes.uid = value.parse().ok(),
            "gid" => attributes.gid = value.parse().ok(),
            "mtime" => attributes.modified_ns = parse_time(value),
            GOOGLE_MTIME => attributes.modified_ns = attributes.modified_ns.or(parse_time(value)),
            WRITE_ID => {
                attributes.write_id = Some(percent_decode_str(value).decode_utf8_lossy().into())
            }
            _ => {}
        }
    }
    attributes
}

/// The headers of others' metadata in `reply`.
pub fn foreign(reply: &Reply, prefix: &str) -> Vec<(String, String)> {
    let others = reply.headers_under(prefix).filter(|(name, _)| !OURS.contains(name));
    others.map(|(name, value)| (format!("{prefix}{name}"), value.to_owned())).collect()
}

pub fn content_type(key: &str) -> &'static str {
    match key.ends_with('/') {
        true => "application/x-directory",
        false => mime_guess::from_path(key).first_raw().unwrap_or("application/octet-stream"),
    }
}

/// s3fs writes decimal and rclone octal. Only one reading of either gives a likely mode.
fn parse_mode(text: &str, is_folder: bool) -> Option<u32> {
    let decimal = text.parse::<u32>().ok().filter(|_| !text.starts_with('0'));
    let is_likely =
        |mode: &u32| matches!(mode & !0o7777, FILE | FOLDER) || *mode == SYMLINK | 0o777;
    let mode = decimal.filter(is_likely).or(u32::from_str_radix(text, 8).ok()).or(decimal)?;
    let implied = if is_folder { FOLDER } else { FILE };
    (mode <= TYPE | 0o7777).then_some(if mode & TYPE == 0 { mode | implied } else { mode })
}

fn parse_time(text: &str) -> Option<i64> {
    if let Ok(date) = DateTime::parse_from_rfc3339(text) {
        return date.timestamp_nanos_opt();
    }
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits: String = fraction.chars().chain(std::iter::repeat('0')).take(9).collect();
    seconds.parse::<i64>().ok().and(format!("{seconds}{digits}").parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_of_both_tools_are_read() {
        for (text, mode) in [
            ("33188", 0o100_644),
            ("33261", 0o100_755),
            ("16877", 0o40_755),
            ("41471", 0o120_777),
            ("100644", 0o100_644),
            ("40755", 0o40_755),
            ("41777", 0o41_777),
            ("120777", 0o120_777),
            ("0100664", 0o100_664),
            ("644", 0o100_644),
            ("493", 0o100_755),
        ] {
            assert_eq!(parse_mode(text, false), Some(mode), "{text}");
        }
        assert_eq!(parse_mode("rwx", false).or(parse_mode("99999999", false)), None);
    }

    #[test]
    fn times_of_both_tools_are_read() {
        assert_eq!(parse_time("12"), Some(12 * SECOND_NS));
        assert_eq!(parse_time("1.5"), Some(1_500_000_000));
        assert_eq!(parse_time("1970-01-01T01:00:01.25+01:00"), Some(1_250_000_000));
        assert_eq!(parse_time("").or(parse_time("soon")).or(parse_time("99999999999999")), None);
    }

    #[test]
    fn any_attributes_come_back() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let attributes = Attributes {
                mode: Some(random.u32(1..16) << 12 | random.u32(..0o10_000)),
                uid: Some(random.u32(..)),
                gid: random.bool().then(|| random.u32(..)),
                modified_ns: Some(random.i64(..) >> random.u32(..64)),
                write_id: Some((0..4).map(|_| random.char(..)).collect()),
            };
            for form in [TimeForm::Seconds, TimeForm::Date] {
                let written = write(&attributes, "", form);
                let pairs = written.iter().map(|(name, value)| (&**name, &**value));
                assert_eq!(read("key", pairs), attributes);
            }
        }
    }
}
