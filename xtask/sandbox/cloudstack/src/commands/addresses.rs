//! Public addresses, their tags and their port-forwarding rules.

use serde_json::{Value, json};

use crate::call::{COLUMN_LENGTH, Call, TIME_FORMAT};
use crate::fault::{Fault, Response};
use crate::jobs::success;
use crate::{Address, AddressState, Cloud};

/// An address's `networkid` is the zone's public network, not the guests'.
const PUBLIC_NETWORK: &str = "5b1c0de0-0000-4000-8000-000000000200";

fn render(id: &str, address: &Address) -> Value {
    let tags = address
        .tags
        .iter()
        .map(|(key, value)| json!({"key": key, "value": value, "resourceid": id}));
    json!({
        "id": id, "ipaddress": address.ip,
        "allocated": address.allocated.map(|time| time.strftime(TIME_FORMAT).to_string()),
        "state": format!("{:?}", address.state),
        "issourcenat": address.source_nat, "isstaticnat": address.static_nat, "issystem": false,
        "networkid": PUBLIC_NETWORK,
        "associatednetworkid": address.network, "vpcid": address.vpc, "tags": tags.collect::<Vec<_>>(),
    })
}

pub fn allocated<'a>(cloud: &'a mut Cloud, id: &str) -> Result<&'a mut Address, Fault> {
    let address =
        cloud.addresses.get_mut(id).filter(|address| address.state == AddressState::Allocated);
    address.ok_or_else(|| Fault::parameter(format!("Ip address id={id} is not allocated")))
}

pub fn list(cloud: &mut Cloud, call: &Call) -> Response {
    let (tags, in_scope, with_free) =
        (call.tags(), call.in_scope(cloud), call.get("allocatedonly") == Some("false"));
    // From 4.17 "allocated" means that one state, even in a look-up by id or tag.
    let default_state = (cloud.is_at_least(17) && !with_free).then_some("Allocated");
    let state = call.get("state").or(default_state);
    let found = cloud.addresses.iter().filter(|(id, address)| {
        (if address.allocated.is_some() { in_scope } else { with_free })
            && state.is_none_or(|state| state == format!("{:?}", address.state))
            && call.selects("id", id)
            && call.selects("ipaddress", &address.ip)
            && call.selects("associatednetworkid", address.network.as_deref().unwrap_or_default())
            && call.selects("vpcid", address.vpc.as_deref().unwrap_or_default())
            && tags
                .iter()
                .all(|(key, value)| value.is_some() && address.tags.get(key) == value.as_ref())
    });
    call.page(cloud, "publicipaddress", found, |(id, address)| {
        let mut listed = render(id, address);
        if let Some(job) = cloud.job_on(id) {
            (listed["jobid"], listed["jobstatus"]) = (job.into(), 0.into());
        }
        listed
    })
}

pub fn associate(cloud: &mut Cloud, call: &Call) -> Response {
    if !call.in_scope(cloud) {
        return Err(Fault::new(
            531,
            "The account does not have permission to operate with this network",
        ));
    }
    let (network, vpc) =
        (call.get("networkid").map(str::to_owned), call.get("vpcid").map(str::to_owned));
    let is_tier = network
        .as_ref()
        .and_then(|id| cloud.networks.get(id))
        .is_some_and(|network| network.vpc.is_some());
    Fault::when(
        is_tier,
        "Can't assign ip to the network directly when network belongs to VPC. Specify vpcId",
    )?;
    Fault::when(
        network.is_none() && vpc.is_none(),
        "Unable to figure out the network to assign ip to",
    )?;
    if cloud.acquired().count() >= cloud.settings.address_limit {
        return Err(Fault::new(
            532,
            "Maximum number of resources of type 'public_ip' for the account has been exceeded.",
        ));
    }
    let is_available = |address: &Address| match call.get("ipaddress") {
        None => address.state == AddressState::Free,
        Some(ip) => {
            address.ip == ip && matches!(address.state, AddressState::Free | AddressState::Reserved)
        }
    };
    let now = cloud.now();
    let found = cloud.addresses.iter_mut().find(|(_, address)| is_available(address));
    let (id, address) = found.ok_or_else(|| Fault::new(533, "Insufficient address capacity"))?;
    (address.state, address.allocated) = (AddressState::Allocating, Some(now));
    let id = id.clone();
    cloud.start_job(call, Some(id.clone()), move |cloud| {
        let address = cloud
            .addresses
            .get_mut(&id)
            .filter(|address| address.state == AddressState::Allocating);
        let address = address.ok_or_else(|| Fault::parameter("Unable to find the ip address"))?;
        (address.network, address.vpc) = (network, vpc);
        // The result is made before the state is.
        let result = render(&id, address);
        address.state = AddressState::Allocated;
        Ok(json!({"ipaddress": result}))
    })
}

pub fn disassociate(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("id")?.to_owned();
    if cloud.addresses.get(&id).is_some_and(|address| address.allocated.is_none()) {
        return Err(Fault::new(530, "Internal error executing command"));
    }
    cloud.start_job(call, None, move |cloud| {
        let source_nat = cloud.addresses.get(&id).is_some_and(|address| address.source_nat);
        Fault::when(
            source_nat,
            "ip address is used for source nat purposes and can not be disassociated.",
        )?;
        cloud.release_address(&id);
        success()
    })
}

pub fn forwarding_rules(cloud: &mut Cloud, call: &Call) -> Response {
    if let Some(id) = call.get("ipaddressid") {
        allocated(cloud, id)?;
    }
    let addresses = cloud.addresses.iter().filter(|(id, _)| call.selects("ipaddressid", id));
    let ports = addresses
        .flat_map(|(id, address)| address.forwarded_ports.iter().map(move |port| (id, port)));
    call.scoped_page(cloud, "portforwardingrule", ports, |(id, port)| {
        json!({"id": format!("{id}-{port}"), "protocol": "tcp", "publicport": port.to_string(), "publicendport": port.to_string()})
    })
}

fn tagged_address(call: &Call) -> Result<String, Fault> {
    Fault::when(
        call.required("resourcetype")? != "PublicIpAddress",
        "The simulator tags only public addresses",
    )?;
    call.required("resourceids").map(str::to_owned)
}

fn held<'a>(cloud: &'a mut Cloud, id: &str) -> Result<&'a mut Address, Fault> {
    let address = cloud.addresses.get_mut(id).filter(|address| address.allocated.is_some());
    address.ok_or_else(|| Fault::new(530, format!("The entity {id} is null")))
}

pub fn create_tags(cloud: &mut Cloud, call: &Call) -> Response {
    if call.get("resourcetype") == Some("StaticRoute") {
        return super::routes::create_tags(cloud, call);
    }
    let (id, tags) = (tagged_address(call)?, call.tags());
    cloud.start_job(call, None, move |cloud| {
        let address = held(cloud, &id)?;
        let fits = |value: &String| (1..=COLUMN_LENGTH).contains(&value.len());
        Fault::when(
            !tags.iter().all(|(_, value)| value.as_ref().is_some_and(fits)),
            "The value of a tag is empty or too long",
        )?;
        if let Some((key, _)) = tags.iter().find(|(key, _)| address.tags.contains_key(key)) {
            return Err(Fault::new(
                530,
                format!("tag {key} already on PublicIpAddress with id {id}"),
            ));
        }
        address.tags.extend(tags.into_iter().map(|(key, value)| (key, value.unwrap_or_default())));
        success()
    })
}

pub fn delete_tags(cloud: &mut Cloud, call: &Call) -> Response {
    let (id, tags) = (tagged_address(call)?, call.tags());
    cloud.start_job(call, None, move |cloud| {
        let is_named = |key: &String, value: &String| {
            tags.is_empty()
                || tags.iter().any(|(named, only)| {
                    named == key
                        && only.as_ref().is_none_or(|only| only.eq_ignore_ascii_case(value))
                })
        };
        // The server checks whose a tag is, but not whether its address is still held.
        let address = cloud.addresses.get_mut(&id);
        let present = &mut address.ok_or_else(|| Fault::parameter("No such address"))?.tags;
        let before = present.len();
        present.retain(|key, value| !is_named(key, value));
        if present.len() == before {
            return Err(Fault::new(530, "Failed to delete tags"));
        }
        success()
    })
}
