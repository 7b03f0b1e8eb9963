//! CloudStack in the terms that the demo, the benchmark and the chaos run share.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use async_trait::async_trait;
use sandbox::objects::EVERYONE;
use sandbox::{
    Access, Balancer, ControlPlane, Launch, Listener, Machine, Naming, Options, Simulator, Traffic,
    lock, objects,
};
use serde_json::{Value, json};

use crate::model::key_pair;
use crate::{Cloud, CloudStack, FirewallRule, Rule};

const WRONG_SECRET: &str = "sandbox-wrong-secret";

/// The length of `a` and the 31 digits of a Service's UID that start a rule's name.
const BASE_NAME_LENGTH: usize = 32;

impl Cloud {
    fn vm_named(&self, name: &str) -> Result<String> {
        let found = self.vms.iter().find(|(_, vm)| vm.name == name);
        found.map(|(id, _)| id.clone()).with_context(|| format!("there is no VM {name}"))
    }

    fn machine(&self, id: &str) -> Result<Machine> {
        let vm = self.vms.get(id).context("there is no such VM")?;
        let (_, address) = vm.nics.first().context("the VM has no NIC")?;
        Ok(Machine {
            name: vm.name.clone(),
            address: address.clone(),
            provider_id: format!("external-cloudstack://{id}"),
        })
    }

    fn balancer(
        &self,
        name: &str,
        address: &str,
        rules: &[&Rule],
        owner: Option<&str>,
    ) -> Balancer {
        let members = rules.iter().flat_map(|rule| &rule.members).filter_map(|id| self.vms.get(id));
        let mut members: BTreeSet<String> = members.map(|vm| vm.name.clone()).collect();
        if rules.windows(2).any(|pair| pair[0].members != pair[1].members) {
            members.insert("(the ports' members differ)".into());
        }
        Balancer {
            name: name.into(),
            owner: owner.map(str::to_owned),
            address: self.addresses.get(address).map(|address| address.ip.clone()),
            ports: Some(rules.iter().map(|rule| rule.public_port).collect()),
            members: Some(members),
            sources: Some(rules.iter().flat_map(|rule| self.admitted(rule)).collect()),
        }
    }
}

#[async_trait]
impl Simulator for CloudStack {
    async fn start(options: Options, _: &ControlPlane) -> Result<Self> {
        Self::serve(options).await
    }

    fn name(&self) -> &'static str {
        "cloudstack"
    }

    fn naming(&self) -> Naming {
        Naming::Shared
    }

    async fn tamper(&self, balancer: &str) -> Result<bool> {
        let rules = &mut self.state().rules;
        rules
            .values_mut()
            .filter(|rule| rule.name.starts_with(balancer))
            .for_each(|rule| drop(rule.members.pop_last()));
        Ok(true)
    }

    fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn launch(&self, dir: &Path, access: Access) -> Launch {
        // The last value of a key wins.
        let overridden = match access {
            Access::Valid => String::new(),
            Access::WrongKey => format!("secret-key = {WRONG_SECRET}\n"),
            Access::OtherScope => format!("project-id = {}\n", self.state().empty_project),
        };
        // The first two come from the image's entry point.
        let args = [
            "--cloud-provider",
            "external-cloudstack",
            "--leader-elect=true",
            "--cloud-provider=external-cloudstack",
        ];
        let config = format!("--cloud-config={}", dir.join("cloud-config").display());
        Launch {
            args: args.into_iter().map(str::to_owned).chain([config]).collect(),
            env: Vec::new(),
            files: vec![("cloud-config".into(), self.config() + &overridden)],
        }
    }

    fn rbac(&self) -> String {
        include_str!("rbac.yaml").into()
    }

    async fn add_machine(&self, name: &str) -> Result<Machine> {
        let mut cloud = self.state();
        let id = cloud.add_vm(name);
        cloud.machine(&id)
    }

    async fn set_running(&self, name: &str, running: bool) -> Result<()> {
        let mut cloud = self.state();
        let id = cloud.vm_named(name)?;
        cloud
            .vms
            .entry(id)
            .and_modify(|vm| vm.state = if running { "Running" } else { "Stopped" }.into());
        Ok(())
    }

    async fn remove_machine(&self, name: &str) -> Result<()> {
        let mut cloud = self.state();
        let id = cloud.vm_named(name)?;
        cloud.remove_vm(&id);
        Ok(())
    }

    async fn readdress_machine(&self, name: &str) -> Result<Machine> {
        let mut cloud = self.state();
        let (id, nic) = (cloud.vm_named(name)?, cloud.new_nic());
        cloud.vms.entry(id.clone()).and_modify(|vm| vm.nics = vec![nic]);
        cloud.machine(&id)
    }

    fn refuses(&self, spec: &Value) -> bool {
        let has_udp = objects::items(&spec["ports"]).iter().any(|port| port["protocol"] == "UDP");
        has_udp && !self.state().settings.udp
    }

    fn listeners(&self) -> Vec<Listener> {
        self.state().listeners()
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        let base_name = |uid: &str| {
            format!("a{}", uid.replace('-', "")).chars().take(BASE_NAME_LENGTH).collect()
        };
        let owners: BTreeMap<String, &str> =
            services.iter().map(objects::uid).map(|uid| (base_name(uid), uid)).collect();
        let (cloud, foreign) = (self.state(), lock(&self.foreign_addresses));
        let mut groups: BTreeMap<(&str, &str), Vec<&Rule>> = BTreeMap::new();
        for rule in cloud.rules.values().filter(|rule| !foreign.contains(&rule.address)) {
            let name = rule.name.get(..BASE_NAME_LENGTH).unwrap_or(&rule.name);
            groups.entry((name, &rule.address)).or_default().push(rule);
        }
        Ok(groups
            .iter()
            .map(|(&(name, address), rules)| {
                cloud.balancer(name, address, rules, owners.get(name).copied())
            })
            .collect())
    }

    async fn leftovers(&self) -> Result<Vec<String>> {
        let (cloud, foreign) = (self.state(), lock(&self.foreign_addresses));
        let used: BTreeSet<&String> =
            cloud.rules.values().map(|rule| &rule.address).chain(foreign.iter()).collect();
        Ok(cloud
            .acquired()
            .filter(|(id, _)| !used.contains(id))
            .map(|(_, address)| address.ip.clone())
            .collect())
    }

    /// Another cluster's load balancer on the same network, and an address held in reserve.
    async fn add_foreign(&self) -> Result<()> {
        let mut cloud = self.state();
        let mut reserve = || cloud.reserve_address().context("no address is free");
        let (address, spare) = (reserve()?, reserve()?);
        let rule = Rule {
            name: "a0123456789abcdef0123456789abcde-tcp-80".into(),
            address: address.clone(),
            network: cloud.network.clone(),
            algorithm: "roundrobin".into(),
            protocol: Some("tcp".into()),
            public_port: 80,
            private_port: 30080,
            members: BTreeSet::from([cloud.add_vm("another-clusters-node")]),
            ..Rule::default()
        };
        let opening = FirewallRule {
            address: address.clone(),
            protocol: "tcp".into(),
            ports: Some((80, 80)),
            cidrs: vec![EVERYONE.into()],
        };
        let (rule_id, opening_id) = (cloud.new_id(), cloud.new_id());
        cloud.rules.insert(rule_id, rule);
        cloud.firewall.insert(opening_id, opening);
        lock(&self.foreign_addresses).extend([address, spare]);
        Ok(())
    }

    async fn foreign(&self) -> Result<Value> {
        let (cloud, foreign) = (self.state(), lock(&self.foreign_addresses));
        let describe = |id: &String| {
            let rules: Vec<_> =
                cloud.rules.iter().filter(|(_, rule)| rule.address == *id).collect();
            let openings: Vec<_> =
                cloud.firewall.iter().filter(|(_, opening)| opening.address == *id).collect();
            json!(format!("{:?} {rules:?} {openings:?}", cloud.addresses.get(id)))
        };
        Ok(foreign.iter().map(describe).collect())
    }

    async fn rotate_credentials(&self) -> Result<()> {
        let mut cloud = self.state();
        cloud.settings.keys.extend([key_pair(self.rotations.fetch_add(1, Ordering::Relaxed) + 1)]);
        Ok(())
    }

    async fn revoke_old_credentials(&self) -> Result<()> {
        self.state().settings.keys =
            BTreeMap::from([key_pair(self.rotations.load(Ordering::Relaxed))]);
        Ok(())
    }

    fn secrets(&self) -> Vec<String> {
        let issued = (0..=self.rotations.load(Ordering::Relaxed))
            .map(key_pair)
            .flat_map(<[String; 2]>::from);
        issued.chain([WRONG_SECRET.into()]).collect()
    }
}
