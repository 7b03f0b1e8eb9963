//! Outgoing requests. Every one has a deadline, a size limit and a metric, and no write starts
//! unless this replica is entitled to it.

mod budget;
mod fence;
mod http;
mod kube;
pub(crate) mod kubeconfig;
mod metered;
pub(crate) mod paging;
mod rate_limiter;
mod service_account;
mod snapshot;
#[cfg(test)]
mod tests;
mod tls;

pub(crate) use self::fence::Fence;
pub use self::http::{Answer, Call, Http, HttpBuilder};
pub use self::kube::{Kube, Patch};
pub(crate) use self::kube::{KubeOptions, error_from_kube};
pub use self::paging::paginate;
pub use self::snapshot::{Snapshot, ago};
pub(crate) use self::tls::{crypto, install_crypto};

/// Escapes text so that it stays one segment of a URL's path.
pub fn path_segment(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encoding::utf8_percent_encode(text, RESERVED).to_string()
}
