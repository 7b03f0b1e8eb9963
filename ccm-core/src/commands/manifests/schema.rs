//! The fields of a Service, and what each may hold. Pure.

use serde_json::Value;
use strsim::damerau_levenshtein as distance;

use self::Shape::*;
use super::rules;
use crate::cloud::address::name::parse_name;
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
    /// A DNS label.
    Name,
    LabelValue,
    /// A port's number or its name.
    Target,
    OneOf(&'static [&'static str]),
    List(&'static Shape),
    Map(&'static Shape),
    Fields(&'static [(&'static str, Shape)]),
}

const SERVICE: Shape = Fields(&[
    ("apiVersion", OneOf(&["v1"])),
    ("kind", OneOf(&["Service"])),
    ("metadata", METADATA),
    ("spec", SPEC),
    ("status", Any),
]);

const METADATA: Shape = Fields(&[
    ("name", Name),
    ("namespace", Name),
    ("labels", Map(&LabelValue)),
    ("annotations", Map(&Text)),
    ("finalizers", List(&Text)),
    ("generateName", Text),
    ("ownerReferences", Any),
    ("uid", Any),
    ("resourceVersion", Any),
    ("generation", Any),
    ("selfLink", Any),
    ("creationTimestamp", Any),
    ("deletionTimestamp", Any),
    ("deletionGracePeriodSeconds", Any),
    ("managedFields", Any),
]);

const SPEC: Shape = Fields(&[
    ("type", OneOf(&["LoadBalancer", "NodePort", "ClusterIP", "ExternalName"])),
    ("ports", List(&PORT)),
    ("selector", Map(&LabelValue)),
    ("loadBalancerClass", Text),
    ("loadBalancerIP", Text),
    ("loadBalancerSourceRanges", List(&Text)),
    ("allocateLoadBalancerNodePorts", Boolean),
    ("externalTrafficPolicy", OneOf(&["Cluster", "Local"])),
    ("internalTrafficPolicy", OneOf(&["Cluster", "Local"])),
    ("healthCheckNodePort", Number(0, 65_535)),
    ("sessionAffinity", OneOf(&["None", "ClientIP"])),
    (
        "sessionAffinityConfig",
        Fields(&[("clientIP", Fields(&[("timeoutSeconds", Number(1, 86_400))]))]),
    ),
    ("ipFamilies", List(&OneOf(&["IPv4", "IPv6"]))),
    ("ipFamilyPolicy", OneOf(&["SingleStack", "PreferDualStack", "RequireDualStack"])),
    ("clusterIP", Text),
    ("clusterIPs", List(&Text)),
    ("externalIPs", List(&Text)),
    ("externalName", Text),
    ("publishNotReadyAddresses", Boolean),
    ("trafficDistribution", Text),
]);

const PORT: Shape = Fields(&[
    ("name", Name),
    ("protocol", OneOf(&["TCP", "UDP", "SCTP"])),
    ("port", Number(1, 65_535)),
    ("targetPort", Target),
    ("nodePort", Number(0, 65_535)),
    ("appProtocol", Text),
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
                    let path = format!("{path}[{}]", excerpt(key));
                    if !is_key(key) {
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

    /// `None` if the value fits. The API server takes the empty text for a field that is not set.
    fn remedy(&self, value: &Value) -> Option<String> {
        let text = value.as_str();
        let is_digits = text.is_some_and(|it| it.parse::<u32>().is_ok());
        let (fits, remedy) = match self {
            Any => return None,
            Text | Name | LabelValue if value.is_number() || value.is_boolean() => {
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
            Name => (
                text.is_some_and(|it| it.is_empty() || parse_name(it).is_ok_and(|name| name == it)),
                "write up to 63 lower-case letters, digits and inner hyphens".into(),
            ),
            LabelValue => (
                text.is_some_and(is_label_value),
                "write up to 63 letters, digits and inner -, _ or .".into(),
            ),
            Target => (
                text.is_some_and(|it| it.len() <= 15 && Name.remedy(value).is_none())
                    || Number(0, 65_535).remedy(value).is_none(),
                "write a port's number, or its name of up to 15 characters".into(),
            ),
            OneOf(words) => (
                text.is_some_and(|it| it.is_empty() || words.contains(&it)),
                format!("write {}", words.join(" or ")),
            ),
            List(_) => (false, "write a list".into()),
            Map(_) | Fields(_) => (false, "write `key: value` lines".into()),
        };
        (!fits).then_some(remedy)
    }
}

fn is_key(key: &str) -> bool {
    let (domain, name) = key.split_once('/').unwrap_or(("example.com", key));
    domain.split('.').chain([name]).all(|part| !part.is_empty() && is_label_value(part))
}
