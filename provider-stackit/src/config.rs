//! The cloud-config, in each of the three layouts that the Go controller has used.

use std::collections::BTreeMap;

use ccm_core::config::yaml::{self, UnknownKeys};
use ccm_core::config::{parse_bool, parse_duration};
use ccm_core::{Error, Problems, Result, is_label_value, path_segment};
use reqwest::Url;
use serde::Deserialize;
use serde::de::IgnoredAny;

const IAAS_API: &str = "https://iaas.api.stackit.cloud";
const LOAD_BALANCER_API: &str = "https://load-balancer.api.stackit.cloud";
pub(crate) const MAX_LABELS: usize = 64;
/// Labels that start so belong to STACKIT.
pub(crate) const RESERVED_LABEL_PREFIX: &str = "stackit-";
/// Labels that start so are the controller's own.
const OWN_LABEL_PREFIX: &str = "ccm.k8s.rs_";

#[derive(Debug, PartialEq)]
pub(crate) struct Config {
    pub project_id: String,
    pub region: String,
    pub iaas_api: Url,
    // Only one controller needs each of the results, so a bad one must not stop the process.
    pub network_id: Result<String>,
    pub extra_labels: Result<BTreeMap<String, String>>,
    pub load_balancer_api: Result<Url>,
    /// Whether pools probe the service proxy. If that is not said, only those of a `Local` Service do.
    pub use_kube_proxy: Result<Option<bool>>,
    /// The name or ID of the network whose addresses come first on a Node.
    pub default_network: Option<String>,
    pub routing_table: Option<RoutingTable>,
    pub unknown_keys: Vec<String>,
    /// What is wrong with a setting that has no effect.
    pub warning: Option<Error>,
}

/// Where the pods' routes go.
#[derive(Debug, PartialEq)]
pub(crate) struct RoutingTable {
    /// The place of its routes in the IaaS API.
    pub path: Result<String>,
    /// Whether it belongs to a VPC, and not to a network area.
    pub is_in_vpc: bool,
}

type Text = Option<String>;
type Labels = Option<BTreeMap<String, Text>>;

/// Declares a section of the file. Every key may be absent or empty, and unknown ones are kept.
macro_rules! section {
    ($name:ident { $($field:ident: $kind:ty),* $(,)? }) => {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct $name {
            $(#[serde(deserialize_with = "ccm_core::null_as_default")] $field: $kind,)*
            #[serde(flatten)]
            unknown: UnknownKeys,
        }
    };
}

section!(File {
    global: Global,
    load_balancer: LoadBalancer,
    instance: Instance,
    metadata: Metadata,
    route: Route,
    // The keys of older layouts.
    instances: Instances,
    project_id: Text,
    region: Text,
    network_id: Text,
    extra_labels: Labels,
    load_balancer_api: LoadBalancerApi,
    _non_stackit_class_names: IgnoredAny,
});
// `global.iaasApi` only ever served the CSI driver.
section!(Global {
    project_id: Text,
    region: Text,
    organization_id: Text,
    area_id: Text,
    vpc_id: Text,
    api_endpoints: Endpoints,
    _iaas_api: Text
});
section!(Endpoints { iaas_api: Text, load_balancer_api: Text });
section!(LoadBalancer { network_id: Text, extra_labels: Labels, health_check: Probes, api: Text });
section!(Probes { use_kube_proxy: Text });
section!(Route { routing_table_id: Text });
section!(Instance { default_network: Text });
section!(Metadata { request_timeout: Text, _search_order: Text });
section!(Instances { api: Text });
section!(LoadBalancerApi { url: Text });

impl Config {
    /// Where layouts are mixed, the newest one wins, key by key.
    pub fn parse(text: &str) -> Result<Self> {
        let file: File = yaml::parse(text)?;
        let (global, balancer) = (&file.global, &file.load_balancer);
        let endpoints = &global.api_endpoints;
        let mut problems = Problems::default();
        let mut required = |key: &str, places: &[&Text]| {
            problems.keep(first(places).ok_or(format!("{key} must be set"))).unwrap_or_default()
        };
        let project_id = required("global.projectId", &[&global.project_id, &file.project_id]);
        let region = required("global.region", &[&global.region, &file.region]);
        problems.finish()?;
        let network_id = first(&[&balancer.network_id, &file.network_id])
            .ok_or_else(|| Error::invalid("loadBalancer.networkId must be set"));

        let labels = balancer.extra_labels.iter().chain(&file.extra_labels).take(1).flatten();
        let extra_labels =
            labels.map(|(key, value)| (key.clone(), value.clone().unwrap_or_default())).collect();
        let extra_labels = check_labels(extra_labels).map_err(|it| it.context("extraLabels"));
        let use_kube_proxy =
            first(&[&balancer.health_check.use_kube_proxy]).map(|it| parse_switch(&it));
        let use_kube_proxy = use_kube_proxy
            .transpose()
            .map_err(|it| it.context("loadBalancer.healthCheck.useKubeProxy"));
        let timeout = first(&[&file.metadata.request_timeout]);
        let warning = timeout.and_then(|it| parse_duration(&it).err());

        let url = |key, places: &[&Text], default: &str| {
            let text = first(places).unwrap_or(default.to_owned());
            parse_url(&format!("global.apiEndpoints.{key}"), &text)
        };
        let places = [&endpoints.load_balancer_api, &balancer.api, &file.load_balancer_api.url];
        let sections = [
            ("", &file.unknown),
            ("global.", &global.unknown),
            ("global.apiEndpoints.", &endpoints.unknown),
            ("loadBalancer.", &balancer.unknown),
            ("loadBalancer.healthCheck.", &balancer.health_check.unknown),
            ("instance.", &file.instance.unknown),
            ("route.", &file.route.unknown),
            ("metadata.", &file.metadata.unknown),
            ("instances.", &file.instances.unknown),
            ("loadBalancerApi.", &file.load_balancer_api.unknown),
        ];
        let in_file = |error: Error| error.context("the cloud-config");
        let table = first(&[&file.route.routing_table_id]);
        Ok(Self {
            routing_table: table.map(|id| RoutingTable::new(global, &project_id, &region, &id)),
            use_kube_proxy: use_kube_proxy.map_err(in_file),
            warning: warning.map(|it| it.context("the cloud-config: metadata.requestTimeout")),
            project_id,
            region,
            network_id: network_id.map_err(in_file),
            extra_labels: extra_labels.map_err(in_file),
            iaas_api: url("iaasApi", &[&endpoints.iaas_api, &file.instances.api], IAAS_API)?,
            load_balancer_api: url("loadBalancerApi", &places, LOAD_BALANCER_API).map_err(in_file),
            default_network: first(&[&file.instance.default_network]),
            unknown_keys: sections.iter().flat_map(|(path, keys)| keys.with_prefix(path)).collect(),
        })
    }

    /// Valid settings that name nothing, for reading a Service with no cloud.
    pub fn placeholder() -> Result<Self> {
        Self::parse("{projectId: none, region: none, networkId: none}")
    }

    /// Fails with the first bad setting of the load balancers.
    pub fn check_load_balancer_settings(&self) -> Result<()> {
        self.network_id.clone()?;
        self.extra_labels.clone()?;
        self.use_kube_proxy.clone()?;
        self.load_balancer_api.clone().map(drop)
    }
}

impl RoutingTable {
    /// STACKIT publishes the routes of a VPC only in the alpha version of its API.
    fn new(global: &Global, project: &str, region: &str, id: &str) -> Self {
        let [project, region, id] = [project, region, id].map(path_segment);
        let [vpc, organization, area] = [&global.vpc_id, &global.organization_id, &global.area_id]
            .map(|place| first(&[place]).map(|text| path_segment(&text)));
        let table = format!("regions/{region}/routing-tables/{id}");
        let path = match (&vpc, organization, area) {
            (Some(vpc), ..) => Ok(format!("v2alpha1/projects/{project}/vpcs/{vpc}/{table}")),
            (None, Some(organization), Some(area)) => {
                Ok(format!("v2/organizations/{organization}/network-areas/{area}/{table}"))
            }
            _ => Err(Error::invalid("the cloud-config does not say where route.routingTableId is")
                .remedy("set global.vpcId, or both global.organizationId and global.areaId")),
        };
        Self { path, is_in_vpc: vpc.is_some() }
    }
}

/// Go's YAML reader takes these words for booleans too.
fn parse_switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "yes" | "on" | "y" => Ok(true),
        "no" | "off" | "n" => Ok(false),
        _ => parse_bool(text),
    }
}

/// The first place that is not blank.
fn first(places: &[&Text]) -> Option<String> {
    let values = places.iter().filter_map(|place| place.as_deref());
    values.map(str::trim).find(|value| !value.is_empty()).map(str::to_owned)
}

pub(crate) fn parse_url(setting: &str, text: &str) -> Result<Url> {
    ccm_core::config::parse_url(text).map_err(|it| it.context(format!("{setting} is not usable")))
}

fn check_labels(labels: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    let mut problems = Problems::default();
    if labels.len() > MAX_LABELS {
        return Err(Error::invalid(format!("more than the limit of {MAX_LABELS} labels")));
    }
    for (key, value) in &labels {
        let mut reserved = [RESERVED_LABEL_PREFIX, OWN_LABEL_PREFIX].into_iter();
        if let Some(prefix) = reserved.find(|prefix| key.starts_with(prefix)) {
            problems.add(format!("{key:?} has the reserved prefix {prefix}"));
        } else if key.is_empty() || !is_label_value(key) || !is_label_value(value) {
            problems.add(format!(
                "the key and value of {key:?} must each be up to 63 letters and digits, with only \
                 '.', '_' or '-' between them"
            ));
        }
    }
    problems.finish().map(|()| labels)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    const CURRENT: &str = "global:
  projectId: p
  region: eu01
  apiEndpoints:
    loadBalancerApi: http://127.0.0.1:1
loadBalancer:
  networkId: n
  extraLabels:
    team: 1
    empty:
";

    fn refusal(text: &str) -> String {
        Config::parse(text)
            .and_then(|it| it.check_load_balancer_settings())
            .unwrap_err()
            .to_string()
    }

    #[test]
    fn every_layout_and_spelling_gives_the_same_config() {
        let expected = Config::parse(CURRENT).unwrap();
        let labels = [("empty", ""), ("team", "1")].map(|(key, value)| (key.into(), value.into()));
        assert_eq!(expected.extra_labels, Ok(labels.into()));
        assert_eq!((&*expected.project_id, &*expected.region), ("p", "eu01"));
        assert_eq!(expected.load_balancer_api, parse_url("", "http://127.0.0.1:1/"));
        assert_eq!(expected.iaas_api.host_str(), Some("iaas.api.stackit.cloud"));

        let labels = "extraLabels: {team: '1', empty: \"\"}";
        for text in [
            format!("\u{feff}# Saved on Windows\r\n{}", CURRENT.replace('\n', "  \r\n")),
            CURRENT.replace("  ", "    ").replace(": p", ":   \" p \" # ours"),
            format!(
                "global: {{projectId: p, region: eu01, iaasApi: 'http://127.0.0.1:2'}}\n\
                 loadBalancer: {{networkId: n, api: 'http://127.0.0.1:1', {labels}}}\n\
                 metadata: {{searchOrder: configDrive, requestTimeout: 5s}}\ninstance:\n"
            ),
            format!(
                "projectId: p\nregion: eu01\nnetworkId: n\n{labels}\nnonStackitClassNames: ignore\n\
                 loadBalancerApi:\n  url: http://127.0.0.1:1\n"
            ),
            format!("{CURRENT}projectId: old\nloadBalancerApi: {{url: 'http://127.0.0.1:2'}}\n"),
        ] {
            assert_eq!(Config::parse(&text).as_ref(), Ok(&expected), "{text}");
        }
    }

    #[test]
    fn the_older_key_of_the_iaas_api_still_works() {
        let config = Config::parse(&format!("{CURRENT}instances: {{api: 'http://127.0.0.1:3'}}"));
        assert_eq!(config.unwrap().iaas_api.port(), Some(3));
    }

    #[test]
    fn unknown_keys_are_named() {
        let text = format!("{CURRENT}  networkID: x\nblockStorage: {{rescanOnResize: true}}\n");
        let config = Config::parse(&text).unwrap();
        assert_eq!(config.unknown_keys, ["blockStorage", "loadBalancer.networkID"]);
    }

    #[test]
    fn a_bad_setting_that_has_no_effect_is_only_a_warning() {
        let config = Config::parse(&format!("{CURRENT}metadata: {{requestTimeout: 5}}")).unwrap();
        assert!(config.warning.unwrap().to_string().contains("metadata.requestTimeout"));
    }

    #[test]
    fn use_kube_proxy_is_read_as_yaml_spells_booleans() {
        for (text, expected) in [("true", Some(true)), ("No", Some(false)), ("", None)] {
            let config =
                Config::parse(&format!("{CURRENT}  healthCheck:\n    useKubeProxy: {text}\n"))
                    .unwrap();
            assert_eq!((config.use_kube_proxy, config.unknown_keys.len()), (Ok(expected), 0));
        }
    }

    #[test]
    fn an_empty_file_lacks_both_required_keys() {
        assert_eq!(refusal(""), "global.projectId must be set; global.region must be set");
    }

    #[test]
    fn a_bad_value_is_refused_by_its_key() {
        for (from, to, expected) in [
            ("team: 1", "example.com/team: a", "\"example.com/team\" must each be up to 63"),
            ("team: 1", "team: a b", "\"team\" must each be up to 63"),
            ("team: 1", "stackit-team: a", "reserved prefix"),
            ("team: 1", "ccm.k8s.rs_cluster-id: a", "reserved prefix"),
            ("http://", "", "loadBalancerApi is not usable"),
            ("http://", "http://me:hunter2@", "loadBalancerApi is not usable"),
            ("empty:", "empty:\n  healthCheck: {useKubeProxy: maybe}", "healthCheck.useKubeProxy"),
            ("region: eu01", "projectId: q", "line 3: the key projectId is given twice"),
            ("  region", " region", "line 3"),
        ] {
            let message = refusal(&CURRENT.replace(from, to));
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]
        #[test]
        fn fuzz_cloud_config(
            edits in prop::collection::vec(
                (any::<Index>(), 0..9usize, r#"([ \n:&*!|>\[\]{}"'#?,-]|<<|a|1e9|(?s).){0,8}"#),
                1..6,
            ),
        ) {
            let mut text: Vec<char> = format!("{CURRENT}metadata: {{requestTimeout: 5s}}").chars().collect();
            for (place, length, junk) in edits {
                let start = place.index(text.len() + 1);
                text.splice(start..text.len().min(start + length), junk.chars());
            }
            let config = Config::parse(&String::from_iter(text));
            if let Err(error) = config.and_then(|it| it.check_load_balancer_settings()) {
                prop_assert!(!error.to_string().contains('\n'));
            }
        }
    }
}
