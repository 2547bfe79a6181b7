//! Commands, from Rust.

use std::io::Write;
use std::os::fd::AsFd;
use std::time::Duration;

use sandbank_client::api::*;
use sandbank_client::{Output, Stdin};

use crate::support::*;

#[test]
fn input_and_output_flow_at_once() {
    let bench = Bench::new();
    let data = pattern(LARGE);
    for stdin in [Stdin::Bytes(&data), Stdin::Reader(&mut &data[..])] {
        assert!(run(&bench.sandbox, "cat", stdin).unwrap().1 == data);
    }
}

#[test]
fn a_command_need_not_read_all_its_input() {
    let bench = Bench::new();
    let (pipe, mut still_open) = std::io::pipe().unwrap();
    still_open.write_all(b"xxxx").unwrap();
    let much = vec![b'x'; LARGE];
    for stdin in [
        Stdin::Bytes(&much),
        Stdin::Reader(&mut std::io::repeat(b'x')),
        Stdin::Descriptor(pipe.as_fd()),
    ] {
        let (exit, output) = run(&bench.sandbox, "head -c 3", stdin).unwrap();
        assert_eq!((exit.code, &output[..]), (0, &b"xxx"[..]));
    }
}

#[test]
fn a_quiet_command_is_no_timeout() {
    let bench = Bench::new();
    let mut control = plain();
    control.timeout = Some(Duration::from_millis(400));
    let exit = bench.sandbox.run(&script("sleep 1"), Stdin::None, &mut |_| Ok(()), &control);
    assert_eq!(exit.unwrap().code, 0);
    let started = bench.sandbox.start(&script("sleep 1; exit 4"), &control).unwrap();
    assert_eq!(bench.sandbox.command(&started.id).wait(None, &control).unwrap().code, 4);
}

#[test]
fn a_background_command_is_fed_replayed_and_killed() {
    let bench = Bench::new();
    let (sandbox, control) = (&bench.sandbox, &plain());
    let mut request = script("cat; exec sleep 600");
    request.stdin = true;
    let command = sandbox.command(&sandbox.start(&request, control).unwrap().id);
    command.send_stdin(b"hello", control).unwrap();
    command.close_stdin(control).unwrap();
    let mut first = command.output(0, control).unwrap();
    while first.offset() < 5 {
        first.next_with(control).unwrap().unwrap();
    }
    drop(first);
    let mut stream = command.output(2, control).unwrap();
    assert!(matches!(stream.next_with(control), Ok(Some(Output::Started(_)))));
    assert_eq!(stream.next_with(control), Ok(Some(Output::Stdout(b"llo".into()))));
    assert_eq!(code(command.wait(Some(Duration::from_millis(20)), control)), ErrorCode::Timeout);
    let exit = command.kill(control).unwrap().exit.unwrap();
    assert_eq!(exit.signal, Some(9));
    assert_eq!(stream.next_with(control), Ok(Some(Output::Exited(exit))));
    assert_eq!(stream.next_with(control), Ok(None));
    assert_eq!(sandbox.commands(control).unwrap()[0].id, command.id());
}
