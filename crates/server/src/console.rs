//! The web console's files. They are the same for everyone: the page asks for a key.

use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

use crate::routes::{Node, Routes};

/// Only its own scripts run, no text can become markup, and no other site can frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal)*) => {
        [$((concat!("/console/", $name), include_str!(concat!("../console/", $name)))),*]
    };
}

pub fn router() -> Routes {
    let files = files!(
        "api.js" "dialog.js" "disk.js" "dom.js" "downloads.js" "files.js" "format.js" "icon.svg"
        "keyboard.js" "loading.js" "main.js" "mirror.js" "mounts.js" "network.js" "pane.js"
        "preview.js" "sandbox.js" "sandboxes.js" "screen.js" "services.js" "socket.js" "style.css"
        "terminal.js" "uploads.js"
        // Reviewing.
        "changes.js" "compared.js" "diff.js" "entry.js" "family.js" "fork.js" "lines.js" "log.js"
        "output.js" "paged.js" "review.css" "since.js" "stop.js" "timeline.js" "toolbar.js"
        "undo.js" "words.js"
    );
    let all = files.into_iter().chain([("/", include_str!("../console/index.html"))]);
    all.fold(Routes::new(), |router, (path, text)| {
        let media_type = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (CONTENT_TYPE, media_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.get(path, Node::Any, async move || (headers, text))
    })
}
