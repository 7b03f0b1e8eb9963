//! The single changes that the exhaustive run records, and then replays with a fault at each call.

use anyhow::{Context, Result};
use sandbox::objects::{ADDRESS_NAME, KEEP_ADDRESS, merged, source_ranges, uid};
use sandbox::scenarios::{annotated, moved_port};
use sandbox::{Machine, Naming, SERVICES, Simulator, lock};
use serde_json::{Value, json};

use super::world::World;

/// A Node's route, where the cloud has routes, comes and goes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Scenario {
    Create,
    EditPort,
    EditRanges,
    Delete,
    Share,
    Keep,
    Inherit,
    NodeJoins,
    NodeMoves,
    NodeIsLost,
}

/// The objects of one case. Their names are new on the stage, which may have seen other cases.
pub struct Case<'a> {
    pub world: &'a World<'a>,
    pub serial: usize,
    pub machines: Vec<Machine>,
}

impl Scenario {
    pub fn applies_to(self, cloud: &dyn Simulator) -> bool {
        match self {
            Self::EditRanges => cloud.abilities().source_ranges,
            Self::Share => cloud.naming() == Naming::Shared,
            Self::Keep | Self::Inherit => cloud.naming() != Naming::None,
            Self::NodeIsLost => cloud.abilities().removals,
            _ => true,
        }
    }

    /// What must have settled before the change. No fault is injected yet.
    pub async fn prepare(self, case: &mut Case<'_>) -> Result<()> {
        if matches!(self, Self::NodeMoves | Self::NodeIsLost) {
            case.join().await?;
        }
        match self {
            Self::Create => Ok(()),
            Self::Share | Self::Keep => case.create("web", case.named(80)).await,
            Self::Inherit => {
                case.create("web", case.named(80)).await?;
                let cluster = &case.world.stage.cluster;
                cluster.served(&case.name("web")).await?;
                cluster.remove_service(&case.name("web")).await
            }
            _ => case.create("web", json!({})).await,
        }
    }

    pub async fn change(self, case: &mut Case<'_>) -> Result<()> {
        let (world, web) = (case.world, case.name("web"));
        let (cluster, cloud) = (&world.stage.cluster, &world.stage.cloud);
        match self {
            Self::Create => case.create("web", json!({})).await,
            Self::Share | Self::Inherit => case.create("shop", case.named(443)).await,
            Self::Delete | Self::Keep => cluster.delete(&format!("{SERVICES}/{web}")).await,
            Self::EditPort => {
                let patch = moved_port(&cluster.service(&web).await?);
                cluster.patch_service(&web, &patch).await.map(drop)
            }
            Self::EditRanges => {
                let (service, patch) = (cluster.service(&web).await?, restricted("100.64.1.0/24"));
                lock(&world.ledger).edits_ranges(uid(&service), source_ranges(&patch));
                cluster.patch_service(&web, &patch).await.map(drop)
            }
            Self::NodeJoins => case.join().await,
            Self::NodeMoves => {
                let Machine { name, address, .. } = case.machines.pop().context("no machine")?;
                lock(&world.ledger).retired_addresses.insert(address);
                case.machines.push(cloud.readdress_machine(&name).await?);
                Ok(())
            }
            Self::NodeIsLost => case.destroy().await.map(drop),
        }
    }
}

fn restricted(range: &str) -> Value {
    json!({"spec": {"loadBalancerSourceRanges": [range]}})
}

impl Case<'_> {
    fn name(&self, role: &str) -> String {
        format!("{role}-{}", self.serial)
    }

    fn named(&self, port: u16) -> Value {
        let annotations = json!({ADDRESS_NAME: self.name("address"), KEEP_ADDRESS: "true"});
        merged(annotated(annotations), json!({"spec": {"ports": [{"port": port}]}}))
    }

    async fn create(&self, role: &str, mut patch: Value) -> Result<()> {
        let stage = self.world.stage;
        if stage.cloud.abilities().source_ranges {
            patch = merged(patch, restricted("100.64.0.0/24"));
        }
        let service = stage.add_service(&self.name(role), patch).await?;
        lock(&self.world.ledger).created(service);
        Ok(())
    }

    async fn join(&mut self) -> Result<()> {
        self.machines.push(self.world.stage.join(&self.name("node")).await?);
        Ok(())
    }

    /// Destroys the newest machine, and returns its name.
    pub async fn destroy(&mut self) -> Result<String> {
        let Machine { name, address, .. } = self.machines.pop().context("no machine")?;
        lock(&self.world.ledger).destroyed.insert(name.clone());
        lock(&self.world.ledger).retired_addresses.insert(address);
        self.world.stage.cloud.remove_machine(&name).await?;
        self.world.stage.cluster.set_ready(&name, false).await?;
        Ok(name)
    }
}
