//! A containerd of our own, which can pull from loopback alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sandbox::{Process, until};

use super::output;
use crate::image::{Binary, Contents, File, Image, Name};

/// On the private /run, where `ctr` looks by default.
pub const SOCKET: &str = "/run/containerd/containerd.sock";

/// The pod network, if there is to be one, and where Debian keeps its plugins.
pub const CNI_CONFIGS: &str = "/run/cni";
pub const CNI_PLUGINS: &str = "/usr/lib/cni";

const PAUSE: &str = "localhost/pause:1";

const CONFIG: &str = r#"
version = 2
root = "/run/containerd-root"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "PAUSE"
# Control groups, AppArmor profiles and OOM scores are the machine's, not the namespaces'.
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni.conf_dir = "CNI_CONFIGS"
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
pub struct Runtime(pub Process);

impl Runtime {
    pub async fn start(mut containerd: Command, archives: &[PathBuf]) -> Result<Self> {
        let config = "/run/containerd.toml";
        let text = CONFIG.replace("PAUSE", PAUSE).replace("CNI_CONFIGS", CNI_CONFIGS);
        fs::write(config, text.replace("CNI_PLUGINS", CNI_PLUGINS))?;
        let log = Path::new("/var/log/containerd.log");
        let runtime = Self(Process::spawn(containerd.args(["--config", config]), log)?);
        until("containerd listens", || async { Ok(Path::new(SOCKET).exists()) }).await?;
        for archive in archives.iter().chain([&pause_archive()]) {
            output(ctr().args(["images", "import", "--snapshotter=native"]).arg(archive))?;
        }
        Ok(runtime)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if let Ok(tasks) = output(ctr().args(["tasks", "list", "--quiet"])) {
            output(ctr().args(["tasks", "delete", "--force"]).args(tasks.lines())).ok();
        }
    }
}

fn ctr() -> Command {
    let mut ctr = Command::new("ctr");
    ctr.args(["--address", SOCKET, "--namespace", "k8s.io"]);
    ctr
}
