//! The same requests go to the real API server and to the model, and must get the same responses.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::TryStreamExt;
use sandbox::objects::{self, items, merged, name, text};
use sandbox::{ControlPlane, NODES, Run, SERVICES};
use serde_json::{Value, json};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const WIDGETS: &str = "/apis/example.com/v1/namespaces/default/widgets";
const RBAC: &str = "
apiVersion: v1
kind: ServiceAccount
metadata: {name: reader, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader, namespace: default}
rules:
  - {apiGroups: [''], resources: [services, services/status], verbs: [get]}
  - {apiGroups: [''], resources: [configmaps], resourceNames: [b], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}
subjects: [{kind: ServiceAccount, name: reader, namespace: default}]
";

#[tokio::test]
async fn the_model_responds_as_the_real_api_server_does() -> Result<()> {
    let real = transcript(ControlPlane::start().await?).await?;
    let _run = Run::begin();
    let model = transcript(ControlPlane::in_memory()?).await?;
    for ((request, real), (_, model)) in real.iter().zip(&model) {
        assert!(real == model, "{request}\n real {real}\nmodel {model}");
    }
    assert_eq!(real.len(), model.len());
    Ok(())
}

async fn transcript(cluster: ControlPlane) -> Result<Vec<(String, Value)>> {
    let token = cluster.admin_token().to_owned();
    let mut client = Client { cluster, token, transcript: Vec::new(), chosen: Vec::new() };
    service_specs(&mut client).await?;
    service_life(&mut client).await?;
    nodes(&mut client).await?;
    leases_and_slices(&mut client).await?;
    custom_resources(&mut client).await?;
    listings_and_watches(&mut client).await?;
    access(&mut client).await?;
    restore(&mut client).await?;
    Ok(client.transcript)
}

struct Client {
    cluster: ControlPlane,
    token: String,
    transcript: Vec<(String, Value)>,
    /// The values that a server picks freely. Each is recorded as its place in this list.
    chosen: Vec<String>,
}

impl Client {
    async fn open(&self, verb: &str, path: &str, body: &Value) -> Result<axum::response::Response> {
        let (method, format) = match verb {
            "MERGE" => ("PATCH", "application/merge-patch+json"),
            "STRATEGIC" => ("PATCH", "application/strategic-merge-patch+json"),
            method => (method, "application/json"),
        };
        let request = http::Request::builder().method(method).uri(path);
        let request = request.header("authorization", format!("Bearer {}", self.token));
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        self.cluster.send(request.header("content-type", format).body(body)?).await
    }

    /// Records the response to a request, and returns its body.
    async fn ask(&mut self, verb: &str, path: &str, body: Value) -> Result<Value> {
        let (parts, response) = self.open(verb, path, &body).await?.into_parts();
        let response: Value =
            serde_json::from_slice(&axum::body::to_bytes(response, 1 << 20).await?)?;
        let summary = if let Some(listed) = response["items"].as_array() {
            json!([
                Vec::from_iter(listed.iter().map(name)),
                response["metadata"]["continue"].is_string()
            ])
        } else if response["kind"] == "Status" {
            let is_about_an_object = parts.status == 404 && response["details"]["name"].is_string();
            let blames_uid = items(&response["details"]["causes"])
                .iter()
                .any(|it| it["field"] == "metadata.uid");
            json!([response["status"], text(&response["reason"]), is_about_an_object, blames_uid])
        } else if path.ends_with("reviews") {
            response["status"]["allowed"].clone()
        } else {
            response.clone()
        };
        self.record(format!("{verb} {path} {body}"), json!([parts.status.as_u16(), summary]));
        Ok(response)
    }

    async fn get(&mut self, path: &str) -> Result<Value> {
        self.ask("GET", path, Value::Null).await
    }

    /// Records what a watch sends until it has been silent for a while.
    async fn watch(&mut self, path: &str, query: &str) -> Result<()> {
        let response =
            self.open("GET", &format!("{path}?watch=true&{query}"), &Value::Null).await?;
        let (mut chunks, mut lines) = (response.into_body().into_data_stream(), Vec::new());
        let mut patience = sandbox::PATIENCE;
        while let Ok(Ok(Some(chunk))) = tokio::time::timeout(patience, chunks.try_next()).await {
            lines.extend_from_slice(&chunk);
            patience = Duration::from_secs(1);
        }
        let mut events = Vec::new();
        for event in serde_json::Deserializer::from_slice(&lines).into_iter() {
            let event: Value = event?;
            let object = &event["object"];
            events.push(json!([event["type"], object.get("code").unwrap_or(object)]));
        }
        self.record(format!("WATCH {path} {query}"), events.into());
        Ok(())
    }

    fn record(&mut self, request: String, mut response: Value) {
        self.generalise(&mut response);
        self.transcript.push((request, response));
    }

    fn generalise(&mut self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.generalise(item)),
            Value::Object(fields) => fields.retain(|field, value| {
                match &**field {
                    "managedFields" | "nodeInfo" | "daemonEndpoints" => return false,
                    "creationTimestamp" | "deletionTimestamp" => {
                        *value = text(value).len().into();
                    }
                    "uid"
                    | "resourceVersion"
                    | "nodePort"
                    | "healthCheckNodePort"
                    | "clusterIP" => {
                        *value = self.place(value);
                    }
                    "clusterIPs" => *value = items(value).iter().map(|it| self.place(it)).collect(),
                    _ => self.generalise(value),
                }
                !value.is_null()
            }),
            _ => {}
        }
    }

    fn place(&mut self, value: &Value) -> Value {
        let value = value.to_string();
        if !self.chosen.contains(&value) {
            self.chosen.push(value.clone());
        }
        json!(self.chosen.iter().position(|chosen| *chosen == value))
    }
}

fn meta(metadata: Value) -> Value {
    json!({"metadata": metadata})
}

/// Each row makes a Service with its first spec, and then patches it with the others.
async fn service_specs(client: &mut Client) -> Result<()> {
    let port = |name, port, protocol| json!({"name": name, "port": port, "protocol": protocol});
    let rows = json!([
        [{}, {"type": "NodePort"}, {"type": "ClusterIP"}, {"type": "LoadBalancer"}],
        [{}, {"type": "ExternalName", "externalName": "example.com"}],
        [{}, {"ports": [port("http", 81, "TCP"), port("more", 82, "UDP")]}, {"ports": []}],
        [{"ports": [port("a", 53, "TCP"), port("b", 53, "UDP")]}],
        [{"ports": [port("a", 53, "TCP"), port("b", 53, "TCP")]}],
        [{"ports": [{"port": 1}, {"port": 2}]}],
        [{"ports": [{"port": 80, "nodePort": 30001}]}],
        [{"ports": [{"port": 80, "nodePort": 30001}]}],
        [{"ports": [{"port": 80, "nodePort": 80}]}],
        [{"allocateLoadBalancerNodePorts": false}, {"allocateLoadBalancerNodePorts": true},
            {"allocateLoadBalancerNodePorts": false}, {"ports": [port("http", 80, "TCP")]}],
        [{"externalTrafficPolicy": "Local"}, {"healthCheckNodePort": 30002},
            {"healthCheckNodePort": null}, {"externalTrafficPolicy": "Cluster"},
            {"externalTrafficPolicy": "Local"}, {"type": "ClusterIP"}],
        [{"sessionAffinity": "ClientIP"}, {"sessionAffinity": "None"}],
        [{"ipFamilyPolicy": "PreferDualStack"}, {"ipFamilies": ["IPv4"]},
            {"ipFamilies": ["IPv6", "IPv4"]}, {"ipFamilyPolicy": "SingleStack"},
            {"ipFamilyPolicy": "RequireDualStack"},
            {"ipFamilyPolicy": null, "sessionAffinity": "ClientIP"},
            {"ipFamilyPolicy": "SingleStack", "ipFamilies": ["IPv4"]}],
        [{"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]}],
        [{"ipFamilies": ["IPv6"]}, {"ipFamilies": ["IPv4"]}, {"ipFamilyPolicy": "PreferDualStack"}],
        [{"ipFamilies": ["IPv4", "IPv6"]}],
        [{"loadBalancerClass": "example.com/a"}, {"loadBalancerClass": "example.com/b"},
            {"type": "ClusterIP"}, {"type": "LoadBalancer", "loadBalancerClass": "example.com/b"}],
        [{}, {"loadBalancerClass": "example.com/a"}, {"clusterIP": "10.96.0.77"}],
        [{"loadBalancerSourceRanges": [" 10.0.0.0/8", "fd00::/8"]}, {"type": "ClusterIP"},
            {"loadBalancerSourceRanges": ["10.0.0.1"]}, {"loadBalancerSourceRanges": []}],
        [{"loadBalancerIP": "192.0.2.1"}, {"loadBalancerIP": ""}],
    ]);
    for (index, row) in items(&rows).iter().enumerate() {
        let (name, specs) = (format!("s{index}"), items(row));
        let service = merged(objects::service(&name), json!({"spec": specs[0]}));
        client.ask("POST", SERVICES, service).await?;
        for spec in &specs[1..] {
            client.ask("MERGE", &format!("{SERVICES}/{name}"), json!({"spec": spec})).await?;
        }
    }
    Ok(())
}

async fn service_life(client: &mut Client) -> Result<()> {
    let (path, status) = (&format!("{SERVICES}/web"), &format!("{SERVICES}/web/status"));
    let serving = |entry| json!({"status": {"loadBalancer": {"ingress": [entry]}}});
    let condition = |kind| {
        json!({"status": {"conditions": [{
            "type": kind, "status": "True", "reason": "Fine", "message": "",
            "lastTransitionTime": "2030-01-01T00:00:00Z",
        }]}})
    };
    let ranges = |ranges| {
        meta(
            json!({"annotations": {"service.beta.kubernetes.io/load-balancer-source-ranges": ranges}}),
        )
    };
    let address = serving(json!({"ip": "192.0.2.1"}));
    let copied = merged(address.clone(), meta(json!({"uid": "restored"})));
    let first = client.ask("POST", SERVICES, merged(objects::service("web"), copied)).await?;
    let version = &first["metadata"]["resourceVersion"];
    let steps = [
        ("MERGE", path, address.clone()),
        ("STRATEGIC", status, merged(address.clone(), json!({"spec": {"selector": null}}))),
        ("STRATEGIC", status, address.clone()),
        ("STRATEGIC", status, serving(json!({"hostname": "192.0.2.1"}))),
        ("STRATEGIC", status, serving(json!({"hostname": "lb.example", "ipMode": "Proxy"}))),
        (
            "STRATEGIC",
            status,
            meta(json!({"finalizers": ["a.example/a"], "annotations": {"a": ""}})),
        ),
        (
            "STRATEGIC",
            status,
            meta(json!({"finalizers": ["a.example/b"], "annotations": {"a": null}})),
        ),
        ("STRATEGIC", status, condition("A")),
        ("STRATEGIC", status, condition("B")),
        ("STRATEGIC", status, condition("A")),
        (
            "STRATEGIC",
            status,
            json!({"status": {"conditions": [{"type": "B", "$patch": "delete"}]}}),
        ),
        ("STRATEGIC", status, meta(json!({"uid": "another"}))),
        ("MERGE", path, meta(json!({"uid": "another"}))),
        ("MERGE", path, meta(json!({"resourceVersion": version, "labels": {"a": "b"}}))),
        ("MERGE", path, meta(json!({"labels": {"a": "b c"}}))),
        ("MERGE", path, meta(json!({"annotations": {"a/b/c": ""}}))),
        ("MERGE", path, ranges(json!("10.0.0.0/8, 192.0.2.0/24"))),
        ("MERGE", path, ranges(json!("everyone"))),
        ("MERGE", path, json!({"spec": {"type": "ClusterIP"}})),
        ("MERGE", path, ranges(Value::Null)),
        ("PUT", path, first.clone()),
        ("MERGE", path, json!({"spec": {"type": "ClusterIP"}})),
        ("STRATEGIC", status, address),
        ("DELETE", path, json!({"preconditions": {"uid": "another"}})),
        ("DELETE", path, json!({"preconditions": {"uid": first["metadata"]["uid"]}})),
        ("DELETE", path, Value::Null),
        ("STRATEGIC", status, meta(json!({"finalizers": ["a.example/c"]}))),
        (
            "STRATEGIC",
            status,
            meta(json!({"$deleteFromPrimitiveList/finalizers": ["a.example/a"]})),
        ),
        (
            "STRATEGIC",
            status,
            meta(json!({"$deleteFromPrimitiveList/finalizers": ["a.example/b"]})),
        ),
        ("GET", path, Value::Null),
        ("STRATEGIC", status, condition("A")),
        ("DELETE", path, Value::Null),
    ];
    client.ask("POST", SERVICES, objects::service("web")).await?;
    for (verb, path, body) in steps {
        client.ask(verb, path, body).await?;
    }
    let since = format!("resourceVersion={}", text(version));
    client.watch(SERVICES, &format!("{since}&fieldSelector=metadata.name%3Dweb")).await?;
    client.watch(SERVICES, &format!("{since}&fieldSelector=spec.type%3DLoadBalancer")).await
}

async fn nodes(client: &mut Client) -> Result<()> {
    let (path, status) = (&format!("{NODES}/w1"), &format!("{NODES}/w1/status"));
    let node = merged(objects::node("w1"), json!({"status": {"images": null, "capacity": null}}));
    let address = json!({"type": "InternalIP", "address": "192.0.2.1"});
    client.ask("POST", NODES, node).await?;
    for (verb, path, body) in [
        ("MERGE", path, json!({"spec": {"providerID": "a://1", "taints": []}})),
        ("MERGE", path, json!({"spec": {"providerID": "a://2"}})),
        ("MERGE", path, json!({"spec": {"podCIDRs": ["10.244.1.0/24"], "unschedulable": true}})),
        ("MERGE", path, json!({"spec": {"unschedulable": false}, "status": {"addresses": null}})),
        ("MERGE", path, json!({"spec": {"podCIDR": "10.244.2.0/24"}})),
        (
            "MERGE",
            status,
            json!({"status": {"addresses": [address]}, "metadata": {"labels": {"a": "b"}}}),
        ),
        ("MERGE", status, json!({"status": {"addresses": [address, address]}})),
        (
            "STRATEGIC",
            status,
            json!({"status": {"conditions": [{"type": "NetworkUnavailable", "status": "False"}]}}),
        ),
        (
            "STRATEGIC",
            status,
            json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        ),
        ("DELETE", path, Value::Null),
    ] {
        client.ask(verb, path, body).await?;
    }
    Ok(())
}

async fn leases_and_slices(client: &mut Client) -> Result<()> {
    let path = &format!("{LEASES}/lock");
    let held_by =
        |holder| json!({"metadata": {"name": "lock"}, "spec": {"holderIdentity": holder}});
    let first = client.ask("POST", LEASES, held_by("a")).await?;
    client.ask("PUT", path, held_by("b")).await?;
    let second = client.ask("PUT", path, merged(first.clone(), held_by(""))).await?;
    client.ask("PUT", path, merged(first, held_by("c"))).await?;
    client.ask("DELETE", path, Value::Null).await?;
    client.ask("PUT", path, second.clone()).await?;
    client.ask("PUT", path, merged(second, meta(json!({"uid": null})))).await?;

    let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    let pod = objects::Endpoint {
        address: "10.244.1.2".into(),
        node: "w1".into(),
        is_terminating: false,
    };
    client.ask("POST", slices, objects::endpoint_slice(&objects::service("web"), &[pod])).await?;
    client.ask("MERGE", &format!("{slices}/web"), json!({"endpoints": []})).await?;

    let events = "/api/v1/namespaces/default/events";
    let about = json!({"kind": "Service", "namespace": "default", "name": "gone"});
    let event = json!({"metadata": {"name": "gone.1"}, "involvedObject": about, "source": {"component": "a"}});
    client.cluster.create(events, &event).await?;
    client.get("/api/v1/events?fieldSelector=involvedObject.name%3Dgone").await.map(drop)
}

async fn custom_resources(client: &mut Client) -> Result<()> {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com", "scope": "Namespaced", "versions": [version],
            "names": {"kind": "Widget", "plural": "widgets"},
        },
    });
    client.cluster.apply(&definition).await?;
    let widget = json!({
        "apiVersion": "example.com/v1", "kind": "Widget",
        "metadata": {"name": "w", "finalizers": ["a.example/a"]},
        "spec": {"list": [], "text": ""}, "status": {"phase": "New"},
    });
    let path = &format!("{WIDGETS}/w");
    let first = client.ask("POST", WIDGETS, widget.clone()).await?;
    for (verb, body) in [
        ("PUT", widget),
        ("PUT", first.clone()),
        ("PUT", merged(first.clone(), meta(json!({"uid": "another"})))),
        ("MERGE", meta(json!({"labels": {"a": "b"}}))),
        ("MERGE", json!({"status": {"phase": "Old"}})),
        ("MERGE", meta(json!({"uid": "another"}))),
        ("STRATEGIC", json!({})),
        (
            "DELETE",
            json!({"preconditions": {"resourceVersion": first["metadata"]["resourceVersion"]}}),
        ),
        ("DELETE", Value::Null),
        ("MERGE", meta(json!({"finalizers": []}))),
        ("PUT", first),
    ] {
        client.ask(verb, path, body).await?;
    }
    Ok(())
}

async fn listings_and_watches(client: &mut Client) -> Result<()> {
    let map = |name, tier| json!({"metadata": {"name": name, "labels": {"tier": tier}}, "data": {"k": "v"}});
    for (name, tier) in
        [("c", json!("x")), ("a", json!("x")), ("b", json!("y")), ("d", Value::Null)]
    {
        client.ask("POST", MAPS, merged(json!({}), map(name, tier))).await?;
    }
    client.ask("MERGE", &format!("{MAPS}/a"), json!({"data": {"k/k": "v"}})).await?;
    client.ask("MERGE", &format!("{MAPS}/a"), json!({"data": {"k": null}})).await?;
    for selector in ["tier", "!tier", "tier%3Dx", "tier!%3Dx", "tier+in+(x,y),tier+notin+(y)"] {
        client.get(&format!("{MAPS}?labelSelector={selector}")).await?;
    }
    let page = client.get(&format!("{MAPS}?limit=2")).await?;
    client.ask("DELETE", &format!("{MAPS}/c"), Value::Null).await?;
    client.ask("POST", MAPS, map("e", json!("y"))).await?;
    client.ask("MERGE", &format!("{MAPS}/b"), map("b", json!("x"))).await?;
    let token = page["metadata"]["continue"].as_str().context("there is a second page")?;
    client.get(&format!("{MAPS}?limit=2&continue={token}")).await?;
    let since = format!("resourceVersion={}", text(&page["metadata"]["resourceVersion"]));
    client.watch(MAPS, &since).await?;
    client.watch(MAPS, &format!("{since}&labelSelector=tier%3Dy")).await?;
    client.watch(MAPS, "resourceVersion=0&fieldSelector=metadata.name%3Db").await
}

async fn access(client: &mut Client) -> Result<()> {
    let reader = client.cluster.identity(RBAC).await?.token;
    let admin = std::mem::replace(&mut client.token, reader);
    for path in [
        format!("{SERVICES}/s0/status"),
        format!("{MAPS}/b"),
        format!("{MAPS}/a"),
        format!("{MAPS}?fieldSelector=metadata.name%3Db"),
        "/api/v1/namespaces/kube-system/services/s0".into(),
        SERVICES.into(),
    ] {
        client.get(&path).await?;
    }
    for verb in ["get", "patch"] {
        let asked = json!({"namespace": "default", "resource": "services", "subresource": "status", "verb": verb});
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        client.ask("POST", path, json!({"spec": {"resourceAttributes": asked}})).await?;
    }
    client.token = "never-issued".into();
    client.get(SERVICES).await?;
    client.token = admin;
    client.get("/api/v1/gadgets").await.map(drop)
}

async fn restore(client: &mut Client) -> Result<()> {
    let (cluster, path) = (client.cluster.clone(), &format!("{SERVICES}/kubernetes"));
    let uid = |service: Value| meta(json!({"uid": service["metadata"]["uid"]}));
    client.record("the first UID".into(), uid(cluster.get(path).await?));
    cluster.back_up()?;
    cluster.delete(&format!("{MAPS}/a")).await?;
    cluster.delete(path).await?;
    client.record("the next".into(), uid(cluster.wait_for(path, "is back", |_| true).await?));
    cluster.restore().await?;
    client.record("the restored one".into(), uid(cluster.get(path).await?));
    let restored = client.get(&format!("{MAPS}/a")).await?;
    client
        .watch(MAPS, &format!("resourceVersion={}", text(&restored["metadata"]["resourceVersion"])))
        .await
}
