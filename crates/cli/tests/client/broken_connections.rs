//! A connection that breaks never doubles, loses or mixes anything.

use std::fs;
use std::time::Duration;

use sandbank_client::api::*;
use sandbank_client::{DownloadOptions, Stdin, UploadOptions};

use crate::proxy::Cut;
use crate::support::*;

fn append(path: &str) -> WriteFile {
    let mut request = WriteFile::new(path);
    request.append = true;
    request
}

#[test]
fn an_append_lands_once_wherever_it_is_cut() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    let data = [&pattern(600_000)[..], b"the end"].concat();
    let stages = [
        Cut::Request(0),
        Cut::Request(30),
        Cut::Request(300_000),
        Cut::AfterBody(b"the end"),
        Cut::Reply(0),
        Cut::Reply(20),
        Cut::Reply(200),
    ];
    for (done, cut) in stages.into_iter().enumerate() {
        proxy.cut("PUT ", cut);
        let info = sandbox.write(&append("log"), &data, &plain()).unwrap();
        assert!(proxy.has_cut());
        assert_eq!(info.size as usize, data.len() * (done + 1), "{cut:?}");
    }
    assert!(bench.read("log") == data.repeat(stages.len()));
    assert_eq!(bench.names(), ["log"]);
}

#[test]
fn a_lost_refusal_is_still_told() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    proxy.cut("/files/remove", Cut::Reply(0));
    assert_eq!(code(sandbox.remove(&RemoveFile::new("absent"), &plain())), ErrorCode::NotFound);
}

#[test]
fn with_no_status_the_outcome_is_unknown() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    proxy.cut("PUT ", Cut::Reply(0));
    proxy.then_refuse();
    let mut control = plain();
    control.timeout = Some(Duration::from_secs(2));
    assert_eq!(code(sandbox.write(&append("log"), b"once", &control)), ErrorCode::OutcomeUnknown);
    assert_eq!(bench.read("log"), b"once");
}

#[test]
fn a_stalled_write_times_out_and_changes_nothing() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    bench.write("file", b"old");
    proxy.cut("PUT ", Cut::Stall(1000));
    let mut control = plain();
    control.timeout = Some(Duration::from_millis(300));
    assert_eq!(
        code(sandbox.write(&WriteFile::new("file"), &pattern(5000), &control)),
        ErrorCode::Timeout
    );
    assert_eq!(bench.read("file"), b"old");
}

#[test]
fn a_large_upload_resumes() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    let data = pattern(LARGE);
    fs::write(bench.local("big"), &data).unwrap();
    let stages = [
        ("PATCH ", Cut::Request(LARGE * 3 / 4)),
        ("PATCH ", Cut::Reply(0)),
        ("/commit", Cut::Request(0)),
        ("/commit", Cut::Reply(0)),
    ];
    for (marker, cut) in stages {
        let before = proxy.traffic().0;
        proxy.cut(marker, cut);
        sandbox
            .upload(&bench.local("big"), &"big".into(), &UploadOptions::default(), &plain())
            .unwrap();
        assert!(proxy.has_cut() && bench.read("big") == data, "{marker} {cut:?}");
        assert!(proxy.traffic().0 - before < LARGE * 3 / 2, "it started over");
        bench.shell("rm big");
    }
}

#[test]
fn a_large_download_resumes() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    let data = pattern(LARGE);
    bench.write("big", &data);
    proxy.cut("/files/content", Cut::Reply(LARGE * 3 / 4));
    sandbox
        .download(&"big".into(), &bench.local("big"), &DownloadOptions::default(), &plain())
        .unwrap();
    assert!(proxy.has_cut() && fs::read(bench.local("big")).unwrap() == data);
    assert!(proxy.traffic().1 < LARGE * 3 / 2, "it started over");
}

#[test]
fn a_download_starts_over_if_the_file_changed_during_the_break() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    bench.write("big", &vec![1; LARGE]);
    proxy.cut("/files/content", Cut::Reply(LARGE / 2));
    let (direct, once) = (bench.sandbox.clone(), std::sync::Once::new());
    let control = on_progress(move |_| {
        once.call_once(|| {
            drop(direct.write(&WriteFile::new("big"), &vec![2; LARGE], &plain()).unwrap())
        });
        Ok(())
    });
    sandbox
        .download(&"big".into(), &bench.local("big"), &DownloadOptions::default(), &control)
        .unwrap();
    assert!(fs::read(bench.local("big")).unwrap() == vec![2; LARGE]);
    assert_eq!(bench.local_names(), ["big"]);
}

#[test]
fn a_folder_is_sent_again_but_a_stream_is_not() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    let data = pattern(1_000_000);
    fs::write(bench.local("file"), &data).unwrap();
    proxy.cut("/files/tar", Cut::Request(500_000));
    sandbox.upload(&bench.local(""), &"in".into(), &UploadOptions::default(), &plain()).unwrap();
    proxy.cut("/files/tar", Cut::Reply(500_000));
    sandbox
        .download(&"in".into(), &bench.local("out"), &DownloadOptions::default(), &plain())
        .unwrap();
    assert!(fs::read(bench.local("out/file")).unwrap() == data);

    let mut tar = Vec::new();
    proxy.cut("/files/tar", Cut::Reply(500_000));
    assert_eq!(
        code(sandbox.export_tar(&ExportTar::new("in"), &mut tar, &plain())),
        ErrorCode::Unavailable
    );
    tar.clear();
    sandbox.export_tar(&ExportTar::new("in"), &mut tar, &plain()).unwrap();
    proxy.cut("/files/tar", Cut::Request(500_000));
    assert_eq!(
        code(sandbox.import_tar(&ImportTar::new("again"), &mut &tar[..], &plain())),
        ErrorCode::Unavailable
    );
    assert_eq!(bench.names(), ["in"]);
}

#[test]
fn a_command_runs_once_and_its_output_is_whole() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    let expected: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    let stages = [Cut::Request(0), Cut::Reply(0), Cut::Reply(200_000)];
    for cut in stages {
        proxy.cut("/commands/run", cut);
        let (exit, output) =
            run(&sandbox, "echo >> runs; seq 100000; exit 3", Stdin::None).unwrap();
        assert!(proxy.has_cut() && exit.code == 3 && output == expected.as_bytes(), "{cut:?}");
    }
    assert_eq!(bench.read("runs").len(), stages.len());
}

#[test]
fn a_create_whose_reply_is_lost_makes_one_sandbox() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    proxy.cut("POST ", Cut::Reply(0));
    sandbox.client().create(&small_sandbox(), &plain()).unwrap();
    assert_eq!(sandbox.client().list(&plain()).unwrap().len(), 2);
}

#[test]
fn a_watch_goes_on_from_its_cursor() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    proxy.cut("/files/watch", Cut::Reply(1500));
    let watch = sandbox.watch(&WatchFiles::new("."), &plain()).unwrap();
    bench.shell("mkdir $(seq 50)");
    let created = watch.map(Result::unwrap).filter(|event| event.kind == EventKind::Created);
    let paths: Vec<_> = created.take(50).map(|event| event.path.to_string()).collect();
    assert_eq!(paths, (1..=50).map(|name| format!("/workspace/{name}")).collect::<Vec<_>>());
}
