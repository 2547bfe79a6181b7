//! The name server that a sandbox sees.
//!
//! No query is passed on as it came: the server asks a question of its own, with only the name and
//! the type. IPv6 is not carried, so no name has an AAAA record.

mod resolver;
mod system;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QCLASS, QTYPE, Question, RCODE};
use simple_dns::{ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::gateway::State;
use crate::policy::is_name;
use crate::{limits, proxy, relay};
pub use resolver::Resolver;

/// The most that every client takes in a datagram.
const DATAGRAM: usize = 512;
/// So many addresses fit in one whatever the name. Older musl does not try again over TCP.
const ADDRESSES: usize = 15;
const TTL_SECONDS: u32 = 30;
/// Behind a proxy, the resolver may drop questions about outside names. Programs wait 5 seconds.
const PATIENCE_BEHIND_PROXY: Duration = Duration::from_secs(2);
const TCP_IDLE: Duration = Duration::from_secs(30);

/// Records, or the code to reply with.
type Answer<T> = Result<Vec<T>, RCODE>;

pub async fn serve_udp(state: &Arc<State>, socket: UdpSocket) {
    let socket = Arc::new(socket);
    let mut lookups = JoinSet::new();
    let mut buffer = [0; DATAGRAM];
    loop {
        // Queries are small, and many more wait here than the socket's buffer would hold.
        let has_room = lookups.len() < limits::LOOKUPS * 32;
        let received = tokio::select! {
            Some(_) = lookups.join_next() => continue,
            received = socket.recv_from(&mut buffer), if has_room => received,
        };
        let Ok((length, client)) = received else { continue };
        let (state, socket) = (Arc::clone(state), Arc::clone(&socket));
        let query = buffer[..length].to_vec();
        lookups.spawn(async move {
            if let Some(reply) = reply_to(&state, &query, DATAGRAM).await {
                let _ = socket.send_to(&reply, client).await;
            }
        });
    }
}

pub async fn serve_tcp(state: &State, mut stream: TcpStream) -> io::Result<()> {
    while let Ok(Ok(query)) = timeout(TCP_IDLE, read_message(&mut stream)).await
        && let Some(reply) = reply_to(state, &query, u16::MAX.into()).await
    {
        write_message(&mut stream, &reply).await?;
    }
    relay::end_cleanly(&stream)
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

/// None for what is not a query at all.
async fn reply_to(state: &State, query: &[u8], room: usize) -> Option<Vec<u8>> {
    let header: &[u8; 12] = query.first_chunk()?;
    let is_reply = header[2] & 0x80 != 0;
    if is_reply {
        return None;
    }
    let mut reply = Packet::new_reply(u16::from_be_bytes([header[0], header[1]]));
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    let outcome = match Packet::parse(query) {
        Ok(query) if query.opcode() != OPCODE::StandardQuery => Err(RCODE::NotImplemented),
        Ok(query) if query.questions.len() == 1 => {
            if query.has_flags(PacketFlag::RECURSION_DESIRED) {
                reply.set_flags(PacketFlag::RECURSION_DESIRED);
            }
            reply.questions.clone_from(&query.questions);
            answer(state, &query.questions[0]).await
        }
        _ => Err(RCODE::FormatError),
    };
    match outcome {
        Ok(records) => reply.answers = records,
        Err(code) => *reply.rcode_mut() = code,
    }
    let whole = reply.build_bytes_vec_compressed().ok()?;
    if whole.len() <= room {
        return Some(whole);
    }
    reply.answers.clear();
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.build_bytes_vec().ok()
}

async fn answer(state: &State, question: &Question<'_>) -> Answer<ResourceRecord<'static>> {
    let (QTYPE::TYPE(kind), QCLASS::CLASS(CLASS::IN)) = (question.qtype, question.qclass) else {
        return Err(RCODE::NotImplemented);
    };
    let labels: Vec<_> = question.qname.as_bytes().map(String::from_utf8_lossy).collect();
    let name = labels.join(".").to_ascii_lowercase();
    if !is_name(&name) || labels.iter().any(|label| label.contains('.')) {
        return Err(RCODE::NameError);
    }
    let turn = Arc::clone(&state.lookups).acquire_owned().await;
    let turn = turn.map_err(|_| RCODE::ServerFailure)?;
    let verdict = state.rules.borrow().judge_lookup(&name);
    if let Err(reason) = verdict {
        // Programs ask for A and AAAA together, which is one refusal.
        if kind != TYPE::AAAA {
            state.refuse(&name, &name, reason);
        }
        // After REFUSED, resolvers would try again for seconds.
        return Err(RCODE::NameError);
    }
    match kind {
        TYPE::AAAA => Ok(Vec::new()),
        TYPE::A => {
            let mut addresses = match resolve(state, &name, turn).await {
                Ok(addresses) if !addresses.is_empty() => addresses,
                _ if is_left_to_proxy(state, &name) => vec![proxy::stand_in(&name)],
                nothing => nothing?,
            };
            addresses.truncate(ADDRESSES);
            state.names.lock().learn(&name, &addresses);
            let record = |address: Ipv4Addr| {
                let name = question.qname.clone().into_owned();
                ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, RData::A(address.into()))
            };
            Ok(addresses.into_iter().map(record).collect())
        }
        _ => state.host.resolver.records(&name, kind).await,
    }
}

/// For the server's own use. There are none if the look-up fails.
pub async fn addresses_of(state: &State, name: &str) -> Vec<Ipv4Addr> {
    if let Some(addresses) = state.resolved.lock().fresh(name) {
        return addresses;
    }
    let Ok(turn) = Arc::clone(&state.lookups).acquire_owned().await else { return Vec::new() };
    resolve(state, name, turn).await.unwrap_or_default()
}

async fn resolve(state: &State, name: &str, turn: OwnedSemaphorePermit) -> Answer<Ipv4Addr> {
    let asked = state.host.resolver.addresses(name, turn);
    let answer = if is_left_to_proxy(state, name) {
        timeout(PATIENCE_BEHIND_PROXY, asked).await.unwrap_or(Err(RCODE::ServerFailure))
    } else {
        asked.await
    };
    state.resolved.lock().learn(name, answer.as_deref().unwrap_or_default());
    answer
}

/// Whether a name that the server cannot resolve may still be reached.
fn is_left_to_proxy(state: &State, name: &str) -> bool {
    state.host.proxies.for_host(name, true).is_some() && proxy::is_outside_name(name)
}
