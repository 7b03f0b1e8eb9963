//! The private namespaces, which keep the node from touching the machine that it runs on.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use sandbox::programs;

use super::output;

/// The kubelet keeps sockets here whatever it is told, so a tmpfs needs it as a mount point.
const KUBELET_HOME: &str = "/var/lib/kubelet";

/// Fails before the long build if something is missing, and fetches what can be while there is a network.
pub async fn check_requirements() -> Result<()> {
    ensure!(
        cfg!(target_os = "linux") && output(Command::new("id").arg("-u"))?.trim() == "0",
        "e2e runs a kubelet, which needs Linux and root: run `sudo -E env \"PATH=$PATH\" cargo xtask e2e <provider>`"
    );
    for (program, version) in
        [("containerd", "-v"), ("ctr", "-v"), ("runc", "-v"), ("ip", "-V"), ("unshare", "-V")]
    {
        output(Command::new(program).arg(version))
            .context("e2e needs the packages containerd, runc, iproute2 and util-linux")?;
    }
    let programs =
        "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm";
    for program in programs.split(' ') {
        programs::find(program).await?;
    }
    Ok(())
}

/// Runs this command again, as the first process of new namespaces.
pub fn run_again(archive: &Path) -> Result<()> {
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]);
    unshare.arg(env::current_exe()?).args(env::args_os().skip(1)).arg("--inside").arg(archive);
    unshare.env("TMPDIR", "/run");
    for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
        unshare.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    // It stays, empty: removing it would unmount it under another run.
    fs::create_dir_all(KUBELET_HOME)?;
    ensure!(unshare.status()?.success(), "the end-to-end run failed");
    Ok(())
}

/// Covers every place that the node writes to.
pub fn furnish() -> Result<()> {
    ensure!(std::process::id() == 1, "--inside is only for the command's own namespaces");
    let mount = |args: &[&str]| output(Command::new("mount").args(args));
    output(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    for folder in ["/run", "/var/log", KUBELET_HOME] {
        mount(&["--no-mtab", "--types", "tmpfs", "tmpfs", folder])?;
    }
    mount(&["--bind", "--read-only", "/proc/sys", "/proc/sys"])?;
    // The kubelet would set these for the whole machine, and exits if it cannot. So it finds them set.
    let settings = [
        ("kernel/panic", "10"),
        ("kernel/panic_on_oops", "1"),
        ("kernel/keys/root_maxkeys", "1000000"),
        ("kernel/keys/root_maxbytes", "25000000"),
        ("vm/overcommit_memory", "1"),
        ("vm/panic_on_oom", "0"),
    ];
    for (setting, value) in settings {
        let stand_in = format!("/run/{}", setting.replace('/', "."));
        fs::write(&stand_in, value)?;
        mount(&["--bind", &stand_in, &format!("/proc/sys/{setting}")])?;
    }
    mount(&["--make-rshared", "/"]).map(drop)
}
