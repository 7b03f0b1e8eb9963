//! What the binary makes of its flags and cloud-config. No server is involved.

use std::net::TcpListener;

use anyhow::Result;
use ccm_core::testing::Harness;
use sandbox::{Invocation, Scratch};

use crate::BINARY;

/// As Harvester issues it.
const TEMPLATE: &str = "\
apiVersion: v1
kind: Config
clusters:
- cluster:
    server: http://SERVER/k8s/clusters/local
  name: default
contexts:
- context:
    cluster: default
    namespace: tenant
    user: default
  name: default
current-context: default
users:
- name: default
  user:
    token: top-secret
";

/// A kubeconfig whose server never responds, and the socket that keeps its port ours.
fn kubeconfig() -> Result<(String, TcpListener)> {
    let socket = TcpListener::bind("127.0.0.1:0")?;
    Ok((TEMPLATE.replace("SERVER", &socket.local_addr()?.to_string()), socket))
}

#[tokio::test]
async fn the_namespace_comes_from_the_context_however_the_file_was_saved() -> Result<()> {
    let (dir, (clean, _socket)) = (Scratch::new()?, kubeconfig()?);
    for (text, scope) in [
        (clean.clone(), "namespace tenant"),
        (
            format!("\u{feff}# from Rancher\n---\n{clean}\n").replace('\n', " \r\n"),
            "namespace tenant",
        ),
        (clean.replace("tenant", "\"tenant\" # ours"), "namespace tenant"),
        (clean.replace("    namespace: tenant\n", ""), "namespace default"),
        (clean.replace("tenant", "''"), "namespace default"),
    ] {
        let flag = format!("--cloud-config={}", dir.write("config", &text)?.display());
        assert_eq!(
            Harness::connect(&provider_harvester::Harvester, &[flag], &[]).await?.scope(),
            scope,
            "{text}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn bad_input_ends_the_process_with_its_cause() -> Result<()> {
    let (dir, (clean, _socket)) = (Scratch::new()?, kubeconfig()?);
    let config = |name, text: &str| {
        Ok::<_, anyhow::Error>(format!("--cloud-config={}", dir.write(name, text)?.display()))
    };
    let (good, cut) =
        (config("good", &clean)?, config("cut", &clean.replace("top-secret", "\"top-secret"))?);
    let (empty, absent) = (config("empty", "")?, format!("{good}-absent"));
    let guest = format!("--kubeconfig={}", dir.path().join("good").display());
    for (flags, causes) in [
        (vec![], vec!["--cloud-config is missing"]),
        (vec![&*absent], vec!["good-absent", "cannot be read"]),
        (vec![&*cut], vec!["cut", "line", "kubeconfig"]),
        (vec![&*empty], vec!["empty", "current-context"]),
        (
            vec![
                &*good,
                "--management-network=a/b/c",
                "--node-ip-cidr=0.0.0.0/0",
                "--node-exclude-ip-ranges=10.0.0.1,x",
            ],
            vec![
                "--management-network",
                "namespace/name",
                "--node-ip-cidr",
                r#"--node-exclude-ip-ranges: "x""#,
            ],
        ),
    ] {
        let invocation = Invocation::new(BINARY)
            .args(&[&guest, "--secure-port=0", "--show-full-help-on-error"])
            .args(&flags);
        let text = invocation.output().await?.expect_code(1)?.text();
        assert!(
            causes.iter().all(|cause| text.contains(cause)) && !text.contains("top-secret"),
            "{flags:?}: {text}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_token_says_when_it_ends_only_if_it_is_a_jwt_that_does() -> Result<()> {
    let (dir, (config, _socket)) = (Scratch::new()?, kubeconfig()?);
    for (token, end) in [
        ("e30.eyJleHAiOjE4OTM0NTYwMDB9.c2ln", Some("2030-01-01T00:00:00Z")),
        ("e30.e30.c2ln", None),
        ("top-secret", None),
    ] {
        let path = dir.write("config", config.replace("top-secret", token))?;
        let flags = [format!("--cloud-config={}", path.display())];
        let harness = Harness::connect(&provider_harvester::Harvester, &flags, &[]).await?;
        let expiry = harness.setup().kube_from_cloud_config().await?.token_expiry();
        assert_eq!(expiry.map(|it| it.to_string()).as_deref(), end, "{token}");
    }
    Ok(())
}
