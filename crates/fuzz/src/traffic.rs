//! What a sandbox sends through the network, and what a site sends back.

use bytes::Bytes;
use sandbank_api::Result;
use sandbank_network::parsers::{Frames, Greeting, Head, Scrubber, Swap, Swaps};

const VALUE: &[u8] = b"sk-sk-1";

/// A request that is accepted must mean the same once it is written out.
pub fn greeting(input: &[u8]) -> Result<bool> {
    let head = match Greeting::of(input) {
        Greeting::Http(head) => head,
        other => return Ok(matches!(other, Greeting::Tls { .. } | Greeting::Other)),
    };
    let written = head.for_site();
    let again = Head::parse(&written).ok().flatten().expect("a written head parses");
    assert_eq!((&again.host, again.body, again.length), (&head.host, head.body, written.len()));
    // No part of it may be mistaken for another protocol, which would not be judged.
    let start = Greeting::of(&input[..head.length / 2]);
    assert!(matches!(start, Greeting::Undecided | Greeting::Partial), "{start:?}");
    Ok(true)
}

pub fn greeting_seeds() -> Result<Vec<Vec<u8>>> {
    let extensions = b"\0\x13\0\0\0\x07\0\x05\0\0\x02ab\0\x0d\0\x04\0\x02\x04\x03";
    let hello = [&b"\x03\x03"[..], &[7; 32], b"\0\0\x02\xc0\x2b\x01\0", extensions].concat();
    let length = hello.len() as u8;
    Ok(vec![
        [&[0x16, 3, 1, 0, length + 4, 1, 0, 0, length], &hello[..]].concat(),
        b"PUT http://a.test/b HTTP/1.1\r\nHost: A.test:80\r\nContent-Length: 2\r\n\r\nhi".to_vec(),
        b"\nPOST / HTTP/1.1\nHost: [::1]\nUpgrade: h2c\nTransfer-Encoding: chunked\n\n".to_vec(),
        b"SSH-2.0-OpenSSH\r\n".to_vec(),
    ])
}

/// The first byte is the size of the pieces in which the rest arrives, which must not matter.
pub fn reply(input: &[u8]) -> Result<bool> {
    let Some((size, stream)) = input.split_first() else { return Ok(false) };
    let pieces = || stream.chunks(usize::from(*size) + 1);
    let swaps = || Swaps(Swap::new(VALUE, b"PLACEHOLDER").into_iter().collect());

    let mut scrubber = Scrubber::new(swaps());
    let mut body: Vec<u8> =
        pieces().flat_map(|piece| scrubber.push(Bytes::copy_from_slice(piece))).collect();
    body.extend(scrubber.finish());
    assert_eq!(body, swaps().apply(stream).unwrap_or(stream.to_vec()));
    assert!(!body.windows(VALUE.len()).any(|part| part == VALUE));

    let Ok(whole) = Frames::new(swaps()).push(stream) else { return Ok(false) };
    let mut frames = Frames::new(swaps());
    let parts = pieces().map(|piece| frames.push(piece)).collect::<std::io::Result<Vec<_>>>()?;
    assert_eq!(parts.concat(), whole);
    assert_eq!(Frames::new(Swaps::default()).push(&whole)?, whole);
    Ok(true)
}

pub fn reply_seeds() -> Result<Vec<Vec<u8>>> {
    let long = [&b"\x09\x82\x7e\0\x8c"[..], &VALUE.repeat(20)].concat();
    Ok(vec![b"\x02\x01\x06sk-sk-\x89\x07sk-sk-1\x80\x04sk-1\x88\x02\x03\xe8".to_vec(), long])
}
