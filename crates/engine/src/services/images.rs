//! What sandboxes and snapshots stand on: the host, or an OCI image.

use std::sync::Arc;

use sandbank_api::{
    CODE_TEMPLATE, Error, ErrorCode, ImageInfo, PullEvent, PullImage, Result, SnapshotInfo,
};
use sandbank_history::Stop;
use sandbank_image::Image;
use sandbank_store::Snapshot;

use super::Services;
use crate::record::Record;
use crate::tenant::{Owner, Viewer};

pub const HOST_IMAGE: &str = "host";

/// An image, which stays for as long as this does.
#[derive(Clone)]
pub enum BaseImage {
    /// With the name of its generated layer.
    Host(String),
    Oci(Arc<Image>),
}

impl BaseImage {
    pub fn layer(&self) -> &str {
        match self {
            Self::Host(layer) => layer,
            Self::Oci(image) => &image.layer,
        }
    }

    /// Whether `snapshot` was taken on this image. One host passes for another.
    pub fn carries(&self, snapshot: &SnapshotInfo) -> bool {
        match self {
            Self::Host(_) => snapshot.image == HOST_IMAGE,
            Self::Oci(image) => image.matches(&snapshot.image_fingerprint),
        }
    }

    pub fn require_carries(&self, snapshot: &SnapshotInfo) -> Result<()> {
        if self.carries(snapshot) {
            return Ok(());
        }
        let SnapshotInfo { id, image, .. } = snapshot;
        Err(Error::invalid(format!(
            "{id} was taken on another image, or another version of {image}"
        )))
    }
}

impl Services {
    pub(crate) fn host_image(&self) -> Result<BaseImage> {
        self.jail.current_host_layer().map(BaseImage::Host)
    }

    pub(crate) fn image_of(&self, record: &Record) -> Result<BaseImage> {
        if record.image == HOST_IMAGE {
            return Ok(BaseImage::Host(record.image_layer.clone()));
        }
        self.images.find(&record.image_layer).map(BaseImage::Oci).ok_or_else(|| {
            let message = format!("the data folder has lost the sandbox's image, {}", record.image);
            Error::new(ErrorCode::Corrupt, message)
        })
    }

    /// An image that another server pulled is pulled here too.
    pub(crate) fn image_under(&self, snapshot: &SnapshotInfo, stop: Stop) -> Result<BaseImage> {
        if snapshot.image == HOST_IMAGE {
            return self.host_image();
        }
        // An imported snapshot names whatever registry its owner likes.
        let reach = self.reach(&snapshot.tenant);
        let recovered = self.room.bounded(stop, |stop| {
            self.images.recover(&snapshot.image, &snapshot.image_fingerprint, reach, stop)
        });
        recovered
            .map(BaseImage::Oci)
            .map_err(|error| error.during(format_args!("the image of {}", snapshot.id)))
    }

    /// The image of this name, pulled for `owner` if it is not here.
    pub(crate) fn image_named(&self, owner: &Owner, name: &str, stop: Stop) -> Result<BaseImage> {
        if name == HOST_IMAGE {
            return self.host_image();
        }
        let mut request = PullImage::default();
        (request.name, request.if_missing) = (name.into(), true);
        self.room
            .bounded(stop, |stop| self.images.pull(&request, self.reach(owner), &|_| {}, stop))
            .map(BaseImage::Oci)
    }

    /// What a new sandbox starts on, and from. An image's name may be that of a snapshot.
    pub(crate) fn starting_point(
        &self,
        viewer: &Viewer,
        image: Option<&str>,
        snapshot: Option<&str>,
        stop: Stop,
    ) -> Result<(BaseImage, Option<Snapshot>)> {
        let local = |name| match name {
            HOST_IMAGE => self.host_image().map(Some),
            name => Ok(self.images.find(name).map(BaseImage::Oci)),
        };
        let base = match (image, snapshot) {
            (_, Some(snapshot)) => self.history.find(viewer, snapshot)?,
            (None, None) => return Ok((self.host_image()?, None)),
            // Another tenant may pull an image of any name.
            (Some(name), None)
                if viewer.owner().is_some()
                    && name != HOST_IMAGE
                    && let Some(template) = self.template(viewer, name)? =>
            {
                template
            }
            (Some(name), None) => match local(name)? {
                Some(base_image) => return Ok((base_image, None)),
                None => match self.template(viewer, name)? {
                    Some(template) => template,
                    None => return Ok((self.image_named(&viewer.owner(), name, stop)?, None)),
                },
            },
        };
        if let Some(name) = image.filter(|name| snapshot.is_some() && *name != base.info.image)
            && !local(name)?.is_some_and(|base_image| base_image.carries(&base.info))
        {
            let SnapshotInfo { id, image, .. } = &base.info;
            return Err(Error::invalid(format!(
                "{id} stands on the image {image}, not on {name:?}"
            )));
        }
        Ok((self.image_under(&base.info, stop)?, Some(base)))
    }

    /// Whether this is the name of the template for code, and nobody has built that.
    pub(crate) fn stands_for_host(&self, viewer: &Viewer, name: &str) -> Result<bool> {
        let is_open = name == CODE_TEMPLATE && self.images.find(name).is_none();
        Ok(is_open && self.template(viewer, name)?.is_none())
    }

    fn template(&self, viewer: &Viewer, name: &str) -> Result<Option<Snapshot>> {
        match self.history.find(viewer, name) {
            Err(error) if error.code == ErrorCode::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn pull(
        &self,
        viewer: &Viewer,
        request: &PullImage,
        progress: &(dyn Fn(PullEvent) + Sync),
        stop: Stop,
    ) -> Result<Option<ImageInfo>> {
        let local = request.if_missing.then(|| self.images.find(&request.name)).flatten();
        let image = match local {
            _ if request.name == HOST_IMAGE && request.if_missing => return Ok(None),
            None if request.name == CODE_TEMPLATE && request.if_missing => return Ok(None),
            _ if request.name == HOST_IMAGE => {
                return Err(Error::invalid("the image \"host\" is the server's own machine"));
            }
            Some(image) => image,
            None if request.if_missing && self.template(viewer, &request.name)?.is_some() => {
                return Ok(None);
            }
            None => self.room.bounded(stop, |stop| {
                self.images.pull(request, self.reach(&viewer.owner()), progress, stop)
            })?,
        };
        Ok(Some(self.images.info(&image)))
    }
}
