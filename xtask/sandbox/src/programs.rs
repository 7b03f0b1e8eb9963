//! Finding the programs that the sandbox runs.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// The path of a program such as `etcd`, `kube-apiserver`, `kubectl`, `helm` or `kubelet`.
pub async fn find(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file());
    found.with_context(|| format!("{name} is not on PATH"))
}
