//! The page at `/`. Its files are built into the binary, and are served as they are.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page may load only its own files and talk only to this server. With no policy for trusted types, the browser
/// also refuses every way of turning a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, the type and the text of each file.
const FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/page/answer.js", SCRIPT, include_str!("answer.js")),
    ("/page/api.js", SCRIPT, include_str!("api.js")),
    ("/page/dom.js", SCRIPT, include_str!("dom.js")),
    ("/page/inspector.js", SCRIPT, include_str!("inspector.js")),
    ("/page/main.js", SCRIPT, include_str!("main.js")),
    ("/page/plots.js", SCRIPT, include_str!("plots.js")),
    ("/page/tree.js", SCRIPT, include_str!("tree.js")),
    ("/page/turn.js", SCRIPT, include_str!("turn.js")),
];

/// These paths need no key, since it is the page that asks for one.
pub fn has(path: &str) -> bool {
    FILES.iter().any(|&(own, ..)| own == path)
}

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // A script that was cached from another release would not fit this one's page.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
