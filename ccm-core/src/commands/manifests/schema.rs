//! The fields of a Service, and what each may hold. Pure.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use strsim::damerau_levenshtein as distance;

use self::Shape::*;
use super::rules;
use crate::object::{is_annotation_key, is_domain, is_key, is_name};
use crate::text::Clipped;
use crate::{excerpt, is_label_value};

/// A manifest may repeat one slip thousands of times.
const MOST_FAULTS: usize = 20;

/// What a field may hold. Null stands for a field that is not set.
enum Shape {
    Any,
    Text,
    Boolean,
    /// A whole number in this range.
    Number(u32, u32),
    /// Text that passes this test, and what to write otherwise.
    Format(fn(&str) -> bool, &'static str),
    /// A port's number or its name.
    Target,
    /// The API server takes the empty text for "not set" in only some fields.
    OneOf(&'static [&'static str]),
    List(&'static Shape),
    Map(&'static Shape),
    Fields(&'static [(&'static str, Shape)]),
}

const NAME: Shape = Format(
    |it| it.is_empty() || is_name(it),
    "up to 63 lower-case letters, digits and inner hyphens",
);
const LABEL_VALUE: Shape = Format(is_label_value, "up to 63 letters, digits and inner -, _ or .");
const KEY: Shape = Format(is_key, "name or example.com/name");
const CLUSTER_IP: Shape =
    Format(|it| matches!(it, "" | "None") || it.parse::<IpAddr>().is_ok(), "an IP address or None");
const EXTERNAL_IP: Shape = Format(
    |it| it.parse().is_ok_and(|ip: IpAddr| !ip.is_loopback() && !ip.is_unspecified()),
    "an IP address that others can reach",
);
const TIME: Shape =
    Format(|it| it.parse::<Timestamp>().is_ok(), "a time such as 2027-01-01T00:00:00Z");
const FINALIZER: Shape = Format(
    |it| {
        is_key(it)
            && (it.contains('/') || matches!(it, "kubernetes" | "orphan" | "foregroundDeletion"))
    },
    "example.com/name",
);

const SERVICE: Shape = Fields(&[
    ("apiVersion", OneOf(&["v1"])),
    ("kind", OneOf(&["Service"])),
    ("metadata", METADATA),
    ("spec", SPEC),
    ("status", Fields(&[("loadBalancer", Any), ("conditions", List(&Any))])),
]);

const METADATA: Shape = Fields(&[
    ("name", NAME),
    ("namespace", NAME),
    ("labels", Map(&LABEL_VALUE)),
    ("annotations", Map(&Text)),
    ("finalizers", List(&FINALIZER)),
    ("generateName", Text),
    ("ownerReferences", List(&Any)),
    ("uid", Text),
    ("resourceVersion", Text),
    ("generation", Number(0, u32::MAX)),
    ("selfLink", Any),
    ("creationTimestamp", TIME),
    ("deletionTimestamp", TIME),
    ("deletionGracePeriodSeconds", Any),
    ("managedFields", Any),
]);

const SPEC: Shape = Fields(&[
    ("type", OneOf(&["LoadBalancer", "NodePort", "ClusterIP", "ExternalName", ""])),
    ("ports", List(&PORT)),
    ("selector", Map(&LABEL_VALUE)),
    ("loadBalancerClass", KEY),
    ("loadBalancerIP", Text),
    ("loadBalancerSourceRanges", List(&Text)),
    ("allocateLoadBalancerNodePorts", Boolean),
    ("externalTrafficPolicy", OneOf(&["Cluster", "Local", ""])),
    ("internalTrafficPolicy", OneOf(&["Cluster", "Local"])),
    ("healthCheckNodePort", Number(0, 65_535)),
    ("sessionAffinity", OneOf(&["None", "ClientIP", ""])),
    (
        "sessionAffinityConfig",
        Fields(&[("clientIP", Fields(&[("timeoutSeconds", Number(0, 86_400))]))]),
    ),
    ("ipFamilies", List(&OneOf(&["IPv4", "IPv6"]))),
    ("ipFamilyPolicy", OneOf(&["SingleStack", "PreferDualStack", "RequireDualStack"])),
    ("clusterIP", CLUSTER_IP),
    ("clusterIPs", List(&CLUSTER_IP)),
    ("externalIPs", List(&EXTERNAL_IP)),
    (
        "externalName",
        Format(|it| it.is_empty() || is_domain(it.trim_end_matches('.')), "a domain name"),
    ),
    ("publishNotReadyAddresses", Boolean),
    ("trafficDistribution", OneOf(&["PreferClose", "PreferSameZone", "PreferSameNode"])),
]);

const PORT: Shape = Fields(&[
    ("name", NAME),
    ("protocol", OneOf(&["TCP", "UDP", "SCTP", ""])),
    ("port", Number(1, 65_535)),
    ("targetPort", Target),
    ("nodePort", Number(0, 65_535)),
    ("appProtocol", KEY),
]);

/// Each one begins with its field.
pub(super) fn faults(service: &Value) -> Vec<String> {
    let mut faults = Vec::new();
    SERVICE.check(service, "", &mut faults);
    faults.extend(rules::broken(service));
    faults.truncate(MOST_FAULTS);
    faults
}

impl Shape {
    fn check(&self, value: &Value, path: &str, faults: &mut Vec<String>) {
        match (self, value) {
            (Any, _) | (_, Value::Null) => {}
            (List(shape), Value::Array(items)) => {
                for (index, item) in items.iter().enumerate() {
                    faults.extend(item.is_null().then(|| format!("{path}[{index}] is empty")));
                    shape.check(item, &format!("{path}[{index}]"), faults);
                }
            }
            (Map(shape), Value::Object(entries)) => {
                for (key, entry) in entries {
                    let is_valid = if matches!(shape, Text) { is_annotation_key } else { is_key };
                    let path = format!("{path}[{}]", excerpt(key));
                    if !is_valid(key) {
                        faults.push(format!(
                            "{path} is no valid key; write name or example.com/name"
                        ));
                    }
                    shape.check(entry, &path, faults);
                }
            }
            (Fields(known), Value::Object(fields)) => {
                for (name, field) in fields {
                    let name = Clipped(name, 80).to_string();
                    let path = excerpt(format!("{path}.{name}").trim_start_matches('.'));
                    match known.iter().min_by_key(|(known, _)| distance(known, &name)) {
                        Some((nearest, shape)) if *nearest == name => {
                            shape.check(field, &path, faults)
                        }
                        Some((nearest, _)) if distance(nearest, &name) <= 3 => {
                            faults
                                .push(format!("{path} is unknown; the nearest field is {nearest}"));
                        }
                        _ => faults.push(format!("{path} is unknown; check its indentation")),
                    }
                }
            }
            _ => {
                let shown = excerpt(&Clipped(&value.to_string(), 80).to_string());
                faults.extend(
                    self.remedy(value).map(|remedy| format!("{path} is {shown}; {remedy}")),
                );
            }
        }
    }

    /// `None` if the value fits.
    fn remedy(&self, value: &Value) -> Option<String> {
        let text = value.as_str();
        let is_digits = text.is_some_and(|it| it.parse::<u32>().is_ok());
        let (fits, remedy) = match self {
            Any => return None,
            Text | Format(..) if value.is_number() || value.is_boolean() => {
                (false, "put it in quotes".into())
            }
            Number(..) | Target if is_digits => (false, "write the number without quotes".into()),
            Text => (text.is_some(), "write text".into()),
            Boolean => (value.is_boolean(), "write true or false, without quotes".into()),
            Number(least, most) => {
                let range = u64::from(*least)..=u64::from(*most);
                (
                    value.as_u64().is_some_and(|it| range.contains(&it)),
                    format!("write a number from {least} to {most}"),
                )
            }
            Format(fits, what) => (text.is_some_and(fits), format!("write {what}")),
            Target => (
                text.is_some_and(|it| it.is_empty() || is_port_name(it))
                    || Number(0, 65_535).remedy(value).is_none(),
                "write a port's number, or its name of up to 15 characters".into(),
            ),
            OneOf(words) => (
                text.is_some_and(|it| words.contains(&it)),
                format!("write {}", words.join(" or ").trim_end_matches(" or ")),
            ),
            List(_) => (false, "write a list".into()),
            Map(_) | Fields(_) => (false, "write `key: value` lines".into()),
        };
        (!fits).then_some(remedy)
    }
}

fn is_port_name(text: &str) -> bool {
    is_name(text) && text.len() <= 15 && !text.contains("--") && text.contains(char::is_alphabetic)
}
