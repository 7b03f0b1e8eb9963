//! The static routes of a VPC.

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use crate::call::Call;
use crate::fault::{Fault, Response};
use crate::jobs::success;
use crate::{Cloud, StaticRoute};

const VPC_CIDR: &str = "10.1.0.0/16";

fn existing<'a>(cloud: &'a mut Cloud, id: &str) -> Result<&'a mut StaticRoute, Fault> {
    cloud.routes.get_mut(id).ok_or_else(|| Fault::parameter("Unable to find static route by id"))
}

pub fn list(cloud: &mut Cloud, call: &Call) -> Response {
    let found = cloud.routes.iter();
    let found =
        found.filter(|(id, route)| call.selects("id", id) && call.selects("vpcid", &route.vpc));
    // They are sorted by the second of their creation, so each query may order them differently.
    let mut found = Vec::from_iter(found);
    if call.selects("page", "1") {
        found.reverse();
    }
    call.scoped_page(cloud, "staticroute", found.into_iter(), |(id, route)| {
        let tags = Value::from_iter(route.tags.iter().map(|(key, value)| json!({"key": key, "value": value})));
        json!({"id": id, "cidr": route.cidr, "nexthop": route.next_hop, "vpcid": route.vpc, "state": cloud.state_of(id, "Active"), "tags": tags})
    })
}

pub fn create(cloud: &mut Cloud, call: &Call) -> Response {
    Fault::when(
        !cloud.is_at_least(21),
        "Unable to execute API command due to missing parameter gatewayid",
    )?;
    let (vpc, cidr, next_hop) =
        (call.required("vpcid")?, call.required("cidr")?, call.required("nexthop")?);
    let network = |text: &str| {
        text.parse::<Ipv4Net>().map_err(|_| Fault::parameter("Invalid format for cidr"))
    };
    let (wanted, home) = (network(cidr)?, network(VPC_CIDR)?);
    let overlaps = |other: &Ipv4Net| wanted.contains(other) || other.contains(&wanted);
    Fault::when(overlaps(&home), "CIDR should be outside of VPC cidr")?;
    Fault::when(!home.contains(&network(&format!("{next_hop}/32"))?), "Next hop is invalid")?;
    if cloud
        .routes
        .values()
        .any(|route| route.vpc == vpc && network(&route.cidr).is_ok_and(|it| overlaps(&it)))
    {
        return Err(Fault::new(537, "New static route cidr conflicts with existing route"));
    }
    let id = cloud.new_id();
    cloud.routes.insert(
        id.clone(),
        StaticRoute {
            vpc: vpc.into(),
            cidr: cidr.into(),
            next_hop: next_hop.into(),
            tags: Default::default(),
        },
    );
    cloud.start_job(call, Some(id.clone()), move |cloud| {
        // The job gives the router every route.
        cloud.unapplied.retain(|id| !cloud.routes.contains_key(id));
        Ok(json!({"staticroute": {"id": id}}))
    })
}

pub fn delete(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("id")?.to_owned();
    existing(cloud, &id)?;
    cloud.revoked.insert(id.clone());
    cloud.start_job(call, None, move |cloud| {
        cloud.routes.remove(&id);
        success()
    })
}

pub fn create_tags(cloud: &mut Cloud, call: &Call) -> Response {
    let (id, tags) = (call.required("resourceids")?.to_owned(), call.tags());
    cloud.start_job(call, None, move |cloud| {
        let route = existing(cloud, &id)?;
        if let Some((key, _)) = tags.iter().find(|(key, _)| route.tags.contains_key(key)) {
            return Err(Fault::new(530, format!("tag {key} already on StaticRoute with id {id}")));
        }
        route.tags.extend(tags.into_iter().map(|(key, value)| (key, value.unwrap_or_default())));
        success()
    })
}
