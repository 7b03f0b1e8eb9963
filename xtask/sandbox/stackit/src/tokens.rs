//! The two token endpoints, and the check of bearer tokens.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::RsaKey;

/// The e-mail address of the service account.
pub const ACCOUNT: &str = "ccm@sa.stackit.example";
/// A token that is accepted as it is and never expires.
pub const STATIC_TOKEN: &str = "static-sandbox-token";
const SUBJECT: &str = "acc00000-0000-4000-8000-000000000001";
const AUDIENCE: &str = "https://stackit-service-account.example";
const WORKLOAD_ASSERTION: &str = "urn:schwarz:params:oauth:client-assertion-type:workload-jwt";

type Form = HashMap<String, String>;

pub(crate) struct Tokens {
    pub lifetime: Duration,
    /// The generations of keys and federated tokens that are accepted.
    valid: RangeInclusive<u32>,
    serial: u32,
    /// The expiry of each access token.
    issued: HashMap<String, u64>,
    used_assertions: Vec<Value>,
}

impl Default for Tokens {
    fn default() -> Self {
        let lifetime = Duration::from_secs(3600);
        Self { lifetime, valid: 1..=1, serial: 0, issued: HashMap::new(), used_assertions: vec![] }
    }
}

impl Tokens {
    /// The key file that STACKIT's portal would offer for download.
    pub fn key_file(&self, key: &RsaKey, token_url: &str) -> Value {
        let kid = kid(*self.valid.end());
        json!({
            "id": kid,
            "createdAt": "2026-01-01T00:00:00.000+00:00",
            "keyType": "USER_MANAGED",
            "keyOrigin": "GENERATED",
            "keyAlgorithm": "RSA_2048",
            "active": true,
            "credentials": {
                "kid": kid,
                "iss": ACCOUNT,
                "sub": SUBJECT,
                "aud": AUDIENCE,
                "privateKey": key.pkcs8_pem(),
                "tokenEndpoint": token_url,
            },
        })
    }

    pub fn federated_token(&self) -> String {
        federated_token(*self.valid.end())
    }

    pub fn revoke_access_tokens(&mut self) {
        self.issued.clear();
    }

    pub fn rotate(&mut self) {
        self.valid = *self.valid.start()..=self.valid.end() + 1;
    }

    pub fn revoke_old(&mut self) {
        self.valid = *self.valid.end()..=*self.valid.end();
        self.revoke_access_tokens();
    }

    pub fn accepts(&self, token: &str) -> bool {
        token == STATIC_TOKEN || self.issued.get(token).is_some_and(|expiry| *expiry > now())
    }

    pub fn exchange_key_assertion(&mut self, form: &Form) -> Result<Value, String> {
        expect(form, "grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer")?;
        let assertion = form.get("assertion").ok_or("assertion is missing")?;
        let (signed, signature) = assertion.rsplit_once('.').ok_or("assertion is no JWT")?;
        let (header, claims) = signed.split_once('.').ok_or("assertion is no JWT")?;
        let (header, claims) = (decode(header)?, decode(claims)?);
        if !self.valid.clone().any(|generation| header["kid"] == kid(generation)) {
            return Err(format!("Key with kid {} was not found", header["kid"]));
        }
        let signature = URL_SAFE_NO_PAD.decode(signature).map_err(|error| error.to_string())?;
        let key = RsaKey::registered();
        if header["alg"] != "RS512" || !key.verifies_rs512(signed.as_bytes(), &signature) {
            return Err("the signature is invalid".to_owned());
        }
        let time = |name: &str| claims[name].as_u64().ok_or(format!("{name} is no whole number"));
        let (issued, expires) = (time("iat")?, time("exp")?);
        let timely = issued <= now() && now() < expires && expires <= issued + 3600;
        let ours =
            claims["iss"] == ACCOUNT && claims["sub"] == SUBJECT && claims["aud"] == AUDIENCE;
        let unused = claims["jti"].is_string() && !self.used_assertions.contains(&claims["jti"]);
        if !(timely && ours && unused) {
            return Err("the claims are invalid".to_owned());
        }
        self.used_assertions.push(claims["jti"].clone());
        Ok(self.issue())
    }

    pub fn exchange_federated_token(&mut self, form: &Form) -> Result<Value, String> {
        expect(form, "grant_type", "client_credentials")?;
        expect(form, "client_assertion_type", WORKLOAD_ASSERTION)?;
        expect(form, "client_id", ACCOUNT)?;
        let is_given = |token| form.get("client_assertion") == Some(&token);
        if !self.valid.clone().map(federated_token).any(is_given) {
            return Err("client_assertion is invalid".to_owned());
        }
        Ok(self.issue())
    }

    fn issue(&mut self) -> Value {
        self.serial += 1;
        let seconds = self.lifetime.as_secs();
        let expiry = now() + seconds;
        let token = unsigned_jwt(&json!({"sub": SUBJECT, "exp": expiry, "n": self.serial}));
        self.issued.insert(token.clone(), expiry);
        json!({"access_token": token, "expires_in": seconds, "token_type": "Bearer", "scope": ""})
    }
}

fn kid(generation: u32) -> String {
    format!("4e700000-0000-4000-8000-{generation:012x}")
}

fn federated_token(generation: u32) -> String {
    unsigned_jwt(&json!({"sub": "system:serviceaccount:kube-system:ccm", "n": generation}))
}

/// The last part of every JWT that the simulator makes: a log that holds it has leaked a token.
pub(crate) const TOKEN_SIGNATURE: &str = "c2FuZGJveC1zaWduYXR1cmUx";

fn unsigned_jwt(claims: &Value) -> String {
    let header = URL_SAFE_NO_PAD.encode(r#"{"alg":"RS512","typ":"JWT"}"#);
    format!("{header}.{}.{TOKEN_SIGNATURE}", URL_SAFE_NO_PAD.encode(claims.to_string()))
}

fn decode(part: &str) -> Result<Value, String> {
    let bytes = URL_SAFE_NO_PAD.decode(part).map_err(|error| error.to_string())?;
    serde_json::from_slice(&bytes).map_err(|error| error.to_string())
}

fn expect(form: &Form, field: &str, value: &str) -> Result<(), String> {
    match form.get(field) {
        Some(given) if given == value => Ok(()),
        _ => Err(format!("{field} is invalid")),
    }
}

fn now() -> u64 {
    sandbox::now().as_second().unsigned_abs()
}
