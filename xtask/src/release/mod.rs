//! `cargo xtask release`: all that a user needs to install any provider without Rust.

mod sbom;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use sandbox::objects::merged;
use serde_json::json;

use crate::chart::{self, package};
use crate::image::{self, Binary, Blob, Name, Platform, Repository};
use crate::provider::Provider;

/// Pushes every image and chart, and writes binaries, manifests, SBOMs and checksums to target/dist
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to push, with the credentials of `docker login`
    #[arg(long, value_name = "HOST/PATH")]
    registry: String,
    /// The architectures to build for
    #[arg(long, value_delimiter = ',', default_value = "amd64,arm64")]
    platforms: Vec<Platform>,
    /// Only these providers [default: all]
    #[arg(long, value_delimiter = ',')]
    providers: Vec<Provider>,
}

pub async fn run(Args { registry, mut platforms, providers }: Args) -> Result<()> {
    let providers = if providers.is_empty() { Provider::value_variants() } else { &providers };
    platforms.sort();
    platforms.dedup();
    // Whatever can fail before the long build does.
    let missing = platforms.iter().filter_map(|platform| platform.require_tools().err());
    let missing = missing.map(|error| format!("{error:#}\n")).collect::<String>();
    ensure!(missing.is_empty(), "{missing}`--platforms amd64` builds for one architecture only");
    sandbox::programs::find("helm").await?;
    let destination = Destination::new(&registry)?;
    Repository::open(&destination.image(providers[0])?).await?;

    let mut binaries = vec![Vec::new(); providers.len()];
    for platform in &platforms {
        let built = image::compile(providers, platform.triple())?;
        binaries.iter_mut().zip(built).for_each(|(all, binary)| all.push(binary));
    }
    let (folder, mut digests) = (crate::target_dir().join("dist"), String::new());
    fs::remove_dir_all(&folder).ok();
    fs::create_dir_all(&folder)?;
    for (&provider, binaries) in providers.iter().zip(binaries) {
        digests += &destination.push(provider, &binaries, &folder).await?;
        for (&platform, binary) in platforms.iter().zip(binaries) {
            let name = format!("{}-linux-{}", provider.binary_name(), platform.name());
            fs::copy(binary, folder.join(&name))?;
            fs::write(folder.join(name + ".cdx.json"), sbom::of(provider, platform)?)?;
        }
        fs::write(
            folder.join(provider.binary_name() + ".yaml"),
            manifest(provider, &folder).await?,
        )?;
    }
    fs::write(folder.join("digests.txt"), &digests)?;
    fs::write(folder.join("SHA256SUMS"), checksums(&folder)?)?;
    println!("Pushed:\n{digests}The files are in {}", folder.display());
    Ok(())
}

/// A registry, and a path in it.
pub struct Destination(String);

impl Destination {
    pub fn new(registry: &str) -> Result<Self> {
        let destination = Self(registry.trim_end_matches('/').to_owned());
        let name = destination.image(Provider::Darvaza).context("--registry")?;
        ensure!(!name.is_local(), "--registry must start with a host, as in registry.example/team");
        Ok(destination)
    }

    fn image(&self, provider: Provider) -> Result<Name> {
        Name::parse(Some(&format!("{}/{}", self.0, provider.binary_name())), "")
    }

    pub fn chart(&self, provider: Provider) -> Result<Name> {
        Name::parse(Some(&format!("{}/charts/{}", self.0, provider.binary_name())), "")
    }

    /// Pushes an image of each binary under one index, and then the chart, whose archive it also
    /// leaves in `folder`. Returns a line with the name and digest of each.
    pub async fn push(
        &self,
        provider: Provider,
        binaries: &[PathBuf],
        folder: &Path,
    ) -> Result<String> {
        let (name, mut images) = (self.image(provider)?, Vec::new());
        let repository = Repository::open(&name).await?;
        for binary in binaries {
            let image = image::of(provider, Binary::read(binary)?)?;
            repository.push_blobs([&image.layer, &image.config]).await?;
            repository.push_untagged(&image.manifest).await?;
            images.push(image);
        }
        let index = Blob::index(&images);
        repository.push_tagged(&index).await?;

        let archive =
            package::provider(provider.name(), &format!("{}/{}", name.registry, name.repository))?;
        fs::write(folder.join(package::file_name(provider.name())), &archive)?;
        let layer = Blob::new("application/vnd.cncf.helm.chart.content.v1.tar+gzip", archive);
        let config = package::metadata(provider.name())?.to_string();
        let config = Blob::new("application/vnd.cncf.helm.config.v1+json", config);
        let (chart, manifest) =
            (self.chart(provider)?, Blob::manifest(&config, &layer, &BTreeMap::new()));
        let repository = Repository::open(&chart).await?;
        repository.push_blobs([&layer, &config]).await?;
        repository.push_tagged(&manifest).await?;
        Ok(format!("{name}@{}\n{chart}@{}\n", index.digest, manifest.digest))
    }
}

/// The chart in `folder`, rendered for `kubectl apply`. It reads the Secret `cloud-config`.
async fn manifest(provider: Provider, folder: &Path) -> Result<String> {
    let patch = json!({"cloudConfig": {"secretName": "cloud-config"}, "kube-vip": null});
    // Unlike Helm, `kubectl apply` cannot look up what an earlier release has, and keep it.
    let as_before = match provider {
        Provider::Harvester => json!({"kube-vip": {"env": {"svc_election": false}}}),
        Provider::Darvaza => json!({"leaseName": "cloud-controller-manager", "securePort": 10258}),
        _ => json!({}),
    };
    let values = merged(merged(chart::minimal_values(provider.name())?, patch), as_before);
    let archive = folder.join(package::file_name(provider.name()));
    chart::helm_at(&["template", "ccm"], &archive, &values).await
}

/// As `sha256sum --check` reads them.
fn checksums(folder: &Path) -> Result<String> {
    let mut lines = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().into_string().map_err(|name| anyhow!("{name:?}"))?;
        let sum = image::digest(&fs::read(folder.join(&name))?).replace("sha256:", "");
        lines.insert(name.clone(), format!("{sum}  {name}\n"));
    }
    Ok(lines.into_values().collect())
}
