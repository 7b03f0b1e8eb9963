//! Whether a cloud's load balancers are what the cluster asks for.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::Balancer;
use crate::objects::{addresses, condition, ingress, items, name, source_ranges, text, uid};

/// Each way in which a Service lacks exactly one load balancer with its address, ports, members and
/// source ranges. Services of another class are left out.
///
/// Every Ready Node must be a member, up to `limit`. One that is not Ready may be, since clouds
/// differ on that.
pub fn mismatches(
    nodes: &[Value],
    services: &[Value],
    balancers: &[Balancer],
    limit: usize,
) -> Vec<String> {
    let ours = services.iter().filter(|service| service["spec"]["loadBalancerClass"].is_null());
    let mut by_owner: BTreeMap<_, Vec<_>> = BTreeMap::new();
    balancers.iter().for_each(|it| by_owner.entry(it.owner.as_deref()).or_default().push(it));
    let check = |service: &Value| {
        let problem = match by_owner.get(&Some(uid(service))).map_or(&[][..], Vec::as_slice) {
            [balancer] => difference(nodes, service, balancer, limit)?,
            found => format!("it has {} load balancers: {found:?}", found.len()),
        };
        Some(format!("Service {}: {problem}", name(service)))
    };
    ours.filter_map(check).collect()
}

/// How the routes differ from one for each pod network, to its Node's address of that family.
pub fn route_mismatch(nodes: &[Value], routes: &[(String, String)]) -> Option<String> {
    let mut wanted = Vec::new();
    for (node, cidr) in nodes
        .iter()
        .flat_map(|node| items(&node["spec"]["podCIDRs"]).iter().map(move |it| (node, text(it))))
    {
        let hop = addresses(node, "InternalIP")
            .into_iter()
            .find(|ip| ip.contains(':') == cidr.contains(':'));
        wanted.push((cidr.to_owned(), hop.unwrap_or_default().to_owned()));
    }
    let (want, have) = (BTreeSet::from_iter(&wanted), BTreeSet::from_iter(routes));
    let [missing, extra] = [want.difference(&have), have.difference(&want)].map(Vec::from_iter);
    (want != have || routes.len() != wanted.len())
        .then(|| format!("the routes lack {missing:?}, and should not include {extra:?}"))
}

fn difference(
    nodes: &[Value],
    service: &Value,
    balancer: &Balancer,
    limit: usize,
) -> Option<String> {
    let shown = ingress(service);
    if !balancer.address.as_deref().is_some_and(|address| shown.contains(&address)) {
        return Some(format!("its status shows {shown:?}, and the cloud {:?}", balancer.address));
    }
    let ports = items(&service["spec"]["ports"]).iter();
    let ports: BTreeSet<u16> =
        ports.filter_map(|port| port["port"].as_u64()?.try_into().ok()).collect();
    if let Some(open) = balancer.ports.as_ref().filter(|open| **open != ports) {
        return Some(format!("it asks for ports {ports:?}, and has {open:?}"));
    }
    let allowed = source_ranges(service);
    if let Some(sources) = balancer.sources.as_ref().filter(|sources| **sources != allowed) {
        return Some(format!("it allows {allowed:?}, and is open to {sources:?}"));
    }
    let members = balancer.members.as_ref()?;
    let ready = nodes.iter().filter(|node| condition(node, "Ready")["status"] == "True");
    let is_missing = |node: &&str| members.len() < limit && !members.contains(*node);
    let missing: Vec<_> = ready.map(name).filter(is_missing).collect();
    let known: BTreeSet<_> = nodes.iter().map(name).collect();
    let extra: Vec<_> = members.iter().filter(|member| !known.contains(member.as_str())).collect();
    (!missing.is_empty() || !extra.is_empty())
        .then(|| format!("its members lack {missing:?}, and should not include {extra:?}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::{merged, node, service};

    #[test]
    fn names_each_way_in_which_a_load_balancer_can_be_wrong() {
        let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
        let web = [merged(service("web"), json!({"metadata": {"uid": "1"}, "status": status}))];
        let set = |items: &[&str]| Some(items.iter().map(|item| (*item).to_owned()).collect());
        let right = || Balancer {
            name: "a1".into(),
            owner: Some("1".into()),
            address: Some("192.0.2.1".into()),
            ports: Some([80].into()),
            members: set(&["w1"]),
            sources: set(&["0.0.0.0/0"]),
        };
        assert_eq!(mismatches(&[node("w1")], &web, &[right()], 2), [""; 0]);
        assert_eq!(mismatches(&[node("w1"), node("w2")], &web, &[right()], 1), [""; 0]);
        for (balancers, complaint) in [
            (vec![], "0 load balancers"),
            (vec![right(), right()], "2 load balancers"),
            (vec![Balancer { address: Some("192.0.2.2".into()), ..right() }], "status shows"),
            (vec![Balancer { ports: Some([80, 81].into()), ..right() }], "asks for ports"),
            (vec![Balancer { sources: set(&[]), ..right() }], "is open to {}"),
            (vec![Balancer { members: set(&[]), ..right() }], r#"lack ["w1"]"#),
            (vec![Balancer { members: set(&["w1", "w2"]), ..right() }], r#"include ["w2"]"#),
        ] {
            let found = mismatches(&[node("w1")], &web, &balancers, 2).concat();
            assert!(found.contains(complaint), "{complaint}: {found}");
        }
    }
}
