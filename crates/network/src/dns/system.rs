//! The host's own resolution. Both calls block.

use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{fs, ptr};

use simple_dns::RCODE;

use super::Answer;

/// The standard library's call would ask for IPv6 too, and would not tell a name that does not
/// exist from a server that does not answer.
pub fn addresses(name: &str) -> Answer<Ipv4Addr> {
    let name = CString::new(name).map_err(|_| RCODE::NameError)?;
    // SAFETY: the structure is plain data, for which zero is valid.
    let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
    hints.ai_family = libc::AF_INET;
    hints.ai_socktype = libc::SOCK_STREAM;
    let mut list = ptr::null_mut();
    // SAFETY: the name ends in a NUL, and all three pointers outlive the call.
    match unsafe { libc::getaddrinfo(name.as_ptr(), ptr::null(), &hints, &mut list) } {
        0 => {}
        libc::EAI_NONAME => return Err(RCODE::NameError),
        libc::EAI_NODATA => return Ok(Vec::new()),
        _ => return Err(RCODE::ServerFailure),
    }
    let mut addresses = Vec::new();
    let mut next = list;
    // SAFETY: each link is null or a node of the list, which has not been freed.
    while let Some(node) = unsafe { next.as_ref() } {
        // SAFETY: only AF_INET was asked for, whose addresses have this type.
        let address = unsafe { node.ai_addr.cast::<libc::sockaddr_in>().read_unaligned() };
        addresses.push(Ipv4Addr::from(u32::from_be(address.sin_addr.s_addr)));
        next = node.ai_next;
    }
    // SAFETY: the list came from `getaddrinfo`, and nothing refers to it any more.
    unsafe { libc::freeaddrinfo(list) };
    Ok(addresses)
}

/// For the types of record that `getaddrinfo` cannot give.
pub fn name_servers() -> Vec<SocketAddr> {
    let server = |line: &str| {
        let address = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        Some((address.parse::<IpAddr>().ok()?, 53).into())
    };
    fs::read_to_string("/etc/resolv.conf").unwrap_or_default().lines().filter_map(server).collect()
}
