//! The HTTP face of the simulator: which request is which operation, and who may call it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use sandbox::{Effect, Operation, lock};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::balancers::Balancers;
use crate::refusal::{Refusal, iaas_error};
use crate::spec::is_uuid;
use crate::table::{TABLE_PATH, VPC};
use crate::template::captures;
use crate::{PROJECT, Project, Quirk, REGION, openapi};

pub(crate) const KEY_TOKEN_PATH: &str = "/token";
pub(crate) const WORKLOAD_TOKEN_PATH: &str = "/oauth/v2/token";

/// Method, path below the region, name, effect and permission of each operation.
#[rustfmt::skip]
const OPERATIONS: [(&str, &str, &str, Effect, &str); 27] = [
    ("GET", "servers", "ListServers", Effect::List, "iaas.server.list"),
    ("GET", "servers/*", "GetServer", Effect::Read, "iaas.server.get"),
    ("GET", "public-ips", "ListPublicIPs", Effect::List, "iaas.public-ip.list"),
    ("POST", "public-ips", "CreatePublicIP", Effect::Write, "iaas.public-ip.create"),
    ("PATCH", "public-ips/*", "UpdatePublicIP", Effect::Write, "iaas.public-ip.update"),
    ("DELETE", "public-ips/*", "DeletePublicIP", Effect::Write, "iaas.public-ip.delete"),
    ("GET", "routes", "ListRoutesOfRoutingTable", Effect::List, "iaas.network-area.rt.route.list"),
    ("POST", "routes", "AddRoutesToRoutingTable", Effect::Write, "iaas.network-area.rt.route.create"),
    ("PATCH", "routes/*", "UpdateRouteOfRoutingTable", Effect::Write, "iaas.network-area.rt.route.update"),
    ("DELETE", "routes/*", "DeleteRouteFromRoutingTable", Effect::Write, "iaas.network-area.rt.route.delete"),
    ("GET", "static-routes", "ListVPCStaticRoutes", Effect::List, "vpc.routing-table.static-route.list"),
    ("POST", "static-routes", "AddVPCStaticRoute", Effect::Write, "vpc.routing-table.static-route.create"),
    ("PATCH", "static-routes/*", "UpdateVPCStaticRoute", Effect::Write, "vpc.routing-table.static-route.update"),
    ("DELETE", "static-routes/*", "DeleteVPCStaticRoute", Effect::Write, "vpc.routing-table.static-route.delete"),
    ("GET", "security-groups", "ListSecurityGroups", Effect::List, "iaas.security-group.list"),
    ("GET", "quota", "GetQuota", Effect::Read, "nlb.quota.get"),
    ("GET", "load-balancers", "ListLoadBalancers", Effect::List, "nlb.loadbalancer.list"),
    ("POST", "load-balancers", "CreateLoadBalancer", Effect::Write, "nlb.loadbalancer.create"),
    ("GET", "load-balancers/*", "GetLoadBalancer", Effect::Read, "nlb.loadbalancer.get"),
    ("PUT", "load-balancers/*", "UpdateLoadBalancer", Effect::Write, "nlb.loadbalancer.update"),
    ("DELETE", "load-balancers/*", "DeleteLoadBalancer", Effect::Write, "nlb.loadbalancer.delete"),
    ("PUT", "load-balancers/*/target-pools/*", "UpdateTargetPool", Effect::Write, "nlb.targetpool.replace"),
    ("GET", "credentials", "ListCredentials", Effect::List, "nlb.credentials.list"),
    ("POST", "credentials", "CreateCredentials", Effect::Write, "nlb.credentials.create"),
    ("GET", "credentials/*", "GetCredentials", Effect::Read, "nlb.credentials.get"),
    ("PUT", "credentials/*", "UpdateCredentials", Effect::Write, "nlb.credentials.update"),
    ("DELETE", "credentials/*", "DeleteCredentials", Effect::Write, "nlb.credentials.delete"),
];

struct Route<'a> {
    name: &'static str,
    effect: Effect,
    permission: &'static str,
    /// Those of the project or of the routing table, then one for each `*`.
    ids: Vec<&'a str>,
}

fn route(request: &Parts) -> Option<Route<'_>> {
    let mut candidates = OPERATIONS.into_iter().filter(|(method, ..)| request.method == *method);
    candidates.find_map(|(_, tail, name, effect, permission)| {
        let scope = match tail.trim_end_matches("/*") {
            "routes" => "v2/organizations/*/network-areas/*/regions/*/routing-tables/*",
            "static-routes" => "v2alpha1/projects/*/vpcs/*/regions/*/routing-tables/*",
            _ => "v2/projects/*/regions/*",
        };
        let ids = captures(&format!("/{scope}/{tail}"), request.uri.path())?;
        Some(Route { name, effect, permission, ids })
    })
}

pub(crate) fn classify(request: &Parts, _body: &[u8]) -> Operation {
    match (route(request), request.uri.path()) {
        (Some(Route { name, effect, .. }), _) => Operation { name: name.to_owned(), effect },
        (None, KEY_TOKEN_PATH | WORKLOAD_TOKEN_PATH) => Operation::read("GetAccessToken"),
        (None, _) => Operation::read("UnknownOperation"),
    }
}

pub(crate) fn router(project: Arc<Mutex<Project>>) -> Router {
    Router::new().fallback(serve).layer(DefaultBodyLimit::disable()).with_state(project)
}

async fn serve(
    State(project): State<Arc<Mutex<Project>>>,
    request: Parts,
    body: Bytes,
) -> Response {
    let Some(route) = route(&request) else {
        return exchange_token(&mut lock(&project), &request, &body);
    };
    let mut response = answer(&mut lock(&project), &route, &request, &body);
    response.headers_mut().insert("x-request-id", HeaderValue::from_static("sandbox-request"));
    // The documents are those of the stable APIs.
    let is_stable = request.uri.path().starts_with("/v2/");
    let Some(documents) = openapi::documents().filter(|_| is_stable) else { return response };

    let (head, answer) = response.into_parts();
    let answer = axum::body::to_bytes(answer, usize::MAX).await.unwrap_or_default();
    if let Err(violation) = documents.check(&request, &body, head.status, &answer) {
        lock(&project).violations.push(format!("{}: {violation}", route.name));
    }
    Response::from_parts(head, answer.into())
}

fn exchange_token(project: &mut Project, request: &Parts, body: &[u8]) -> Response {
    let content_type = request.headers.get(header::CONTENT_TYPE);
    let is_form = content_type.is_some_and(|it| it == "application/x-www-form-urlencoded");
    let form = form_urlencoded::parse(body).into_owned().filter(|_| is_form).collect();
    let exchanged = match (request.method.as_str(), request.uri.path()) {
        ("POST", KEY_TOKEN_PATH) => project.tokens.exchange_key_assertion(&form),
        ("POST", WORKLOAD_TOKEN_PATH) => project.tokens.exchange_federated_token(&form),
        // A gRPC gateway answers an unknown path just as it does a missing load balancer.
        _ => return Refusal::NotFound("route").into_response(),
    };
    match exchanged {
        Ok(token) => Json(token).into_response(),
        Err(why) => {
            let error = json!({"error": "invalid_grant", "error_description": why});
            (StatusCode::BAD_REQUEST, Json(error)).into_response()
        }
    }
}

fn answer(project: &mut Project, route: &Route, request: &Parts, body: &[u8]) -> Response {
    let authorization = request.headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let token = authorization.and_then(|it| it.strip_prefix("Bearer "));
    let authenticated = token.is_some_and(|token| project.tokens.accepts(token));
    let [organization, area, table] = TABLE_PATH;
    let is_in_table = [[organization, area], [PROJECT, VPC]]
        .iter()
        .any(|&[owner, network]| route.ids.starts_with(&[owner, network, REGION, table]));
    let in_scope = is_in_table || route.ids[..2] == [PROJECT, REGION];
    let permitted = !project.balancers.settings.denied.contains(route.permission);
    let Query(query) = Query::try_from_uri(&request.uri).unwrap_or_default();

    match (!route.permission.starts_with("nlb"), authenticated) {
        (true, false) => iaas_error(StatusCode::UNAUTHORIZED, "unauthenticated token"),
        (true, true) if !in_scope => iaas_error(StatusCode::NOT_FOUND, "project not found"),
        (true, true) if !permitted => iaas_error(StatusCode::FORBIDDEN, "forbidden"),
        (true, true) if is_in_table => {
            project.table.answer(route.name, route.ids.get(4).unwrap_or(&""), body)
        }
        (true, true) if route.permission.starts_with("iaas.public-ip") => {
            project.balancers.answer_public_ips(route.name, route.ids.get(2).unwrap_or(&""), body)
        }
        (true, true) if route.name == "ListSecurityGroups" => {
            Json(project.balancers.list_security_groups()).into_response()
        }
        (true, true) => answer_iaas(project, route.ids.get(2).copied(), &query),
        (false, false) => (StatusCode::UNAUTHORIZED, "Jwt is expired or invalid").into_response(),
        (false, true) if !in_scope || !permitted => Refusal::Forbidden.into_response(),
        (false, true) => answer_balancers(&mut project.balancers, route, &query, body)
            .unwrap_or_else(IntoResponse::into_response),
    }
}

type Parameters = HashMap<String, String>;

fn answer_iaas(project: &mut Project, id: Option<&str>, query: &Parameters) -> Response {
    project.turn += 1;
    let details = query.get("details").is_some_and(|it| it == "true");
    let show = |server: &crate::Server| server.show(details, project.turn, &project.balancers);
    let Some(id) = id else {
        let items = project.servers.values().map(show).collect();
        return Json(HashMap::from([("items", Value::Array(items))])).into_response();
    };
    match project.servers.get(id) {
        Some(server) => Json(show(server)).into_response(),
        None if is_uuid(id) => iaas_error(StatusCode::NOT_FOUND, "server not found"),
        None => iaas_error(StatusCode::BAD_REQUEST, "serverId is no UUID"),
    }
}

fn answer_balancers(
    cloud: &mut Balancers,
    route: &Route,
    query: &Parameters,
    body: &[u8],
) -> Result<Response, Refusal> {
    cloud.advance();
    let omit = cloud.has(Quirk::OmitsEmptyValues);
    let id = route.ids.get(2).copied().unwrap_or_default();
    if route.name.starts_with("Create") && cloud.settings.rate_limited_creates > 0 {
        cloud.settings.rate_limited_creates -= 1;
        return Err(Refusal::Exhausted("rate limit exceeded"));
    }
    let answer = match route.name {
        "GetLoadBalancer" if cloud.settings.gateway_404s > 0 => {
            cloud.settings.gateway_404s -= 1;
            return Err(Refusal::NotFound("route"));
        }
        "GetLoadBalancer" => {
            return match cloud.get(id) {
                Err(_) if cloud.has(Quirk::NotFoundIsPlainText) => {
                    Ok((StatusCode::NOT_FOUND, "Not Found").into_response())
                }
                Err(_) if cloud.has(Quirk::NotFoundHasNoMessage) => {
                    Ok((StatusCode::NOT_FOUND, Json(json!({"code": 5}))).into_response())
                }
                view => Ok(encode(omit, view?)),
            };
        }
        "CreateLoadBalancer" => return Ok(encode(omit, cloud.create(decode(body)?)?)),
        "UpdateLoadBalancer" => return Ok(encode(omit, cloud.update(id, decode(body)?)?)),
        "UpdateTargetPool" => json!(cloud.update_pool(id, route.ids[3], decode(body)?)?),
        "ListLoadBalancers" => list_balancers(cloud, query)?,
        "DeleteLoadBalancer" => {
            cloud.delete(id);
            json!({})
        }
        "ListCredentials" => {
            let all = cloud.credentials.keys().flat_map(|it| cloud.show_credential(it));
            json!({"credentials": all.collect::<Vec<_>>()})
        }
        "GetCredentials" => json!({"credential": cloud.show_credential(id)?}),
        "CreateCredentials" => {
            let reference = cloud.create_credential(decode(body)?)?;
            json!({"credential": cloud.show_credential(&reference)?})
        }
        "UpdateCredentials" => {
            cloud.update_credential(id, decode(body)?)?;
            json!({"credential": cloud.show_credential(id)?})
        }
        "DeleteCredentials" => cloud.delete_credential(id).map(|()| json!({}))?,
        _ => json!({
            "maxLoadBalancers": cloud.settings.max_load_balancers.map_or(-1, |most| most as i64),
            "maxCredentials": cloud.settings.max_credentials.map_or(-1, |most| most as i64),
            "usedLoadBalancers": cloud.by_name.len(),
            "usedCredentials": cloud.credentials.len(),
        }),
    };
    Ok(encode(omit, answer))
}

fn list_balancers(cloud: &Balancers, query: &Parameters) -> Result<Value, Refusal> {
    let size = query.get("pageSize").map_or(Some(100), |size| size.parse::<usize>().ok());
    let size = size.filter(|size| (1..=1000).contains(size));
    let size = size.ok_or(Refusal::Invalid("pageSize must be 1 to 1000".to_owned()))?;
    let first = query.get("pageId").cloned().unwrap_or_default();
    let mut names = cloud.by_name.range(first..).map(|(name, _)| name);
    let page: Vec<_> = names.by_ref().take(size).flat_map(|name| cloud.get(name)).collect();
    let mut listing = json!({"loadBalancers": page});
    if let Some(next) = names.next() {
        listing["nextPageId"] = next.as_str().into();
    }
    Ok(listing)
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(body).map_err(|error| Refusal::Invalid(error.to_string()))
}

fn encode(omit_empty_values: bool, answer: impl Serialize) -> Response {
    if !omit_empty_values {
        return Json(answer).into_response();
    }
    let mut answer = json!(answer);
    prune(&mut answer);
    Json(answer).into_response()
}

fn prune(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune),
        Value::Object(fields) => fields.retain(|_, field| {
            prune(field);
            ![json!(false), json!([]), json!({})].contains(field)
        }),
        _ => {}
    }
}
