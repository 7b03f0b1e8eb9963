//! Reads a file that a person wrote, within a size limit.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use crate::host::if_simulated;
use crate::{Error, Result};

/// Four times what a Secret can hold.
const MAX_FILE_BYTES: u64 = 4 << 20;

pub(crate) fn read_text(path: &Path) -> Result<String> {
    if_simulated!(process => read_limited(process.open(path), path.display(), MAX_FILE_BYTES));
    read_limited(std::fs::File::open(path), path.display(), MAX_FILE_BYTES)
}

/// Each error begins with `name`.
pub(crate) fn read_limited(
    source: std::io::Result<impl Read>,
    name: impl Display,
    limit: u64,
) -> Result<String> {
    let problem = |what: String| Error::invalid(format!("{name} {what}"));
    let mut bytes = Vec::new();
    source.and_then(|source| source.take(limit + 1).read_to_end(&mut bytes)).map_err(|cause| {
        problem(format!("cannot be read: {cause}; check the path, the mount and the file's mode"))
            .with_source(cause)
    })?;
    if bytes.len() as u64 > limit {
        let mib = limit >> 20;
        return Err(problem(format!(
            "is over the limit of {mib} MiB; check that it is the right file"
        )));
    }
    // A byte order mark is dropped. It may say UTF-16, which is what Windows PowerShell writes.
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(problem("is not UTF-8 text; save it as UTF-8".into())),
    }
}
