//! The Helm charts: where they are, and their values.

#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use sandbox::{Scratch, programs};
use serde_json::Value;

pub use values::Values;

/// The folder of one chart.
pub fn folder(chart: &str) -> PathBuf {
    crate::root().join("charts").join(chart)
}

/// Runs the real `helm` on a provider's chart, and returns what it printed.
pub async fn helm(action: &[&str], provider: &str, values: &Value) -> Result<String> {
    let scratch = Scratch::new()?;
    let mut helm = Command::new(programs::find("helm").await?);
    helm.args(action).arg(folder(provider)).arg("--namespace=kube-system");
    let output =
        helm.arg("--values").arg(scratch.write("values.json", values.to_string())?).output()?;
    let [out, err] = [output.stdout, output.stderr].map(String::from_utf8);
    ensure!(output.status.success(), "{provider}: {}{}", out?, err?);
    Ok(out?)
}
