//! Which Service has a port of a shared address. No cloud knows, so the Services are the record.

use super::service::{Edit, birth, reason};
use crate::cloud::address::observed::PORT_CONFLICT;
use crate::config::Annotation;
use crate::{Neighbour, Service, ServicePort};

/// Services hold it, so its form never changes.
pub const REFUSED_PORTS: Annotation = Annotation::new(
    "ccm.k8s.rs/refused-ports",
    "written by the controller",
    "none",
    "The ports that another Service on the same address had first, such as `80/TCP,53/UDP`",
);

/// The ports that `other` takes of a shared address.
///
/// `holder` is the Service that asks, if it is at the address already. A Service that was refused a
/// port leaves that port to the holder and, if both were refused it, the younger does. None gives
/// way to a newcomer, since one that has just got the address may still show its refusal.
pub fn neighbours(other: &Service, holder: Option<&Service>) -> impl Iterator<Item = Neighbour> {
    let gives_way = move |port: &ServicePort| {
        let wins = |it: &Service| !is_refused(it, port) || birth(it) < birth(other);
        is_refused(other, port) && holder.is_some_and(wins)
    };
    other.spec.ports.iter().filter(move |port| !gives_way(port)).map(|it| Neighbour {
        name: format!("Service {}", other.key()),
        ports: it.port..=it.port,
        protocol: Some(it.protocol),
    })
}

/// The edit that records which of a Service's ports its neighbours have taken.
pub fn refused_ports(taken: &[ServicePort]) -> Edit {
    let list = Vec::from_iter(taken.iter().map(name_of)).join(",");
    (REFUSED_PORTS.name(), Some(list).filter(|list| !list.is_empty()))
}

fn is_refused(service: &Service, port: &ServicePort) -> bool {
    match REFUSED_PORTS.get(&service.metadata) {
        Some(list) => list.split(',').any(|it| it == name_of(port)),
        // Releases up to 0.2.0 did not record which port it was.
        None => reason(service) == Some(PORT_CONFLICT),
    }
}

fn name_of(port: &ServicePort) -> String {
    format!("{}/{}", port.port, port.protocol)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn on_80_and_443(year: u16, reason: &str, refused: Option<&str>) -> Service {
        let annotations = refused.map(|it| json!({REFUSED_PORTS.name(): it}));
        let birth = format!("{year}-01-01T00:00:00Z");
        crate::testing::service(json!({
            "metadata": {"name": "web", "creationTimestamp": birth, "annotations": annotations},
            "spec": {"ports": [{"port": 80}, {"port": 443}]},
            "status": {"conditions": [{"type": "LoadBalancerReady", "reason": reason}]},
        }))
    }

    fn taken(other: &Service, holder: Option<&Service>) -> Vec<u16> {
        neighbours(other, holder).map(|it| *it.ports.start()).collect()
    }

    #[test]
    fn a_refused_service_gives_way_but_two_never_do_to_each_other() {
        for (of_old, of_young, winners) in [
            ("Ready", "Ready", (false, false)),
            ("Ready", PORT_CONFLICT, (true, false)),
            (PORT_CONFLICT, "Ready", (false, true)),
            (PORT_CONFLICT, PORT_CONFLICT, (true, false)),
        ] {
            let (old, young) =
                (on_80_and_443(2024, of_old, None), on_80_and_443(2025, of_young, None));
            let wins = |it: &Service, other: &Service| taken(other, Some(it)).is_empty();
            assert_eq!((wins(&old, &young), wins(&young, &old)), winners, "{of_old} {of_young}");
            assert_eq!(taken(&young, None), [80, 443], "none gives way to a newcomer");
        }
    }

    #[test]
    fn only_the_refused_port_is_given_up_whatever_the_condition_says() {
        let holder = on_80_and_443(2025, "Ready", None);
        let (_, refused) = refused_ports(&holder.spec.ports[..1]);
        for reason in [PORT_CONFLICT, "InvalidConfiguration", "Paused"] {
            let other = on_80_and_443(2024, reason, refused.as_deref());
            assert_eq!(taken(&other, Some(&holder)), [443], "{reason}");
        }
    }
}
