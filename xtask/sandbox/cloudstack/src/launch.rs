//! How a controller is run against the simulator or a real server.

use std::path::Path;

use sandbox::{Access, Launch, POD_NETWORKS};

pub const RBAC: &str = include_str!("rbac.yaml");
pub const WRONG_SECRET: &str = "sandbox-wrong-secret";

/// A cloud-config, as the CloudStack Kubernetes Service writes it.
pub fn config(url: &str, (key, secret): &(String, String), project: Option<&str>) -> String {
    let project = project.map(|id| format!("project-id = {id}")).unwrap_or_default();
    format!("[Global]\napi-url = {url}\napi-key = {key}\nsecret-key = {secret}\n{project}\n")
}

/// With a `route_vpc`, the controller routes the pod networks there.
pub fn launch(
    dir: &Path,
    access: Access,
    config: &str,
    route_vpc: Option<&str>,
    empty_project: &str,
) -> Launch {
    // The last value of a key wins.
    let overridden = match access {
        Access::Valid => String::new(),
        Access::WrongKey => format!("secret-key = {WRONG_SECRET}\n"),
        Access::OtherScope => format!("project-id = {empty_project}\n"),
    };
    // The first two come from the image's entry point.
    let args = [
        "--cloud-provider",
        "external-cloudstack",
        "--leader-elect=true",
        "--cloud-provider=external-cloudstack",
    ];
    let path = format!("--cloud-config={}", dir.join("cloud-config").display());
    let pods = route_vpc.map(|_| format!("--cluster-cidr={POD_NETWORKS}"));
    let vpc = route_vpc.map(|id| format!("route-vpc-id = {id}\n")).unwrap_or_default();
    Launch {
        args: args.into_iter().map(str::to_owned).chain(pods).chain([path]).collect(),
        env: Vec::new(),
        files: vec![("cloud-config".into(), format!("{config}{vpc}{overridden}"))],
    }
}
