//! Who is calling: the owner of a client certificate or of a bearer token, or nobody.
//!
//! Front-proxy headers are never believed.

use std::time::Duration;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use serde_json::json;

use super::client_ca::ClientCa;
use super::delegate::{self, Reviews};
use super::user::{Credential, User};
use crate::client::KubeOptions;
use crate::{Flags, Result};

pub(super) struct Authenticator {
    client_ca: Option<ClientCa>,
    reviews: Option<Reviews<TokenStatus>>,
    token_ttl: Duration,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct TokenStatus {
    authenticated: bool,
    user: User,
}

impl Authenticator {
    pub(super) async fn new(flags: &Flags, client: &KubeOptions) -> Result<Self> {
        let delegate = delegate::connect(flags, "authentication-kubeconfig", client)?;
        let client_ca = ClientCa::new(flags, delegate.clone()).await?;
        let reviews = delegate.map(|delegate| {
            let path = "/apis/authentication.k8s.io/v1/tokenreviews";
            Reviews::new(delegate, path, "callers with a bearer token count as anonymous")
        });
        let token_ttl = flags.duration("authentication-token-webhook-cache-ttl");
        Ok(Self { client_ca, reviews, token_ttl })
    }

    pub(super) fn takes_certificates(&self) -> bool {
        self.client_ca.is_some()
    }

    /// The first good credential decides. `None` means that there were only bad ones.
    pub(super) async fn user(
        &self,
        chain: &[CertificateDer<'_>],
        headers: &HeaderMap,
    ) -> Option<User> {
        let certificate = match &self.client_ca {
            Some(client_ca) => client_ca.verify(chain).await,
            None => Credential::Absent,
        };
        if let Credential::Good(user) = certificate {
            return Some(user.authenticated());
        }
        match (self.verify_token(headers).await, certificate) {
            (Credential::Good(user), _) => Some(user.authenticated()),
            (Credential::Absent, Credential::Absent) => Some(User::anonymous()),
            _ => None,
        }
    }

    async fn verify_token(&self, headers: &HeaderMap) -> Credential {
        let (Some(token), Some(reviews)) = (bearer_token(headers), &self.reviews) else {
            return Credential::Absent;
        };
        match reviews.ask(json!({ "token": token }), |_| self.token_ttl).await {
            Ok(Some(TokenStatus { authenticated: true, user })) => Credential::Good(user),
            Ok(Some(_)) => Credential::Bad,
            // Go returns 401 here. An anonymous caller gains nothing, and a probe that sends a token keeps working.
            Ok(None) | Err(_) => Credential::Absent,
        }
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
