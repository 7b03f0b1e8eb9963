//! STACKIT in the terms that the shared scenarios, the benchmark and the chaos run use.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use sandbox::{
    Access, Balancer, ControlPlane, Launch, Listener, Machine, Naming, Options, POD_NETWORKS,
    Simulator, Traffic, objects,
};
use serde_json::{Value, json};

use crate::Quirk;
use crate::{
    NETWORK, PROJECT, RsaKey, STATIC_TOKEN, Server, Stackit, balancers, data_path, tokens,
};

/// Another cluster's load balancer, for a Service that has the same name as one of ours.
const FOREIGN: &str = "k8s-svc-f04e1900-0000-4000-8000-000000000001-web";

/// Its pod network, which lies inside ours.
const FOREIGN_PODS: &str = "10.255.255.0/24";

/// The flags of the Go controller's Deployment. Added are the node controllers, which it leaves
/// off, and open probes; its three workers are left out, so that a benchmark gets the default.
const FLAGS: [&str; 8] = [
    "--cloud-provider=stackit",
    "--webhook-secure-port=0",
    "--controllers=service-lb-controller,cloud-node-controller,cloud-node-lifecycle-controller",
    "--authorization-always-allow-paths=/metrics,/healthz,/readyz",
    "--leader-elect=true",
    "--leader-elect-resource-name=stackit-cloud-controller-manager",
    "--cluster-name=kubernetes",
    // The default is a fixed port on every interface.
    "--metrics-address=127.0.0.1:0",
];

#[async_trait]
impl Simulator for Stackit {
    async fn start(options: Options, _cluster: &ControlPlane) -> Result<Self> {
        let mut cloud = Self::serve().await?;
        cloud.has_routes = options.has_routes;
        cloud.traffic.set_latency(options.latency);
        cloud.configure(|settings| settings.provisioning = options.provisioning_time);
        Ok(cloud)
    }

    fn name(&self) -> &'static str {
        "stackit"
    }

    fn naming(&self) -> Naming {
        Naming::Exclusive
    }

    fn set_job_time(&self, mut time: Duration) -> Option<Duration> {
        self.configure(|settings| std::mem::swap(&mut settings.provisioning, &mut time));
        Some(time)
    }

    fn start_normalising(&self) -> bool {
        let quirks = [Quirk::OmitsEmptyValues, Quirk::ReordersLists, Quirk::FillsInHealthCheck];
        self.configure(|settings| settings.quirks.extend(quirks));
        true
    }

    async fn tamper(&self, balancer: &str) -> Result<bool> {
        self.edit_load_balancer(balancer, |body| body["planId"] = "p50".into())?;
        Ok(true)
    }

    fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn launch(&self, dir: &Path, access: Access) -> Launch {
        let (mut config, mut key) = (self.cloud_config(), RsaKey::registered());
        match access {
            Access::Valid => {}
            Access::WrongKey => key = RsaKey::unregistered(),
            Access::OtherScope => {
                config = config.replace(PROJECT, "9407ec70-0000-4000-8000-000000000002");
            }
        }
        let path = |name| dir.join(name).display().to_string();
        let mut args = FLAGS.map(str::to_owned).to_vec();
        args.push(format!("--cloud-config={}", path("cloud.yaml")));
        if self.has_routes {
            args.extend([
                "--controllers=node-route-controller".to_owned(),
                format!("--cluster-cidr={POD_NETWORKS}"),
            ]);
        }
        let mut env = self.token_endpoints().to_vec();
        env.push(("STACKIT_SERVICE_ACCOUNT_KEY_PATH".to_owned(), path("sa_key.json")));
        let files = [("cloud.yaml", config), ("sa_key.json", self.key_file(&key).to_string())];
        Launch { args, env, files: files.map(|(name, text)| (name.to_owned(), text)).to_vec() }
    }

    fn rbac(&self) -> String {
        include_str!("rbac.yaml").to_owned()
    }

    async fn add_machine(&self, name: &str) -> Result<Machine> {
        Ok(machine(self.add_server(name)))
    }

    async fn set_running(&self, name: &str, running: bool) -> Result<()> {
        let state = if running { ("ACTIVE", "RUNNING") } else { ("INACTIVE", "STOPPED") };
        self.edit_server(name, |server| (server.status, server.power_status) = state).map(drop)
    }

    async fn remove_machine(&self, name: &str) -> Result<()> {
        self.project().servers.retain(|_, server| server.name != name);
        Ok(())
    }

    async fn readdress_machine(&self, name: &str) -> Result<Machine> {
        let nic = self.new_nic(&self.project().next_address());
        self.edit_server(name, |server| server.nics = vec![nic]).map(machine)
    }

    fn max_members(&self) -> usize {
        self.project().balancers.settings.max_targets()
    }

    fn listeners(&self) -> Vec<Listener> {
        let project = self.project();
        project
            .balancers
            .by_name
            .values()
            .flat_map(|it| data_path::listeners(&project, it))
            .collect()
    }

    fn routes(&self) -> Option<Vec<(String, String)>> {
        let ours =
            self.table().into_iter().filter(|route| route["destination"]["value"] != FOREIGN_PODS);
        let ends = |route: Value| {
            ["destination", "nexthop"]
                .map(|key| objects::text(&route[key]["value"]).to_owned())
                .into()
        };
        self.has_routes.then(|| ours.map(ends).collect())
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        let project = self.project();
        let ours = project.balancers.by_name.values().filter(|it| it.spec.name != FOREIGN);
        Ok(ours.map(|balancer| describe(balancer, services)).collect())
    }

    async fn leftovers(&self) -> Result<Vec<String>> {
        let cloud = &self.project().balancers;
        let shipping = cloud.by_name.values().flat_map(|it| it.spec.options.observability.values());
        let used: BTreeSet<_> = shipping.map(|it| &it.credentials_ref).collect();
        let unused = cloud.credentials.iter().filter(|(reference, _)| !used.contains(reference));
        let loose = cloud.public_ips.keys().filter(|address| !cloud.is_attached(**address));
        Ok(unused
            .map(|(_, it)| it.display_name.clone())
            .chain(loose.map(|it| format!("public IP {it}")))
            .collect())
    }

    async fn add_foreign(&self) -> Result<()> {
        let route = json!({
            "destination": {"type": "cidrv4", "value": FOREIGN_PODS},
            "nexthop": {"type": "ipv4", "value": "10.9.0.5"},
            "labels": {"kubernetes.io_cluster": "kubernetes", "ccm.k8s.rs_cluster-id": "another"},
        });
        self.project().table.add(route).map_err(|(_, why)| anyhow::anyhow!(why))?;
        let credential = self.create_credential(FOREIGN, "neighbour", "theirs")?;
        let metrics = json!({"credentialsRef": credential, "pushUrl": "https://metrics.example"});
        self.create_load_balancer(json!({
            "name": FOREIGN,
            "networks": [{"networkId": NETWORK, "role": "ROLE_LISTENERS_AND_TARGETS"}],
            "options": {"ephemeralAddress": true, "observability": {"metrics": metrics}},
            "listeners": [{"port": 80, "protocol": "PROTOCOL_TCP", "targetPool": "http"}],
            "targetPools": [{
                "name": "http",
                "targetPort": 30080,
                "targets": [{"displayName": "neighbour", "ip": "10.9.0.5"}],
            }],
        }))
    }

    async fn foreign(&self) -> Result<Value> {
        let route =
            self.table().into_iter().find(|route| route["destination"]["value"] == FOREIGN_PODS);
        let cloud = &self.project().balancers;
        let credentials = cloud.credentials.values().filter(|it| it.display_name == FOREIGN);
        Ok(json!({
            "route": route,
            "loadBalancer": cloud.by_name.get(FOREIGN).map(|balancer| &balancer.spec),
            "passwords": credentials.map(|it| &it.password).collect::<Vec<_>>(),
        }))
    }

    async fn rotate_credentials(&self) -> Result<()> {
        self.project().tokens.rotate();
        Ok(())
    }

    async fn revoke_old_credentials(&self) -> Result<()> {
        self.project().tokens.revoke_old();
        Ok(())
    }

    fn secrets(&self) -> Vec<String> {
        let key = RsaKey::registered().pkcs8_pem();
        // The lines before hold the public half.
        let private_line = key.lines().nth(10).unwrap_or(&key);
        let mut secrets =
            [private_line, tokens::TOKEN_SIGNATURE, STATIC_TOKEN].map(str::to_owned).to_vec();
        secrets.extend(self.credentials().into_values().map(|it| it.password));
        secrets
    }
}

fn machine(server: Server) -> Machine {
    let address = server.nics.into_iter().find_map(|nic| nic.ipv4).unwrap_or_default();
    Machine { name: server.name, address, provider_id: format!("stackit://{}", server.id) }
}

fn describe(balancer: &balancers::Balancer, services: &[Value]) -> Balancer {
    let spec = &balancer.spec;
    let mut uids = services.iter().map(objects::uid);
    let pools = spec.target_pools.iter().map(|pool| {
        pool.targets.iter().map(|target| target.display_name.clone()).collect::<BTreeSet<_>>()
    });
    Balancer {
        name: spec.name.clone(),
        owner: uids.find(|uid| spec.name.get(8..44) == Some(uid)).map(str::to_owned),
        address: Some(balancer.address().to_string()),
        ports: Some(spec.listeners.iter().map(|listener| listener.port).collect()),
        members: Some(pools.reduce(|all, pool| &all & &pool).unwrap_or_default()),
        sources: Some(spec.sources()),
    }
}
