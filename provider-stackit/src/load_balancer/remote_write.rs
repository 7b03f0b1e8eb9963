//! The login with which load balancers ship their metrics, and its life cycle in STACKIT.
//!
//! Each load balancer has one credential, named like itself; no other credential is ever touched.
//! STACKIT never returns a password, so a digest of the stored login is kept on the Service. That
//! lets a new password arrive without a write at every sync or restart.

use std::num::NonZeroU32;

use ccm_core::{Error, Result, Secret, Setup};
use ring::pbkdf2;

use crate::api::wire::{Credential, Shipping};

const ENDPOINT: &str = "STACKIT_REMOTEWRITE_ENDPOINT";
const USER: &str = "STACKIT_REMOTEWRITE_USER";
const PASSWORD: &str = "STACKIT_REMOTEWRITE_PASSWORD";
/// Anyone who may read a Service sees the digest, so guessing from it has to be slow.
const DIGEST_ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).expect("not zero");

pub(crate) struct RemoteWrite {
    pub endpoint: String,
    pub username: String,
    pub password: Secret,
    pub digest: String,
}

impl RemoteWrite {
    /// `None` if no variable is set. User and password may come from files, which are reloaded.
    pub fn from_environment(setup: &Setup, project_id: &str) -> Result<Option<Self>> {
        let secret = |name: &str| match setup.env(&format!("{name}_PATH")) {
            Some(path) => {
                Ok(Some(setup.read_file(path)?.trim_end_matches(['\r', '\n']).to_owned()))
            }
            None => Ok::<_, Error>(setup.env(name).map(str::to_owned)),
        };
        let values = [setup.env(ENDPOINT).map(str::to_owned), secret(USER)?, secret(PASSWORD)?];
        match values.map(|value| value.filter(|value| !value.is_empty())) {
            [None, None, None] => Ok(None),
            [Some(endpoint), Some(username), Some(password)] => {
                let (salt, mut digest) = (format!("{project_id}:{username}"), [0; 8]);
                let (salt, key) = (salt.as_bytes(), password.as_bytes());
                pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, DIGEST_ROUNDS, salt, key, &mut digest);
                let digest = format!("{:016x}", u64::from_be_bytes(digest));
                Ok(Some(Self { endpoint, username, password: Secret::new(password), digest }))
            }
            values => {
                let names = [ENDPOINT, USER, PASSWORD].into_iter().zip(values);
                let missing: Vec<_> = names.filter(|it| it.1.is_none()).map(|it| it.0).collect();
                Err(Error::invalid(format!("remote write lacks {}", missing.join(", ")))
                    .remedy("set all three variables, or none"))
            }
        }
    }
}

/// A write of the login.
#[derive(Debug, PartialEq)]
pub(super) enum Store {
    Create,
    /// Into the credential with this reference.
    Update(String),
}

/// What to do about one load balancer's credentials.
#[derive(Debug, Default, PartialEq)]
pub(super) struct LoginPlan {
    /// Comes before the load balancer is written.
    pub store: Option<Store>,
    /// What the load balancer should say. A new credential's reference is filled in later.
    pub metrics: Shipping,
    /// Credentials to delete once the load balancer has let go of them.
    pub discard: Vec<String>,
}

/// Plans from the load balancer's `present` metrics, the credentials that are named like it, and
/// the digest that is `recorded` on its Service. Pure.
pub(super) fn plan(
    wanted: Option<&RemoteWrite>,
    present: &Shipping,
    ours: &[Credential],
    recorded: Option<&str>,
) -> LoginPlan {
    let attached = ours.iter().find(|it| it.credentials_ref == present.credentials_ref);
    let references = ours.iter().map(|credential| credential.credentials_ref.clone());
    let Some(wanted) = wanted else {
        let metrics = if attached.is_some() { Shipping::default() } else { present.clone() };
        return LoginPlan { store: None, metrics, discard: references.collect() };
    };
    let kept = attached.or(ours.first());
    // The Go controller records nothing, but it stores the login at every sync, so what it has
    // attached is current.
    let is_current = recorded.map_or(attached.is_some(), |digest| digest == wanted.digest);
    let store = match kept {
        None => Some(Store::Create),
        Some(kept) if is_current && kept.username == wanted.username => None,
        Some(kept) => Some(Store::Update(kept.credentials_ref.clone())),
    };
    let credentials_ref = kept.map(|kept| kept.credentials_ref.clone()).unwrap_or_default();
    LoginPlan {
        store,
        discard: references.filter(|reference| *reference != credentials_ref).collect(),
        metrics: Shipping { credentials_ref, push_url: wanted.endpoint.clone() },
    }
}
