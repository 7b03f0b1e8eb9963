//! kube-vip in the guest cluster: it takes a Service's address from an annotation and publishes it
//! in the status. No packet is involved here.

use std::net::Ipv4Addr;

use sandbox::objects::{ingress, items};
use serde_json::{Value, json};

use crate::objects::{annotation, is_terminating};
use crate::operator::Decision;

const FIRST_LEASE: Ipv4Addr = Ipv4Addr::new(198, 19, 200, 10);

/// Hands out DHCP leases, which kube-vip then keeps on the Service.
#[derive(Default)]
pub struct KubeVip {
    leases: u32,
}

impl KubeVip {
    /// A patch is for the `status` subresource.
    pub fn reconcile(&mut self, service: &Value) -> Decision {
        // With no annotation it binds whatever the Service asks for.
        let told = service["metadata"]["annotations"]["kube-vip.io/loadbalancerIPs"].as_str();
        let wanted = told.or(service["spec"]["loadBalancerIP"].as_str()).unwrap_or_default();
        if wanted.is_empty()
            || service["spec"]["type"] != "LoadBalancer"
            || is_terminating(service)
            || annotation(service, "kube-vip.io/ignore") == "true"
        {
            return Decision::Settled;
        }
        let mut annotations = json!({ "kube-vip.io/vipHost": "control-plane-0" });
        let mut ip = wanted.to_owned();
        if wanted == "0.0.0.0" {
            ip = annotation(service, "kube-vip.io/requestedIP").to_owned();
            if ip.is_empty() {
                ip = Ipv4Addr::from_bits(FIRST_LEASE.to_bits() + self.leases).to_string();
                self.leases += 1;
                annotations["kube-vip.io/requestedIP"] = json!(ip);
                annotations["kube-vip.io/hwaddr"] = json!("00:00:5e:00:53:01");
            }
        }
        if ingress(service) == [&ip] {
            return Decision::Settled;
        }
        let ports = items(&service["spec"]["ports"]).iter();
        let ports: Vec<_> = ports
            .map(|port| json!({ "port": port["port"], "protocol": port["protocol"] }))
            .collect();
        Decision::Patch(json!({
            "metadata": { "uid": service["metadata"]["uid"], "annotations": annotations },
            "status": { "loadBalancer": { "ingress": [{ "ip": ip, "ports": ports }] } },
        }))
    }
}
