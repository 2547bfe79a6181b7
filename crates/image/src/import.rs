//! Imports an OCI layout or the output of `docker save`.
//!
//! The list of images can come last in the tar, so its files are first set down under numbers.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;

use sandbank_api::{Error, ImageInfo, ImportImage, Result, TransferReport};
use sandbank_archive::stream::{
    Kind, Member, Receiver, Remarks, read_tar, split_path, too_large, with_xz_and_bzip2,
};
use serde::Deserialize;

use crate::catalog::Arrival;
use crate::digest::{Checker, Digest};
use crate::documents::{
    Config, Descriptor, Listing, Manifest, document_too_large, parse, runnable,
};
use crate::limits::{
    MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, MAX_ARCHIVE_IMAGES, MAX_DOCUMENT_BYTES, MAX_LINKS,
    MAX_PATH_BYTES,
};
use crate::name::Name;
use crate::plain::Recorded;
use crate::stage::{Scratch, add_settings, stage};
use crate::tree::{clean, write_content};
use crate::{Images, Stop, corrupt, quoted};

const NAME_ANNOTATIONS: [&str; 2] =
    ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

/// An image that the archive lists.
struct Listed {
    config: Config,
    /// Each one's path, and what a manifest says of it.
    layers: Vec<(String, Option<Descriptor>)>,
    names: Vec<Name>,
}

struct Spool {
    folder: Scratch,
    files: HashMap<Vec<u8>, Entry>,
    count: usize,
    bytes: u64,
}

enum Entry {
    File(PathBuf),
    Link(Vec<u8>),
}

impl Images {
    /// Adds every image of the archive, or none.
    pub fn import(
        &self,
        request: &ImportImage,
        source: &mut dyn Read,
        stop: Stop,
    ) -> Result<Vec<ImageInfo>> {
        let name = request.name.as_deref().map(Name::parse).transpose()?;
        let folder = Scratch::folder_in(&self.folder)?;
        let mut source = with_xz_and_bzip2(source)?;
        let mut source = Recorded::new(&mut source, &folder.0.join("whole"))?;
        if source.is_root_filesystem(name.is_some(), stop)? {
            return Ok(vec![self.info(&*self.import_root_filesystem(source, name, stop)?)]);
        }
        let mut spool = Spool { folder, files: HashMap::new(), count: 0, bytes: 0 };
        read_tar(&mut source.replay()?, &mut spool, stop)?;
        let mut images = spool.images(name.is_none())?;
        match (name, &mut images[..]) {
            (None, _) => {}
            (Some(name), [only]) => only.names.push(name),
            (Some(_), several) => {
                let message =
                    format!("one name cannot serve the archive's {} images", several.len());
                return Err(Error::invalid(message));
            }
        }
        let mut arrivals = Vec::new();
        for Listed { config, layers, names } in images {
            let open = |index: usize| spool.open_layer(&layers[index].0, &layers[index].1, stop);
            let arrival = match self.find(&config.id.to_string()) {
                Some(image) => {
                    add_settings(&self.folder, &image, &config)?;
                    Arrival::Present(image)
                }
                None => {
                    Arrival::Staged(stage(&self.folder, self.owners, &config, None, open, stop)?)
                }
            };
            arrivals.push((arrival, names));
        }
        Ok(self.add(&arrivals)?.iter().map(|image| self.info(image)).collect())
    }
}

impl Receiver for Spool {
    fn keeps_privileges(&self) -> bool {
        true
    }

    fn receive(
        &mut self,
        Member { path, kind, .. }: Member,
        _: Remarks,
        content: &mut dyn Read,
        _: &mut TransferReport,
    ) -> Result<()> {
        self.count += 1;
        if self.count > MAX_ARCHIVE_FILES || path.len() > MAX_PATH_BYTES {
            let what = "this is no archive of images: it has too many files, or too long a path";
            return Err(too_large(what, format_args!("{MAX_ARCHIVE_FILES} files")));
        }
        let entry = match kind {
            Kind::File(layout) => {
                self.bytes = self.bytes.saturating_add(layout.size);
                if self.bytes > MAX_ARCHIVE_BYTES {
                    let what = "the archive's files have too many bytes";
                    return Err(too_large(what, MAX_ARCHIVE_BYTES));
                }
                let place = self.folder.0.join(self.count.to_string());
                write_content(&File::create(&place)?, &layout, content, &mut [0; 64 << 10])?;
                Entry::File(place)
            }
            // Docker writes a layer that comes twice as a link.
            Kind::Symlink(target) => {
                Entry::Link(clean(&[split_path(&path).0, &target].join(&b'/'))?)
            }
            Kind::HardLink(target) => Entry::Link(clean(&target)?),
            Kind::Folder | Kind::Fifo => return Ok(()),
        };
        self.files.insert(path, entry);
        Ok(())
    }
}

impl Spool {
    fn place(&self, path: &str) -> Result<&PathBuf> {
        let mut entry = self.files.get(&clean(path.as_bytes())?);
        for _ in 0..MAX_LINKS {
            match entry {
                Some(Entry::File(place)) => return Ok(place),
                Some(Entry::Link(target)) => entry = self.files.get(target),
                None => break,
            }
        }
        Err(corrupt(format!("the archive lacks the file {}", quoted(path))))
    }

    fn document(&self, path: &str) -> Result<Vec<u8>> {
        let place = self.place(path)?;
        if fs::metadata(place)?.len() > MAX_DOCUMENT_BYTES {
            return Err(document_too_large());
        }
        Ok(fs::read(place)?)
    }

    fn open_layer(&self, path: &str, listed: &Option<Descriptor>, stop: Stop) -> Result<File> {
        let place = self.place(path)?;
        if let Some(listed) = listed {
            let (file, mut checker) = (File::open(place)?, Checker::new(&listed.digest));
            listed.check_size(file.metadata()?.len())?;
            while io::copy(&mut (&file).take(8 << 20), &mut checker)? > 0 {
                if stop() {
                    return Err(Error::cancelled());
                }
            }
            checker.finish()?;
        }
        Ok(File::open(place)?)
    }

    /// Each image once, with all of its names if they are wanted.
    fn images(&self, with_names: bool) -> Result<Vec<Listed>> {
        let mut images: Vec<Listed> = Vec::new();
        let mut add = |mut image: Listed, names: Vec<String>| {
            let names = names.iter().filter(|_| with_names).map(|name| Name::parse(name));
            image.names = names.collect::<Result<_>>()?;
            match images.iter_mut().find(|other| other.config.id == image.config.id) {
                Some(same) => same.names.extend(image.names),
                None => images.push(image),
            }
            Ok(())
        };
        // A newer Docker writes both lists, and its index names platforms that it did not save.
        if self.place("manifest.json").is_ok() {
            self.list_saved(&mut add)?;
        } else if self.place("index.json").is_ok() {
            self.list_layout(&mut add)?;
        }
        if images.is_empty() {
            let message = "the archive holds no image; it must be from `docker save`, an OCI \
                layout with index.json at its top, or a root filesystem with bin or usr there";
            return Err(Error::invalid(message));
        }
        Ok(images)
    }

    fn list_saved(&self, add: &mut dyn FnMut(Listed, Vec<String>) -> Result<()>) -> Result<()> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            repo_tags: Option<Vec<String>>,
            layers: Option<Vec<String>>,
        }

        let list: Option<Vec<Saved>> = parse("manifest.json", &self.document("manifest.json")?)?;
        for saved in bounded(list)? {
            let bytes = self.document(&saved.config)?;
            // The config's file is named after its digest.
            let stem = saved.config.trim_end_matches(".json").rsplit(['/', ':']).next();
            if let Ok(digest) = Digest::try_from(format!("sha256:{}", stem.unwrap_or_default())) {
                digest.check(&bytes).map_err(|error| error.during("the image's config"))?;
            }
            let layers: Vec<_> =
                saved.layers.into_iter().flatten().map(|path| (path, None)).collect();
            let config = Config::parse(&bytes, layers.len())?;
            add(Listed { config, layers, names: Vec::new() }, saved.repo_tags.unwrap_or_default())?;
        }
        Ok(())
    }

    fn list_layout(&self, add: &mut dyn FnMut(Listed, Vec<String>) -> Result<()>) -> Result<()> {
        let path = |digest: &Digest| format!("blobs/{}/{}", digest.algorithm(), digest.hex());
        let blob = |digest: &Digest| self.document(&path(digest));
        let index: Listing = parse("index.json", &self.document("index.json")?)?;
        for entry in runnable(&bounded(index.manifests)?)? {
            let manifest = Manifest::resolve(entry.checked(blob(&entry.digest)?)?, blob)?;
            let config = manifest.config.checked(blob(&manifest.config.digest)?)?;
            let config = Config::parse(&config, manifest.layers.len())?;
            let layers =
                manifest.layers.into_iter().map(|layer| (path(&layer.digest), Some(layer)));
            // The second annotation is often a tag alone, which names nothing.
            let name = (NAME_ANNOTATIONS.iter())
                .find_map(|key| entry.annotations.as_ref()?.get(*key))
                .filter(|name| name.contains([':', '/']));
            let image = Listed { config, layers: layers.collect(), names: Vec::new() };
            add(image, Vec::from_iter(name.cloned()))?;
        }
        Ok(())
    }
}

fn bounded<T>(list: Option<Vec<T>>) -> Result<Vec<T>> {
    Some(list.unwrap_or_default())
        .filter(|list| list.len() <= MAX_ARCHIVE_IMAGES)
        .ok_or_else(|| too_large("the archive lists too many images", MAX_ARCHIVE_IMAGES))
}
