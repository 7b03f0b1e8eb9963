//! CloudStack in the terms that the demo, the benchmark and the chaos run share.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use sandbox::objects::EVERYONE;
use sandbox::{
    Access, Balancer, Call, ControlPlane, Launch, Listener, Machine, Naming, Options, PlainClient,
    Simulator, Traffic, lock, objects,
};
use serde_json::{Value, json};

use crate::launch::{self, WRONG_SECRET};
use crate::model::key_pair;
use crate::plain::Plain;
use crate::{Cloud, CloudStack, FirewallRule, Rule, StaticRoute};

/// Another cluster's pod network, which lies inside ours.
pub(crate) const FOREIGN_PODS: &str = "10.255.255.0/24";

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

    /// The load balancers on all but the `foreign` addresses.
    pub(crate) fn balancers(&self, services: &[Value], foreign: &[String]) -> Vec<Balancer> {
        let base_name = |uid: &str| {
            format!("a{}", uid.replace('-', "")).chars().take(BASE_NAME_LENGTH).collect()
        };
        let owners: BTreeMap<String, &str> =
            services.iter().map(objects::uid).map(|uid| (base_name(uid), uid)).collect();
        let mut groups: BTreeMap<(&str, &str), Vec<&Rule>> = BTreeMap::new();
        for rule in self.rules.values().filter(|rule| !foreign.contains(&rule.address)) {
            let name = rule.name.get(..BASE_NAME_LENGTH).unwrap_or(&rule.name);
            groups
                .entry((name, rule.internal_ip.as_ref().unwrap_or(&rule.address)))
                .or_default()
                .push(rule);
        }
        groups
            .iter()
            .map(|(&(name, _), rules)| self.balancer(name, rules, owners.get(name).copied()))
            .collect()
    }

    /// The acquired addresses that have no rule and are not `foreign`.
    pub(crate) fn leftovers(&self, foreign: &[String]) -> Vec<String> {
        let used = BTreeSet::from_iter(self.rules.values().map(|it| &it.address).chain(foreign));
        self.acquired().filter(|(id, _)| !used.contains(id)).map(|(_, it)| it.ip.clone()).collect()
    }

    fn balancer(&self, name: &str, rules: &[&Rule], owner: Option<&str>) -> Balancer {
        let members = rules.iter().flat_map(|rule| &rule.members).filter_map(|id| self.vms.get(id));
        let mut members: BTreeSet<String> = members.map(|vm| vm.name.clone()).collect();
        if rules.windows(2).any(|pair| pair[0].members != pair[1].members) {
            members.insert("(the ports' members differ)".into());
        }
        Balancer {
            name: name.into(),
            owner: owner.map(str::to_owned),
            address: rules.first().and_then(|rule| self.ip_of(rule)).cloned(),
            ports: Some(rules.iter().map(|rule| rule.public_port).collect()),
            members: Some(members),
            sources: Some(rules.iter().flat_map(|rule| self.admitted(rule)).collect()),
        }
    }
}

#[async_trait]
impl Simulator for CloudStack {
    async fn start(options: Options, _: &ControlPlane) -> Result<Self> {
        let cloud = Self::serve(options).await?;
        let mut state = cloud.state();
        state.settings.serial_jobs = true;
        // A real tier may well offer only one scheme. With both, one run can have every feature.
        if options.has_routes {
            state.use_vpc("default_allow");
            state.networks.values_mut().for_each(|network| network.schemes = "Public,Internal");
            state.settings.routes_pods = true;
        }
        drop(state);
        Ok(cloud)
    }

    fn name(&self) -> &'static str {
        "cloudstack"
    }

    fn naming(&self) -> Naming {
        if self.state().settings.role.allows("createTags") { Naming::Shared } else { Naming::None }
    }

    fn set_job_time(&self, time: Duration) -> Option<Duration> {
        Some(std::mem::replace(&mut self.state().settings.job_time, time))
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
        let (config, cloud) = (self.config(), self.state());
        let vpc = cloud.vpc().filter(|_| cloud.settings.routes_pods);
        launch::launch(dir, access, &config, vpc, &cloud.empty_project)
    }

    fn rbac(&self) -> String {
        launch::RBAC.into()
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

    fn routes(&self) -> Option<Vec<(String, String)>> {
        let cloud = self.state();
        cloud
            .settings
            .routes_pods
            .then(|| cloud.active_routes().filter(|(cidr, _)| cidr != FOREIGN_PODS).collect())
    }

    fn features(&self) -> Vec<Value> {
        let mut cloud = self.state();
        let certificate =
            cloud.certificates.first().cloned().unwrap_or_else(|| cloud.add_certificate());
        let with = |annotations: &[(&str, &str)]| {
            let key = |name| format!("service.beta.kubernetes.io/cloudstack-load-balancer-{name}");
            Value::from_iter(annotations.iter().map(|&(name, value)| (key(name), value)))
        };
        let mut features = vec![
            with(&[
                ("stickiness-method-name", "LbCookie"),
                ("stickiness-method-param", "cookie-name=route,nocache"),
            ]),
            with(&[("stickiness-method-name", "SourceBased")]),
            with(&[("ssl-cert-id", &certificate), ("ssl-ports", "http")]),
        ];
        features.extend(
            cloud.has_scheme(&cloud.network, "Internal").then(|| with(&[("internal", "true")])),
        );
        features
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        Ok(self.state().balancers(services, &lock(&self.foreign_addresses)))
    }

    async fn leftovers(&self) -> Result<Vec<String>> {
        Ok(self.state().leftovers(&lock(&self.foreign_addresses)))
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
        if let Some(vpc) = cloud.vpc().map(str::to_owned) {
            let (id, tags) =
                (cloud.new_id(), [("ccm.k8s.rs/cluster-id".into(), "another".into())].into());
            cloud.routes.insert(
                id,
                StaticRoute { vpc, cidr: FOREIGN_PODS.into(), next_hop: "10.1.9.9".into(), tags },
            );
        }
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
        let routes = cloud.routes.values().filter(|route| route.cidr == FOREIGN_PODS);
        Ok(foreign
            .iter()
            .map(describe)
            .chain(routes.map(|route| json!(format!("{route:?}"))))
            .collect())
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

    fn is_job_poll(&self, call: &Call) -> bool {
        call.operation == "queryAsyncJobResult"
    }

    fn plain_client(&self) -> Option<Box<dyn PlainClient>> {
        let (client, place) = self.client().ok()?;
        Some(Box::new(Plain::new(client, place)))
    }
}
