//! `status`: every load balancer, one Service's way from the client inward, or one Node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde_json::{Value, json};

use super::examination::{self, Examination, is_mild};
use super::leader;
use super::survey::{Report, Survey, count};
use super::terminal::{Table, Tone, or_dash};
use crate::controllers::service::members::selector_in_force;
use crate::controllers::service::{self, status};
use crate::text::one_line;
use crate::{Diagnosis, Error, Hop, Presence, Result, excerpt, first_few};

const UNREAD_PODS: &str = "not known, since you may not list EndpointSlices";

pub(super) async fn run(survey: &Survey, object: Option<&str>) -> Result<Report> {
    let Some(object) = object else { return of_all(survey).await };
    match object.trim().split('/').collect::<Vec<_>>()[..] {
        ["node", name] => of_node(survey, name).await,
        ["service", namespace, name] | [namespace, name] => {
            of_service(survey, &format!("{namespace}/{name}")).await
        }
        _ => Err(Error::invalid("write status, status NAMESPACE/NAME or status node/NAME")),
    }
}

async fn of_all(survey: &Survey) -> Result<Report> {
    let leader = leader::find(survey).await;
    let all = examination::of_services(survey, None, &leader).await?;
    let mut table = Table::new(["STATE", "SERVICE", "ADDRESS", "PORTS", "MEMBERS", "PROBLEM"]);
    for Examination { service, members, problem, .. } in &all {
        let address = status::list(service.ingress());
        let ports =
            first_few(service.spec.ports.iter().map(|it| format!("{}/{}", it.port, it.protocol)));
        let members = members.as_ref().map(|it| it.len().to_string()).unwrap_or_default();
        let (state, message) =
            problem.as_ref().map_or(("Ready", ""), |it| (&*it.reason, &*it.message));
        let cells = [state, &service.key(), or_dash(&address), &ports, or_dash(&members), message];
        table.row(tone(problem.as_ref()), cells);
    }
    let sound = all.iter().filter(|it| it.problem.is_none()).count();
    let (found, led) =
        (count(all.len(), "load balancer"), leader.clone().unwrap_or_else(|it| it.to_string()));
    let unread = if survey.endpoints.is_forbidden() {
        format!("Pods: {UNREAD_PODS}\n")
    } else {
        String::new()
    };
    let text = format!("{}{sound} of {found} in order.\nLeader: {led}\n{unread}", table.render());
    let json = json!({"leader": led, "hasLeader": leader.is_ok(), "services": Value::from_iter(all.iter().map(to_json))});
    Ok(Report { text, json, exit_code: u8::from(sound < all.len() || leader.is_err()) })
}

async fn of_service(survey: &Survey, key: &str) -> Result<Report> {
    let leader = leader::find(survey).await;
    let Some(it) = examination::of_services(survey, Some(key), &leader).await?.pop() else {
        return Err(Error::invalid(match survey.cluster().services().get(key) {
            Some(_) => {
                format!("Service {key} is not ours; check its type and its loadBalancerClass")
            }
            None => format!("there is no Service {key:.200}; `status` lists the names"),
        }));
    };
    let (mut table, mut json) = (Table::new(["STATE", "HOP", "DETAIL"]), to_json(&it));
    let mut hops = Vec::new();
    for (hop, details) in way(survey, &it) {
        // Behind a broken hop, or with no address, the facts are only what the Service asks for.
        let (tone, state) = match &it.problem {
            Some(problem) if problem.hop < hop => (Tone::Plain, "-"),
            Some(problem) if problem.hop == hop => (tone(Some(problem)), "BROKEN"),
            _ if it.service.ingress().is_empty() || details == [UNREAD_PODS] => (Tone::Plain, "-"),
            _ => (Tone::Good, "ok"),
        };
        let name = json!(hop);
        let mut first = Some([state, name.as_str().unwrap_or_default()]);
        for detail in &details {
            let [state, name] = first.take().unwrap_or_default();
            table.row(tone, [state, name, detail]);
        }
        hops.push(json!({"hop": hop, "state": state.to_lowercase(), "details": details}));
    }
    json["hops"] = hops.into();
    let warnings = it.warnings.iter().cloned().chain(leader.err().map(|it| it.to_string()));
    let warnings = String::from_iter(warnings.map(|it| format!("Warning: {it}\n")));
    Ok(report(&format!("Service {key}"), it.problem.as_ref(), table.render() + &warnings, json))
}

/// The facts of each hop that the Service has, in lines.
fn way(survey: &Survey, it: &Examination) -> BTreeMap<Hop, Vec<String>> {
    let (service, mut way) = (&it.service, BTreeMap::<Hop, Vec<String>>::new());
    let mut add = |hop, line: String| way.entry(hop).or_default().push(line);
    add(Hop::Address, or(service.ingress(), "none"));
    if let Some(mark) = it.mark.as_ref().filter(|mark| !mark.is_nameless()) {
        add(Hop::Address, format!("named {}, of cluster {}", mark.describe(), mark.cluster_id));
    }
    add(Hop::LoadBalancer, survey.cloud.describe());
    for port in &service.spec.ports {
        let node_port = (port.node_port != 0 && uses_members(survey))
            .then(|| format!(" to node port {}", port.node_port));
        add(
            Hop::Ports,
            format!("{}/{}{}", port.port, port.protocol, node_port.unwrap_or_default()),
        );
    }
    let Some(desired) = &it.desired else { return way };
    add(
        Hop::Ranges,
        desired.source_ranges.as_ref().map_or("cannot be read".into(), |it| or(it, "everyone")),
    );
    if uses_members(survey) {
        let members = BTreeSet::from_iter(desired.members.iter().map(|node| node.name()));
        let present = it.members.iter().flatten();
        let present = present
            .map(|(name, is_node)| format!("{name}{}", if *is_node { "" } else { " (no Node)" }));
        add(Hop::Members, or(present, if it.members.is_some() { "none" } else { "not known" }));
        let is_present = |name: &str| it.members.as_ref().is_some_and(|it| it.contains_key(name));
        if let missing @ [_, ..] = &Vec::from_iter(members.iter().filter(|it| !is_present(it)))[..]
        {
            let words =
                if it.members.is_some() { "chosen, but not in the cloud" } else { "chosen" };
            add(Hop::Members, format!("{words}: {}", first_few(missing)));
        }
        if let Some(selector) = selector_in_force(&desired.service) {
            add(Hop::Members, format!("selector: {}", excerpt(selector)));
        }
        for (why, nodes) in &it.left_out {
            let nodes = nodes.iter().map(|node| node.name());
            add(Hop::Members, format!("left out, as each {why}: {}", first_few(nodes)));
        }
    } else {
        add(
            Hop::Announcer,
            it.announcer.as_ref().map_or("not known".into(), |it| format!("Node {it}")),
        );
    }
    if let Some(nodes) = &it.endpoints {
        add(Hop::Endpoints, format!("ready on {}", or(nodes, "no Node")));
    } else if survey.endpoints.is_forbidden() {
        add(Hop::Endpoints, UNREAD_PODS.into());
    }
    if !it.held_pods.is_empty() {
        add(
            Hop::Endpoints,
            format!("waiting for the readiness gate: {}", first_few(&it.held_pods)),
        );
    }
    // A provider may blame a hop of which the core knows no facts.
    it.problem.iter().for_each(|problem| _ = way.entry(problem.hop).or_insert(vec![String::new()]));
    way
}

async fn of_node(survey: &Survey, name: &str) -> Result<Report> {
    let node = survey.nodes().await?.into_iter().find(|node| node.name() == name);
    let node = node.ok_or_else(|| Error::invalid(format!("there is no Node {name:.200}")))?;
    let (mut machine, mut problem) = (None, None);
    if let Some(instances) = survey.cloud.instances() {
        let presence = survey.presence(instances, &node).await;
        problem = examination::of_node(survey, instances, &node, &presence).await;
        if let Ok(Presence::Found(instance)) = presence {
            machine = Some(instance.provider_id);
        }
    }
    let (mut table, mut memberships) = (Table::new(["CHOSEN", "SERVICE", "WHY NOT"]), Vec::new());
    if survey.runs(service::NAME) && uses_members(survey) {
        let planner = survey.planner()?;
        for service in survey.services(|_| true).await? {
            let mut left_out = planner.members(&service).await?.left_out.into_iter();
            let found = left_out.find(|(_, nodes)| nodes.iter().any(|it| it.name() == name));
            let (is_member, why) = (found.is_none(), found.map(|(why, _)| format!("it {why}")));
            let (tone, word) = if is_member { (Tone::Good, "yes") } else { (Tone::Notable, "no") };
            table.row(tone, [word, &service.key(), why.as_deref().unwrap_or_default()]);
            memberships.push(json!({"name": service.key(), "member": is_member, "whyNot": why}));
        }
    }
    let problem_json =
        problem.as_ref().map(|it| json!({"reason": it.reason, "message": it.message}));
    let json = json!({"name": name, "providerID": machine, "problem": problem_json, "services": memberships});
    let machine = one_line(machine.unwrap_or_else(|| "none of this cloud".into()));
    Ok(report(
        &format!("Node {name}"),
        problem.as_ref(),
        format!("Machine: {machine}\n{}", table.render()),
        json,
    ))
}

/// The verdict comes first, so that no table pushes it off the screen.
fn report(title: &str, problem: Option<&Diagnosis>, body: String, json: Value) -> Report {
    let verdict = problem.map_or("in order".into(), |it| format!("{}\n{}", it.reason, it.message));
    Report {
        text: format!("{title}: {verdict}\n\n{body}"),
        json,
        exit_code: problem.is_some().into(),
    }
}

fn to_json(Examination { service, problem, warnings, .. }: &Examination) -> Value {
    let (name, ready) = (service.key(), status::is_ready(service));
    json!({"name": name, "ingress": service.ingress(), "ready": ready, "problem": problem, "warnings": warnings})
}

fn uses_members(survey: &Survey) -> bool {
    survey.cloud.load_balancers.as_ref().is_some_and(|it| it.traits().uses_members)
}

fn tone(problem: Option<&Diagnosis>) -> Tone {
    problem.map_or(Tone::Good, |it| if is_mild(it) { Tone::Notable } else { Tone::Bad })
}

fn or(items: impl IntoIterator<Item = impl Display>, nothing: &str) -> String {
    Some(first_few(items)).filter(|list| !list.is_empty()).unwrap_or_else(|| nothing.to_owned())
}
