use anyhow::Result;
use sandbox::{objects, until};
use serde_json::{Value, json};

use super::cloud::World;
use super::{Fixture, ROLE};
use crate::Error;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";
const ELECT: &[&str] = &["--leader-elect", "--leader-elect-retry-period=100ms"];

impl Fixture {
    async fn lease_reads(&self, least: usize) -> Result<()> {
        self.cluster.clear_requests()?;
        let is_read =
            |request: &&sandbox::Request| request.resource == "leases" && request.verb == "get";
        until("the Lease is read", || async {
            Ok(self.cluster.requests()?.iter().filter(is_read).count() >= least)
        })
        .await
    }

    async fn transition(&self, number: u32) -> Result<Value> {
        let is_taken = |lease: &Value| {
            lease["spec"]["leaseTransitions"] == number && lease["spec"]["holderIdentity"] != ""
        };
        self.cluster.wait_for(LEASE, "changes hands", is_taken).await
    }
}

#[tokio::test]
async fn one_replica_leads_at_a_time() -> Result<()> {
    let fixture = Fixture::start().await?;
    let cluster = &fixture.cluster;

    // A Go leader whose clock is years behind is alive all the same.
    let spec = json!({"holderIdentity": "go", "leaseDurationSeconds": 600, "renewTime": "2020-01-01T00:00:00.000000Z", "leaseTransitions": 4});
    let metadata = json!({"name": "cloud-controller-manager", "labels": {"kept": "yes"}});
    cluster.create(LEASES, &json!({"metadata": metadata, "spec": spec})).await?;
    let first = fixture.run(ELECT)?;
    fixture.lease_reads(5).await?;
    assert!(
        cluster
            .requests()?
            .iter()
            .all(|request| request.resource == "leases" && request.verb == "get")
    );
    assert_eq!(fixture.count("task"), 0);

    // It falls silent, and its own duration counts.
    cluster.patch(LEASE, &json!({"spec": {"leaseDurationSeconds": 1}})).await?;
    let lease = fixture.transition(5).await?;
    assert_eq!(
        (&lease["spec"]["leaseDurationSeconds"], &lease["metadata"]["labels"]["kept"]),
        (&json!(15), &json!("yes"))
    );
    cluster.wait_event("cloud-controller-manager", "became leader").await?;

    // A stopping leader finishes its write, and only then lets go.
    let second = fixture.run(ELECT)?;
    fixture.world().held.insert("apply web".into());
    cluster.add_service(&objects::service("web")).await?;
    fixture.until("the write begins", |world| world.count("apply web") == 1).await?;
    first.signals.stop.cancel();
    fixture.lease_reads(3).await?;
    assert_eq!(
        cluster.get(LEASE).await?["spec"]["holderIdentity"],
        lease["spec"]["holderIdentity"]
    );
    fixture.world().held.clear();
    first.end().await?;
    assert_ne!(
        cluster.get(LEASE).await?["spec"]["holderIdentity"],
        lease["spec"]["holderIdentity"]
    );
    assert_eq!(objects::ingress(&cluster.service("web").await?).len(), 1);
    fixture.transition(6).await?;

    // A leader that finds a rival in its place ends at once.
    cluster.patch(LEASE, &json!({"spec": {"holderIdentity": "rival"}})).await?;
    assert!(second.end().await.unwrap_err().to_string().contains("lost the Lease"));

    // So does one that cannot renew.
    cluster.delete(LEASE).await?;
    let third = fixture.run(&[ELECT, &["--leader-elect-renew-deadline=3s"]].concat())?;
    fixture.transition(0).await?;
    cluster.stop_api_server();
    assert!(third.end().await.unwrap_err().to_string().contains("lost the Lease"));
    Ok(())
}

#[tokio::test]
async fn a_reload_takes_a_good_file_and_keeps_the_scope() -> Result<()> {
    let fixture = Fixture::start().await?;
    fixture.world().fail("connect", Error::transient("not yet"));
    let _replica = fixture.run(&[])?;
    fixture.until("it tries to connect", |world| world.count("connect") > 0).await?;
    fixture.world().failures.clear();
    fixture.join("w1", "10.0.0.1").await?;
    for (text, result, tasks) in [
        ("junk", "failed", 1),
        ("project-b", "refused", 1),
        ("\u{feff}project-a new-key\r\n", "applied", 2),
    ] {
        std::fs::write(fixture.config(), text)?;
        let counted = format!("ccm_config_reloads_total{{result=\"{result}\"}} 1");
        fixture
            .until(result, |world| world.has_metric(&counted) && world.count("task") == tasks)
            .await?;
    }
    // Once to initialise it, once to try the new file, and once after that was taken.
    let is_looked_up_again = |world: &World| world.count("lookup w1") == 3;
    fixture.until("every Node is looked at again", is_looked_up_again).await?;

    // The watches outlive the API server.
    fixture.cluster.restart_api_server().await?;
    fixture.join("w2", "10.0.0.2").await.map(drop)
}

#[tokio::test]
async fn each_controller_can_have_an_account_of_its_own() -> Result<()> {
    let own_rights = r#"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: base}
rules:
  - {apiGroups: [""], resources: [nodes, services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [serviceaccounts, serviceaccounts/token], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: base}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: base}
subjects: [{kind: ServiceAccount, name: ccm, namespace: kube-system}]
"#;
    let accounts = "subjects: [{kind: ServiceAccount, name: node-controller, namespace: kube-system}, \
                    {kind: ServiceAccount, name: service-controller, namespace: kube-system}]";
    let (role, _) = ROLE.split_once("subjects:").unwrap();
    let fixture = Fixture::with_role(&[role, accounts, own_rights].concat()).await?;
    let (cluster, _replica) =
        (&fixture.cluster, fixture.run(&["--use-service-account-credentials"])?);
    fixture.join("w1", "10.0.0.1").await?;
    cluster.add_service(&objects::service("web")).await?;
    cluster.served("web").await?;

    let writer = |resource: &str| {
        Some(cluster.writes().ok()?.into_iter().find(|write| write.resource == resource)?.user)
    };
    assert_eq!(
        writer("nodes/status").unwrap(),
        "system:serviceaccount:kube-system:node-controller"
    );
    assert_eq!(
        writer("services/status").unwrap(),
        "system:serviceaccount:kube-system:service-controller"
    );
    Ok(())
}
