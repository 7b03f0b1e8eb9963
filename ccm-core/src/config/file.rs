//! Reads a file that a person wrote, within a size limit.

use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// Four times what a Secret can hold.
const MAX_FILE_BYTES: u64 = 4 << 20;

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let problem = |what: String| Error::invalid(format!("{} {what}", path.display()));
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| {
            problem(format!(
                "cannot be read: {cause}; check the path, the mount and the file's mode"
            ))
            .with_source(cause)
        })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(problem(format!(
            "is over the limit of {} MiB; check that it is the right file",
            MAX_FILE_BYTES >> 20
        )));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| problem("is not UTF-8 text; save it as UTF-8".into()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
