//! Public addresses, their tags and their port-forwarding rules.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::call::{Answer, Call, Fault};
use crate::jobs::success;
use crate::{Address, Cloud};

fn render(id: &str, address: &Address) -> Value {
    let tags = address
        .tags
        .iter()
        .map(|(key, value)| json!({"key": key, "value": value, "resourceid": id}));
    json!({
        "id": id, "ipaddress": address.ip,
        "allocated": address.allocated.map(|time| time.strftime("%Y-%m-%dT%H:%M:%S+0000").to_string()),
        "state": if address.allocated.is_some() { "Allocated" } else { "Free" },
        "issourcenat": address.source_nat, "isstaticnat": address.static_nat, "issystem": false,
        "associatednetworkid": address.network, "vpcid": address.vpc, "tags": tags.collect::<Vec<_>>(),
    })
}

pub fn allocated<'a>(cloud: &'a mut Cloud, id: &str) -> Result<&'a mut Address, Fault> {
    let address = cloud.addresses.get_mut(id).filter(|address| address.allocated.is_some());
    address.ok_or_else(|| Fault::parameter(format!("Ip address id={id} is not allocated")))
}

pub fn list(cloud: &mut Cloud, call: &Call) -> Answer {
    let (tags, in_scope, with_free) =
        (call.tags(), call.in_scope(cloud), call.get("allocatedonly") == Some("false"));
    let found = cloud.addresses.iter().filter(|(id, address)| {
        (if address.allocated.is_some() { in_scope } else { with_free })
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

pub fn associate(cloud: &mut Cloud, call: &Call) -> Answer {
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
    let free = cloud
        .addresses
        .iter_mut()
        .find(|(_, address)| address.allocated.is_none() && call.selects("ipaddress", &address.ip));
    let (id, address) = free.ok_or_else(|| Fault::new(533, "Insufficient address capacity"))?;
    (address.allocated, address.network, address.vpc) = (Some(Timestamp::now()), network, vpc);
    let (id, mut result) = (id.clone(), render(id, address));
    result["state"] = "Allocating".into();
    cloud.start_job(call, Some(id), move |_| Ok(json!({"ipaddress": result})))
}

pub fn disassociate(cloud: &mut Cloud, call: &Call) -> Answer {
    let id = call.required("id")?.to_owned();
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

pub fn forwarding_rules(cloud: &mut Cloud, call: &Call) -> Answer {
    let id = call.required("ipaddressid")?;
    let ports = allocated(cloud, id)?.forwarded_ports.clone();
    call.scoped_page(cloud, "portforwardingrule", ports.into_iter(), |port| {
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

pub fn create_tags(cloud: &mut Cloud, call: &Call) -> Answer {
    let (id, tags) = (tagged_address(call)?, call.tags());
    cloud.start_job(call, None, move |cloud| {
        let address = allocated(cloud, &id)?;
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

pub fn delete_tags(cloud: &mut Cloud, call: &Call) -> Answer {
    let (id, tags) = (tagged_address(call)?, call.tags());
    cloud.start_job(call, None, move |cloud| {
        allocated(cloud, &id)?
            .tags
            .retain(|key, _| !tags.is_empty() && tags.iter().all(|(unwanted, _)| unwanted != key));
        success()
    })
}
