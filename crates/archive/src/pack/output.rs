//! The buffer and the compressor between the packer and the caller's stream.
//!
//! Compressors write to memory, because they finish their stream when dropped, and the output of a
//! failed pack must not look whole.

use std::io::Write;

use flate2::write::GzEncoder;
use sandbank_api::{Compression, Result};

const BUFFER_BYTES: usize = 256 << 10;

enum Compressor {
    None,
    Gzip(Box<GzEncoder<Vec<u8>>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

pub struct Output<'a> {
    into: &'a mut dyn Write,
    compressor: Compressor,
    buffer: Vec<u8>,
    filled: usize,
}

impl<'a> Output<'a> {
    pub fn new(into: &'a mut dyn Write, compression: Compression) -> Result<Self> {
        let compressor = match compression {
            Compression::None => Compressor::None,
            Compression::Gzip => {
                Compressor::Gzip(Box::new(GzEncoder::new(Vec::new(), Default::default())))
            }
            Compression::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.include_checksum(true)?;
                Compressor::Zstd(encoder)
            }
        };
        Ok(Self { into, compressor, buffer: vec![0; BUFFER_BYTES], filled: 0 })
    }

    /// Room for the next bytes: at least one, and at most `wanted`. [`Self::advance`] keeps them.
    pub fn room(&mut self, wanted: u64) -> Result<&mut [u8]> {
        if self.filled == self.buffer.len() {
            self.send()?;
        }
        let free = &mut self.buffer[self.filled..];
        let length = wanted.min(free.len() as u64) as usize;
        Ok(&mut free[..length])
    }

    pub fn advance(&mut self, length: usize) {
        self.filled += length;
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let room = self.room(bytes.len() as u64)?;
            let (now, later) = bytes.split_at(room.len());
            room.copy_from_slice(now);
            self.advance(now.len());
            bytes = later;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.send()?;
        match self.compressor {
            Compressor::None => {}
            Compressor::Gzip(encoder) => self.into.write_all(&encoder.finish()?)?,
            Compressor::Zstd(encoder) => self.into.write_all(&encoder.finish()?)?,
        }
        Ok(self.into.flush()?)
    }

    fn send(&mut self) -> Result<()> {
        let plain = &self.buffer[..std::mem::take(&mut self.filled)];
        let compressed = match &mut self.compressor {
            Compressor::None => return Ok(self.into.write_all(plain)?),
            Compressor::Gzip(encoder) => encoder.write_all(plain).map(|()| encoder.get_mut())?,
            Compressor::Zstd(encoder) => encoder.write_all(plain).map(|()| encoder.get_mut())?,
        };
        self.into.write_all(compressed)?;
        compressed.clear();
        Ok(())
    }
}
