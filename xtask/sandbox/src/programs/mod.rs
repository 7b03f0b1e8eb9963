//! Finding the programs that the sandbox runs, and fetching those that are missing.
//!
//! The order is `KUBEBUILDER_ASSETS`, `PATH`, conda-forge through `micromamba`, and the makers'
//! releases. What is fetched stays in `target/programs`.

mod release;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

pub use release::Sites;

const KUBERNETES: &str = "1.34.3";
const ETCD_RELEASE: &str = "3.6.5";
const HELM_RELEASE: &str = "4.2.0";
const PROMETHEUS_RELEASE: &str = "3.5.0";

#[derive(Clone, Copy)]
enum Maker {
    Kubernetes,
    Etcd,
    Helm,
    Prometheus,
}

/// A program's conda-forge package, and its maker.
fn origin(name: &str) -> Option<(String, Maker)> {
    let kubernetes = |part| (format!("kubernetes-{part}={KUBERNETES}"), Maker::Kubernetes);
    Some(match name {
        "kube-apiserver" | "kube-controller-manager" | "kube-scheduler" => kubernetes("server"),
        "kubelet" | "kube-proxy" => kubernetes("node"),
        "kubectl" => kubernetes("client"),
        "etcd" => ("etcd".to_owned(), Maker::Etcd),
        "helm" => (format!("kubernetes-helm={HELM_RELEASE}"), Maker::Helm),
        "prometheus" | "promtool" => ("prometheus".to_owned(), Maker::Prometheus),
        _ => return None,
    })
}

/// The path of a program. `etcd`, `helm` and those of Kubernetes and Prometheus are fetched if need be; any other,
/// such as `containerd`, must be installed.
pub async fn find(name: &str) -> Result<PathBuf> {
    Finder::from_environment().find(name).await
}

/// The root of the repository.
pub fn workspace() -> &'static Path {
    let sandbox = Path::new(env!("CARGO_MANIFEST_DIR"));
    sandbox.ancestors().nth(2).unwrap_or(sandbox)
}

/// Cargo's output folder.
pub fn target_dir() -> PathBuf {
    workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Where to look, and where to fetch from.
#[derive(Clone, Debug)]
pub struct Finder {
    /// The folders to search, for `micromamba` too.
    pub folders: Vec<PathBuf>,
    /// Where fetched programs are kept.
    pub cache: PathBuf,
    /// Where releases come from.
    pub sites: Sites,
}

impl Finder {
    fn from_environment() -> Self {
        let lists = ["KUBEBUILDER_ASSETS", "PATH"].into_iter().filter_map(std::env::var_os);
        let folders =
            lists.flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>()).collect();
        Self { folders, cache: target_dir().join("programs"), sites: Sites::default() }
    }

    /// The path of a program. Many processes may ask at once: one fetches, and the others wait.
    pub async fn find(&self, name: &str) -> Result<PathBuf> {
        if let Some(installed) = self.installed(name) {
            return Ok(installed);
        }
        let Some((package, maker)) = origin(name) else {
            bail!("{name} is not on PATH; install it with the system's package manager")
        };
        // The version in the path makes a change of version fetch anew.
        let home = self.cache.join(package.replace('=', "-"));
        let program = home.join(name);
        fs::create_dir_all(&home)?;
        let lock = File::create(home.join("lock"))?;
        let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
        if program.is_file() {
            return Ok(program);
        }
        let Err(conda) = self.install_from_conda(&package, &home, name).await else {
            return Ok(program);
        };
        self.install_release(maker, &home, name).await.with_context(|| {
            format!(
                "cannot get {name}; put it on PATH. From conda-forge: {conda:#}. From its makers"
            )
        })?;
        Ok(program)
    }

    fn installed(&self, name: &str) -> Option<PathBuf> {
        let is_program = |file: &PathBuf| {
            file.metadata().is_ok_and(|metadata| {
                metadata.is_file() && metadata.permissions().mode() & 0o111 != 0
            })
        };
        self.folders.iter().map(|folder| folder.join(name)).find(is_program)
    }

    /// Links the program into `home` last, so that an interrupted install is never taken for a whole one.
    async fn install_from_conda(&self, package: &str, home: &Path, name: &str) -> Result<()> {
        let micromamba = self.installed("micromamba").context("micromamba is not on PATH")?;
        let (prefix, complete) = (home.join("conda"), home.join("conda-complete"));
        if !complete.exists() {
            eprintln!("Fetching {package} from conda-forge into {}", home.display());
            fs::remove_dir_all(&prefix).ok();
            let mut command = tokio::process::Command::new(micromamba);
            command.args([
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel",
                "conda-forge",
                package,
            ]);
            command
                .arg("--prefix")
                .arg(&prefix)
                .arg("--root-prefix")
                .arg(self.cache.join("micromamba"));
            let output = command.kill_on_drop(true).output().await?;
            ensure!(
                output.status.success(),
                "micromamba failed: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
            File::create(complete)?;
        }
        let program = Path::new("conda/bin").join(name);
        ensure!(home.join(&program).is_file(), "{package} holds no {name}");
        Ok(std::os::unix::fs::symlink(program, home.join(name))?)
    }

    async fn install_release(&self, maker: Maker, home: &Path, name: &str) -> Result<()> {
        eprintln!("Fetching {name} from its makers into {}", home.display());
        crate::pki::install_crypto();
        let patience = Duration::from_secs(30);
        let client =
            reqwest::Client::builder().connect_timeout(patience).read_timeout(patience).build()?;
        let draft = home.join(format!("{name}.partial"));
        fs::write(&draft, release::download(&client, &self.sites, maker, name).await?)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
        Ok(fs::rename(draft, home.join(name))?)
    }
}
