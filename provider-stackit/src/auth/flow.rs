//! The three ways to a bearer token.

use std::path::PathBuf;
use std::sync::Arc;

use ccm_core::Secret;
use reqwest::Url;

use super::jwt::Signer;

pub(crate) type Token = Arc<Secret>;

pub(super) enum Flow {
    /// Exchanges a token of the cluster, which the kubelet keeps renewing in `file`.
    WorkloadIdentity {
        url: Url,
        account: String,
        file: PathBuf,
    },
    Key {
        url: Url,
        signer: Box<Signer>,
    },
    Fixed {
        source: &'static str,
        token: Token,
    },
}

impl Flow {
    pub fn fixed(source: &'static str, token: &str) -> Self {
        Self::Fixed { source, token: Arc::new(Secret::new(token.trim())) }
    }
}
