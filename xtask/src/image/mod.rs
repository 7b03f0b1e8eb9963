//! `cargo xtask image`: a provider's container image, made with no engine and no base image.

mod binary;
mod contents;
mod credentials;
mod name;
mod oci;
mod push;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

pub use binary::{Binary, compile};
pub use contents::go_command;
pub use name::Name;
pub use oci::{Contents, File, Image};

use crate::provider::Provider;

const MIB: f64 = 1024.0 * 1024.0;
/// A promise to users, kept by refusing to build anything larger.
const LARGEST_MIB: f64 = 7.0;

/// Builds a provider's container image into target/images, with no Docker engine
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// The image's name, as in registry.example/team/ccm:v1, or only its tag
    #[arg(long, value_name = "NAME")]
    tag: Option<String>,
    /// Build for this Rust target, such as aarch64-unknown-linux-gnu
    #[arg(long, value_name = "TRIPLE")]
    target: Option<String>,
    /// Pack this static binary instead of building one
    #[arg(long, value_name = "PATH", conflicts_with = "target")]
    binary: Option<PathBuf>,
    /// Push to the registry that --tag names, with the credentials of `docker login`
    #[arg(long, requires = "tag")]
    push: bool,
}

/// Builds an image under its local name, and returns the path of its archive.
pub async fn build(provider: Provider, binary: Option<PathBuf>) -> Result<PathBuf> {
    run(Args { provider, tag: None, target: None, binary, push: false }).await
}

pub fn archive_path(provider: Provider) -> PathBuf {
    crate::target_dir().join("images").join(provider.binary_name()).with_extension("tar")
}

pub async fn run(args: Args) -> Result<PathBuf> {
    let provider = args.provider;
    let name = Name::parse(args.tag.as_deref(), &provider.binary_name())?;
    ensure!(
        !args.push || !name.is_local(),
        "--push needs a registry in --tag, as in --tag registry.example/team/ccm:v1"
    );
    let binary = Binary::read(&match &args.binary {
        Some(path) => path.clone(),
        None => compile(provider, args.target.as_deref())?,
    })?;
    let image = Image::new(contents::of(provider, binary))?;
    let archive = image.archive(&name)?;
    let size = archive.len() as f64 / MIB;
    ensure!(size <= LARGEST_MIB, "the image takes {size:.1} MiB; the limit is {LARGEST_MIB} MiB");

    let path = archive_path(provider);
    fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| fs::write(&path, archive))
        .with_context(|| format!("writing {}", path.display()))?;
    println!("Wrote {} ({size:.1} MiB)\n  {name}@{}", path.display(), image.manifest.digest);

    if args.push {
        let login = credentials::find(&credentials::docker_folder()?, &name.registry)?;
        push::push(&image, &name, login).await.with_context(|| format!("pushing {name}"))?;
        println!(
            "Pushed. Install it with --set image.repository={}/{} --set-string image.tag={}",
            name.registry, name.repository, name.tag
        );
    }
    Ok(path)
}
