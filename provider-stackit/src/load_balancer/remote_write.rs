//! The login with which load balancers ship their metrics, and its life cycle in STACKIT.
//!
//! Each load balancer has one credential, named like itself; no other credential is ever touched.
//! STACKIT never returns a password, so a digest of the stored login is kept on the Service. That
//! lets a new password arrive without a write at every sync or restart.

use std::num::NonZeroU32;

use ccm_core::{Error, Result, Secret, Service, Setup, Write};
use ring::pbkdf2;

use super::annotations::STORED_LOGIN;
use super::operation::{self, Operation};
use crate::api::wire::{Credential, LoadBalancer, Observability, Shipping};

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

/// The writes that come before and after the write of the load balancer.
#[derive(Default)]
pub(super) struct Writes {
    pub before: Vec<Write<Operation>>,
    pub after: Vec<Write<Operation>>,
}

/// Sets where `body` ships its metrics. `ours` are the credentials that are named like it. Pure.
pub(super) fn plan(
    wanted: Option<&RemoteWrite>,
    body: &mut LoadBalancer,
    ours: &[Credential],
    service: &Service,
) -> Writes {
    let Observability { metrics, logs } = &mut body.options.observability;
    let attached = ours.iter().find(|it| it.credentials_ref == metrics.credentials_ref);
    let (recorded, mut before) = (STORED_LOGIN.get(&service.metadata), Vec::new());
    if let Some(wanted) = wanted {
        let kept = attached.or(ours.first());
        // The Go controller records nothing, but it stores the login at every sync, so what it has
        // attached is current.
        let is_current = recorded.map_or(attached.is_some(), |digest| digest == wanted.digest);
        let credentials_ref = kept.map(|kept| kept.credentials_ref.clone()).unwrap_or_default();
        before.extend(match kept {
            None => Some(operation::create_credential(&body.name)),
            Some(kept) if is_current && kept.username == wanted.username => None,
            Some(_) => Some(operation::update_credential(credentials_ref.clone(), &body.name)),
        });
        before.extend(operation::annotate(service, &STORED_LOGIN, Some(&wanted.digest)));
        *metrics = Shipping { credentials_ref, push_url: wanted.endpoint.clone() };
    } else if attached.is_some() {
        *metrics = Shipping::default();
    }
    let references = ours.iter().map(|it| &it.credentials_ref);
    let unused =
        references.filter(|it| ![&metrics.credentials_ref, &logs.credentials_ref].contains(it));
    let mut after = Vec::from_iter(unused.map(|it| operation::delete_credential(it)));
    if wanted.is_none() {
        // Once the load balancer has let go of a credential, only this annotation leads to it.
        let is_recorded = recorded.is_some() || !after.is_empty();
        let record = recorded.or(is_recorded.then_some("unknown"));
        before.extend(operation::annotate(service, &STORED_LOGIN, record));
        let forget = Operation::Annotate(STORED_LOGIN.name(), None);
        after.extend(is_recorded.then(|| Write::bookkeeping(forget)));
    }
    Writes { before, after }
}
