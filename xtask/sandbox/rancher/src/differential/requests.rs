//! The writes that the provider makes, in a seeded order and with seeded mistakes.

use std::fmt;

use reqwest::Method;
use serde_json::{Value, json};

const BALANCERS: &str = "loadbalancerservices";
const EXTERNALS: &str = "externalservices";
const IMAGE: &str = "docker:rancher/lb-service-haproxy:v0.9.14";

/// A service's symbol stands for its id, in the path and in the body.
pub struct Request {
    pub method: Method,
    pub path: String,
    pub body: Value,
}

impl Request {
    pub fn creates(&self) -> bool {
        [BALANCERS, EXTERNALS].contains(&self.path.as_str())
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.method, self.path, self.body)
    }
}

/// A service that both sides have made.
struct Made {
    collection: String,
    symbol: String,
    is_present: bool,
}

pub struct Generator {
    random: fastrand::Rng,
    made: Vec<Made>,
    /// No port is asked for twice, since a balancer that finds no host never comes to rest.
    last_port: u16,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), made: Vec::new(), last_port: 7000 }
    }

    /// Notes what a request has made, and which services are still there.
    pub fn learn(&mut self, request: &Request, symbol: String, is_present: impl Fn(&str) -> bool) {
        if request.creates() && is_present(&symbol) {
            self.made.push(Made { collection: request.path.clone(), symbol, is_present: true });
        }
        self.made.iter_mut().for_each(|it| it.is_present = is_present(&it.symbol));
    }

    pub fn next(&mut self) -> Request {
        loop {
            if let Some((method, path, body)) = self.attempt() {
                return Request { method, path, body };
            }
        }
    }

    /// `None` if the request that was drawn needs a service that is yet to be made.
    fn attempt(&mut self) -> Option<(Method, String, Value)> {
        let either = if self.random.bool() { BALANCERS } else { EXTERNALS };
        Some(match self.random.u8(..12) {
            0 | 1 => {
                let body = json!({
                    "name": self.name(), "stackId": "<stack>", "externalIpAddresses": [self.address()],
                    "description": "Kubernetes node", "startOnCreate": self.random.bool(),
                });
                (Method::POST, EXTERNALS.to_owned(), body)
            }
            2 => {
                let body = json!({
                    "name": self.name(), "stackId": "<stack>", "metadata": {"mark": "first"},
                    "lbConfig": {}, "launchConfig": self.launch_config(),
                });
                (Method::POST, BALANCERS.to_owned(), body)
            }
            3 | 4 => {
                let rules: Option<Value> = (0..self.random.u8(..4)).map(|_| self.rule()).collect();
                (Method::PUT, self.path(BALANCERS)?, json!({"lbConfig": {"portRules": rules?}}))
            }
            5 => {
                (Method::PUT, self.path(BALANCERS)?, json!({"launchConfig": self.launch_config()}))
            }
            6 => {
                let count = self.random.u8(..3);
                let link = |_| Some(json!({"serviceId": self.pick(EXTERNALS)?}));
                let links: Value = (0..count).map(link).collect::<Option<_>>()?;
                let path = format!("{}?action=setservicelinks", self.path(BALANCERS)?);
                (Method::POST, path, json!({"serviceLinks": links}))
            }
            7 => (
                Method::PUT,
                self.path(EXTERNALS)?,
                json!({"externalIpAddresses": [self.address()]}),
            ),
            8 => (Method::PUT, self.path(either)?, json!({"metadata": {"mark": self.address()}})),
            9 | 10 => {
                let action = if self.is_rare() { "deactivate" } else { "activate" };
                (Method::POST, format!("{}?action={action}", self.path(either)?), json!({}))
            }
            _ => (Method::DELETE, self.path(either)?, Value::Null),
        })
    }

    fn is_rare(&mut self) -> bool {
        self.random.u8(..8) == 0
    }

    /// A service that is there or, rarely, one that is not any more.
    fn pick(&mut self, collection: &str) -> Option<String> {
        let may_be_gone = self.is_rare();
        let fits = |it: &&Made| it.collection == collection && (it.is_present || may_be_gone);
        let found = Vec::from_iter(self.made.iter().filter(fits));
        self.random.choice(found).map(|it| it.symbol.clone())
    }

    fn path(&mut self, collection: &str) -> Option<String> {
        Some(format!("{collection}/{}", self.pick(collection)?))
    }

    fn name(&mut self) -> String {
        let wrong = ["two--dashes", "-edge", "node.example", "under_score", "", &"long".repeat(16)];
        match self.random.choice(wrong).filter(|_| self.is_rare()) {
            Some(wrong) => wrong.to_owned(),
            None => {
                format!("{}-{}", if self.is_rare() { "Node" } else { "node" }, self.random.u8(..12))
            }
        }
    }

    fn address(&mut self) -> String {
        format!("192.0.2.{}", self.random.u8(1..4))
    }

    fn launch_config(&mut self) -> Value {
        let mut ports = Vec::from_iter((0..self.random.u8(1..3)).map(|_| {
            self.last_port += 1;
            format!("{0}:{0}/tcp", self.last_port)
        }));
        let wrong = self.random.choice(["0:0/tcp", "70000:70000/tcp", "80:80/sctp", "http"]);
        ports.extend(wrong.filter(|_| self.is_rare()).map(str::to_owned));
        json!({"imageUuid": IMAGE, "ports": ports})
    }

    fn rule(&mut self) -> Option<Value> {
        let port = if self.is_rare() { 42 } else { self.last_port - self.random.u16(..2) };
        let (target, service) = (self.random.u16(30000..30003), self.pick(EXTERNALS)?);
        Some(
            json!({"protocol": "tcp", "sourcePort": port, "targetPort": target, "serviceId": service}),
        )
    }
}
