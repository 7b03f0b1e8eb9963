//! The writes that make and delete public load balancers, one at a time.

use anyhow::Result;
use async_trait::async_trait;
use sandbox::{Machine, PlainClient};

use crate::client::Client;

/// Where a cluster's VMs are.
#[derive(Clone)]
pub struct Place {
    pub network: String,
    pub vpc: Option<String>,
}

impl Place {
    pub fn acquisition(&self) -> String {
        match &self.vpc {
            Some(vpc) => format!("associateIpAddress&vpcid={vpc}"),
            None => format!("associateIpAddress&networkid={}", self.network),
        }
    }
}

pub struct Plain {
    client: Client,
    place: Place,
    pub addresses: Vec<String>,
    rules: Vec<String>,
    /// The requests that undo its writes, oldest first.
    undo: Vec<String>,
}

impl Plain {
    pub fn new(client: Client, place: Place) -> Self {
        Self { client, place, addresses: Vec::new(), rules: Vec::new(), undo: Vec::new() }
    }

    /// Creates an entity that `delete` will remove.
    async fn make(&mut self, request: &str, delete: &str) -> Result<String> {
        let id = self.client.create(request).await?;
        self.undo.push(format!("{delete}&id={id}"));
        Ok(id)
    }

    async fn assign(&self, rule: &str, machines: &[Machine]) -> Result<()> {
        let ids =
            Vec::from_iter(machines.iter().filter_map(|it| it.provider_id.rsplit('/').next()));
        let request =
            format!("assignToLoadBalancerRule&id={rule}&virtualmachineids={}", ids.join(","));
        self.client.run(&request).await.map(drop)
    }
}

#[async_trait]
impl PlainClient for Plain {
    async fn create(&mut self, ports: &[u16], members: &[Machine]) -> Result<()> {
        let address = self.make(&self.place.acquisition(), "disassociateIpAddress").await?;
        let network = self.place.network.clone();
        for port in ports {
            // It is named as another cluster's would be.
            let rule = format!(
                "createLoadBalancerRule&name=a0123456789abcdef0123456789abcde-tcp-{port}&publicipid={address}\
                 &networkid={network}&algorithm=roundrobin&protocol=tcp&publicport={port}&privateport=30080&openfirewall=false"
            );
            let rule = self.make(&rule, "deleteLoadBalancerRule").await?;
            self.assign(&rule, members).await?;
            self.rules.push(rule);
            if self.place.vpc.is_none() {
                let opening = format!(
                    "createFirewallRule&ipaddressid={address}&protocol=tcp&startport={port}&endport={port}&cidrlist=0.0.0.0/0"
                );
                self.make(&opening, "deleteFirewallRule").await?;
            }
        }
        self.addresses.push(address);
        Ok(())
    }

    async fn add_member(&mut self, machine: &Machine) -> Result<()> {
        for rule in &self.rules {
            self.assign(rule, std::slice::from_ref(machine)).await?;
        }
        Ok(())
    }

    async fn delete_all(&mut self) -> Result<()> {
        while let Some(request) = self.undo.pop() {
            self.client.run(&request).await?;
        }
        (self.addresses, self.rules) = Default::default();
        Ok(())
    }
}
