//! The rules that turn a sandbox's traffic to the server's sockets. In `nft`'s words:
//!
//! ```text
//! table ip sandbank {
//!     chain output {
//!         type nat hook output priority -100
//!         ip protocol tcp ip daddr != 127.0.0.0/8 ip daddr != OWN_ADDRESS dnat to LISTENER
//!         ip daddr RESOLVER th dport 53 dnat to LISTENER
//!         ip daddr != 127.0.0.0/8 ip daddr != OWN_ADDRESS drop
//!     }
//! }
//! ```
//!
//! The second rule leaves port 53 free for the sandbox's own programs. The third makes any other
//! send fail, where it would wait for a reply. The numbers of attributes are those of
//! `linux/netfilter/nf_tables.h`.

use std::ffi::CStr;
use std::io;

use libc::{NFT_CMP_EQ, NFT_CMP_NEQ, NFT_REG_1, NFT_REG_2};

use super::netlink::{Netlink, attribute, message, nested};
use super::{LISTENER, NAME_SERVER, OWN_ADDRESS};

const TABLE: &CStr = c"sandbank";
const CHAIN: &CStr = c"output";

/// A header, and an offset in it.
type Field = (i32, i32);
const PROTOCOL: Field = (libc::NFT_PAYLOAD_NETWORK_HEADER, 9);
const ADDRESS: Field = (libc::NFT_PAYLOAD_NETWORK_HEADER, 16);
const PORT: Field = (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2);

pub fn divert(netlink: &Netlink) -> io::Result<()> {
    let connections = [
        compare(PROTOCOL, NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
        is_for_outside(),
        to_listener(),
    ];
    let lookups = [
        compare(ADDRESS, NFT_CMP_EQ, &NAME_SERVER.ip().octets()),
        compare(PORT, NFT_CMP_EQ, &NAME_SERVER.port().to_be_bytes()),
        to_listener(),
    ];
    let batch = [
        batch_mark(libc::NFNL_MSG_BATCH_BEGIN),
        table(),
        chain(),
        rule(&connections),
        rule(&lookups),
        rule(&[is_for_outside(), discard()]),
        batch_mark(libc::NFNL_MSG_BATCH_END),
    ];
    netlink.send(&batch).map(drop)
}

fn batch_mark(kind: i32) -> Vec<u8> {
    message(kind as u16, 0, &[vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]])
}

fn create(kind: i32, flags: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    let family = vec![libc::NFPROTO_IPV4 as u8, 0, 0, 0];
    message(kind, libc::NLM_F_CREATE | flags, &[family, attributes.concat()])
}

fn table() -> Vec<u8> {
    create(libc::NFT_MSG_NEWTABLE, 0, &[text(1, TABLE)])
}

fn chain() -> Vec<u8> {
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);
    create(libc::NFT_MSG_NEWCHAIN, 0, &[text(1, TABLE), text(3, CHAIN), hook, text(7, c"nat")])
}

fn rule(expressions: &[Vec<u8>]) -> Vec<u8> {
    let attributes = [text(1, TABLE), text(2, CHAIN), nested(4, expressions)];
    create(libc::NFT_MSG_NEWRULE, libc::NLM_F_APPEND, &attributes)
}

/// Ends the rule unless the start of the field compares so with `bytes`.
fn compare((header, offset): Field, operator: i32, bytes: &[u8]) -> Vec<u8> {
    let length = bytes.len() as i32;
    let load = [number(1, NFT_REG_1), number(2, header), number(3, offset), number(4, length)];
    let test = [number(1, NFT_REG_1), number(2, operator), value(3, bytes)];
    [expression(c"payload", &load), expression(c"cmp", &test)].concat()
}

fn is_for_outside() -> Vec<u8> {
    let own = OWN_ADDRESS.octets();
    [compare(ADDRESS, NFT_CMP_NEQ, &[127]), compare(ADDRESS, NFT_CMP_NEQ, &own)].concat()
}

fn discard() -> Vec<u8> {
    let verdict = nested(2, &[nested(2, &[number(1, libc::NF_DROP)])]);
    expression(c"immediate", &[number(1, libc::NFT_REG_VERDICT), verdict])
}

fn to_listener() -> Vec<u8> {
    let load =
        |register, bytes: &[u8]| expression(c"immediate", &[number(1, register), value(2, bytes)]);
    let translation = [
        number(1, libc::NFT_NAT_DNAT),
        number(2, libc::NFPROTO_IPV4),
        number(3, NFT_REG_1),
        number(5, NFT_REG_2),
    ];
    [
        load(NFT_REG_1, &LISTENER.ip().octets()),
        load(NFT_REG_2, &LISTENER.port().to_be_bytes()),
        expression(c"nat", &translation),
    ]
    .concat()
}

fn expression(name: &CStr, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, bytes)])
}

fn number(kind: u16, number: i32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

fn text(kind: u16, text: &CStr) -> Vec<u8> {
    attribute(kind, text.to_bytes_with_nul())
}
