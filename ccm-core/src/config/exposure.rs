//! Whether a Service asks for an address that only its own networks can reach. Pure.
//!
//! Manifests travel between clouds, so another provider's key for "internal" counts as ours does.

use crate::config::{Annotation, parse_bool};
use crate::{Error, Meta, Notice, Result, Service};

pub(crate) const INTERNAL: Annotation = Annotation::new(
    "ccm.k8s.rs/internal",
    "boolean",
    "`false`, unless another provider's annotation asks for an internal load balancer",
    "Give a new load balancer a private address, or refuse it where the cloud has none. With `false`, other providers' annotations are ignored",
)
.restricting_access();

/// The reason of the Warning for a Service that asks to be internal and is not.
pub(crate) const NOT_INTERNAL: &str = "NotInternal";

/// Tells whether a value, trimmed and in lower case, asks for an internal load balancer.
type Asks = fn(&str) -> bool;

/// AWS takes any other text for true, such as `0.0.0.0/0`. For the rest, that is the safe reading.
const UNLESS_FALSE: Asks = |value| !matches!(value, "" | "false" | "f" | "0");
const NAMES_INTERNAL: Asks = |value| value == "internal";

const WELL_KNOWN: [(&str, Asks); 12] = [
    ("service.beta.kubernetes.io/cloudstack-load-balancer-internal", UNLESS_FALSE),
    ("lb.stackit.cloud/internal-lb", UNLESS_FALSE),
    ("yawol.stackit.cloud/internalLB", UNLESS_FALSE),
    ("service.beta.kubernetes.io/aws-load-balancer-internal", UNLESS_FALSE),
    ("service.beta.kubernetes.io/aws-load-balancer-scheme", NAMES_INTERNAL),
    ("service.beta.kubernetes.io/azure-load-balancer-internal", UNLESS_FALSE),
    ("networking.gke.io/load-balancer-type", NAMES_INTERNAL),
    ("cloud.google.com/load-balancer-type", NAMES_INTERNAL),
    ("service.beta.kubernetes.io/openstack-internal-load-balancer", UNLESS_FALSE),
    ("service.beta.kubernetes.io/oci-load-balancer-internal", UNLESS_FALSE),
    ("oci-network-load-balancer.oraclecloud.com/internal", UNLESS_FALSE),
    ("service.beta.kubernetes.io/alibaba-cloud-loadbalancer-address-type", |it| it == "intranet"),
];

/// Which addresses a cloud gives to load balancers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Addresses {
    #[default]
    Public,
    /// Private ones too, for which the provider has this annotation of its own.
    PublicOrPrivate(Annotation),
    /// Only the operator knows who can reach them.
    FromPools,
}

/// What `ccm.k8s.rs/internal` and other providers' keys ask of a provider that
/// [has internal load balancers](crate::Profile::with_internal).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exposure {
    /// Whether to serve internally, even without the provider's own annotation.
    pub is_internal: bool,
    /// For a public load balancer that is asked to be internal, and stays as it is.
    pub warning: Option<Notice>,
}

impl Exposure {
    /// `own` is the provider's annotation. `is_public` says that the cloud shows a public load
    /// balancer of the Service: take it from the cloud, since a status may have been copied.
    pub fn of(service: &Service, own: &Annotation, is_public: bool) -> Self {
        let key = asking_key(&service.metadata, Some(own));
        let warning = key.filter(|_| is_public).map(|key| {
            let error = Error::invalid(format!("{}, but this one is public", asks(key)));
            let remedy = format_args!("create the Service anew, or {}", overrule());
            Notice::warning(NOT_INTERNAL, error.remedy(remedy).to_string())
        });
        Self { is_internal: key.is_some() && !is_public, warning }
    }
}

/// Fails if no load balancer may be created, and otherwise gives what the Service asks in vain.
pub(crate) fn check(service: &Service, addresses: Addresses, cloud: &str) -> Result<Option<Error>> {
    let meta = &service.metadata;
    let ours = INTERNAL.parse(meta, |text| parse_bool(text.trim()))?;
    let refusal = |key, but: &str| {
        let remedy = format_args!("to accept the address that it gives, {}", overrule());
        Error::invalid(format!("{}, but {cloud} {but}", asks(key))).remedy(remedy)
    };
    match (addresses, asking_key(meta, None)) {
        (Addresses::PublicOrPrivate(own), _) => check_agreement(meta, &own, ours).map(|()| None),
        (_, None) => Ok(None),
        (Addresses::Public, Some(key)) => Err(refusal(key, "has none")),
        (Addresses::FromPools, Some(key)) => {
            let error = refusal(key, "cannot tell which of its pools are private");
            if ours.is_some() { Err(error) } else { Ok(Some(error)) }
        }
    }
}

/// For `check -f`. With a cloud at hand the provider refuses this itself, since it knows whether
/// the Service is public already.
pub(crate) fn check_unnamed(service: &Service, addresses: Addresses, is_named: bool) -> Result<()> {
    match (addresses, asking_key(&service.metadata, None)) {
        (Addresses::PublicOrPrivate(_), Some(key)) if is_named => {
            Err(Error::invalid(format!("{}, whose address cannot be named or kept", asks(key))))
        }
        _ => Ok(()),
    }
}

/// An address cannot be changed later, so the controller does not guess which of two keys is meant.
fn check_agreement(meta: &Meta, own: &Annotation, ours: Option<bool>) -> Result<()> {
    let Some((own_key, value)) = own.entries(meta).next() else { return Ok(()) };
    let dissent = match parse_bool(value.trim()) {
        Ok(true) => (ours == Some(false)).then_some(INTERNAL.name()),
        Ok(false) => asking_key(meta, Some(own)),
        // The provider reports a value of its own that cannot be read.
        Err(_) => None,
    };
    dissent.map_or(Ok(()), |key| {
        Err(Error::invalid(format!("annotations {own_key} and {key} disagree"))
            .remedy("remove one of them"))
    })
}

/// The key that asks for an internal load balancer, leaving out `own`. A value of ours that cannot
/// be read asks for one too.
fn asking_key(meta: &Meta, own: Option<&Annotation>) -> Option<&'static str> {
    if let Some(value) = INTERNAL.get(meta) {
        return (parse_bool(value.trim()) != Ok(false)).then_some(INTERNAL.name());
    }
    let is_own = |key| own.is_some_and(|own| own.names().any(|name| name == key));
    WELL_KNOWN.into_iter().find_map(|(key, asks)| {
        (asks(&meta.annotation(key)?.trim().to_lowercase()) && !is_own(key)).then_some(key)
    })
}

fn asks(key: &str) -> String {
    format!("annotation {key} asks for an internal load balancer")
}

fn overrule() -> String {
    format!("set {} to \"false\"", INTERNAL.name())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    const OWN: Annotation = Annotation::new("lb.stackit.cloud/internal-lb", "", "", "");
    const AWS: &str = "service.beta.kubernetes.io/aws-load-balancer-internal";

    fn service(annotations: Value) -> Service {
        crate::testing::service(json!({"metadata": {"annotations": annotations}}))
    }

    #[test]
    fn each_key_is_read_with_its_own_values() {
        let beta = |name| format!("service.beta.kubernetes.io/{name}");
        for (key, yes, no) in [
            (INTERNAL.name().to_owned(), " True ", "false"),
            ("yawol.stackit.cloud/internalLB".to_owned(), "1", "0"),
            (beta("cloudstack-load-balancer-internal"), "true", "False"),
            (beta("aws-load-balancer-internal"), "0.0.0.0/0", ""),
            (beta("aws-load-balancer-scheme"), "internal", "internet-facing"),
            (beta("azure-load-balancer-internal"), "true", " false\n"),
            (beta("openstack-internal-load-balancer"), "true", "false"),
            ("networking.gke.io/load-balancer-type".to_owned(), "Internal", "External"),
            ("cloud.google.com/load-balancer-type".to_owned(), "internal ", ""),
        ] {
            let read = |value| Exposure::of(&service(json!({&key: value})), &OWN, false);
            assert_eq!([yes, no].map(|value| read(value).is_internal), [true, false], "{key}");
        }
    }

    #[test]
    fn keys_that_disagree_are_refused_unless_ours_overrules_another_providers() {
        let (own, ours) = (OWN.name(), INTERNAL.name());
        for (annotations, is_refused) in [
            (json!({own: "true", ours: "false"}), true),
            (json!({own: "false", ours: "true"}), true),
            (json!({own: "false", AWS: "true"}), true),
            (json!({own: "false", AWS: "true", ours: "false"}), false),
            (json!({own: "true", AWS: "false"}), false),
        ] {
            let result = check(&service(annotations.clone()), Addresses::PublicOrPrivate(OWN), "");
            assert_eq!(result.is_err(), is_refused, "{annotations}");
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_what_one_cloud_serves_internally_a_public_one_refuses(
            values in prop::collection::vec(prop::option::weighted(0.2, "true|false|Internal|.{0,3}"), 10),
        ) {
            let keys = WELL_KNOWN.map(|(key, _)| key).into_iter().chain([INTERNAL.name()]);
            let service = service(keys.zip(values).filter_map(|(key, it)| Some((key, it?))).collect());
            let own = Annotation::new("lb.example/internal", "", "", "");
            let (new, public) = (Exposure::of(&service, &own, false), Exposure::of(&service, &own, true));
            prop_assert_eq!(new.is_internal, check(&service, Addresses::Public, "").is_err());
            prop_assert_eq!((public.is_internal, public.warning.is_some()), (false, new.is_internal));
        }
    }
}
