//! Pulling an image, with progress bars and the user's Docker login.

use sandbank_api::{ErrorCode, ImageInfo, PullImage, Result};
use sandbank_client::Client;

use crate::docker_config::{Login, login_for};
use crate::progress::LayerBars;
use crate::signals;

/// Making the sandbox would pull it too, but with no bars and without the user's credentials.
pub fn pull_if_missing(client: &Client, image: Option<&str>) -> Result<Option<ImageInfo>> {
    let Some(name) = image.filter(|name| *name != "host") else { return Ok(None) };
    // Most often the server has it, and then no credential need be unlocked or sent.
    let error = match pull(client, name, None, true) {
        Err(error) => error,
        found => return found,
    };
    signals::check()?;
    pull(client, name, Some(login_for(name).ok_or(error)?), true)
}

/// Tenants and clusters take no logins, which must not keep them from public images.
pub fn pull_with_saved_login(client: &Client, name: &str) -> Result<Option<ImageInfo>> {
    let login = login_for(name);
    let has_login = login.is_some();
    match pull(client, name, login, false) {
        Err(error) if has_login && error.code == ErrorCode::PermissionDenied => {
            pull(client, name, None, false).map_err(|_| error)
        }
        pulled => pulled,
    }
}

pub fn pull(
    client: &Client,
    name: &str,
    login: Option<Login>,
    if_missing: bool,
) -> Result<Option<ImageInfo>> {
    let mut request = PullImage::default();
    (request.name, request.if_missing) = (name.into(), if_missing);
    (request.username, request.password) = login.map(|it| (it.username, it.password)).unzip();
    let mut bars = LayerBars::default();
    let on_layer = &mut |layer: &str, done, total| bars.show(layer, done, total);
    client.pull_image(&request, on_layer, &signals::control())
}
