//! Who gets metrics: by client certificate, and on a real API server's word.

use sandbox::{ControlPlane, Identity, Scratch, until};

use super::*;

const ACCOUNT: &str =
    "{apiVersion: v1, kind: ServiceAccount, metadata: {name: NAME, namespace: kube-system}}";
const REVIEWS: &str = "
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [''], resources: [configmaps], verbs: [get]}";

/// A service account with these rules, which the group of the same name also has.
async fn account(cluster: &ControlPlane, name: &str, rules: &str) -> Identity {
    let manifest = format!(
        "{ACCOUNT}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{name: NAME}}
rules: {rules}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{name: NAME}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: NAME}}
subjects: [{{kind: ServiceAccount, name: NAME, namespace: kube-system}}, {{kind: Group, name: NAME}}]"
    );
    cluster.identity(&manifest.replace("NAME", name)).await.unwrap()
}

async fn start_as(identity: &Identity, flags: &[&str]) -> Result<Server> {
    let [authentication, authorization] = ["authentication", "authorization"]
        .map(|step| format!("--{step}-kubeconfig={}", identity.kubeconfig.display()));
    Server::start(&[&[authentication.as_str(), &authorization], flags].concat()).await
}

#[tokio::test]
async fn a_client_certificate_counts_only_if_the_current_authority_vouches_for_it() {
    let (dir, authority, stranger) = (Scratch::new().unwrap(), Authority::new(), Authority::new());
    let flag =
        format!("--client-ca-file={}", dir.write("ca.crt", authority.0.pem()).unwrap().display());
    let server = Server::start(&[&flag]).await.unwrap();
    let admin = authority.issue("admin", "system:masters");
    assert!(fetch(server.get_as(&admin, "/metrics")).await.1.contains(METRIC));
    let (code, why) = fetch(server.get_as(&authority.issue("guest", "guests"), "/metrics")).await;
    assert!(code == 403 && why.contains("guest"), "{why}");
    assert_eq!(
        status(server.get("/metrics").header("x-remote-group", "system:masters")).await,
        403
    );

    let foreign = stranger.issue("admin", "system:masters");
    let expired = authority.issue_with("admin", "system:masters", |params| {
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    });
    let for_servers = authority.issue_with("admin", "system:masters", |params| {
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    });
    for bad in [&foreign, &expired, &for_servers] {
        assert_eq!(status(server.get_as(bad, "/healthz")).await, 401, "even on an open path");
    }

    dir.write("ca.crt", stranger.0.pem()).unwrap();
    let accepted = || async { Ok(status(server.get_as(&foreign, "/metrics")).await == 200) };
    until("the new authority counts", accepted).await.unwrap();
    assert_eq!(status(server.get_as(&admin, "/metrics")).await, 401);
}

#[tokio::test]
async fn the_api_server_decides_who_gets_metrics() {
    let (dir, authority) = (Scratch::new().unwrap(), Authority::new());
    let client_ca =
        format!("--client-ca-file={}", dir.write("ca.crt", authority.0.pem()).unwrap().display());
    let cluster = ControlPlane::start_with(&[&client_ca]).await.unwrap();
    let scraper =
        account(&cluster, "scraper", "[{nonResourceURLs: [/metrics], verbs: [get]}]").await;
    let nobody = account(&cluster, "nobody", "[]").await;
    let reviewer = account(&cluster, "reviewer", REVIEWS).await;
    let published = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
    cluster
        .wait_for(published, "has the CA", |map| map["data"]["client-ca-file"].is_string())
        .await
        .unwrap();

    let for_an_hour = [
        "--authentication-token-webhook-cache-ttl=1h",
        "--authorization-webhook-cache-authorized-ttl=1h",
        "--authorization-webhook-cache-unauthorized-ttl=0",
    ];
    let server = start_as(&reviewer, &for_an_hour).await.unwrap();
    let scrape = |server: &Server| server.get("/metrics").bearer_auth(&scraper.token);
    assert!(fetch(scrape(&server)).await.1.contains(METRIC));
    assert_eq!(status(server.get("/configz").bearer_auth(&scraper.token)).await, 403);
    assert_eq!(
        status(server.get_as(&authority.issue("prometheus", "scraper"), "/metrics")).await,
        200
    );
    for (request, expected) in [
        (server.get("/metrics"), 403),
        (server.get("/metrics").bearer_auth(&nobody.token), 403),
        (server.get_as(&authority.issue("guest", "guests"), "/metrics"), 403),
        (server.get("/metrics").bearer_auth("made-up"), 401),
        (server.get("/healthz").bearer_auth("made-up"), 401),
    ] {
        let (code, body) = fetch(request).await;
        assert!(
            code == expected && !body.contains(METRIC),
            "{code} in place of {expected}: {body}"
        );
    }

    // The Go manifests' roles grant neither review, and not always the ConfigMap.
    let refused = start_as(&nobody, &[]).await.unwrap_err().to_string();
    assert!(
        refused.contains("403") && refused.contains("--authentication-skip-lookup"),
        "{refused}"
    );
    for flag in ["--authentication-skip-lookup", "--authentication-tolerate-lookup-failure"] {
        let server = start_as(&nobody, &[flag]).await.unwrap();
        assert_eq!(status(server.get("/healthz").bearer_auth(&scraper.token)).await, 200);
        assert_eq!(status(scrape(&server)).await, 403);
    }

    cluster.stop_api_server();
    assert_eq!(status(scrape(&server)).await, 200, "both decisions are remembered");
    assert_eq!(status(server.get("/metrics").bearer_auth(&nobody.token)).await, 503);
    let started_meanwhile = start_as(&reviewer, &[]).await.unwrap();
    assert_eq!(status(started_meanwhile.get("/healthz")).await, 200);
}
