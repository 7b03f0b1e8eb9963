//! A containerd of our own, which can pull from loopback alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sandbox::{Process, until};
use serde_json::json;

use super::output;
use crate::image::{Binary, Contents, File, Image, Name};

/// Where Debian keeps them.
pub const CNI_PLUGINS: &str = "/usr/lib/cni";

const PAUSE: &str = "localhost/pause:1";

const CONFIG: &str = r#"
version = 2
root = "HOME/containerd-root"
state = "HOME/containerd"
grpc.address = "HOME/containerd.sock"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "PAUSE"
# Control groups, AppArmor profiles and OOM scores are the machine's, not the namespaces'.
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni.conf_dir = "HOME/cni"
cni.bin_dir = "CNI_PLUGINS"
registry.mirrors."docker.io".endpoint = ["http://127.0.0.1:5000"]
"#;

fn pause_archive() -> PathBuf {
    crate::target_dir().join("e2e/pause.tar")
}

/// The image that holds a pod's namespaces open, by doing nothing.
pub fn build_pause_image() -> Result<()> {
    let [source, program] = ["pause.rs", "pause"].map(|name| pause_archive().with_file_name(name));
    fs::create_dir_all(crate::target_dir().join("e2e"))?;
    // Another run may be about to read it.
    if pause_archive().exists() {
        return Ok(());
    }
    fs::write(&source, "fn main() { loop { std::thread::park() } }")?;
    let flags = ["-Ctarget-feature=+crt-static", "-Cstrip=symbols", "-o"];
    output(Command::new("rustc").arg(source).args(flags).arg(&program))?;
    let Binary { bytes, architecture } = Binary::read(&program)?;
    let image = Image::new(Contents {
        architecture,
        files: [("/pause".into(), File::Program(bytes))].into(),
        entrypoint: vec!["/pause".into()],
        labels: [].into(),
    })?;
    Ok(fs::write(pause_archive(), image.archive(&Name::parse(Some(PAUSE), "")?)?)?)
}

/// Dropping it removes its containers, and with them the control groups that runc made.
pub struct Runtime {
    pub process: Process,
    pub socket: PathBuf,
}

impl Runtime {
    /// It keeps its files in `home`. With no `pod_range`, only pods on the host's network can run.
    pub async fn start(
        mut containerd: Command,
        home: &Path,
        pod_range: Option<String>,
        archives: &[PathBuf],
    ) -> Result<Self> {
        fs::create_dir_all(home.join("cni"))?;
        if let Some(subnet) = pod_range {
            let routes = json!([{"dst": "0.0.0.0/0"}]);
            let ipam =
                json!({"type": "host-local", "subnet": subnet, "routes": routes, "dataDir": home});
            let network =
                json!({"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": ipam});
            fs::write(home.join("cni/pods.conf"), network.to_string())?;
        }
        let (config, socket) = (home.join("containerd.toml"), home.join("containerd.sock"));
        let text = CONFIG.replace("PAUSE", PAUSE).replace("CNI_PLUGINS", CNI_PLUGINS);
        fs::write(&config, text.replace("HOME", &home.to_string_lossy()))?;
        let process =
            Process::spawn(containerd.arg("--config").arg(config), &home.join("containerd.log"))?;
        let runtime = Self { process, socket };
        until("containerd listens", || async { Ok(runtime.socket.exists()) }).await?;
        for archive in archives.iter().chain([&pause_archive()]) {
            let import = ["images", "import", "--snapshotter=native"];
            output(runtime.ctr(Command::new("ctr")).args(import).arg(archive))?;
        }
        Ok(runtime)
    }

    /// Points a command that runs `ctr` at this containerd.
    pub fn ctr(&self, mut ctr: Command) -> Command {
        ctr.arg("--address").arg(&self.socket).args(["--namespace", "k8s.io"]);
        ctr
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let ctr = || self.ctr(Command::new("ctr"));
        if let Ok(tasks) = output(ctr().args(["tasks", "list", "--quiet"])) {
            output(ctr().args(["tasks", "delete", "--force"]).args(tasks.lines())).ok();
        }
    }
}
