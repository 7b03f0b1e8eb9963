//! Private namespaces, which keep a run from touching the machine that it runs on. Nothing in them
//! can reach the outside, and every process ends with the first.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use sandbox::programs;
use tokio::signal::unix::{SignalKind, signal};

/// The kubelet and the network plugins write here whatever they are told, so each needs a tmpfs.
const STATE_FOLDERS: [&str; 2] = ["/var/lib/kubelet", "/var/lib/cni"];

/// Runs a program to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(output.status.success(), "{command:?} failed:\n{out}{err}");
    Ok(out.into_owned())
}

/// Fails before the long build if a tool is missing, and fetches programs while there is a network.
/// Each tool comes with the flag that prints its version.
pub async fn require(tools: &[(&str, &str)], packages: &str, programs: &[&str]) -> Result<()> {
    ensure!(
        cfg!(target_os = "linux") && output(Command::new("id").arg("-u"))?.trim() == "0",
        "this needs Linux and root: run it as `sudo -E env \"PATH=$PATH\" cargo xtask ...`"
    );
    for (tool, version) in [("ip", "-V"), ("unshare", "-V")].iter().chain(tools) {
        output(Command::new(tool).arg(version))
            .with_context(|| format!("this needs the packages iproute2, util-linux, {packages}"))?;
    }
    for program in ["etcd", "kube-apiserver"].iter().chain(programs) {
        programs::find(program).await?;
    }
    Ok(())
}

/// Runs this command again, as the first process of new namespaces, with `--inside` and what was built.
pub fn run_again(built: &Path) -> Result<()> {
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]);
    unshare.arg(env::current_exe()?).args(env::args_os().skip(1)).arg("--inside").arg(built);
    unshare.env("TMPDIR", "/run");
    for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
        unshare.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    // They stay, empty: removing one would unmount it under another run.
    STATE_FOLDERS.iter().try_for_each(fs::create_dir_all)?;
    ensure!(unshare.status()?.success(), "the run failed");
    Ok(())
}

/// Runs a task. The first process of a namespace gets only the signals that it handles, so there
/// this ends the task at Ctrl-C.
pub async fn interruptible(task: impl Future<Output = Result<()>>) -> Result<()> {
    if std::process::id() != 1 {
        return task.await;
    }
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        outcome = task => return outcome,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    bail!("interrupted")
}

/// Covers every place that the node writes to.
pub fn furnish() -> Result<()> {
    ensure!(std::process::id() == 1, "--inside is only for the command's own namespaces");
    let mount = |args: &[&str]| output(Command::new("mount").args(args));
    output(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    for folder in ["/run", "/var/log"].iter().chain(&STATE_FOLDERS) {
        mount(&["--no-mtab", "--types", "tmpfs", "tmpfs", folder])?;
    }
    mount(&["--bind", "--read-only", "/proc/sys", "/proc/sys"])?;
    // Each network namespace has its own of these.
    mount(&["--bind", "/proc/sys/net", "/proc/sys/net"])?;
    mount(&["--options", "remount,bind,rw", "/proc/sys/net"])?;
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
