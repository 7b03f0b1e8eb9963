//! The credentials that `docker login` saved for a registry.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sandbox::objects::text;
use serde_json::Value;

/// Has no `Debug`, so that it cannot end up in a message.
pub enum Login {
    Anonymous,
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token, which some registries issue in place of keeping a password.
    IdentityToken(String),
}

/// Where Docker keeps its settings.
pub fn docker_folder() -> Result<PathBuf> {
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    folder.or_else(|| Some(env::home_dir()?.join(".docker"))).context("set DOCKER_CONFIG or HOME")
}

/// Looks where Docker does: the registry's own helper, else the general one, else the file.
pub fn find(docker_folder: &Path, registry: &str) -> Result<Login> {
    let path = docker_folder.join("config.json");
    let context = || format!("reading {}", path.display());
    let config: Value = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Login::Anonymous),
        bytes => serde_json::from_slice(&bytes.with_context(context)?).with_context(context)?,
    };
    let helper = config["credHelpers"][registry].as_str().unwrap_or(text(&config["credsStore"]));
    if !helper.is_empty() {
        return ask(Command::new(format!("docker-credential-{helper}")), registry);
    }
    // Older versions saved a URL in place of the host.
    let is_ours = |key: &str| {
        key.rsplit("://").next().and_then(|rest| rest.split('/').next()) == Some(registry)
    };
    let saved = config["auths"].as_object().into_iter().flatten().find(|(key, _)| is_ours(key));
    let Some((_, saved)) = saved else { return Ok(Login::Anonymous) };
    if let Some(token) = saved["identitytoken"].as_str() {
        return Ok(Login::IdentityToken(token.into()));
    }
    let pair =
        STANDARD.decode(text(&saved["auth"])).ok().and_then(|pair| String::from_utf8(pair).ok());
    match pair.as_deref().and_then(|pair| pair.split_once(':')) {
        Some((user, password)) => {
            Ok(Login::Password { user: user.into(), password: password.into() })
        }
        None => bail!(
            "{} has no usable login for {registry}; run `docker login {registry}`",
            path.display()
        ),
    }
}

/// Asks a credential helper.
pub fn ask(mut helper: Command, registry: &str) -> Result<Login> {
    let program = helper.get_program().to_owned();
    let helper = helper.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = helper.spawn().with_context(|| format!("cannot start {program:?}"))?;
    child.stdin.take().context("no pipe")?.write_all(registry.as_bytes())?;
    let output = child.wait_with_output()?;
    let answer = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        ensure!(answer.contains("credentials not found"), "{program:?} failed: {}", answer.trim());
        return Ok(Login::Anonymous);
    }
    let answer: Value =
        serde_json::from_str(&answer).with_context(|| format!("reading {program:?}'s answer"))?;
    let secret = text(&answer["Secret"]).to_owned();
    Ok(match text(&answer["Username"]) {
        "<token>" => Login::IdentityToken(secret),
        user => Login::Password { user: user.into(), password: secret },
    })
}
