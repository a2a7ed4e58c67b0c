//! Puts the page together, as one document that asks for nothing but its own data.

use std::io::Read;
use std::path::Path;

use tidemill_runtime::{Error, ErrorKind, Result};

use crate::history::View;

const SCRIPTS: [&str; 4] = [
    include_str!("page/format.js"),
    include_str!("page/charts.js"),
    include_str!("page/jobs.js"),
    include_str!("page/main.js"),
];

const START: &[u8] = b"<!doctype html>\n<!-- A Tidemill dashboard -->";

/// Whether the file at `path` is such a page.
pub fn is_at(path: &Path) -> bool {
    let mut start = [0; START.len()];
    let mut read = || std::fs::File::open(path)?.read_exact(&mut start);
    path.is_file() && read().is_ok() && start == START
}

pub fn json(view: &View) -> Result<String> {
    serde_json::to_string(view).map_err(|cause| Error::wrap(ErrorKind::Serialize, cause))
}

/// The live page, or else a report of `view`.
pub fn html(view: Option<&View>) -> Result<String> {
    // Nothing in a name or an error can then end the element that holds the data.
    let data = view.map_or(Ok("null".into()), json)?.replace('<', "\\u003c");
    Ok(format!(
        include_str!("page/index.html"),
        nonce = crate::secret()?,
        style = include_str!("page/style.css"),
        script = SCRIPTS.join("\n"),
        data = data,
    ))
}
