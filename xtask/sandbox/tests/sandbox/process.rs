use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use sandbox::{Process, Scratch, until};

/// Set when this test runs again, as the parent that gets killed.
const AS_PARENT: &str = "SANDBOX_TEST_AS_PARENT";

#[tokio::test]
async fn children_and_folders_go_when_their_parent_is_killed() -> Result<()> {
    let dir = Scratch::new()?;
    if std::env::var_os(AS_PARENT).is_some() {
        let child = Process::spawn(Command::new("sleep").arg("600"), &dir.path().join("log"))?;
        println!("\nchild {} {}\nready", child.pid(), dir.path().display());
        return child.exited().await.map(drop);
    }
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["children_and_folders_go", "--nocapture"]).env(AS_PARENT, "1");
    let parent = Process::spawn(&mut command, &dir.path().join("log"))?;
    parent.logged("\nready").await?;
    let log = parent.log();
    let line = log.lines().find_map(|line| line.strip_prefix("child "));
    let (pid, folder) = line.and_then(|line| line.split_once(' ')).context("no child")?;
    // A dead process has no program, even while it waits to be reaped.
    let runs = || std::fs::read_link(format!("/proc/{pid}/exe")).is_ok();
    assert!(runs() && Path::new(folder).exists());
    assert!(parent.peak_mib()? > 0.0);

    parent.kill();
    until("both are gone", || async { Ok(!runs() && !Path::new(folder).exists()) }).await
}
