//! Follows the guides to `hand-over`: a shell runs their commands as they are written.

use std::collections::VecDeque;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result, ensure};
use sandbox::objects::{self, KEEP_ADDRESS, merged};
use sandbox::scenarios::annotated;
use sandbox::{Access, ControlPlane, Controller, Invocation, Simulator, Stage};
use sandbox_cloudstack::{CloudStack, Variety};
use serde_json::{Value, json};

use crate::harm::running;

/// Someone who reads a guide, in the folder that has the cloud-config.
struct Reader<'a> {
    stage: &'a Stage<CloudStack>,
    blocks: VecDeque<String>,
}

impl<'a> Reader<'a> {
    async fn of(guide: &str, stage: &'a Stage<CloudStack>) -> Result<Self> {
        let folder = stage.files.path();
        symlink(sandbox::programs::find("kubectl").await?, folder.join("kubectl"))?;
        symlink(&stage.binary, folder.join("ccm-cloudstack"))?;
        let blocks = guide.split("```sh").skip(1).filter_map(|rest| rest.split("```").next());
        let reader = Self { stage, blocks: blocks.map(|it| it.replace("\n   ", "\n")).collect() };
        reader.use_contexts(&[("blue", &stage.cluster)])?;
        Ok(reader)
    }

    /// The first is the current context.
    fn use_contexts(&self, all: &[(&str, &ControlPlane)]) -> Result<()> {
        let (mut clusters, mut users, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
        for (name, it) in all {
            let ca = self.stage.files.write(&format!("{name}.pem"), it.ca_pem())?;
            let cluster = json!({"server": it.url(), "certificate-authority": ca});
            clusters.push(json!({"name": name, "cluster": cluster}));
            users.push(json!({"name": name, "user": {"token": it.admin_token()}}));
            contexts.push(json!({"name": name, "context": {"cluster": name, "user": name}}));
        }
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": all[0].0,
            "clusters": clusters, "users": users, "contexts": contexts,
        });
        self.stage.files.write("contexts", config.to_string()).map(drop)
    }

    /// Runs the next block, with each placeholder filled in, and returns what it printed.
    async fn next(&mut self, placeholders: &[(&str, &str)]) -> Result<String> {
        let block = self.blocks.pop_front().context("the guide has no more commands")?;
        let block = placeholders.iter().fold(block, |it, (name, value)| it.replace(name, value));
        let folder = self.stage.files.path().display().to_string();
        let shell = Invocation::new("/bin/sh")
            .args(&["-ec", &format!("cd \"$HOME\"{block}")])
            .env("HOME", &folder)
            .env("PATH", &folder)
            .env("KUBECONFIG", &format!("{folder}/contexts"));
        let output = shell.output().await?.expect_code(0)?;
        println!("{block}{}{}", output.stderr, output.stdout);
        Ok(output.stdout)
    }

    /// Checks that the guide is at its end, and that the cloud serves the Service at `address`.
    async fn ends_at(self, address: &str, service: Value, machine: &str) -> Result<()> {
        ensure!(self.blocks.is_empty(), "not followed: {:?}", self.blocks);
        assert_eq!(objects::ingress(&service), [address]);
        let balancers = self.stage.cloud.balancers(std::slice::from_ref(&service)).await?;
        let [balancer] = &balancers[..] else { panic!("{balancers:?}") };
        assert_eq!(balancer.owner.as_deref(), Some(objects::uid(&service)));
        assert_eq!(balancer.address.as_deref(), Some(address));
        assert_eq!(balancer.members, Some([machine.to_owned()].into()));
        assert_eq!(crate::harm::acquired(self.stage), [address]);
        Ok(())
    }
}

/// Another cluster in the same cloud, with its controller and its ID.
async fn green(stage: &Stage<CloudStack>) -> Result<(ControlPlane, Controller, String)> {
    let cluster = stage.cluster.another().await?;
    let kubeconfig = cluster.identity(&stage.cloud.rbac()).await?.kubeconfig.display().to_string();
    let flags =
        ["--leader-elect=false", "--cluster-name=green", &format!("--kubeconfig={kubeconfig}")];
    let controller = stage.invocation(Access::Valid).args(&flags).spawn()?;
    cluster.add_node(&stage.cloud.node(&stage.cloud.add_machine("g1").await?)).await?;
    cluster.initialized("g1").await?;
    let id = objects::uid(&cluster.service("kubernetes").await?).to_owned();
    Ok((cluster, controller, id))
}

#[tokio::test]
async fn moving_an_address_to_another_namespace() -> Result<()> {
    let (stage, _controller) = running(Variety::V4_22).await?;
    for name in ["ingress-nginx", "gateway"] {
        stage.cluster.create("/api/v1/namespaces", &json!({"metadata": {"name": name}})).await?;
    }
    stage.add_service("web", json!({"metadata": {"namespace": "ingress-nginx"}})).await?;
    let address = stage.cluster.served("ingress-nginx/web").await?;

    let mut reader =
        Reader::of(include_str!("../../../docs/guides/move-address.md"), &stage).await?;
    assert!(reader.next(&[]).await?.contains(&address));
    reader.next(&[]).await?;
    reader.next(&[]).await?;
    assert!(reader.next(&[]).await?.contains(&address));
    reader.ends_at(&address, stage.cluster.service("gateway/edge").await?, "w1").await
}

#[tokio::test]
async fn rebuilding_a_cluster_blue_green() -> Result<()> {
    let (stage, _controller) = running(Variety::V4_22).await?;
    let (green, _greens_controller, id) = green(&stage).await?;
    stage.add_service("web", Value::Null).await?;
    let address = stage.cluster.served("web").await?;
    let manifest = merged(stage.cloud.service("web"), annotated(json!({KEEP_ADDRESS: "true"})));
    let manifest = merged(manifest, json!({"apiVersion": "v1", "kind": "Service"}));
    stage.files.write("web.yaml", manifest.to_string())?;

    let mut reader = Reader::of(include_str!("../../../docs/guides/blue-green.md"), &stage).await?;
    reader.use_contexts(&[("blue", &stage.cluster), ("green", &green)])?;
    assert!(reader.next(&[]).await?.contains(&address));
    assert!(reader.next(&[]).await?.contains(&id));
    reader.next(&[("GREEN_ID", &id)]).await?;
    assert!(reader.next(&[]).await?.contains(&address));
    stage.cloud.remove_machine("w1").await?;
    let clusters = reader.next(&[]).await?;
    assert!(clusters.contains(&id) && clusters.contains("Found 1 cluster."), "{clusters}");
    reader.ends_at(&address, green.service("web").await?, "g1").await
}

#[tokio::test]
async fn restoring_a_cluster_from_a_backup() -> Result<()> {
    let (stage, controller) = running(Variety::V4_22).await?;
    stage.add_service("web", Value::Null).await?;
    stage.add_service("other", Value::Null).await?;
    let (address, old) = (stage.cluster.served("web").await?, stage.cluster_id().await?);
    let mut reader = Reader::of(include_str!("../../../docs/guides/restore.md"), &stage).await?;
    reader.next(&[]).await?;
    stage.planned_nothing().await?;
    drop(controller);
    stage.cluster.stop_api_server();
    stage.cloud.remove_machine("w1").await?;

    let (green, _controller, new) = green(&stage).await?;
    reader.use_contexts(&[("green", &green)])?;
    let found = reader.next(&[]).await?;
    assert!(found.contains(&format!("dead   {old}")) && found.contains(&new), "{found}");
    let ids = [("OLD_ID", &*old), ("NEW_ID", &*new)];
    reader.next(&ids).await?;
    assert!(reader.next(&ids).await?.contains(&address));
    reader.next(&ids).await?;
    reader.ends_at(&address, green.service("web").await?, "g1").await
}
