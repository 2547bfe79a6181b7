//! A loopback proxy that spoils one chosen request.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Copy, Debug)]
pub enum Cut {
    /// Hangs up after passing on this many bytes of the request.
    Request(usize),
    /// Hangs up as soon as it has passed on a request that ends with these bytes.
    AfterBody(&'static [u8]),
    /// Hangs up after passing on this many bytes of the reply.
    Reply(usize),
    /// Passes on this many bytes of the request, and swallows the rest.
    Stall(usize),
}

#[derive(Default)]
struct State {
    plan: Mutex<Option<(&'static str, Cut)>>,
    refuse_after_cut: AtomicBool,
    refusing: AtomicBool,
    closed: AtomicBool,
    sent: AtomicUsize,
    received: AtomicUsize,
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<State>,
}

impl Proxy {
    pub fn new(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let (state, server) = (proxy.state.clone(), server.to_owned());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.closed.load(SeqCst)) {
                if let (false, Ok(server)) =
                    (state.refusing.load(SeqCst), TcpStream::connect(&server))
                {
                    let state = state.clone();
                    thread::spawn(move || relay(&state, &client, &server));
                }
            }
        });
        proxy
    }

    /// Spoils the next request whose head holds `marker`.
    pub fn cut(&self, marker: &'static str, cut: Cut) {
        *self.state.plan.lock().unwrap() = Some((marker, cut));
    }

    /// From the cut on, hangs up on every new connection.
    pub fn then_refuse(&self) {
        self.state.refuse_after_cut.store(true, SeqCst);
    }

    pub fn has_cut(&self) -> bool {
        self.state.plan.lock().unwrap().is_none()
    }

    /// The bytes passed on to the server, and to the client.
    pub fn traffic(&self) -> (usize, usize) {
        (self.state.sent.load(SeqCst), self.state.received.load(SeqCst))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.closed.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn relay(state: &State, client: &TcpStream, server: &TcpStream) {
    let reply_left = AtomicUsize::new(usize::MAX);
    let (mut request_left, mut active) = (usize::MAX, None);
    let pump = |mut from: &TcpStream,
                mut to: &TcpStream,
                count: &AtomicUsize,
                judge: &mut dyn FnMut(&[u8]) -> (usize, bool)| {
        let mut bytes = vec![0; 65536];
        to.set_nodelay(true).unwrap();
        while let Ok(length @ 1..) = from.read(&mut bytes) {
            let (passed, go_on) = judge(&bytes[..length]);
            count.fetch_add(passed, SeqCst);
            if to.write_all(&bytes[..passed]).is_err() || !go_on {
                break;
            }
        }
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            pump(server, client, &state.received, &mut |bytes| {
                let left = reply_left.fetch_sub(bytes.len(), SeqCst);
                (left.min(bytes.len()), left > bytes.len())
            });
        });
        pump(client, server, &state.sent, &mut |bytes| {
            let head = String::from_utf8_lossy(&bytes[..bytes.len().min(200)]);
            if let Some((_, cut)) =
                state.plan.lock().unwrap().take_if(|(marker, _)| head.contains(*marker))
            {
                state.refusing.store(state.refuse_after_cut.load(SeqCst), SeqCst);
                active = Some(cut);
                match cut {
                    Cut::Request(count) | Cut::Stall(count) => request_left = count,
                    Cut::Reply(count) => reply_left.store(count, SeqCst),
                    Cut::AfterBody(_) => reply_left.store(0, SeqCst),
                }
            }
            let passed = request_left.min(bytes.len());
            request_left -= passed;
            match active {
                Some(Cut::Request(_)) => (passed, request_left > 0),
                Some(Cut::AfterBody(end)) => (passed, !bytes.ends_with(end)),
                _ => (passed, true),
            }
        });
    });
}
