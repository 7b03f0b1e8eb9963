//! Signs the assertion of the service-account key flow, and reads the claims of a token.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ccm_core::{Error, Result};
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA512, RsaKeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};

/// The part of a service account's key file that says who it is.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Credentials {
    pub kid: String,
    pub iss: String,
    sub: String,
    aud: String,
    pub private_key: Option<String>,
    pub token_endpoint: Option<String>,
}

impl Credentials {
    /// A new RS512 JWT that is good for an hour.
    pub fn assertion(&self, key: &RsaKeyPair) -> Result<String> {
        let now = unix_time();
        let header = json!({"alg": "RS512", "typ": "JWT", "kid": self.kid});
        let claims = json!({
            "iss": self.iss,
            "sub": self.sub,
            "aud": self.aud,
            "jti": ccm_core::random_uuid().to_string(),
            "iat": now,
            "exp": now + 3600,
        });
        let message = [header, claims].map(|it| URL_SAFE_NO_PAD.encode(it.to_string())).join(".");
        let mut signature = vec![0; key.public().modulus_len()];
        key.sign(&RSA_PKCS1_SHA512, &SystemRandom::new(), message.as_bytes(), &mut signature)
            .map_err(|_| Error::denied("the private key cannot sign"))?;
        Ok(format!("{message}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }
}

/// Reads PKCS#1 or PKCS#8, whichever the PEM label claims.
pub(super) fn parse_private_key(pem: &str) -> Result<RsaKeyPair> {
    let key = PrivateKeyDer::from_pem_slice(pem.trim().as_bytes())
        .map_err(|_| Error::invalid("the private key is not unencrypted PEM"))?;
    let der = key.secret_der();
    RsaKeyPair::from_der(der)
        .or_else(|_| RsaKeyPair::from_pkcs8(der))
        .map_err(|_| Error::invalid("the private key is not an RSA key of 2048 to 4096 bits"))
}

/// The claims of a JWT, unverified.
pub(super) fn claims(token: &str) -> Option<Value> {
    let [_, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { return None };
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()
}

pub(super) fn unix_time() -> u64 {
    ccm_core::now().as_second().try_into().unwrap_or_default()
}
