//! `check -f`: Service manifests, with no cluster and no cloud.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::finding::Findings;
use super::survey::{Report, count};
use crate::cloud::address::name::Naming;
use crate::cluster::ClassFilter;
use crate::config::file::read_limited;
use crate::config::{exposure, yaml};
use crate::controllers::service::lint::Lint;
use crate::controllers::service::members::Policy;
use crate::{Error, Flags, Profile, Result, Service, Traits, excerpt};

const CHECK: &str = "manifests";
/// Room for a chart's whole output, with its custom resource definitions.
const MAX_BYTES: u64 = 32 << 20;
const MAX_FILES: usize = 10_000;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const OTHER_TYPES: [&str; 4] = ["", "ClusterIP", "NodePort", "ExternalName"];
/// Stands in for a port that the API server would allocate.
const NODE_PORT: u16 = 30_000;

/// Whatever would earn a Service a Warning fails.
pub(super) fn run(flags: &Flags, profile: &Profile) -> Result<Report> {
    let mut files = Vec::new();
    for path in flags.list("filename") {
        find_files(path.into(), &mut files)?;
    }
    let classes = ClassFilter::from_flags(flags);
    let (mut findings, mut objects, mut services) = (Findings::default(), 0, 0);
    for file in &files {
        let name = if file == Path::new("-") { Path::new("standard input") } else { file };
        let mut report = |problem| findings.fail(CHECK, format!("{}: {problem}", name.display()));
        let documents = read(file).unwrap_or_else(|error| {
            report(error.to_string());
            Vec::new()
        });
        objects += documents.len();
        for object in documents.into_iter().flat_map(load_balancer_services) {
            let parts = [&object["metadata"]["namespace"], &object["metadata"]["name"]];
            let key =
                excerpt(&Vec::from_iter(parts.into_iter().filter_map(Value::as_str)).join("/"));
            let problems = match as_stored(object) {
                Ok(service) if !classes.covers(&service) => continue,
                Ok(service) => problems(&service, flags, profile),
                Err(error) => vec![error.to_string()],
            };
            services += 1;
            problems.iter().for_each(|problem| report(format!("Service {key}: {problem}")));
        }
    }
    // A renderer that failed earlier in the pipe must not pass for a clean result.
    if objects == 0 && findings.is_ok() {
        findings.fail(CHECK, "there is no object in the input");
    }
    let services = count(services, "LoadBalancer Service");
    findings.conclude(CHECK, Ok(format!("{services} with no problem")));
    Ok(findings.report_up_to(usize::MAX))
}

/// A link to a folder is not followed, since it may lead in a circle.
fn find_files(path: PathBuf, files: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() {
        files.push(path);
        return match files.len() {
            0..=MAX_FILES => Ok(()),
            _ => Err(Error::invalid(format!("--filename: over the limit of {MAX_FILES} files"))),
        };
    }
    let entries =
        std::fs::read_dir(&path).and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> =
        entries.map_err(|cause| Error::from_source(cause).context(path.display()))?;
    entries.retain(|entry| match entry.is_dir() {
        true => !entry.is_symlink(),
        false => entry.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it == *known)),
    });
    entries.sort();
    entries.into_iter().try_for_each(|entry| find_files(entry, files))
}

fn read(file: &Path) -> Result<Vec<Value>> {
    let text = match file.to_str() {
        Some("-") => read_limited(Ok(std::io::stdin()), "it", MAX_BYTES)?,
        _ => read_limited(std::fs::File::open(file), "it", MAX_BYTES)?,
    };
    yaml::manifests(&text)
}

/// With those whose type may be a misspelling of `LoadBalancer`.
fn load_balancer_services(mut document: Value) -> Vec<Value> {
    let is_list = matches!(document["kind"].as_str(), Some("List" | "ServiceList"));
    let mut objects = match document.get_mut("items").filter(|_| is_list).map(Value::take) {
        Some(Value::Array(items)) => items,
        _ => vec![document],
    };
    let is_other = |kind: &Value| kind.is_null() || OTHER_TYPES.iter().any(|other| kind == other);
    objects.retain(|it| it["kind"] == "Service" && !is_other(&it["spec"]["type"]));
    objects
}

/// The Service as the API server would store it.
fn as_stored(mut object: Value) -> Result<Service> {
    drop_nulls(&mut object);
    let kind = &object["spec"]["type"];
    if kind != "LoadBalancer" {
        return Err(Error::invalid(format!("type {} is unknown", excerpt(&kind.to_string())))
            .remedy("write LoadBalancer, NodePort, ClusterIP or ExternalName"));
    }
    let mut annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
    if let Some((key, _)) = annotations.find(|(_, value)| !value.is_string()) {
        return Err(Error::invalid(format!("annotation {}: its value is not text", excerpt(key)))
            .remedy("put it in quotes"));
    }
    let allocates = object["spec"]["allocateLoadBalancerNodePorts"] != json!(false);
    let mut service = Service::deserialize(&object).map_err(Error::from_source)?;
    service.status = Default::default();
    service.spec.health_check_node_port = NODE_PORT;
    for port in service.spec.ports.iter_mut().filter(|port| allocates && port.node_port == 0) {
        port.node_port = NODE_PORT;
    }
    Ok(service)
}

/// A template leaves `key:` behind for a value that is not set.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn problems(service: &Service, flags: &Flags, profile: &Profile) -> Vec<String> {
    let (lint, policy) =
        (Lint::of(service, profile), Policy::of(service, flags, Traits::default()));
    let is_named = profile.keep_address().is_some_and(|keep| Naming::key(service, &keep).is_some());
    let (mut notices, mut errors) = (lint.warnings, [lint.refusals, policy.refusals].concat());
    errors.extend(exposure::check_unnamed(service, profile.addresses, is_named).err());
    match profile.service_check.map_or(Ok(Vec::new()), |check| check(service)) {
        Ok(own) => notices.extend(own),
        Err(error) => errors.extend(Some(error).filter(|error| !errors.contains(error))),
    }
    let warnings = notices.into_iter().filter(|it| it.is_warning).map(|it| it.message);
    warnings.chain(errors.iter().map(Error::to_string)).collect()
}
