//! Arbitrary and mutated input for everything that reads what people write. None of it may panic,
//! not even where the panic would be contained.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde::Deserialize;
use serde_json::json;

use super::cloud::Scripted;
use crate::client::{Fence, KubeOptions, Proxies, install_crypto, kubeconfig};
use crate::cloud::address::name::{ADDRESS_NAME, KEEP_ADDRESS};
use crate::config::{ini, parse_bool, parse_duration, yaml};
use crate::controllers::service::lint::Lint;
use crate::controllers::service::members::{self, Policy};
use crate::controllers::service::ownership::{Duty, duty};
use crate::controllers::service::status::SERVED_CLASS;
use crate::flags::{parser, sections};
use crate::object::SOURCE_RANGES;
use crate::panics::PANICKED;
use crate::testing::{Harness, node, service};
use crate::{Error, ErrorKind, Kube, Metrics, Node, Profile, Result, Traits};

/// Pieces of the formats' own syntax, and numbers at the edges of their types.
const SYNTAX: &str = concat!(
    r#"[-:=,./*&!|>#;?@%+'"\\\[\]{} \t\r\n\x00\u{a0}\u{feff}éµ]{1,3}|"#,
    r"\n---\n|\n  |: |- |&a |\*a|<<: |!!binary |!!null |null|0x|1e309|",
    r"9223372036854775807|18446744073709551616|[0-9]{1,24}|\PC"
);

/// Arbitrary text, or one of the samples with a few pieces replaced, moved or repeated.
fn mutated(samples: &[&str]) -> impl Strategy<Value = String> + use<> {
    let samples: Vec<String> = samples.iter().map(ToString::to_string).collect();
    let piece = prop_oneof![3 => SYNTAX.boxed().prop_map(Ok), 1 => any::<Index>().prop_map(Err)];
    let edit = (any::<Index>(), 0..6usize, piece);
    let edited = (select(samples), vec(edit, 0..4)).prop_map(|(sample, edits)| {
        let mut text: Vec<char> = sample.chars().collect();
        for (at, removed, piece) in edits {
            let piece: Vec<char> = match piece {
                Ok(piece) => piece.chars().collect(),
                Err(from) => text[from.index(text.len() + 1)..].iter().take(24).copied().collect(),
            };
            let at = at.index(text.len() + 1);
            text.splice(at..text.len().min(at + removed), piece);
        }
        String::from_iter(text)
    });
    let soup = vec(SYNTAX.boxed(), 0..24).prop_map(|pieces| pieces.concat());
    prop_oneof![6 => edited, 2 => soup, 1 => "(?s).{0,40}"]
}

/// A refusal must be one short line, which blames the input and not a panic.
fn check<T>(result: Result<T>) -> Result<Option<T>, TestCaseError> {
    if let Err(error) = &result {
        let text = error.to_string();
        prop_assert_eq!(error.kind(), ErrorKind::Invalid, "{}", text);
        prop_assert!(
            !text.contains(PANICKED) && !text.contains('\n') && text.len() < 50_000,
            "{}",
            text
        );
    }
    Ok(result.ok())
}

const SCHEMA: ini::Schema =
    ini::Schema::new("Global", &["api-url", "key"]).with_booleans(&["insecure"]);

const INI: &str = "; note\n[Global]\napi-url = https://cloud.example/api # why\r\n\
                   key=\"a\\\"b\"\\\n c\ninsecure\n[global]\ninsecure = off\n";

const YAML: [&str; 2] = [
    "---\nname: &a \"x\\n\"\nport: 0x50\nlist:\n  - *a\n  - |\n    text\nmore: {<<: {a: 1.5}, b: [~]}\n",
    r#"{"name": "a", "port": 80, "list": ["\u00e9", "b"], "any": {"k": [1, true, null]}}"#,
];

#[derive(Default, Deserialize)]
#[serde(default)]
#[expect(dead_code, reason = "it is only parsed")]
struct Document {
    name: Option<String>,
    port: u16,
    list: Vec<String>,
    any: serde_json::Value,
    #[serde(flatten)]
    unknown: yaml::UnknownKeys,
}

const KUBECONFIG: &str = "\
current-context: a
contexts:
- {name: a, context: {cluster: a, user: a, namespace: n}}
clusters:
- name: a
  cluster:
    server: https://127.0.0.1:1/k8s
    certificate-authority: ca.crt
    tls-server-name: localhost
    proxy-url: socks5://u:p@127.0.0.1:1
users:
- name: a
  user:
    token: abc
    client-certificate: ca.crt
    client-key: key
    as: b
    as-user-extra: {k: [v]}
    exec: {command: ./plug, provideClusterInfo: true}
";

/// A certificate and its key, in one PEM text.
static PEM: LazyLock<String> = LazyLock::new(|| {
    let pair = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    pair.cert.pem() + &pair.signing_key.serialize_pem()
});

fn kubeconfigs() -> impl Strategy<Value = String> {
    let inline = format!("client-key-data: {}", BASE64_STANDARD.encode(&*PEM));
    mutated(&[
        KUBECONFIG,
        &KUBECONFIG.replace("proxy-url", "unknown").replace("127.0.0.1", "[2001:db8::1]"),
        &KUBECONFIG.replace("token: abc", "username: u\n    password: p").replace("socks5", "http"),
        &KUBECONFIG.replace("client-key: key", &inline),
    ])
}

/// Builds a client, and sends nothing. It runs no program and opens no file that the text names.
fn build_client(text: &str, pem: &str, proxy: &str, exempt: &str) -> Result<Kube> {
    let proxies = Proxies::new(|name| Some(if name == "NO_PROXY" { exempt } else { proxy }.into()));
    let parsed = kubeconfig::parse(text, Path::new("/etc/kubeconfig"))?;
    let mut config = kubeconfig::load(parsed, &proxies, &|_| Ok(pem.to_owned()))?;
    let user = &mut config.auth_info;
    (user.exec, user.auth_provider, user.token_file) = (None, None, None);
    // Loading the system's roots would be most of the run.
    config.root_cert.get_or_insert_default();
    install_crypto();
    let runtime =
        tokio::runtime::Builder::new_current_thread().build().map_err(Error::from_source)?;
    let _entered = runtime.enter();
    Kube::new(config, KubeOptions::new(&Metrics::default(), &Fence::default()))
}

fn command_lines() -> impl Strategy<Value = Vec<String>> {
    let all = sections(&Profile::default(), &[]).unwrap().into_iter();
    let flags: Vec<_> = all.flat_map(|section| section.flags).collect();
    let value =
        mutated(&["1", "true", "1h2m3.5s", "a,\"b,c\"", "*,-route", "[::1]:80", "10.0.0.0/8"]);
    let flag = (select(flags), select(&["=", " "][..]), proptest::option::of(value));
    let flag = flag.prop_map(|(flag, separator, value)| {
        format!("--{}{separator}{}", flag.name, value.as_deref().unwrap_or(flag.default))
    });
    let words = vec(prop_oneof![5 => flag, 1 => mutated(&["-v4", "--leader_elect", "plan"])], 0..4);
    words.prop_map(|words| {
        words.iter().flat_map(|word| word.splitn(2, ' ')).map(Into::into).collect()
    })
}

#[test]
fn the_samples_are_valid() {
    assert!(SCHEMA.parse(INI).is_ok());
    assert!(YAML.iter().all(|text| yaml::parse::<Document>(text).is_ok()));
    assert_eq!(
        build_client(KUBECONFIG, &PEM, "", "").map(|kube| kube.namespace().to_owned()),
        Ok("n".into())
    );
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn fuzz_ini(text in mutated(&[INI])) {
        let parsed = SCHEMA.parse(&text);
        prop_assert!(parsed.as_ref().err().is_none_or(|error| error.to_string().contains("line ")));
        check(parsed)?;
    }

    #[test]
    fn fuzz_yaml(text in mutated(&YAML)) {
        check(yaml::parse::<Document>(&text))?;
        check(yaml::parse::<serde_json::Value>(&text))?;
    }

    #[test]
    fn fuzz_durations(text in mutated(&["1h2m3.5s", "-0", "+.5µs", "2562047h47m16.854775807s", "1ms1ns"])) {
        check(parse_bool(&text))?;
        if let Some(duration) = check(parse_duration(&text))? {
            prop_assert!(tokio::time::Instant::now().checked_add(duration * 2).is_some());
        }
    }

    #[test]
    fn fuzz_flags(words in command_lines()) {
        let profile = Profile::new("ours", "Ours");
        if let Some((flags, _)) = check(parser::parse(&sections(&profile, &[]).unwrap(), &words))? {
            check(crate::serving::Options::from_flags(&flags))?;
            check(crate::election::Settings::from_flags(&flags))?;
            KubeOptions::new(&Metrics::default(), &Fence::default())
                .with_rate(flags.number("kube-api-qps"), flags.integer("kube-api-burst"));
            check(crate::App::new(Scripted::new(&Arc::default())).invoke(profile, flags))?;
        }
    }

    #[test]
    fn fuzz_annotations(text in mutated(&["a=b,c!=d, !e,f/g", "10.0.0.0/8, fd00::/64", "192.0.2.1,fd00::1", "25"]), which in 0..members::ANNOTATIONS.len()) {
        static HARNESS: LazyLock<Harness> = LazyLock::new(|| {
            let provider = Scripted::new(&Arc::default());
            crate::app::runtime::build().unwrap().block_on(Harness::connect(&provider, &[""; 0], &[])).unwrap()
        });
        let names = [SERVED_CLASS.name(), SOURCE_RANGES.name(), Node::PROVIDED_IP, ADDRESS_NAME.name(), KEEP_ADDRESS.name(), members::ANNOTATIONS[which].name()];
        let annotations: serde_json::Value = names.into_iter().map(|name| (name, &*text)).collect();
        let object = json!({
            "metadata": {"name": "a", "uid": text, "annotations": annotations, "labels": {"a": text}, "finalizers": [sandbox::objects::CLEANUP_FINALIZER]},
            "status": {"conditions": [{"type": "LoadBalancerReady", "status": "True"}]},
        });
        let (node, service) = (node(object.clone()), service(object));
        check(node.provided_ips())?;
        check(service.source_ranges())?;
        let (setup, profile) = (HARNESS.setup(), &HARNESS.cloud().profile);
        let policy = Policy::of(&service, setup.flags(), Traits::default());
        // Only a selector that can be read may leave no member.
        let is_selector = members::ANNOTATIONS[which].name() == "ccm.k8s.rs/node-selector";
        let is_admitted = !is_selector || text.parse::<crate::Selector>().ok().is_none_or(|it| it.matches(&node.metadata));
        let members = policy.choose(&service, || vec![node], |nodes| nodes, &Default::default());
        prop_assert_eq!(members.nodes.len(), usize::from(is_admitted));
        for refusal in members.refusals.into_iter().chain(Lint::of(&service, profile).refusals) {
            check::<()>(Err(refusal))?;
        }
        // It is no LoadBalancer any more, so it is ours to clean up only if it was served with no class.
        prop_assert_eq!(duty(&service, &setup.cluster().classes), text.is_empty().then_some(Duty::Delete));
        prop_assert!(service.default_load_balancer_name().chars().count() <= 32);
        prop_assert!(crate::is_label_value(&crate::label_value(&text, '-')));
    }

    #[test]
    fn fuzz_kubeconfig(
        text in kubeconfigs(),
        pem in prop_oneof![3 => Just(PEM.clone()), 1 => mutated(&[&PEM])],
        proxy in mutated(&["host:3128", "https://u:p%40@[::1]:1/"]),
        exempt in mutated(&["a,,b,", "*.example.com:443,10.0.0.0/8,[::1]"]),
    ) {
        if let Some(kube) = check(build_client(&text, &pem, &proxy, &exempt))? {
            prop_assert!(kube.server().starts_with("http"));
        }
    }
}
