//! The real kube-controller-manager and kube-scheduler.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use sandbox::{ControlPlane, Process, programs};

pub struct ControlLoops([(&'static str, Process); 2]);

impl ControlLoops {
    /// Pods are given the certificates in `authority`, to check the API server's with.
    pub async fn start(
        cluster: &ControlPlane,
        controllers: &str,
        authority: &Path,
    ) -> Result<Self> {
        let spawn = async |name: &'static str, flags: &[String]| {
            let mut command = Command::new(programs::find(name).await?);
            command.args(["--leader-elect=false", "--secure-port=0"]).args(flags);
            command.arg("--kubeconfig").arg(cluster.admin_kubeconfig());
            anyhow::Ok((
                name,
                Process::spawn(&mut command, format!("/var/log/{name}.log").as_ref())?,
            ))
        };
        let flags = [
            format!("--controllers={controllers}"),
            format!("--root-ca-file={}", authority.display()),
        ];
        Ok(Self([
            spawn("kube-controller-manager", &flags).await?,
            spawn("kube-scheduler", &[]).await?,
        ]))
    }

    pub fn logs(&self) -> String {
        self.0.iter().map(|(name, it)| format!("--- {name}\n{}\n", it.log_tail(8))).collect()
    }
}
