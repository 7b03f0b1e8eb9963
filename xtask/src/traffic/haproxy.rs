//! The real HAProxy.

use std::fs;
use std::process::Command;

use anyhow::Result;
use sandbox::{Listener, haproxy_config};

use crate::isolation::output;

const CONFIG: &str = "/run/haproxy.cfg";
const PID_FILE: &str = "/run/haproxy.pid";

/// What a listener that ends TLS presents.
pub const CERTIFICATE: &str = "/run/haproxy.pem";

#[derive(Default)]
pub struct Haproxy {
    config: String,
    pid: Option<String>,
}

impl Haproxy {
    pub fn apply(&mut self, listeners: &[Listener]) -> Result<()> {
        let old = std::mem::replace(&mut self.config, haproxy_config(listeners, CERTIFICATE));
        if old == self.config { Ok(()) } else { self.reload() }
    }

    /// Reloads as the real ones do, by starting a new process, which forgets every health check.
    pub fn reload(&mut self) -> Result<()> {
        if self.config.is_empty() {
            return Ok(());
        }
        fs::write(CONFIG, &self.config)?;
        let mut command = Command::new("haproxy");
        command.args(["-D", "-f", CONFIG, "-p", PID_FILE]);
        output(command.args(self.pid.iter().flat_map(|pid| ["-sf", pid])))?;
        self.pid = Some(fs::read_to_string(PID_FILE)?.trim().to_owned());
        Ok(())
    }
}

impl Drop for Haproxy {
    fn drop(&mut self) {
        if let Some(pid) = &self.pid {
            output(Command::new("sh").args(["-c", r#"kill "$0""#, pid])).ok();
        }
    }
}
