//! Downloading a program from its makers, checked against the checksum that they publish.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::{ETCD_RELEASE, HELM_RELEASE, KUBERNETES, Maker, PROMETHEUS_RELEASE};

/// Where each maker's releases are.
#[derive(Clone, Debug)]
pub struct Sites {
    /// Of Kubernetes.
    pub kubernetes: String,
    /// Of etcd.
    pub etcd: String,
    /// Of Helm.
    pub helm: String,
    /// Of Prometheus.
    pub prometheus: String,
}

impl Default for Sites {
    fn default() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io/release".into(),
            etcd: "https://github.com/etcd-io/etcd/releases/download".into(),
            helm: "https://get.helm.sh".into(),
            prometheus: "https://github.com/prometheus/prometheus/releases/download".into(),
        }
    }
}

/// The bytes of the program `name`.
pub(super) async fn download(
    client: &reqwest::Client,
    sites: &Sites,
    maker: Maker,
    name: &str,
) -> Result<Vec<u8>> {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let (folder, file, sums) = match maker {
        Maker::Kubernetes => {
            let folder = format!("{}/v{KUBERNETES}/bin/linux/{architecture}", sites.kubernetes);
            (folder, name.to_owned(), format!("{name}.sha256"))
        }
        Maker::Etcd => {
            let file = format!("etcd-v{ETCD_RELEASE}-linux-{architecture}.tar.gz");
            (format!("{}/v{ETCD_RELEASE}", sites.etcd), file, "SHA256SUMS".to_owned())
        }
        Maker::Helm => {
            let file = format!("helm-v{HELM_RELEASE}-linux-{architecture}.tar.gz");
            (sites.helm.clone(), file.clone(), format!("{file}.sha256sum"))
        }
        Maker::Prometheus => {
            let file = format!("prometheus-{PROMETHEUS_RELEASE}.linux-{architecture}.tar.gz");
            (
                format!("{}/v{PROMETHEUS_RELEASE}", sites.prometheus),
                file,
                "sha256sums.txt".to_owned(),
            )
        }
    };
    let sums = String::from_utf8(fetch(client, &format!("{folder}/{sums}")).await?)?;
    let expected = checksum_of(&file, &sums)
        .with_context(|| format!("{folder} publishes no checksum for {file}"))?;
    let content = fetch(client, &format!("{folder}/{file}")).await?;
    let actual: String =
        Sha256::digest(&content).iter().map(|byte| format!("{byte:02x}")).collect();
    ensure!(
        actual == expected,
        "{folder}/{file} has the checksum {actual}, but its makers publish {expected}"
    );
    if file == name { Ok(content) } else { unpack(&content, name) }
}

async fn fetch(client: &reqwest::Client, url: &str) -> Result<Vec<u8>> {
    Ok(client.get(url).send().await?.error_for_status()?.bytes().await?.into())
}

/// Reads `sha256sum` output, or a bare checksum.
fn checksum_of<'a>(file: &str, sums: &'a str) -> Option<&'a str> {
    sums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|_| words.next().is_none_or(|name| name == file))
    })
}

fn unpack(archive: &[u8], name: &str) -> Result<Vec<u8>> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(name) {
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            return Ok(content);
        }
    }
    anyhow::bail!("the archive holds no {name}")
}
