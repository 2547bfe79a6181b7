//! Builds from a local folder.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use sandbank_api::limits::MAX_DOCKERFILE_BYTES;
use sandbank_api::{
    BuildEvent, BuildImage, Context, Error, ErrorCode, ImageInfo, RawPath, Result, text,
};
use sandbank_archive::DockerIgnore;

use crate::call::{Call, Fault};
use crate::http::{Reply, Request};
use crate::operation::from_result;
use crate::sent::LocalFolder;
use crate::{Client, Control};

const USUAL_NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];

impl Client {
    /// Sends what has changed in `folder`, and builds with it as the context. If the request has no
    /// Dockerfile, that is read from `dockerfile`, or else from the folder.
    pub fn build_image_at(
        &self,
        mut request: BuildImage,
        (folder, dockerfile): (&Path, Option<&Path>),
        on_event: &mut dyn FnMut(&BuildEvent) -> Result<()>,
        control: &Control,
    ) -> Result<ImageInfo> {
        let step = format!("the context {}", RawPath::from(folder));
        let top = fs::read_dir(folder).and_then(|_| File::open(folder)).during(&step)?;
        let mut ignore_file = folder.join(".dockerignore");
        if request.dockerfile.is_empty() {
            let path = dockerfile.map_or_else(|| usual_dockerfile(folder), |it| Ok(it.into()))?;
            request.dockerfile = read_text(&path)?;
            let own = path.with_added_extension("dockerignore");
            ignore_file = if own.exists() { own } else { ignore_file };
        }
        let rules = match fs::metadata(&ignore_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            _ => read_text(&ignore_file)?,
        };
        let ignore = DockerIgnore::new(&rules).during(RawPath::from(&*ignore_file))?;
        let local = LocalFolder {
            path: folder,
            top: top.as_fd(),
            // No line of a `.gitignore` has a NUL, so a copy of the folder has another cache.
            rules: &["\0build".into(), rules.clone()],
            is_excluded: &|path, is_folder| ignore.ignores_whole(path, is_folder),
            screen: None,
        };
        let sent = self.send_changes(&local, control).during(&step)?.sent;
        (request.context, request.ignore) = (Some(sent.snapshot), Some(rules));
        for skipped in &sent.report.skipped {
            let text = format!("left out of the context: {}: {}\n", skipped.path, skipped.reason);
            on_event(&BuildEvent::Output { text })?;
        }
        self.build_image(&request, on_event, control)
    }

    /// An error from `on_event` stops the build.
    pub fn build_image(
        &self,
        request: &BuildImage,
        on_event: &mut dyn FnMut(&BuildEvent) -> Result<()>,
        control: &Control,
    ) -> Result<ImageInfo> {
        let call = Call::listening(control);
        let read = |reply: Reply| {
            let mut events = reply.records();
            let outcome = loop {
                match events.line(&call)? {
                    BuildEvent::Done { image } => break Ok(image),
                    BuildEvent::Failed { error } => break Err(Fault::Final(error)),
                    event => on_event(&event)?,
                }
            };
            events.finish();
            outcome
        };
        let post = Request::post("/api/v1/images/build".into(), request)?;
        self.operate_with(&call, post, read, from_result)
    }
}

fn usual_dockerfile(folder: &Path) -> Result<PathBuf> {
    let found = USUAL_NAMES.iter().map(|name| folder.join(name)).find(|path| path.exists());
    let message = || format!("{} has no Dockerfile; add one, or name it", RawPath::from(folder));
    found.ok_or_else(|| Error::new(ErrorCode::NotFound, message()))
}

fn read_text(path: &Path) -> Result<String> {
    File::open(path).typed().and_then(read_dockerfile).during(RawPath::from(path))
}

/// Takes UTF-8 and UTF-16, and any bytes in a comment.
pub fn read_dockerfile(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    if source.take(MAX_DOCKERFILE_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_DOCKERFILE_BYTES
    {
        let message = format!("it is larger than the limit of {} MiB", MAX_DOCKERFILE_BYTES >> 20);
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    text::decode(&bytes).or_else(|error| {
        let text = String::from_utf8_lossy(&bytes);
        let mut damaged = text.lines().filter(|line| line.contains(char::REPLACEMENT_CHARACTER));
        damaged
            .all(|line| line.trim_start().starts_with('#'))
            .then(|| text.to_string())
            .ok_or(error)
    })
}
