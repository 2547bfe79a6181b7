//! The OCI images of a server.

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::io::{BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use sandbank_api::{
    Context, Error, ImageInfo, ImportImage, PullEvent, PullImage, RawPath, RemoveImage, Result,
};
use sandbank_archive::{PackOptions, pack};

use crate::call::{Call, Fault};
use crate::files::{Polled, at_local, passing_on};
use crate::http::{Patience, Payload, Reply, Request, query};
use crate::operation::from_result;
use crate::{Client, Control};

const IMAGES: &str = "/api/v1/images";

impl Client {
    pub fn images(&self, control: &Control) -> Result<Vec<ImageInfo>> {
        self.fetch(&Call::new(control), Request::get(IMAGES.into()))
    }

    /// Has the server fetch an image. `on_layer` is told a layer's digest, and its bytes done and
    /// in all; the control's progress is their sum. Only `if_missing` can give no image.
    pub fn pull_image(
        &self,
        request: &PullImage,
        on_layer: &mut dyn FnMut(&str, u64, u64),
        control: &Control,
    ) -> Result<Option<ImageInfo>> {
        let call = Call::listening(control);
        let mut layers = HashMap::new();
        let read = |reply: Reply| {
            let mut events = reply.records();
            let outcome = loop {
                let event = match events.line(&call) {
                    // Unpacking can be silent for long. The server itself gives up on a registry.
                    Err(Fault::Idle(_)) if self.health(control).is_ok() => continue,
                    event => event?,
                };
                match event {
                    PullEvent::Progress { layer, done, total } => {
                        on_layer(&layer, done, total);
                        layers.insert(layer, (done, total));
                        let done = layers.values().map(|layer| layer.0);
                        let total = layers.values().map(|layer| layer.1);
                        let total = total.fold(0, u64::saturating_add);
                        call.report(done.fold(0, u64::saturating_add), Some(total))?;
                    }
                    PullEvent::Done { image } => break Ok(image),
                    PullEvent::Failed { error } => break Err(Fault::Final(error)),
                    _ => {}
                }
            };
            events.finish();
            outcome
        };
        let post = Request::post(format!("{IMAGES}/pull"), request)?;
        self.operate_with(&call, post, read, from_result)
    }

    /// Adds the images in a tar, perhaps compressed, of an OCI layout or from `docker save`.
    pub fn import_images(
        &self,
        request: &ImportImage,
        source: &mut dyn Read,
        control: &Control,
    ) -> Result<Vec<ImageInfo>> {
        let call = Call::new(control);
        self.send_images(&call, request, false, &mut passing_on(&call, source))
    }

    /// Like [`Self::import_images`], from a local archive or the folder that it would unpack to.
    pub fn import_images_at(
        &self,
        request: &ImportImage,
        local: &Path,
        control: &Control,
    ) -> Result<Vec<ImageInfo>> {
        let call = Call::new(control);
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = at_local(OpenOptions::new().read(true).custom_flags(flags).open(local), local)?;
        if !at_local(file.metadata(), local)?.is_dir() {
            let source = &mut Polled { call: &call, file };
            return self.send_images(&call, request, false, &mut passing_on(&call, source));
        }
        // So that a wrong folder is not sent whole only to be refused.
        if !["index.json", "manifest.json"].iter().any(|name| local.join(name).exists()) {
            let local = RawPath::from(local);
            return Err(Error::invalid(format!("{local} is no OCI layout: it has no index.json")));
        }
        self.send_images(&call, request, true, &mut |body| {
            let mut body = BufWriter::with_capacity(64 * 1024, body);
            let stopped = || call.check().is_err();
            let packed = pack(file.as_fd(), &PackOptions::default(), &mut body, &stopped);
            call.check()?;
            packed.map_err(|error| error.during("packing the local folder"))?;
            body.flush().typed()
        })
    }

    fn send_images(
        &self,
        call: &Call,
        request: &ImportImage,
        repeatable: bool,
        produce: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<Vec<ImageInfo>> {
        let post = Request::new("POST", query(format!("{IMAGES}/import"), request)?);
        let payload = Payload::Stream { produce, repeatable };
        self.operate(call, post.carrying(payload, Patience::AFTER_A_LARGE_BODY))
    }

    pub fn remove_image(&self, request: &RemoveImage, control: &Control) -> Result<()> {
        self.operate(&Call::new(control), Request::new("DELETE", query(IMAGES.into(), request)?))
    }
}
