//! Finds and reads kubeconfigs, without ever quoting one in an error.

use std::path::Path;

use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::config::file::read_text;
use crate::config::yaml;
use crate::{Error, ErrorKind, Result};

/// Parses a kubeconfig that was read from `path`, beside which its relative file names lie.
pub(crate) fn parse(text: &str, path: &Path) -> Result<Kubeconfig> {
    let mut config: Kubeconfig =
        yaml::parse(text).map_err(|error| error.remedy("it must be a kubeconfig"))?;
    let directory = path.parent().unwrap_or(Path::new(""));
    let clusters = config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut());
    let users = config.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut());
    let files =
        clusters.map(|cluster| &mut cluster.certificate_authority).chain(users.flat_map(|user| {
            [&mut user.client_certificate, &mut user.client_key, &mut user.token_file]
        }));
    for file in files.flatten() {
        *file = directory.join(&file).to_string_lossy().into_owned();
    }
    Ok(config)
}

/// The files that a client reads once. It rereads a token file by itself.
pub(crate) fn certificate_files(config: &Kubeconfig) -> impl Iterator<Item = &String> {
    let authorities = config
        .clusters
        .iter()
        .filter_map(|named| named.cluster.as_ref()?.certificate_authority.as_ref());
    let users = config.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
    authorities.chain(users.flat_map(|user| [&user.client_certificate, &user.client_key]).flatten())
}

/// The connection of the current context.
pub(crate) async fn load(config: Kubeconfig) -> Result<kube::Config> {
    kube::Config::from_custom_kubeconfig(config, &KubeConfigOptions::default()).await.map_err(
        |cause| {
            invalid(cause)
                .remedy("it must be a kubeconfig whose current-context names a cluster and a user")
        },
    )
}

/// The connection of the kubeconfig at `path`.
pub(crate) async fn from_file(path: &str) -> Result<kube::Config> {
    let text = read_text(Path::new(path))?;
    async { load(parse(&text, Path::new(path))?).await }.await.map_err(|error| error.context(path))
}

/// The connection that `--kubeconfig` and `--master` ask for, else the pod's own. As in Go, the
/// controller never reads `KUBECONFIG`, so that it cannot take over a cluster by accident; the
/// commands that only read do.
pub(crate) async fn find(
    path: &str,
    master: &str,
    may_use_kubectl_config: bool,
) -> Result<kube::Config> {
    let parse_master = || {
        let url =
            if master.contains("://") { master.to_owned() } else { format!("https://{master}") };
        url.parse().map_err(|_| {
            Error::invalid("--master is not a URL; write one such as https://192.0.2.1:6443")
        })
    };
    let mut config = match (path, master) {
        ("", "") if may_use_kubectl_config => {
            kube::Config::infer().await.map_err(|_| no_cluster())?
        }
        ("", "") => kube::Config::incluster().map_err(|_| no_cluster())?,
        ("", _) => kube::Config::new(parse_master()?),
        _ => from_file(path).await.map_err(|error| error.context("--kubeconfig"))?,
    };
    if !master.is_empty() {
        config.cluster_url = parse_master()?;
    }
    Ok(config)
}

fn no_cluster() -> Error {
    Error::invalid(
        "no cluster to connect to: this is not a pod with a service account; give --kubeconfig",
    )
}

fn invalid(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::from_source(cause).with_kind(ErrorKind::Invalid)
}
