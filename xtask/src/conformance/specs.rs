//! Which specs there are, and which of them a cloud's own rules exclude.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sandbox::objects::items;
use serde_json::Value;

use crate::isolation::output;
use crate::provider::Provider::{self, Cloudstack, Darvaza, Harvester, Rancher, Stackit};

const FEATURE: &str = "[Feature:LoadBalancer]";
const PROXIES: &[Provider] = &[Cloudstack, Stackit, Rancher];

/// Part of a title, the clouds that cannot pass such a spec, and why.
const RULES: &[(&str, &[Provider], &str)] = &[
    ("UDP", &[Cloudstack, Rancher], "HAProxy does not balance UDP"),
    ("without NodePort", PROXIES, "the load balancer can forward only to node ports"),
    ("should work for type=LoadBalancer", PROXIES, "a proxy hides the client's address"),
    ("only target nodes with endpoints", &[Cloudstack], "the router keeps port 8081 for itself"),
    ("target all nodes with endpoints", &[Harvester, Darvaza], "by ARP, one Node has the address"),
];

/// The titles that have one of these texts, or all with no text. The rolling updates come first,
/// since they take as long as all the others.
pub fn list(e2e_test: &Path, texts: &[String]) -> Result<Vec<String>> {
    let listing = ask(e2e_test, "--list-tests")?;
    let lines =
        listing.lines().filter(|line| line.contains("/loadbalancer.go:") && line.contains(FEATURE));
    let mut titles = Vec::from_iter(lines.filter_map(|it| Some(it.split_once(": ")?.1.to_owned())));
    ensure!(!titles.is_empty(), "{} has no spec with the label {FEATURE}", e2e_test.display());
    let has = |title: &str, text: &String| title.contains(text) || shorten(title).contains(text);
    for text in texts {
        let all = String::from_iter(titles.iter().map(|it| format!("\n  {}", shorten(it))));
        ensure!(titles.iter().any(|it| has(it, text)), "no title has {text:?}; there are:{all}");
    }
    titles.retain(|title| texts.is_empty() || texts.iter().any(|text| has(title, text)));
    titles.sort_by_key(|title| !title.contains("rolling update"));
    Ok(titles)
}

/// Fails unless an archive has the image that the specs run. Without it, each would wait for minutes.
pub fn require_agnhost(e2e_test: &Path, archives: &[PathBuf]) -> Result<()> {
    let listing = ask(e2e_test, "--list-images")?;
    // An older version is listed too, for other specs.
    let version = |name: &&str| Vec::from_iter(name.split([':', '.']).flat_map(str::parse::<u32>));
    let agnhost = listing.lines().filter(|it| it.contains("/agnhost:")).max_by_key(version);
    let (agnhost, mut names) = (agnhost.context("the specs name no agnhost")?, Vec::new());
    for archive in archives {
        let problem = || format!("{} is no archive from `docker save`", archive.display());
        names.extend(image_names(archive).with_context(problem)?);
    }
    ensure!(names.contains(&agnhost.into()), "the specs need {agnhost}, and no --image has it");
    Ok(())
}

fn image_names(archive: &Path) -> Result<Vec<Value>> {
    let mut archive = tar::Archive::new(File::open(archive)?);
    let mut entries = archive.entries_with_seek()?.map_while(Result::ok);
    let manifest = entries.find(|it| it.path().is_ok_and(|path| path.ends_with("manifest.json")));
    let images: Vec<Value> = serde_json::from_reader(manifest.context("it has no manifest.json")?)?;
    Ok(images.iter().flat_map(|image| items(&image["RepoTags"])).cloned().collect())
}

fn ask(e2e_test: &Path, flag: &str) -> Result<String> {
    output(Command::new(e2e_test).arg(flag).env("KUBECONFIG", "/dev/null"))
        .with_context(|| format!("{} is not Kubernetes' e2e.test", e2e_test.display()))
}

pub fn excluded_by(provider: Provider, title: &str) -> Option<&'static str> {
    let mut rules = RULES.iter().filter(|(_, clouds, _)| clouds.contains(&provider));
    rules.find(|(words, ..)| title.contains(words)).map(|(.., rule)| *rule)
}

/// Whether the spec's pods must all run on one Node. This one must reach two of its three pods, and
/// by ARP it reaches only those on the Node that has the address.
pub fn needs_one_node(provider: Provider, title: &str) -> bool {
    let is_such = title.contains("switch session affinity") && title.contains("Local");
    is_such && !PROXIES.contains(&provider)
}

/// A title without its tags.
pub fn shorten(title: &str) -> String {
    let is_shown = |word: &&str| !word.starts_with('[') && *word != "LoadBalancers";
    Vec::from_iter(title.split(' ').filter(is_shown)).join(" ")
}

/// The pattern that matches only this title.
pub fn focus(title: &str) -> String {
    format!(r"\Q{title}\E$")
}
