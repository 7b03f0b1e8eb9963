//! A real registry on the namespace's loopback, which holds one provider's release.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sandbox::Process;
use serde_json::json;

use crate::provider::Provider;
use crate::release::Destination;

/// Debian's name for CNCF Distribution.
pub const PROGRAM: &str = "docker-registry";
pub const ADDRESS: &str = "127.0.0.1:5000";

pub struct Registry {
    /// As `helm install` takes it.
    pub chart: String,
    _process: Process,
}

impl Registry {
    pub async fn with_release(provider: Provider, binary: PathBuf) -> Result<Self> {
        let process = serve(Command::new(PROGRAM)).await?;
        let destination = Destination::new(&format!("{ADDRESS}/team"))?;
        destination.push(provider, &[binary], Path::new("/run")).await?;
        Ok(Self { chart: format!("oci://{}", destination.chart(provider)?), _process: process })
    }
}

/// Starts an empty registry with this command.
pub async fn serve(mut program: Command) -> Result<Process> {
    let (path, storage) = ("/run/registry.json", json!({"inmemory": {}}));
    let config = json!({"version": "0.1", "storage": storage, "http": {"addr": ADDRESS}});
    fs::write(path, config.to_string())?;
    let process = Process::spawn(program.args(["serve", path]), "/var/log/registry.log".as_ref())?;
    process.logged("listening on").await?;
    Ok(process)
}
