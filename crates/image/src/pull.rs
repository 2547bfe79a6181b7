//! Pulls an image: its layers arrive side by side, and each is unpacked when its turn comes.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use sandbank_api::{Error, ErrorCode, PullEvent, PullImage, Result};
use sandbank_network::Reach;

use crate::catalog::Arrival;
use crate::digest::Digest;
use crate::documents::{Config, Descriptor, Manifest};
use crate::name::{Name, Version};
use crate::registry::{Repository, STOP_INTERVAL};
use crate::stage::{Scratch, add_settings, stage};
use crate::{Image, Images, Stop, quoted, split_fingerprint};

const PARALLEL_DOWNLOADS: usize = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

type Progress<'a> = &'a (dyn Fn(PullEvent) + Sync);

impl Images {
    /// Asks the registry what the name stands for now, and fetches that unless it is here.
    pub fn pull(
        &self,
        request: &PullImage,
        reach: Reach,
        progress: Progress,
        stop: Stop,
    ) -> Result<Arc<Image>> {
        if let Some(image) = self.find(&request.name).filter(|_| request.if_missing) {
            return Ok(image);
        }
        let name = Name::parse(&request.name)?;
        let pulled =
            Repository::open(&name, &self.registries, request, reach, stop).and_then(|from| {
                self.fetch(&from, &manifest(&from, &name, stop)?, &name, true, progress, stop)
            });
        pulled.map_err(|error| error.during(format_args!("cannot pull {name}")))
    }

    /// The very image that a snapshot was taken on, whatever `name` has come to stand for since.
    pub fn recover(
        &self,
        name: &str,
        fingerprint: &str,
        reach: Reach,
        stop: Stop,
    ) -> Result<Arc<Image>> {
        let (id, source) = split_fingerprint(fingerprint);
        if let Some(image) = self.find(id).filter(|image| image.matches(fingerprint)) {
            return Ok(image);
        } else if crate::plain::is_scratch(id) {
            return self.scratch(stop);
        }
        let pull = |source: &str| {
            let source = Name::parse(source)?;
            let from = Repository::open(
                &source,
                &self.registries,
                &PullImage::default(),
                reach.clone(),
                stop,
            )?;
            let manifest = manifest(&from, &source, stop)?;
            if manifest.config.digest.to_string() != id {
                return Err(Error::invalid("that is another image"));
            }
            self.fetch(&from, &manifest, &source, false, &|_| {}, stop)
        };
        let cause = match source.map(|source| (source, pull(source))) {
            Some((_, Ok(image))) => return Ok(image),
            Some((_, Err(error))) if error.code == ErrorCode::Cancelled => return Err(error),
            Some((source, Err(error))) => format!(" (pulling {} failed: {error})", quoted(source)),
            None => String::new(),
        };
        let (name, id) = (quoted(name), quoted(id));
        let message = format!(
            "the snapshot stands on the image {name} with the id {id}, which this server lacks; \
             pull or import it{cause}"
        );
        Err(Error::new(ErrorCode::NotFound, message))
    }

    fn fetch(
        &self,
        from: &Repository,
        manifest: &Manifest,
        name: &Name,
        takes_name: bool,
        progress: Progress,
        stop: Stop,
    ) -> Result<Arc<Image>> {
        let id = &manifest.config.digest;
        let _turn = Turn::wait(self, id, stop)?;
        let config = || {
            let config = manifest.config.checked(from.config(id, stop)?)?;
            Config::parse(&config, manifest.layers.len())
        };
        let arrival = match self.find(&id.to_string()) {
            Some(image) if image.has_settings() => Arrival::Present(image),
            Some(image) => {
                add_settings(&self.folder, &image, &config()?)?;
                Arrival::Present(image)
            }
            None => {
                let config = config()?;
                let version = Version::Digest(manifest.digest.clone());
                let source = Name { version, ..name.clone() };
                let layers = &manifest.layers;
                Arrival::Staged(self.download(from, layers, &config, &source, progress, stop)?)
            }
        };
        let names = Vec::from_iter(takes_name.then(|| name.clone()));
        Ok(self.add(&[(arrival, names)])?.remove(0))
    }

    fn download(
        &self,
        from: &Repository,
        layers: &[Descriptor],
        config: &Config,
        source: &Name,
        progress: Progress,
        stop: Stop,
    ) -> Result<Scratch> {
        let blobs = Scratch::folder_in(&self.folder)?;
        let path = |layer: &Descriptor| blobs.0.join(layer.digest.hex());
        let is_same = |one: &Descriptor, other: &Descriptor| one.digest == other.digest;
        let mut distinct: Vec<&Descriptor> = Vec::new();
        for layer in layers {
            if !distinct.iter().any(|other| is_same(layer, other)) {
                progress(event(layer, 0));
                distinct.push(layer);
            }
        }
        let (next, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
        let failure = std::sync::OnceLock::new();
        let should_stop = || is_over.load(Ordering::Relaxed) || failure.get().is_some() || stop();
        let work = |finished: mpsc::Sender<Digest>| {
            while let Some(layer) = distinct.get(next.fetch_add(1, Ordering::Relaxed)) {
                let mut reported = Instant::now();
                let report = |done| {
                    if done < layer.size && reported.elapsed() >= PROGRESS_INTERVAL {
                        reported = Instant::now();
                        progress(event(layer, done));
                    }
                };
                if let Err(error) = from.download(layer, &path(layer), report, &should_stop) {
                    if error.code != ErrorCode::Cancelled {
                        let step = format_args!("the layer {}", layer.digest.short());
                        let _ = failure.set(error.during(step));
                    }
                    return;
                }
                progress(event(layer, layer.size));
                let _ = finished.send(layer.digest.clone());
            }
        };
        let staged = thread::scope(|scope| {
            let (finished, arrivals) = mpsc::channel();
            for finished in vec![finished; PARALLEL_DOWNLOADS.min(distinct.len())] {
                scope.spawn(|| work(finished));
            }
            let mut arrived = Vec::new();
            let open_layer = |index: usize| {
                let layer = &layers[index];
                while !arrived.contains(&layer.digest) {
                    arrived.push(arrivals.recv().map_err(|_| Error::cancelled())?);
                }
                let file = File::open(path(layer))?;
                if !layers[index + 1..].iter().any(|later| is_same(layer, later)) {
                    fs::remove_file(path(layer))?;
                }
                Ok(file)
            };
            let staged =
                stage(&self.folder, self.owners, config, Some(source), open_layer, &should_stop);
            is_over.store(true, Ordering::Relaxed);
            staged
        });
        failure.into_inner().map_or(staged, Err)
    }
}

fn manifest(from: &Repository, name: &Name, stop: Stop) -> Result<Manifest> {
    let by_digest = |digest: &Digest| from.manifest(&digest.to_string(), stop);
    let top = match &name.version {
        Version::Tag(tag) => from.manifest(tag, stop)?,
        Version::Digest(digest) => {
            let bytes = by_digest(digest)?;
            digest.check(&bytes).map_err(|error| error.during("the manifest"))?;
            bytes
        }
    };
    Manifest::resolve(top, by_digest)
}

fn event(layer: &Descriptor, done: u64) -> PullEvent {
    PullEvent::Progress { layer: layer.digest.to_string(), done, total: layer.size }
}

/// The right to fetch an image. A second pull waits for it, and then finds the image there.
struct Turn<'a>(&'a Images, String);

impl<'a> Turn<'a> {
    fn wait(images: &'a Images, id: &Digest, stop: Stop) -> Result<Self> {
        while !images.pulling.lock().insert(id.to_string()) {
            if stop() {
                return Err(Error::cancelled());
            }
            thread::sleep(STOP_INTERVAL);
        }
        Ok(Self(images, id.to_string()))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.pulling.lock().remove(&self.1);
    }
}
