//! A call that is stopped returns only when its work has stopped, and leaves nothing behind.

use std::io::{self, Read};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use sandbank_client::api::*;
use sandbank_client::{CancelToken, Control, DownloadOptions, Output, Stdin};

use crate::support::*;

fn cancellable() -> (CancelToken, Control) {
    let (token, mut control) = (CancelToken::new(), plain());
    control.cancel = Some(token.clone());
    (token, control)
}

fn cancelled_after(bytes: usize) -> Control {
    let token = CancelToken::new();
    let tripped = token.clone();
    let mut control = on_progress(move |done| {
        if done >= bytes as u64 {
            tripped.cancel();
        }
        Ok(())
    });
    control.cancel = Some(token);
    control
}

#[test]
fn a_cancelled_write_leaves_the_old_content() {
    let bench = Bench::new();
    bench.write("file", b"old");
    for length in [10, 2_000_000, LARGE] {
        let result = bench.sandbox.write(
            &WriteFile::new("file"),
            &pattern(length),
            &cancelled_after(length / 2),
        );
        assert_eq!(code(result), ErrorCode::Cancelled);
        assert_eq!((bench.read("file"), bench.names()), (b"old".into(), vec!["file".into()]));
    }
}

#[test]
fn a_cancelled_download_leaves_nothing() {
    let bench = Bench::new();
    bench.write("folder/big", &pattern(LARGE));
    for remote in ["folder/big", "folder"] {
        let (local, options) = (bench.local("new/copy"), DownloadOptions::default());
        let result =
            bench.sandbox.download(&remote.into(), &local, &options, &cancelled_after(LARGE / 2));
        assert_eq!(code(result), ErrorCode::Cancelled);
        assert_eq!(bench.local_names(), [""; 0]);
    }
}

#[test]
fn the_error_of_a_source_comes_back_and_nothing_is_written() {
    struct Failing;
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(Error::invalid("the source failed").into())
        }
    }
    let bench = Bench::new();
    let (sandbox, control) = (&bench.sandbox, &plain());
    bench.write("folder/big", &pattern(LARGE));
    let mut tar = Vec::new();
    sandbox.export_tar(&ExportTar::new("folder"), &mut tar, control).unwrap();
    let imported = sandbox.import_tar(&ImportTar::new("copy"), &mut tar.chain(Failing), control);
    let written = sandbox.write_from(&WriteFile::new("file"), &mut tar.chain(Failing), control);
    assert_eq!(
        [imported.unwrap_err(), written.unwrap_err()],
        [(); 2].map(|()| Error::invalid("the source failed"))
    );
    assert_eq!(bench.names(), ["folder"]);
}

#[test]
fn a_create_that_is_interrupted_at_the_end_leaks_no_sandbox() {
    let bench = Bench::new();
    let (client, mut control) = (bench.sandbox.client().clone(), plain());
    control.interrupt = Some(Arc::new(move || match client.list(&plain())?.len() {
        1 => Ok(()),
        _ => Err(Error::cancelled()),
    }));
    let client = bench.sandbox.client();
    assert_eq!(code(client.create(&small_sandbox(), &control)), ErrorCode::Cancelled);
    assert_eq!(client.list(&plain()).unwrap().len(), 1);
}

#[test]
fn a_cancelled_run_has_killed_its_children() {
    let bench = Bench::new();
    let (token, control) = cancellable();
    let (mut child, request) = (String::new(), script("setsid sleep 600 & echo $!; wait"));
    let mut sink = |output| {
        if let Output::Stdout(bytes) = output {
            child = String::from_utf8(bytes).unwrap();
            let token = token.clone();
            thread::spawn(move || token.cancel());
        }
        Ok(())
    };
    assert_eq!(
        code(bench.sandbox.run(&request, Stdin::None, &mut sink, &control)),
        ErrorCode::Cancelled
    );
    assert_eq!(bench.shell(&format!("cat /proc/{}/cmdline || true", child.trim())), "");
}

#[test]
fn a_watch_survives_a_timeout_and_is_closed_from_another_thread() {
    let bench = Bench::new();
    let mut watch = bench.sandbox.watch(&WatchFiles::new("."), &plain()).unwrap();
    assert_eq!(
        code(watch.next_with(Some(Duration::from_millis(20)), &plain())),
        ErrorCode::Timeout
    );
    let (token, control) = cancellable();
    bench.shell("mkdir made");
    token.cancel();
    assert_eq!(code(watch.next_with(None, &control)), ErrorCode::Cancelled);
    assert_eq!(watch.next().unwrap().unwrap().path, "/workspace/made".into());
    let closer = watch.closer();
    let listener = thread::spawn(move || watch.all(|event| event.is_ok()));
    closer.cancel();
    assert!(listener.join().unwrap());
}
