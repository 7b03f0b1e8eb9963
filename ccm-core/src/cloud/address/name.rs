//! The annotations by which a Service names its address, and keeps it. They are read only here.

use crate::config::{Annotation, parse_bool};
use crate::error::Error;
use crate::object::{Service, is_name};
use crate::text::Clipped;

pub(crate) const ADDRESS_NAME: Annotation = Annotation::new(
    "ccm.k8s.rs/address-name",
    "DNS label",
    "none",
    "Use the namespace's address of this name, acquiring it if there is none",
);

pub(crate) const KEEP_ADDRESS: Annotation = Annotation::new(
    "ccm.k8s.rs/keep-address",
    "boolean",
    "`false`",
    "Keep the address after the last Service that uses it is deleted. With no `address-name`, the address gets the Service's name",
);

/// What a Service's annotations ask of its address.
#[derive(Clone, Debug, Default)]
pub(crate) struct Naming {
    pub name: Option<String>,
    /// A value that cannot be read counts as true, so that a typo loses no address.
    pub keep: Option<bool>,
    pub refusals: Vec<Error>,
}

impl Naming {
    /// `keep` is [`KEEP_ADDRESS`] with the provider's aliases.
    pub fn of(service: &Service, keep: &Annotation) -> Self {
        let meta = &service.metadata;
        let keep = keep.parse(meta, |text| parse_bool(text.trim()));
        let name = ADDRESS_NAME.parse(meta, parse_name);
        let refusals = keep.clone().err().into_iter().chain(name.clone().err()).collect();
        let keep = keep.unwrap_or(Some(true));
        // A name that cannot be read gets no default, so that a typo renames no address.
        let default = || (keep == Some(true)).then(|| meta.name.clone());
        let name = name.ok().and_then(|name| name.or_else(default));
        Self { name, keep, refusals }
    }

    /// The `namespace/name` of the address that the Service names.
    pub fn key(service: &Service, keep: &Annotation) -> Option<String> {
        Some(format!("{}/{}", service.metadata.namespace, Self::of(service, keep).name?))
    }
}

pub(crate) fn parse_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    match is_name(name) {
        true => Ok(name.to_owned()),
        false => Err(format!(
            "\"{}\" is not a name; write up to 63 lower-case letters, digits and inner hyphens",
            Clipped(text, 80)
        )),
    }
}
