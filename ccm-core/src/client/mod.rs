//! Outgoing requests. Every one has a deadline, a size limit and a metric, and no write starts
//! unless this replica is entitled to it.

mod budget;
mod fence;
mod http;
mod keepalive;
mod kube;
mod kube_error;
pub(crate) mod kubeconfig;
pub(crate) mod paging;
mod pool;
mod proxy;
mod rate_limiter;
mod service_account;
mod snapshot;
#[cfg(test)]
mod tests;
mod tls;
mod token;
mod transport;

pub(crate) use self::budget::is_too_large;
pub(crate) use self::fence::Fence;
pub(crate) use self::http::Chunks;
pub use self::http::{Answer, Call, Http, HttpBuilder};
pub use self::kube::{Kube, Patch};
pub(crate) use self::kube::{KubeOptions, WRITE_DEADLINE};
pub(crate) use self::kube_error::status_error;
pub use self::paging::paginate;
#[cfg(any(test, feature = "testing"))]
pub(crate) use self::pool::Connections;
pub(crate) use self::proxy::Proxies;
pub(crate) use self::service_account::ACCOUNTS;
pub use self::snapshot::{Snapshot, ago};
pub(crate) use self::tls::{crypto, install_crypto, parse_chain};
