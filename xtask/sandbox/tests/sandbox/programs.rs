use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use axum::http::{StatusCode, Uri};
use sandbox::programs::{Finder, Sites};
use sandbox::{Operation, Scratch, Server, Traffic, each};
use sha2::{Digest, Sha256};

fn checksum(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn archive(path: &str, content: &[u8]) -> Result<Vec<u8>> {
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (path, content) in [("release/README.md", &b"words"[..]), (path, content)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content)?;
    }
    Ok(archive.into_inner()?.finish()?)
}

/// Serves releases laid out as their makers do. The `kubelet` has been tampered with.
async fn makers(traffic: &Traffic, dir: &Scratch) -> Result<(Server, Finder)> {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let (etcd, etcd_file) =
        (archive("release/etcd", b"etcd")?, format!("etcd-v3.6.5-linux-{architecture}.tar.gz"));
    let (helm, helm_file) =
        (archive("release/helm", b"helm")?, format!("helm-v4.2.0-linux-{architecture}.tar.gz"));
    let kubernetes = format!("/k8s/v1.34.3/bin/linux/{architecture}");
    let etcd_sums =
        format!("{}  other.zip\n{}  {etcd_file}\n", checksum(b"other"), checksum(&etcd));
    let files: BTreeMap<String, Vec<u8>> = BTreeMap::from([
        (format!("{kubernetes}/kubectl"), b"kubectl".into()),
        (format!("{kubernetes}/kubectl.sha256"), checksum(b"kubectl").into()),
        (format!("{kubernetes}/kubelet"), b"something else".into()),
        (format!("{kubernetes}/kubelet.sha256"), checksum(b"kubelet").into()),
        ("/etcd/v3.6.5/SHA256SUMS".into(), etcd_sums.into()),
        (format!("/etcd/v3.6.5/{etcd_file}"), etcd),
        (
            format!("/helm/{helm_file}.sha256sum"),
            format!("{}  {helm_file}\n", checksum(&helm)).into(),
        ),
        (format!("/helm/{helm_file}"), helm),
    ]);
    let routes = axum::Router::new().fallback(async move |uri: Uri| {
        files.get(uri.path()).cloned().ok_or(StatusCode::NOT_FOUND)
    });
    let server = traffic.serve(routes, |_, _| Operation::read("get")).await?;
    let [kubernetes, etcd, helm, prometheus] =
        ["k8s", "etcd", "helm", "prometheus"].map(|site| format!("{}/{site}", server.url()));
    let sites = Sites { kubernetes, etcd, helm, prometheus };
    Ok((
        server,
        Finder { folders: vec![dir.path().into()], cache: dir.path().join("cache"), sites },
    ))
}

#[tokio::test]
async fn downloads_each_release_once_however_many_ask() -> Result<()> {
    let (traffic, dir) = (Traffic::default(), Scratch::new()?);
    let (_server, finder) = makers(&traffic, &dir).await?;
    let names = ["kubectl", "etcd", "helm"].repeat(4);
    for (name, path) in names.iter().zip(each(&names, |name| finder.find(name)).await?) {
        assert_eq!(std::fs::read_to_string(&path)?, *name);
        assert_eq!(path.metadata()?.permissions().mode() & 0o111, 0o111);
    }
    assert_eq!(traffic.total(), 6, "a checksum and a file for each of three programs");
    Ok(())
}

#[tokio::test]
async fn refuses_a_download_with_the_wrong_checksum_every_time() -> Result<()> {
    let (traffic, dir) = (Traffic::default(), Scratch::new()?);
    let (_server, finder) = makers(&traffic, &dir).await?;
    for _ in 0..2 {
        let error = format!("{:#}", finder.find("kubelet").await.unwrap_err());
        assert!(
            error.contains("put it on PATH") && error.contains(&checksum(b"kubelet")),
            "{error}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn prefers_an_installed_program_and_names_one_that_it_cannot_fetch() -> Result<()> {
    let (traffic, dir) = (Traffic::default(), Scratch::new()?);
    let (_server, finder) = makers(&traffic, &dir).await?;
    let installed = dir.write("etcd", "")?;
    std::fs::set_permissions(&installed, std::fs::Permissions::from_mode(0o755))?;
    assert_eq!(finder.find("etcd").await?, installed);
    assert!(
        finder
            .find("containerd")
            .await
            .unwrap_err()
            .to_string()
            .starts_with("containerd is not on PATH")
    );
    assert_eq!(traffic.total(), 0);
    Ok(())
}
