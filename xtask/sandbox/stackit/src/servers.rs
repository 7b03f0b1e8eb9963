//! The project's servers.

use serde_json::{Value, json};

use crate::NETWORK;
use crate::balancers::Balancers;

/// A virtual machine.
#[derive(Clone, Debug)]
pub struct Server {
    /// Its UUID.
    pub id: String,
    /// Its name, which need not be unique.
    pub name: String,
    /// Such as `ACTIVE` or `DEALLOCATED`.
    pub status: &'static str,
    /// `RUNNING`, `STOPPED`, `CRASHED` or `ERROR`. An `ACTIVE` server may have any.
    pub power_status: &'static str,
    /// Its flavor, such as `g2i.4`.
    pub machine_type: String,
    /// Its availability zone.
    pub zone: String,
    /// Its network interfaces. Each answer lists them in another order.
    pub nics: Vec<Nic>,
}

/// A network interface.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    /// The UUID of its network.
    pub network_id: String,
    /// The name of its network.
    pub network_name: String,
    /// Its IPv4 address.
    pub ipv4: Option<String>,
    /// Its IPv6 address.
    pub ipv6: Option<String>,
    /// The public address that is mapped to it.
    pub public_ip: Option<String>,
    /// The CIDRs that it may send from, beside its own addresses.
    pub allowed_addresses: Vec<String>,
    /// The IDs of the security groups that were attached by hand.
    pub security_groups: Vec<String>,
}

impl Nic {
    /// An interface on the network of the load balancers, which is named `nodes`.
    pub fn new(ipv4: &str) -> Self {
        Self::on(NETWORK, "nodes", ipv4)
    }

    /// An interface on any network.
    pub fn on(network_id: &str, network_name: &str, ipv4: &str) -> Self {
        Self {
            network_id: network_id.to_owned(),
            network_name: network_name.to_owned(),
            ipv4: Some(ipv4.to_owned()),
            ..Self::default()
        }
    }
}

impl Server {
    /// The server as the API shows it. `turn` rotates its interfaces.
    pub(crate) fn show(&self, details: bool, turn: usize, balancers: &Balancers) -> Value {
        let mut server = json!({
            "id": self.id,
            "name": self.name,
            "status": self.status,
            "machineType": self.machine_type,
            "availabilityZone": self.zone,
            "powerStatus": self.power_status,
            "createdAt": "2026-01-01T00:00:00Z",
            "labels": {},
        });
        if details {
            let nics = self.nics.iter().enumerate().cycle().skip(turn % self.nics.len().max(1));
            server["nics"] = nics
                .take(self.nics.len())
                .map(|(index, nic)| show_nic(index, nic, balancers))
                .collect();
            server["userData"] = "I2Nsb3VkLWNvbmZpZwo=".into();
        }
        server
    }
}

fn show_nic(index: usize, nic: &Nic, balancers: &Balancers) -> Value {
    let mut shown = json!({
        "nicId": format!("01c00000-0000-4000-8000-{index:012x}"),
        "mac": format!("fa:16:3e:00:00:{index:02x}"),
        "nicSecurity": true,
        "allowedAddresses": nic.allowed_addresses,
        "securityGroups": balancers.groups_of(nic),
        "networkId": nic.network_id,
        "networkName": nic.network_name,
    });
    for (key, address) in [("ipv4", &nic.ipv4), ("ipv6", &nic.ipv6), ("publicIp", &nic.public_ip)] {
        if let Some(address) = address {
            shown[key] = address.as_str().into();
        }
    }
    shown
}
