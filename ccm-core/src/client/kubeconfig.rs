//! Finds and reads kubeconfigs as kubectl does, without ever quoting one in an error.
//!
//! kube gives the types and the merging. Its own loader is not used: it refuses empty fields, wrapped
//! Base64 and proxy settings that kubectl takes, and reads files of any size.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use secrecy::ExposeSecret;

use super::kube_error::invalid;
use super::pool::unknown_proxy;
use super::{Proxies, parse_chain};
use crate::config::file::read_text;
use crate::config::yaml;
use crate::{Error, Result};

/// Parses a kubeconfig that was read from `path`, beside which its relative file names lie.
pub(crate) fn parse(text: &str, path: &Path) -> Result<Kubeconfig> {
    let mut config: Kubeconfig =
        yaml::parse(text).map_err(|error| error.remedy("it must be a kubeconfig"))?;
    let locate = |file: &mut Option<String>| {
        let directory = path.parent().unwrap_or(Path::new(""));
        *file = given(file.take()).map(|file| directory.join(file).to_string_lossy().into_owned());
    };
    config.current_context = given(config.current_context);
    for cluster in config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        locate(&mut cluster.certificate_authority);
    }
    for user in config.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        // A bare command is looked for on `PATH`.
        let command = user.exec.as_mut().map(|exec| &mut exec.command);
        let command = command.filter(|command| command.iter().any(|name| name.contains('/')));
        let files = [&mut user.client_certificate, &mut user.client_key, &mut user.token_file];
        files.into_iter().chain(command).for_each(locate);
    }
    Ok(config)
}

/// The connection of the current context. `read` reads the certificates and keys that it names.
pub(crate) fn load(
    kubeconfig: Kubeconfig,
    proxies: &Proxies,
    read: &dyn Fn(&Path) -> Result<String>,
) -> Result<kube::Config> {
    let (mut cluster, mut user, namespace) = current_context(kubeconfig).ok_or_else(|| {
        Error::invalid("it must be a kubeconfig whose current-context names a cluster and a user")
    })?;
    let server =
        cluster.server.as_deref().unwrap_or_default().parse::<http::Uri>().map_err(|cause| {
            Error::invalid("server is not a URL; write one such as https://192.0.2.1:6443")
                .with_source(cause)
        })?;
    let mut config = kube::Config::new(server);
    config.default_namespace = namespace.unwrap_or_default();
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.tls_server_name = given(cluster.tls_server_name.clone());
    let proxy =
        given(cluster.proxy_url.clone()).or_else(|| proxies.for_cluster(&config.cluster_url));
    config.proxy_url = proxy.map(|url| url.parse().map_err(|_| unknown_proxy())).transpose()?;

    // The PEM text of a field that has a `-data` twin, which comes first.
    let pem = |field: &str, data: Option<&str>, file: Option<String>| {
        let data = given(data.map(|data| data.replace(char::is_whitespace, "")));
        match (data, file) {
            (Some(data), _) => BASE64_STANDARD.decode(data).map(Some).map_err(|_| {
                Error::invalid(format!("{field}-data is not Base64; encode the whole PEM file"))
            }),
            (None, file) => file
                .map(|file| read(Path::new(&file)).map(String::into_bytes))
                .transpose()
                .map_err(|error| error.context(field)),
        }
    };
    let encode = |pem: Vec<u8>| BASE64_STANDARD.encode(pem);
    let (data, file) = (&cluster.certificate_authority_data, cluster.certificate_authority.take());
    let authorities = pem("certificate-authority", data.as_deref(), file)?;
    if !config.accept_invalid_certs {
        config.root_cert = authorities.as_deref().map(certificates).transpose()?;
    }
    cluster.certificate_authority_data = authorities.map(encode);
    let (data, file) = (user.client_certificate_data.as_deref(), user.client_certificate.take());
    user.client_certificate_data = pem("client-certificate", data, file)?.map(encode);
    let (data, file) = (user.client_key_data.as_ref(), user.client_key.take());
    let key = pem("client-key", data.map(ExposeSecret::expose_secret), file)?;
    user.client_key_data = key.map(encode).map(Into::into);

    user.token.take_if(|token| token.expose_secret().is_empty());
    for field in [&mut user.username, &mut user.impersonate, &mut user.impersonate_uid] {
        *field = given(field.take());
    }
    if let Some(exec) = user.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some((&cluster).try_into().map_err(invalid)?);
    }
    config.auth_info = user;
    Ok(config)
}

/// As in client-go, a context whose user is missing is anonymous.
fn current_context(config: Kubeconfig) -> Option<(Cluster, AuthInfo, Option<String>)> {
    let name = config.current_context?;
    let context = config.contexts.into_iter().find(|named| named.name == name)?.context?;
    let cluster =
        config.clusters.into_iter().find(|named| named.name == context.cluster)?.cluster?;
    let mut users = config.auth_infos.into_iter();
    let user = users.find(|named| Some(&named.name) == context.user.as_ref());
    Some((cluster, user.and_then(|named| named.auth_info).unwrap_or_default(), context.namespace))
}

fn certificates(pem: &[u8]) -> Result<Vec<Vec<u8>>> {
    let chain = parse_chain(pem).map_err(|error| error.context("certificate-authority"))?;
    Ok(chain.iter().map(|der| der.to_vec()).collect())
}

/// Go cannot tell an empty field from an absent one.
fn given(field: Option<String>) -> Option<String> {
    field.filter(|text| !text.is_empty())
}

/// With the name of its context, if it comes from a kubeconfig.
pub(crate) type Connection = (kube::Config, Option<String>);

/// The connection of the kubeconfig at `path`.
pub(crate) fn from_file(path: &str) -> Result<kube::Config> {
    from_files(&[path.into()], None, "").map(|(config, _)| config)
}

/// The first file to set something wins. `server` stands in for that of the files, and `context`,
/// unless it is empty, for the current one.
fn from_files(paths: &[PathBuf], server: Option<&str>, context: &str) -> Result<Connection> {
    let mut merged = Kubeconfig::default();
    for path in paths {
        let next =
            parse(&read_text(path)?, path).and_then(|next| merged.merge(next).map_err(invalid));
        merged = next.map_err(|error| error.context(path.display()))?;
    }
    for cluster in merged.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.server = server.map(str::to_owned).or(cluster.server.take());
    }
    if !context.is_empty() {
        let known = || merged.contexts.iter().map(|named| &named.name);
        if !known().any(|name| name == context) {
            let problem = format!("--context: there is no context \"{context}\"");
            return Err(Error::invalid(problem)
                .remedy(format!("choose from [{}]", crate::first_few(known()))));
        }
        merged.current_context = Some(context.to_owned());
    }
    let context = merged.current_context.clone();
    load(merged, &Proxies::of_process(), &read_text)
        .map(|config| (config, context))
        .map_err(|error| error.context(crate::first_few(paths.iter().map(|path| path.display()))))
}

/// Those of `KUBECONFIG`, else `~/.kube/config`, that exist.
fn kubectl_files() -> Vec<PathBuf> {
    let named = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
    };
    named.into_iter().filter(|path: &PathBuf| path.exists()).collect()
}

/// The connection that `--kubeconfig` and `--master` ask for, else the pod's own. As in Go, the
/// controller never reads `KUBECONFIG`, so that it cannot take over a cluster by accident; the
/// commands do.
pub(crate) async fn find(
    path: &str,
    master: &str,
    context: &str,
    may_use_kubectl_config: bool,
) -> Result<Connection> {
    let url = if master.contains("://") { master.to_owned() } else { format!("https://{master}") };
    let master =
        (!master.is_empty()).then(|| url.parse::<http::Uri>()).transpose().map_err(|cause| {
            Error::invalid("--master is not a URL; write one such as https://192.0.2.1:6443")
                .with_source(cause)
        })?;
    if !path.is_empty() {
        return from_files(&[path.into()], master.is_some().then_some(url.as_str()), context)
            .map_err(|error| error.context("--kubeconfig"));
    }
    let files =
        if may_use_kubectl_config && master.is_none() { kubectl_files() } else { Vec::new() };
    if !files.is_empty() {
        return from_files(&files, None, context);
    }
    if !context.is_empty() {
        return Err(Error::invalid("--context needs a kubeconfig").remedy("give --kubeconfig"));
    }
    if let Some(master) = master {
        return Ok((kube::Config::new(master), None));
    }
    kube::Config::incluster().map(|config| (config, None)).map_err(|cause| {
        Error::invalid("no cluster to connect to: this is not a pod with a service account")
            .remedy("give --kubeconfig")
            .with_source(cause)
    })
}

/// Whether a command with this `--kubeconfig` finds only files that are missing or empty.
pub(crate) fn is_absent(path: &str) -> bool {
    let files = if path.is_empty() { kubectl_files() } else { vec![path.into()] };
    let is_blank = |file: &PathBuf| read_text(file).is_ok_and(|text| text.trim().is_empty());
    files.iter().all(|file| is_blank(file) || file.try_exists().is_ok_and(|exists| !exists))
}
