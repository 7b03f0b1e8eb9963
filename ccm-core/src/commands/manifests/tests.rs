//! Our reading of manifests, held against the real kubectl and API server.

use std::path::Path;

use anyhow::{Result, ensure};
use proptest::prelude::*;
use sandbox::{ControlPlane, Invocation, Scratch, programs};
use serde::Deserialize;
use serde_json::{Value, json};

use super::apply::Allocator;
use super::input::Input;
use crate::flags::{parser, sections};
use crate::{Profile, Service};

const WEB: &str = "\
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    team: shop
spec:
  type: LoadBalancer
  ports:
    - name: http
      port: 80
";

/// Each is an edit of [`WEB`], and a part of the fault that it causes, if it causes one.
const EDITS: &[(&str, &str, Option<&str>)] = &[
    ("team: shop", "team: shop\n    team: web", None),
    ("team: shop", "team:", None),
    ("team: shop", "team: 2027-01-01", None),
    ("port: 80", "port: 0x50\n      protocol: \"\"\n      nodePort:", None),
    (
        "apiVersion",
        "apiVersion: v1\nkind: ServiceAccount\nmetadata:\n  name: a\n  labels: {a: b, a: c}\n---\n---\napiVersion",
        None,
    ),
    ("team: shop", "team: yes", Some("metadata.annotations[team] is true; put it in quotes")),
    ("team: shop", "team: 010", Some("metadata.annotations[team] is 8; put it in quotes")),
    (
        "port: 80",
        "port: \"80\"",
        Some("spec.ports[0].port is \"80\"; write the number without quotes"),
    ),
    (
        "port: 80",
        "port: 65536",
        Some("spec.ports[0].port is 65536; write a number from 1 to 65535"),
    ),
    ("port: 80", "port: 80\n      targetPort: \"80\"", Some("spec.ports[0].targetPort is \"80\"")),
    (
        "port: 80",
        "port: 80\n      protocol: tcp",
        Some("protocol is \"tcp\"; write TCP or UDP or SCTP"),
    ),
    ("port: 80", "port: 80\n    - port: 443", Some("spec.ports[1].name is missing")),
    (
        "port: 80",
        "port: 80\n    - {name: b, port: 80}",
        Some("spec.ports[1].port is that of an earlier port"),
    ),
    (
        "  ports:",
        "  loadBalancerSourceRange: [10.0.0.0/8]\n  ports:",
        Some(
            "spec.loadBalancerSourceRange is unknown; the nearest field is loadBalancerSourceRanges",
        ),
    ),
    ("  ports:", "  loadBalancerSourceRanges: 10.0.0.0/8\n  ports:", Some("write a list")),
    ("  ports:", "  clusterIP: None\n  ports:", Some("spec.clusterIP is None")),
    (
        "type: LoadBalancer",
        "loadBalancerSourceRanges: [10.0.0.0/8]",
        Some("needs type: LoadBalancer"),
    ),
    (
        "type: LoadBalancer",
        "typ: LoadBalancer",
        Some("spec.typ is unknown; the nearest field is type"),
    ),
    ("LoadBalancer", "Loadbalancer", Some("spec.type is \"Loadbalancer\"; write LoadBalancer or")),
    ("  annotations:\n  ", "annotations:\n", Some("annotations is unknown; check its indentation")),
    ("kind: Service", "kind: service", Some("kind is \"service\"; write Service")),
    ("kind: Service", "kind: Ｓｅｒｖｉｃｅ", Some("web has no valid kind")),
    ("team:", "my team:", Some("metadata.annotations[my team] is no valid key")),
    ("port: 80", "port: 80.0", None),
    (
        "apiVersion",
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n---\n\u{feff}apiVersion",
        None,
    ),
    ("  ports:", "  healthCheckNodePort: 30002\n  ports:", Some("spec.healthCheckNodePort needs")),
    ("  ports:", "  ipFamilies: [IPv4, IPv6]\n  ports:", Some("spec.ipFamilies has two")),
    (
        "type: LoadBalancer",
        "externalTrafficPolicy: Local",
        Some("spec.externalTrafficPolicy needs"),
    ),
    ("kind: Service", "Kind: Service", Some("web has no valid kind")),
    ("apiVersion: v1", "apiVersion: apps/v1", Some("apiVersion is \"apps/v1\"; write v1")),
    ("apiVersion: v1\n", "", Some("web has no apiVersion")),
    ("name: web", "name: Web", Some("metadata.name is \"Web\"")),
    (WEB, "# The chart rendered nothing.\n---\n", Some("there is no object in the input")),
    (WEB, "---\n{apiVersion: v1, kind: List, items: []}", Some("there is no object in the input")),
    ("apiVersion", "apiVersion: v1\nkind: List\nitems:\n---\napiVersion", Some("no list of items")),
    (
        "apiVersion",
        "kind: ConfigMap\nmetadata: {name: a}\n---\napiVersion",
        Some("a has no apiVersion"),
    ),
    (
        WEB,
        "{\"kind\": \"Service\", \"spec\": {},}",
        Some("kubectl reads it as JSON: trailing comma"),
    ),
    ("apiVersion", "--- !!map\napiVersion", Some("line 1: kubectl takes only a comment after ---")),
    ("apiVersion", "%YAML 1.2\n---\napiVersion", Some("line 1: kubectl takes no %YAML")),
    ("spec:", "\t\nspec:", Some("line 7: it begins with a tab")),
    ("team:", "Example.COM/team:", None),
    ("annotations:\n    team", "labels:\n    Example.COM/team", Some("is no valid key")),
    ("name: web", "name: web\n  finalizers: [mine]", Some("metadata.finalizers[0] is \"mine\"")),
    ("name: web", "name: web\n  resourceVersion: 12", Some("is 12; put it in quotes")),
    ("port: 80", "port: 80\n      targetPort: a--b", Some("targetPort is \"a--b\"")),
    ("  ports:", "  loadBalancerClass: \"\"\n  ports:", Some("spec.loadBalancerClass is \"\"")),
    ("  ports:", "  ipFamilyPolicy: \"\"\n  ports:", Some("spec.ipFamilyPolicy is \"\"")),
    ("  ports:", "  sessionAffinity: \"\"\n  ports:", None),
    ("  ports:", "  clusterIP: none\n  ports:", Some("write an IP address or None")),
    ("  ports:", "  externalIPs: [127.0.0.1]\n  ports:", Some("that others can reach")),
    ("LoadBalancer", "ExternalName", Some("spec.externalName is missing")),
    (
        "LoadBalancer\n  ports:\n    - name: http",
        "ClusterIP\n  ports:\n    - nodePort: 30005",
        Some("spec.ports has a nodePort"),
    ),
];

fn read(path: &Path) -> Result<Input> {
    let flag = format!("--filename={}", path.display());
    let (flags, _) = parser::parse(&sections(&Profile::default(), &[])?, &[flag])?;
    Ok(Input::read(&flags, "default")?)
}

fn faults(input: &Input) -> String {
    let own = input.services.iter().flat_map(|it| &it.faults);
    input.faults.iter().chain(own).map(|fault| format!("{fault}\n")).collect()
}

/// Whether kubectl takes the file, and what it printed.
async fn kubectl(cluster: &ControlPlane, file: &Path, flags: &[&str]) -> Result<(bool, String)> {
    let [kubeconfig, cache, file] =
        [&cluster.admin_kubeconfig(), &cluster.dir().join("cache"), file]
            .map(|path| path.display().to_string());
    let common = ["apply", "--kubeconfig", &kubeconfig, "--cache-dir", &cache, "--filename", &file];
    let output = Invocation::new(programs::find("kubectl").await?)
        .args(&common)
        .args(flags)
        .output()
        .await?;
    Ok((output.code == 0, output.text()))
}

#[tokio::test]
async fn manifests_are_refused_and_stored_as_by_the_real_kubectl_and_api_server() -> Result<()> {
    let (cluster, files) = (ControlPlane::start().await?, Scratch::new()?);
    for (old, new, fault) in EDITS {
        let file = files.write("web.yaml", WEB.replacen(old, new, 1))?;
        let found = faults(&read(&file)?);
        ensure!(fault.map_or(found.is_empty(), |it| found.contains(it)), "{new}: {found}");
        let (is_taken, said) = kubectl(&cluster, &file, &["--dry-run=server"]).await?;
        ensure!(is_taken == fault.is_none(), "{new}: kubectl says {said}");
    }

    // The second manifest drops an annotation and the ranges, and gives the port another number.
    let first = WEB.replace(
        "  ports:",
        "  loadBalancerSourceRanges: [10.0.0.0/8]\n  externalTrafficPolicy: Local\n  ports:",
    );
    let second = WEB.replace("team: shop", "owner: me").replace("80", "81");
    for (name, flags) in [("client", &[][..]), ("server", &["--server-side"])] {
        let path = format!("/api/v1/namespaces/default/services/{name}");
        let write = |text: &str| files.write("web.yaml", text.replace("web", name));
        ensure!(kubectl(&cluster, &write(&first)?, flags).await?.0);
        let by_hand = json!({"metadata": {"annotations": {"ccm.k8s.rs/paused": "true"}}});
        let live = cluster.patch(&path, &by_hand).await?;
        let file = write(&second)?;
        let ours = Allocator::new(&[]).apply(&read(&file)?.services[0].object, Some(&live))?;
        ensure!(kubectl(&cluster, &file, flags).await?.0);
        let real = Service::deserialize(cluster.get(&path).await?)?;
        let annotations = |it: &Service| {
            let mut all = it.metadata.annotations.clone();
            all.retain(|key, _| !key.starts_with("kubectl."));
            all
        };
        assert_eq!((&ours.spec, annotations(&ours)), (&real.spec, annotations(&real)), "{name}");
        assert_eq!(
            annotations(&ours).into_keys().collect::<Vec<_>>(),
            ["ccm.k8s.rs/paused", "owner"]
        );
    }
    Ok(())
}

#[test]
fn a_service_is_found_however_it_was_saved() -> Result<()> {
    let (files, web) = (Scratch::new()?, sandbox::objects::service("web"));
    let bare = json!({"metadata": web["metadata"], "spec": web["spec"]});
    let knative = json!({"apiVersion": "serving.knative.dev/v1", "kind": "Service", "spec": {"template": {}}});
    let list = |item: Value| json!({"apiVersion": "v1", "kind": "List", "items": [item]});
    let utf16 = |text: String| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [
        format!("\u{feff}{}", WEB.replace('\n', "\r\n")).into_bytes(),
        utf16(format!("\u{feff}{WEB}")),
        format!("{knative:#}\n{web:#}\n").into_bytes(),
        list(list(web.clone())).to_string().into_bytes(),
        json!({"apiVersion": "v1", "kind": "ServiceList", "items": [bare]})
            .to_string()
            .into_bytes(),
    ] {
        let input = read(&files.write("web.yaml", &bytes)?)?;
        let keys = Vec::from_iter(input.services.iter().map(|it| it.key.as_str()));
        assert_eq!((keys, faults(&input)), (vec!["default/web"], String::new()));
    }
    Ok(())
}

#[test]
fn a_file_that_kubectl_would_skip_in_a_folder_is_a_fault_and_is_read() -> Result<()> {
    let files = Scratch::new()?;
    let file = files.write("web.YAML", WEB)?;
    let input = read(files.path())?;
    assert!(
        faults(&input).ends_with("web.YAML: kubectl skips it in a folder; end its name in .yaml\n")
    );
    assert_eq!((input.services.len(), faults(&read(&file)?)), (1, String::new()));
    Ok(())
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-1..70_000).prop_map(Value::from),
        "|80|TCP|Local|IPv6|RequireDualStack|a\n".prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 3, |inner| {
        let fields =
            prop::collection::btree_map("name|port|nodePort|protocol|x", inner.clone(), 0..3);
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(Value::from),
            fields.prop_map(Value::from_iter)
        ]
    })
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn fuzz_a_service_with_no_fault_can_be_stored_and_none_panics(
        field in "/metadata(/name|/annotations|/labels)?|/spec(/type|/ports|/selector|/ipFamilies|/ipFamilyPolicy|/healthCheckNodePort)?",
        value in any_json(),
    ) {
        let mut service = sandbox::objects::service("web");
        *field.split('/').skip(1).fold(&mut service, |it, key| &mut it[key]) = value;
        let files = Scratch::new().unwrap();
        let input = read(&files.write("web.json", service.to_string()).unwrap()).unwrap();
        let stored = Allocator::new(&[]).apply(&input.services[0].object, None);
        let faults = &input.services[0].faults;
        prop_assert!(stored.is_ok() || !faults.is_empty(), "{service}: {stored:?}");
        prop_assert!(faults.iter().all(|fault| !fault.contains('\n')));
    }
}

#[test]
fn what_only_some_api_servers_refuse_is_a_warning() {
    let warnings = |name: &str, range: &str| {
        let service =
            json!({"metadata": {"name": name}, "spec": {"loadBalancerSourceRanges": [range]}});
        super::rules::broken_on_some_servers(&service).concat()
    };
    assert_eq!(warnings("web", " 192.0.2.0/24"), "");
    assert!(warnings("web", "192.0.2.7/24").ends_with("write 192.0.2.0/24 or 192.0.2.7/32"));
    let annotations = json!({crate::object::SOURCE_RANGES.name(): "10.0.0.0/8, 192.0.2.7/24"});
    let annotated = json!({"metadata": {"annotations": annotations}});
    assert_eq!(super::rules::broken_on_some_servers(&annotated).len(), 1);
    assert!(warnings("1st", "2001:db8::/32").starts_with("metadata.name begins with a digit"));
}
