//! The real HAProxy, with the settings of CloudStack's virtual router and of Rancher's balancers.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use anyhow::Result;
use sandbox::Listener;

use crate::isolation::output;

const CONFIG: &str = "/run/haproxy.cfg";
const PID_FILE: &str = "/run/haproxy.pid";

/// The socket lets it start with no listener.
const DEFAULTS: &str = "\
global
  maxconn 4096
  stats socket /run/haproxy.sock
defaults
  mode tcp
  retries 3
  option redispatch
  timeout connect 5s
  timeout client 50s
  timeout server 50s
";

#[derive(Default)]
pub struct Haproxy {
    config: String,
    pid: Option<String>,
}

impl Haproxy {
    /// Reloads as the real ones do, by starting a new process, which forgets every health check.
    pub fn apply(&mut self, listeners: &[Listener]) -> Result<()> {
        let config = config(listeners)?;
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

fn config(listeners: &[Listener]) -> Result<String> {
    let mut text = DEFAULTS.to_owned();
    for listener in listeners.iter().filter(|listener| !listener.is_udp) {
        let address = listener.address;
        let balance = if listener.is_sticky { "source" } else { "roundrobin" };
        writeln!(text, "listen {address}\n  bind {address}\n  balance {balance}")?;
        let check = if listener.check.is_some() { " check" } else { "" };
        let header = if listener.sends_proxy_header { " send-proxy" } else { "" };
        for target in &listener.targets {
            writeln!(text, "  server {target} {target}{check}{header}")?;
        }
    }
    Ok(text)
}
