//! `sandbank forward`

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_client::{CancelToken, Sandbox};

use crate::stdio::{note, print_line};
use crate::{failure, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// LOCAL_ADDR is 127.0.0.1 and LOCAL_PORT is PORT unless given. Local port 0 takes a free one
    #[arg(value_name = "[LOCAL_ADDR:][LOCAL_PORT:]PORT", value_parser = parse_ports)]
    ports: (SocketAddr, u16),
}

fn parse_ports(text: &str) -> Result<(SocketAddr, u16)> {
    let address = |text: &str| match text {
        "localhost" => Some(IpAddr::from(Ipv4Addr::LOCALHOST)),
        _ => match text.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']')?.parse().ok().map(IpAddr::V6),
            None => text.parse().ok().map(IpAddr::V4),
        },
    };
    let parse = || {
        let (local, port) = text.rsplit_once(':').unwrap_or((text, text));
        let port = port.parse().ok().filter(|port| *port != 0)?;
        if let Some(address) = address(local) {
            return Some(((address, port).into(), port));
        }
        let (host, local_port) = local.rsplit_once(':').unwrap_or(("localhost", local));
        Some(((address(host)?, local_port.parse().ok()?).into(), port))
    };
    parse().ok_or_else(|| {
        Error::invalid("write it like 3000, 8080:3000 or [::1]:8080:3000, with ports up to 65535")
    })
}

pub fn main(Arguments { id, ports: (local, port) }: Arguments) -> Result<u8> {
    let sandbox = crate::client()?.connect(&id, &signals::control())?;
    let listener = TcpListener::bind(local).during(format_args!("listening on {local}"))?;
    listener.set_nonblocking(true).typed()?;
    // Each connection takes two descriptors. If the limit stays, fewer are served at once.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    if !local.ip().is_loopback() {
        note(format_args!("warning: whoever reaches {} needs no key", local.ip()));
    }
    print_line(format_args!("listening on {}", listener.local_addr().typed()?))?;
    let gone = CancelToken::new();
    while !gone.is_cancelled() {
        signals::check()?;
        let served = listener.accept().and_then(|(stream, _)| {
            let (sandbox, gone) = (sandbox.clone(), gone.clone());
            thread::Builder::new().spawn(move || serve(&sandbox, port, stream, &gone))
        });
        match served {
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                // Not for ever, because a signal may go to another thread.
                let tick = Duration::from_millis(200).try_into().ok();
                let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], tick.as_ref());
            }
            Err(error) => {
                note(format_args!("cannot take a connection: {error}"));
                thread::sleep(Duration::from_millis(200));
            }
        }
    }
    Ok(1)
}

fn serve(sandbox: &Sandbox, port: u16, stream: TcpStream, gone: &CancelToken) {
    match sandbox.tunnel(port, &signals::control()) {
        // A break is passed on to the local program, which knows whether it matters.
        Ok(tunnel) => drop(tunnel.relay(stream)),
        Err(error) => {
            failure::tell(&error);
            if error.code == ErrorCode::SandboxGone {
                gone.cancel();
            }
        }
    }
}

#[test]
fn the_local_address_and_port_are_each_optional() {
    for (text, local) in [
        ("80", "127.0.0.1:80"),
        ("0:80", "127.0.0.1:0"),
        ("localhost:81:80", "127.0.0.1:81"),
        ("0.0.0.0:80", "0.0.0.0:80"),
        ("[::1]:80", "[::1]:80"),
        ("[::1]:81:80", "[::1]:81"),
    ] {
        assert_eq!(parse_ports(text), Ok((local.parse().unwrap(), 80)));
    }
    for text in ["", "0", "80:0", "65536", "65536:80", ":80", "::1:80", "name:80", "1:2:3"] {
        assert!(parse_ports(text).is_err(), "{text}");
    }
}
