//! Asks the host's resolver, or the name servers of the server's config.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{Error, Result};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Answer, read_message, system, write_message};
use crate::limits;

const PATIENCE: Duration = Duration::from_secs(2);
const ROUNDS: usize = 2;

pub struct Resolver {
    servers: Option<Vec<SocketAddr>>,
    threads: Arc<Semaphore>,
}

impl Resolver {
    pub fn new(servers: Option<&[String]>) -> Result<Self> {
        if servers.is_some_and(<[_]>::is_empty) {
            return Err(Error::invalid("name a server, or leave this out to use the host's"));
        }
        let parse = |text: &String| {
            text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, 53).into())).map_err(|_| {
                Error::invalid(format!("{text:?} is not an address, with or without `:PORT`"))
            })
        };
        let servers = servers.map(|list| list.iter().map(parse).collect()).transpose()?;
        Ok(Self { servers, threads: Arc::new(Semaphore::new(limits::RESOLVER_THREADS)) })
    }

    /// `turn` is held until the work has ended, even if the caller has gone.
    pub async fn addresses(&self, name: &str, turn: OwnedSemaphorePermit) -> Answer<Ipv4Addr> {
        if self.servers.is_some() {
            let address = |record: ResourceRecord| match record.rdata {
                RData::A(record) => Some(Ipv4Addr::from(record.address)),
                _ => None,
            };
            return Ok(self
                .records(name, TYPE::A)
                .await?
                .into_iter()
                .filter_map(address)
                .collect());
        }
        let thread = Arc::clone(&self.threads).acquire_owned().await;
        let name = name.to_owned();
        let work = spawn_blocking(move || {
            let _held = (turn, thread);
            system::addresses(&name)
        });
        work.await.unwrap_or(Err(RCODE::ServerFailure))
    }

    pub async fn records(&self, name: &str, kind: TYPE) -> Answer<ResourceRecord<'static>> {
        let servers = match &self.servers {
            Some(servers) => servers.clone(),
            None => spawn_blocking(system::name_servers).await.unwrap_or_default(),
        };
        for server in servers.iter().cycle().take(servers.len() * ROUNDS) {
            if let Ok(Ok(answer)) = timeout(PATIENCE, ask(*server, name, kind)).await
                && matches!(answer, Ok(_) | Err(RCODE::NameError))
            {
                return answer;
            }
        }
        Err(RCODE::ServerFailure)
    }
}

async fn ask(
    server: SocketAddr,
    name: &str,
    kind: TYPE,
) -> io::Result<Answer<ResourceRecord<'static>>> {
    let mut query = Packet::new_query(getrandom::u32().map_err(io::Error::other)? as u16);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let question = Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false);
    query.questions.push(question);
    let bytes = query.build_bytes_vec().map_err(io::Error::other)?;

    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut reply = Vec::with_capacity(4096);
    socket.recv_buf(&mut reply).await?;
    // The flag is read by hand, since a truncated reply may not parse.
    let is_truncated = reply.get(2).is_some_and(|flags| flags & 0x02 != 0);
    if is_truncated {
        let mut stream = TcpStream::connect(server).await?;
        write_message(&mut stream, &bytes).await?;
        reply = read_message(&mut stream).await?;
    }

    let reply = Packet::parse(&reply).map_err(io::Error::other)?;
    let is_ours = |asked: &Question| asked.qname.to_string().eq_ignore_ascii_case(name);
    if reply.id() != query.id() || !reply.questions.first().is_some_and(is_ours) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(match reply.rcode() {
        RCODE::NoError => Ok(reply.answers.into_iter().map(ResourceRecord::into_owned).collect()),
        code => Err(code),
    })
}
