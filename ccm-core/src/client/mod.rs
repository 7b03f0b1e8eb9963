//! Outgoing requests. Every one has a deadline, a size limit and a metric, and no write starts
//! unless this replica is entitled to it.

mod bounded;
mod fence;
mod http;
mod kube;
pub(crate) mod kubeconfig;
mod metered;
mod pace;
pub(crate) mod paging;
mod service_account;
mod snapshot;
#[cfg(test)]
mod tests;

pub(crate) use self::fence::Fence;
pub use self::http::{Answer, Call, Http, HttpBuilder};
pub use self::kube::{Kube, Patch};
pub(crate) use self::kube::{KubeOptions, error_from_kube};
pub use self::paging::paginate;
pub use self::snapshot::{Snapshot, ago};

/// Escapes text so that it stays one segment of a URL's path.
pub fn path_segment(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encoding::utf8_percent_encode(text, RESERVED).to_string()
}

/// reqwest and kube both panic without this.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is the one stack that kube and rcgen share"
)]
pub(crate) fn install_crypto() {
    // An error only says that it is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}
