//! An advanced zone with simulated hypervisors. It is made once, and stays for later runs.

use std::time::Duration;

use anyhow::{Result, bail};
use sandbox::objects::text;
use sandbox::until_ok_within;

use crate::client::Client;

pub const NAME: &str = "ccm-live";
/// A simulated host takes at most 50 VMs.
const HOSTS: usize = 8;
const SYSTEM_VMS_TIME: Duration = Duration::from_secs(600);

pub struct Zone {
    pub id: String,
    pub template: String,
    pub offering: String,
}

impl Zone {
    pub async fn find_or_make(admin: &Client) -> Result<Self> {
        let id = match admin.list("listZones").await?.as_slice() {
            [] => make(admin).await?,
            [zone] if zone["name"] == NAME && zone["allocationstate"] != "Enabled" => {
                bail!("the zone {NAME} was never finished: delete it, or start with a new server")
            }
            [zone] if zone["name"] == NAME => text(&zone["id"]).to_owned(),
            _ => bail!("this is no empty test server: it has a zone other than {NAME}"),
        };
        let templates =
            format!("listTemplates&templatefilter=executable&hypervisor=Simulator&zoneid={id}");
        let ready = || admin.require(&templates);
        let template = until_ok_within(SYSTEM_VMS_TIME, "the template is ready", ready).await?;
        let offering = admin.require(&format!("listServiceOfferings&name={NAME}")).await?;
        Ok(Self { id, template, offering })
    }
}

async fn make(admin: &Client) -> Result<String> {
    // Only a server with the simulator plugin has this command, and no other is to get a zone.
    admin.call("listApis&name=configureSimulator").await?;
    let zone = format!(
        "createZone&name={NAME}&networktype=Advanced&dns1=192.0.2.53&internaldns1=192.0.2.53&guestcidraddress=10.1.1.0/24"
    );
    let zone = admin.create(&zone).await?;
    add_network(admin, &zone).await?;
    let pod = format!(
        "createPod&zoneid={zone}&name={NAME}&gateway=172.16.0.1&netmask=255.255.255.0&startip=172.16.0.2&endip=172.16.0.250"
    );
    let pod = admin.create(&pod).await?;
    let public = format!(
        "createVlanIpRange&zoneid={zone}&forvirtualnetwork=true&vlan=50&gateway=198.18.0.1&netmask=255.255.254.0\
         &startip=198.18.0.2&endip=198.18.1.250"
    );
    admin.run(&public).await?;
    let place = format!("zoneid={zone}&podid={pod}&hypervisor=Simulator");
    let cluster = format!("addCluster&{place}&clustername={NAME}&clustertype=CloudManaged");
    let place = format!("{place}&clusterid={}", admin.create(&cluster).await?);
    for host in 0..HOSTS {
        admin
            .run(&format!(
                "addHost&{place}&url=http://sim/c0/h{host}&username=root&password=unused"
            ))
            .await?;
    }
    for request in [
        format!("createStoragePool&{place}&name={NAME}&url=nfs://127.0.0.1/primary"),
        format!(
            "addImageStore&zoneid={zone}&name={NAME}&provider=NFS&url=nfs://127.0.0.1/secondary"
        ),
        format!(
            "createServiceOffering&name={NAME}&displaytext={NAME}&cpunumber=1&cpuspeed=10&memory=32"
        ),
        format!("updateZone&id={zone}&allocationstate=Enabled"),
    ] {
        admin.run(&request).await?;
    }
    Ok(zone)
}

async fn add_network(admin: &Client, zone: &str) -> Result<()> {
    let network = format!(
        "createPhysicalNetwork&zoneid={zone}&name={NAME}&isolationmethods=VLAN&vlan=100-999"
    );
    let network = admin.create(&network).await?;
    for kind in ["Guest", "Management", "Public"] {
        admin
            .run(&format!("addTrafficType&physicalnetworkid={network}&traffictype={kind}"))
            .await?;
    }
    for (name, element) in [
        ("VirtualRouter", "VirtualRouterElement"),
        ("VpcVirtualRouter", "VirtualRouterElement"),
        ("InternalLbVm", "InternalLoadBalancerElement"),
    ] {
        let provider =
            format!("listNetworkServiceProviders&physicalnetworkid={network}&name={name}");
        let provider = admin.require(&provider).await?;
        let id = admin.require(&format!("list{element}s&nspid={provider}")).await?;
        admin.run(&format!("configure{element}&id={id}&enabled=true")).await?;
        admin.run(&format!("updateNetworkServiceProvider&id={provider}&state=Enabled")).await?;
    }
    admin.run(&format!("updatePhysicalNetwork&id={network}&state=Enabled")).await.map(drop)
}
