//! A kubeconfig's `token` and `tokenFile`, as client-go uses them.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use http::HeaderValue;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;

use crate::config::file::read_text;
use crate::{Error, Locked, Result};

pub(super) struct Token {
    file: Option<PathBuf>,
    last_good: Mutex<HeaderValue>,
}

impl Token {
    /// Takes the token out of `user`, if it has one. The file comes first, while it can be read.
    pub fn take(user: &mut AuthInfo) -> Result<Option<Self>> {
        let file = user.token_file.take().map(PathBuf::from);
        let inline = user.token.take().map(|token| bearer(token.expose_secret()));
        let header = match (file.as_deref().map(read), inline) {
            (Some(Ok(header)), _) => header,
            (_, Some(inline)) => inline.map_err(|error| error.context("token"))?,
            (Some(Err(error)), None) => return Err(error.context("tokenFile")),
            (None, None) => return Ok(None),
        };
        user.exec = None;
        Ok(Some(Self { file, last_good: Mutex::new(header) }))
    }

    /// The file is read each time: that costs far less than the request, and is never out of date.
    pub fn header(&self) -> HeaderValue {
        let mut last_good = self.last_good.locked();
        if let Some(Ok(header)) = self.file.as_deref().map(read) {
            *last_good = header;
        }
        last_good.clone()
    }
}

fn read(file: &Path) -> Result<HeaderValue> {
    bearer(read_text(file)?.trim()).map_err(|error| error.context(file.display()))
}

pub(super) fn bearer(token: &str) -> Result<HeaderValue> {
    if token.is_empty() {
        return Err(Error::invalid("it is empty"));
    }
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|cause| {
        Error::invalid("it holds a line break or another control character")
            .remedy("write it on one line, and in YAML not after |")
            .with_source(cause)
    })?;
    header.set_sensitive(true);
    Ok(header)
}
