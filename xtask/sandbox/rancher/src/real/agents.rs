//! The hosts' side of a real server.
//!
//! Cattle's simulated agents start containers, but report no hostname, address or health. Those
//! reports are sent from here, as the messages that a real host's agents send.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox::objects::text;
use sandbox::until_ok;
use serde_json::{Value, json};

use crate::Key;
use crate::client::Client;

const SIMULATOR: &str = "io.cattle.platform.agent.connection.simulator.AgentConnectionSimulator";
const HEALTH_CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Agents {
    /// Only an account of the kind `superadmin` may make an agent, or speak for one.
    pub superadmin: Client,
    pub environment: String,
}

impl Agents {
    /// Registers a host, and returns its row once that shows the address.
    pub async fn add_host(&self, hostname: &str, address: &str) -> Result<Value> {
        let row: u64 = self.environment.trim_start_matches("1a").parse()?;
        let data = json!({"agentResourcesAccountId": row, SIMULATOR: {"hosts": 0}});
        let uri = format!("sim://{}", sandbox::uuid());
        let agent = json!({"kind": "registeredAgent", "uri": uri, "data": data});
        self.report_host(&self.superadmin.create("agents", agent).await?, hostname, address).await
    }

    /// Cattle copies an address to the host's row at the report after the one that brought it.
    pub async fn report_host(&self, agent: &str, hostname: &str, address: &str) -> Result<Value> {
        let uuid = format!("host-of-{agent}");
        let labels = json!({"io.rancher.host.region": "north", "io.rancher.host.zone": "north-a"});
        until_ok(&format!("{hostname} is active at {address}"), || async {
            // Cattle skips a report that is the same as an earlier one.
            let serial = sandbox::uuid().to_string();
            let resources = json!([
                {"type": "host", "kind": "sim", "uuid": uuid, "hostname": hostname, "labels": labels},
                {"type": "storagePool", "kind": "sim", "uuid": format!("{uuid}-pool"), "hostUuid": uuid},
                {"type": "ipAddress", "uuid": address, "hostUuid": uuid, "serial": serial},
            ]);
            let reply =
                json!({"name": "ping.reply", "resourceId": agent, "data": {"resources": resources}});
            self.superadmin.post("publish", reply).await?;
            tokio::time::sleep(Duration::from_millis(200)).await;
            let host = self.superadmin.list("hosts", &format!("agentId={agent}")).await?.pop();
            let host = host.context("there is no host")?;
            ensure!(host["state"] == "active" && host["agentIpAddress"] == address, "{host}");
            Ok(host)
        })
        .await
    }

    /// Runs for ever. Cattle replaces a container that nobody has found healthy within a minute.
    pub async fn check_health(self) {
        loop {
            tokio::time::sleep(HEALTH_CHECK_PERIOD).await;
            let filters = format!("accountId={}&healthState_ne=healthy", self.environment);
            // The server may be down or the container gone, and then the next round tries again.
            let checks = self.superadmin.list("healthcheckinstancehostmaps", &filters).await;
            for check in checks.unwrap_or_default() {
                self.report_healthy(&check).await.ok();
            }
        }
    }

    /// Cattle takes the report from any container that has an agent, as a balancer's own has.
    async fn report_healthy(&self, check: &Value) -> Result<()> {
        let read = async |kind, id| self.superadmin.get(&format!("{kind}/{}", text(id))).await;
        let container = read("instances", &check["instanceId"]).await?;
        ensure!(container["state"] == "running", "the container does not run");
        let agent = read("agents", &container["agentId"]).await?;
        let filter = format!("kind=agentApiKey&accountId={}", text(&agent["accountId"]));
        let key = self.superadmin.list("credentials", &filter).await?.pop().context("no key")?;
        let report = json!({
            "healthcheckUuid": check["uuid"], "reportedHealth": "UP",
            "externalTimestamp": sandbox::now().as_second(),
        });
        self.superadmin.with_key(Key::of(&key)).post("serviceevents", report).await.map(drop)
    }
}
