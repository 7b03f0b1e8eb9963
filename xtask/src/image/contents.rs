//! What a provider's image holds, and how it starts.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::binary::{self, Binary};
use super::oci::{Contents, File};
use crate::provider::Provider;

/// The Go controller's path, for manifests that name it as their `command`.
pub fn go_command(provider: Provider) -> &'static str {
    match provider {
        Provider::Cloudstack => "/app/cloudstack-ccm",
        Provider::Darvaza => "/usr/bin/darvaza-kube-ccm",
        Provider::Harvester => "/usr/bin/harvester-cloud-provider",
        Provider::Rancher => "/usr/bin/rancher-cloud-controller-manager",
        Provider::Stackit => "/ko-app/cloud-controller-manager",
    }
}

pub fn of(provider: Provider, binary: Binary) -> Contents {
    let title = provider.binary_name();
    let program = format!("/usr/bin/{title}");
    let mut entrypoint = vec![program.clone()];
    if provider == Provider::Cloudstack {
        entrypoint.extend(["--cloud-provider".into(), "external-cloudstack".into()]);
    }
    let text = |text: &str| File::Data(text.into());
    let files = [
        (program.as_str(), File::Program(binary.bytes)),
        (go_command(provider), File::Link(program.clone())),
        ("/etc/ssl/certs/ca-certificates.crt", text(&ca_bundle())),
        ("/etc/passwd", text("nonroot:x:65532:65532::/nonexistent:/sbin/nologin\n")),
        ("/etc/group", text("nonroot:x:65532:\n")),
        // The only two sources that a static glibc has built in.
        ("/etc/nsswitch.conf", text("hosts: files dns\n")),
        ("/usr/share/licenses/ccm/LICENSE", text(include_str!("../../../LICENSE"))),
    ];
    let labels = [
        ("title", Some(title)),
        (
            "description",
            Some(format!("The Kubernetes cloud controller manager for {}", provider.name())),
        ),
        ("version", Some(env!("CARGO_PKG_VERSION").into())),
        ("licenses", Some(env!("CARGO_PKG_LICENSE").into())),
        ("revision", binary::revision()),
    ];
    Contents {
        architecture: binary.architecture,
        files: files.into_iter().map(|(path, file)| (path.into(), file)).collect(),
        entrypoint,
        labels: BTreeMap::from_iter(
            labels.into_iter().filter_map(|(key, value)| {
                Some((format!("org.opencontainers.image.{key}"), value?))
            }),
        ),
    }
}

/// Mozilla's roots, as a file rather than in the program so that operators can mount their own.
fn ca_bundle() -> String {
    let pem = |root: &[u8]| {
        let lines: Vec<_> = root.chunks(48).map(|line| STANDARD.encode(line)).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| pem(root)).collect()
}
