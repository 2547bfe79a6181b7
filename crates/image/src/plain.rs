//! Images that come with no config: a plain root filesystem, and `scratch`.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use sandbank_api::{Error, Result, hex};
use sandbank_archive::stream::{Member, Remarks, read_layer, too_large, without_dots};

use crate::catalog::Arrival;
use crate::digest::is_hex;
use crate::documents::Config;
use crate::limits::MAX_ARCHIVE_BYTES;
use crate::name::Name;
use crate::stage::stage;
use crate::{Image, Images, Stop};

const SYSTEM_FOLDERS: [&str; 4] = ["bin", "lib", "sbin", "usr"];
const IMAGE_ARCHIVE_NAMES: [&str; 4] = ["blobs", "index.json", "manifest.json", "oci-layout"];

/// Keeps all that is read through it in a file.
pub struct Recorded<'a> {
    source: &'a mut dyn Read,
    file: File,
    bytes: u64,
    failure: Option<Error>,
}

impl Read for Recorded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer).and_then(|length| {
            self.bytes += length as u64;
            if self.bytes > MAX_ARCHIVE_BYTES {
                return Err(too_large("the archive has too many bytes", MAX_ARCHIVE_BYTES).into());
            }
            self.file.write_all(&buffer[..length]).map(|()| length)
        });
        read.map_err(|error| self.failure.insert(error.into()).clone().into())
    }
}

impl<'a> Recorded<'a> {
    pub fn new(source: &'a mut dyn Read, place: &Path) -> Result<Self> {
        Ok(Self { source, file: File::create_new(place)?, bytes: 0, failure: None })
    }

    /// Reads as far as the first member that tells. An `etc` may be only a backup of settings, so
    /// it tells only if the image is to have a name.
    pub fn is_root_filesystem(&mut self, is_named: bool, stop: Stop) -> Result<bool> {
        let mut is_root = false;
        let judge = |member: Member, _: Remarks, _: &mut dyn Read| {
            let path = without_dots(&member.path).unwrap_or_default();
            let first = path.split(|byte| *byte == b'/').next().unwrap_or_default();
            let first = &*String::from_utf8_lossy(first);
            is_root = SYSTEM_FOLDERS.contains(&first) || (is_named && first == "etc");
            let is_digest = first.get(..64).is_some_and(is_hex);
            match is_root || is_digest || IMAGE_ARCHIVE_NAMES.contains(&first) {
                true => Err(Error::cancelled()),
                false => Ok(()),
            }
        };
        // A fault in the archive shows again when it is read for real.
        let _ = read_layer(self, &mut io::sink(), judge, stop);
        self.failure.take().map_or(Ok(is_root), Err)
    }

    /// All of the source, from its start.
    pub fn replay(mut self) -> Result<impl Read> {
        self.file.rewind()?;
        Ok(self.file.chain(self.source))
    }
}

struct Sum(Context);

impl Write for Sum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It depends on the layers alone, so the image has the same id on every server.
fn config_of(diff_ids: &[String]) -> Result<Config> {
    let document = format!(r#"{{"rootfs":{{"type":"layers","diff_ids":{diff_ids:?}}}}}"#);
    Config::parse(document.as_bytes(), diff_ids.len())
}

pub fn is_scratch(id: &str) -> bool {
    config_of(&[]).is_ok_and(|config| config.id.to_string() == id)
}

impl Images {
    /// The image with nothing but what every sandbox has.
    pub fn scratch(&self, stop: Stop) -> Result<Arc<Image>> {
        self.add_plain(
            &config_of(&[])?,
            |_| Err(Error::internal("scratch has no layer")),
            None,
            stop,
        )
    }

    pub(crate) fn import_root_filesystem(
        &self,
        mut source: Recorded,
        name: Option<Name>,
        stop: Stop,
    ) -> Result<Arc<Image>> {
        io::copy(&mut source, &mut io::sink())?;
        let open = |_| {
            let mut file = source.file.try_clone()?;
            Ok(file.rewind().map(|()| file)?)
        };
        let mut sum = Sum(Context::new(&SHA256));
        read_layer(&mut open(0)?, &mut sum, |_, _, _| Ok(()), stop)?;
        let config = config_of(&[format!("sha256:{}", hex(sum.0.finish().as_ref()))])?;
        self.add_plain(&config, open, name, stop)
    }

    fn add_plain(
        &self,
        config: &Config,
        open_layer: impl FnMut(usize) -> Result<File>,
        name: Option<Name>,
        stop: Stop,
    ) -> Result<Arc<Image>> {
        let arrival = match self.find(&config.id.to_string()) {
            Some(image) => Arrival::Present(image),
            None => {
                Arrival::Staged(stage(&self.folder, self.owners, config, None, open_layer, stop)?)
            }
        };
        Ok(self.add(&[(arrival, Vec::from_iter(name))])?.remove(0))
    }
}
