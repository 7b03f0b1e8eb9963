//! Harvester's `LoadBalancer`. It carries no traffic: it only reserves an address.

use std::sync::atomic::{AtomicBool, Ordering};

use ccm_core::{Meta, Object, Resource};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

const FINALIZER: &str = "wrangler.cattle.io/harvester-lb-controller";

#[derive(Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Balancer {
    pub meta: Meta,
    /// `pool` or `dhcp`.
    #[serde(skip)]
    pub ipam: &'static str,
    /// `status.address`: the Service's address, which we copy there.
    pub address: String,
    /// What Harvester reserved, or `0.0.0.0` for DHCP. Empty until then.
    pub allocated_ip: String,
    /// The IP pool that the address is from or, until there is one, that the spec names.
    pub pool: String,
    /// Why Harvester could not reserve an address.
    pub refusal: Option<String>,
    /// Whether Harvester's controller has set its condition but not yet its finalizer, without which
    /// it releases nothing.
    pub awaits_finalizer: bool,
    /// When this version of the object reached us.
    pub seen_at: Instant,
    /// Our role cannot patch, and a PUT erases what it omits. Text is far smaller than a JSON tree.
    whole: Box<str>,
    is_deleted: AtomicBool,
}

impl Balancer {
    /// Records that Harvester has accepted its deletion, which the watch shows only later.
    pub fn set_deleted(&self) {
        self.is_deleted.store(true, Ordering::Relaxed);
    }

    pub fn is_going(&self) -> bool {
        self.meta.is_terminating() || self.is_deleted.load(Ordering::Relaxed)
    }

    /// The object with every field, known to us or not.
    pub fn whole(&self) -> Value {
        serde_json::from_str(&self.whole).unwrap_or_default()
    }
}

impl Object for Balancer {
    const RESOURCE: Resource =
        Resource::new("loadbalancer.harvesterhci.io", "v1beta1", "LoadBalancer", "loadbalancers");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl TryFrom<Value> for Balancer {
    type Error = serde_json::Error;

    fn try_from(mut object: Value) -> Result<Self, Self::Error> {
        // The API server keeps these when a PUT leaves them out.
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.remove("managedFields");
        }
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let status = &object["status"];
        let allocated_ip = text(&status["allocatedAddress"]["ip"]);
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let ready = conditions.find(|condition| condition["type"] == "Ready");
        let failure = ready.filter(|ready| ready["status"] == "False");
        let meta = Meta::deserialize(&object["metadata"])?;
        Ok(Self {
            awaits_finalizer: ready.is_some() && !meta.finalizers.iter().any(|it| it == FINALIZER),
            meta,
            ipam: if object["spec"]["ipam"] == "dhcp" { "dhcp" } else { "pool" },
            pool: match allocated_ip.is_empty() {
                true => text(&object["spec"]["ipPool"]),
                false => text(&status["allocatedAddress"]["ipPool"]),
            },
            address: text(&status["address"]),
            refusal: failure
                .filter(|_| allocated_ip.is_empty())
                .map(|failure| text(&failure["message"])),
            allocated_ip,
            seen_at: Instant::now(),
            is_deleted: AtomicBool::new(false),
            whole: object.to_string().into(),
        })
    }
}
