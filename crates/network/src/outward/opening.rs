//! The start of a connection, until it is known what it asks for and where that leads.
//!
//! Some servers speak first, so the address is dialled early, as for a protocol with no names.
//! That connection is kept if the greeting turns out to lead to the same place.

use std::future::pending;
use std::io;
use std::pin::{Pin, pin};
use std::time::Duration;

use futures_util::future::{MaybeDone, maybe_done};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until};

use super::link::Link;
use super::route::{Claim, Refused};
use crate::greeting::Greeting;
use crate::{limits, relay};

/// An early connection that takes a proxy's tunnel, or a look-up of every denied name, waits for
/// this much silence: a greeting would most likely make that work useless.
const SILENCE: Duration = Duration::from_millis(200);
/// If the address is no good, a program has this long to name a host that is.
const GRACE: Duration = Duration::from_millis(500);
const WEB_PORTS: [u16; 2] = [80, 443];

pub struct Opened {
    pub greeting: Greeting,
    /// What was read from the sandbox, and is yet to be sent.
    pub unsent: Vec<u8>,
    pub outside: TcpStream,
}

enum Failure {
    Refused(Refused),
    Dial(io::Error),
}

type Early<'a, F> = Pin<&'a mut MaybeDone<F>>;

#[derive(Default)]
struct Heard {
    bytes: Vec<u8>,
    /// How many of them the early connection was sent.
    sent: usize,
    /// The server spoke first, or the program has said all that it will.
    is_not_web: bool,
}

pub async fn open(link: &Link, inside: &TcpStream) -> io::Result<Opened> {
    let mut early = pin!(maybe_done(dial_early(link)));
    let mut heard = Heard::default();
    let greeting = listen(link, inside, early.as_mut(), &mut heard).await?;
    let claim = claim_of(link, &greeting, &heard)?;
    let is_plain = matches!(&greeting, Greeting::Http(head) if head.is_forwardable());
    let routes = link.find(&claim, is_plain).await.map_err(|reason| link.refuse(&claim, reason))?;

    // A request's head is written anew, so it needs a connection that has had none of it.
    let is_unspoilt =
        heard.sent == 0 || !matches!(greeting, Greeting::Http(_) | Greeting::Tls { .. });
    link.state.contact(&routes[0].host);
    let outside = if is_unspoilt && link.keep(&claim, is_plain, &routes) {
        heard.bytes.drain(..heard.sent);
        early.as_mut().await;
        match early.take_output() {
            Some(Ok(outside)) => Ok(outside),
            Some(Err(Failure::Dial(error))) => Err(error),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    } else {
        early.set(MaybeDone::Gone);
        link.dial(&claim, is_plain, &routes).await
    };
    let outside = outside.map_err(|error| link.note_failure(&claim, error))?;
    Ok(Opened { greeting, unsent: heard.bytes, outside })
}

async fn dial_early(link: &Link) -> Result<TcpStream, Failure> {
    let (state, target) = (&link.state, &link.target);
    let needs_look_ups = WEB_PORTS.contains(&target.address.port())
        && !state.rules.borrow().denied_names().is_empty();
    if needs_look_ups || state.host.proxies.for_host(&target.host(), true).is_some() {
        sleep(SILENCE).await;
    }
    let routes = link.find(&Claim::Other, false).await.map_err(Failure::Refused)?;
    // Only one, so that the link's route stays the one that this connection takes.
    link.dial(&Claim::Other, false, &routes[..1]).await.map_err(Failure::Dial)
}

async fn listen<F: Future<Output = Result<TcpStream, Failure>>>(
    link: &Link,
    inside: &TcpStream,
    mut early: Early<'_, F>,
    heard: &mut Heard,
) -> io::Result<Greeting> {
    let mut grace = Some(Instant::now() + GRACE);
    loop {
        let mut greeting = Greeting::of(&heard.bytes);
        if greeting == Greeting::Partial {
            let rest =
                tokio::time::timeout(limits::GREETING_TIME, finish(inside, &mut heard.bytes));
            greeting = rest.await.unwrap_or(Ok(Greeting::Malformed("its greeting is too slow")))?;
        }
        if greeting != Greeting::Undecided {
            return Ok(greeting);
        }
        if let Some(Ok(outside)) = early.as_mut().output_mut() {
            outside.write_all(&heard.bytes[heard.sent..]).await?;
            heard.sent = heard.bytes.len();
        }
        let news = async {
            match early.as_mut().output_mut() {
                None => {
                    early.as_mut().await;
                    Ok(false)
                }
                Some(Ok(outside)) => {
                    let mut first = [0];
                    tokio::select! {
                        spoke = outside.peek(&mut first) => return spoke.map(|_| true),
                        () = wait_for(grace) => grace = None,
                    }
                    // Both sides are silent, and may stay so.
                    link.note_contact();
                    Ok(false)
                }
                Some(Err(failure)) => {
                    if let Some(grace) = grace.filter(|_| link.state.heeds_names()) {
                        sleep_until(grace).await;
                    }
                    Err(match failure {
                        Failure::Refused(reason) => link.refuse(&Claim::Other, reason),
                        Failure::Dial(error) => {
                            link.note_contact();
                            link.note_failure(&Claim::Other, io::Error::other(error.to_string()))
                        }
                    })
                }
            }
        };
        heard.is_not_web = tokio::select! {
            biased;
            count = relay::read(inside, &mut heard.bytes) => count? == 0,
            spoke = news => spoke?,
        };
        if heard.is_not_web {
            return Ok(Greeting::Other);
        }
    }
}

async fn wait_for(moment: Option<Instant>) {
    match moment {
        Some(moment) => sleep_until(moment).await,
        None => pending().await,
    }
}

async fn finish(inside: &TcpStream, bytes: &mut Vec<u8>) -> io::Result<Greeting> {
    while relay::read(inside, bytes).await? > 0 {
        match Greeting::of(bytes) {
            Greeting::Partial => {}
            greeting => return Ok(greeting),
        }
    }
    Ok(Greeting::Malformed("its greeting ends early"))
}

fn claim_of(link: &Link, greeting: &Greeting, heard: &Heard) -> io::Result<Claim> {
    let named = |host: &Option<String>| host.clone().map_or(Claim::Nameless, Claim::Name);
    Ok(match greeting {
        Greeting::Tls { host, .. } => named(host),
        Greeting::Http(head) => named(&head.host),
        Greeting::Malformed(reason) if link.state.heeds_names() => {
            return Err(link.refuse(&Claim::Nameless, reason));
        }
        // Where web servers listen, an unknown greeting may be one that only they understand.
        Greeting::Other
            if heard.is_not_web
                || heard.bytes.starts_with(b"SSH-")
                || !WEB_PORTS.contains(&link.target.address.port()) =>
        {
            Claim::Other
        }
        _ => Claim::Nameless,
    })
}
