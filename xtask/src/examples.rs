//! `cargo xtask examples`: builds the example as someone outside the repository would.

use std::fs;

use anyhow::{Context, Result, ensure};
use sandbox::Scratch;

const GUIDE: &str = "docs/writing-a-provider.md";

/// Builds a copy of the example, with its own Cargo.toml and with the guide's, outside the workspace
#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run() -> Result<()> {
    let read = |path: &str| fs::read_to_string(crate::root().join(path)).context(path.to_owned());
    build(&read("examples/acme/Cargo.toml")?)?;
    let guide = read(GUIDE)?;
    let manifest = guide.split("```toml\n").nth(1).and_then(|rest| rest.split("```").next());
    build(manifest.context("the guide has no Cargo.toml")?).context(GUIDE)
}

/// The one edit is the one that a user makes too: where `ccm-core` is.
fn build(manifest: &str) -> Result<()> {
    let (copy, root) = (Scratch::new()?, crate::root());
    let core = format!("ccm-core = {{ path = {:?} }}", root.join("ccm-core"));
    let lines =
        manifest.lines().map(|line| if line.starts_with("ccm-core =") { &core } else { line });
    copy.write("Cargo.toml", lines.collect::<Vec<_>>().join("\n"))?;
    // Otherwise a new release of any dependency could fail the build.
    fs::copy(root.join("Cargo.lock"), copy.path().join("Cargo.lock"))?;
    fs::create_dir(copy.path().join("src"))?;
    for file in fs::read_dir(root.join("examples/acme/src"))? {
        let file = file?;
        fs::copy(file.path(), copy.path().join("src").join(file.file_name()))?;
    }
    let mut cargo = crate::cargo();
    // The workspace sets this, and an outsider does not.
    cargo.env_remove("K8S_OPENAPI_ENABLED_VERSION").current_dir(copy.path());
    let status = cargo
        .args(["check", "--quiet", "--target-dir"])
        .arg(crate::target_dir().join("examples"))
        .status()?;
    ensure!(status.success(), "a copy of examples/acme does not build");
    println!("A copy of examples/acme builds");
    Ok(())
}
