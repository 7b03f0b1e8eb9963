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
    /// Reloads as the real ones do, by starting a new process, which forgets every health check.
    pub fn apply(&mut self, listeners: &[Listener]) -> Result<()> {
        let config = haproxy_config(listeners, CERTIFICATE);
        if config == self.config {
            return Ok(());
        }
        fs::write(CONFIG, &config)?;
        let mut command = Command::new("haproxy");
        command.args(["-D", "-f", CONFIG, "-p", PID_FILE]);
        output(command.args(self.pid.iter().flat_map(|pid| ["-sf", pid])))?;
        (self.config, self.pid) = (config, Some(fs::read_to_string(PID_FILE)?.trim().to_owned()));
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
