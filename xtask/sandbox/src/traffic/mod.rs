//! What every simulator puts in front of its routes: a log of calls, latency and faults.
//!
//! ```
//! # use sandbox::{Fault, Operation, Traffic};
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! let traffic = Traffic::default();
//! let routes = axum::Router::new().route("/servers", axum::routing::get(async || "[]"));
//! let server = traffic.serve(routes, |_request, _body| Operation::list("listServers")).await?;
//!
//! traffic.fail("listServers", 1, Fault::Status(503));
//! let response = sandbox::http_client()?.get(format!("{}/servers", server.url())).send().await?;
//! assert_eq!(response.status(), 503);
//! assert_eq!(traffic.count("listServers"), 1);
//! # Ok(()) }
//! ```

mod fault;
mod memory;
mod relay;
mod server;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::response::Response;
use http::request::Parts;
use tokio::time::Instant;
use tower::ServiceExt;

pub use fault::Fault;
pub use relay::Relay;
pub use server::Server;

use crate::lock;

/// What a call does to the cloud.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Reads one thing, polls a job or fetches a token.
    Read,
    /// Lists many things. Only these suffer [`Fault::EmptyListing`], so a look-up by ID is a `Read`
    /// even where the API spells it as a listing.
    List,
    /// Stays open: a watch or a long poll. Its response is never buffered.
    Watch,
    /// Changes something.
    Write,
}

/// A simulator's name for a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// Such as `createLoadBalancerRule`; it should hold no ID.
    pub name: String,
    /// What it does.
    pub effect: Effect,
}

impl Operation {
    /// An [`Effect::Read`].
    pub fn read(name: impl Into<String>) -> Self {
        Self { name: name.into(), effect: Effect::Read }
    }

    /// An [`Effect::List`].
    pub fn list(name: impl Into<String>) -> Self {
        Self { name: name.into(), effect: Effect::List }
    }

    /// An [`Effect::Watch`].
    pub fn watch(name: impl Into<String>) -> Self {
        Self { name: name.into(), effect: Effect::Watch }
    }

    /// An [`Effect::Write`].
    pub fn write(name: impl Into<String>) -> Self {
        Self { name: name.into(), effect: Effect::Write }
    }
}

/// One request, logged as it arrived.
#[derive(Clone, Debug)]
pub struct Call {
    /// The [`Operation`]'s name.
    pub operation: String,
    /// The [`Operation`]'s effect.
    pub effect: Effect,
    /// Path and query.
    pub uri: String,
    /// The request's body.
    pub body: bytes::Bytes,
    /// When it arrived.
    pub at: Instant,
    /// The fault that it met.
    pub fault: Option<Fault>,
    /// The status of the response, once there is one.
    pub status: Option<u16>,
}

impl Call {
    /// Whether it asks for a change.
    pub fn is_write(&self) -> bool {
        self.effect == Effect::Write
    }
}

/// When a write hook runs. Either way the caller has no response yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Before the cloud has seen the write.
    Before,
    /// After it took effect.
    After,
}

type Classifier = dyn Fn(&Parts, &[u8]) -> Operation + Send + Sync;
type Chooser = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;
type WriteHook = Arc<dyn Fn(Moment, &Call) -> Option<Fault> + Send + Sync>;

#[derive(Default)]
struct State {
    calls: Vec<Call>,
    /// How many calls were cleared, so that a response still finds its entry.
    cleared: usize,
    latency: Duration,
    choosers: Vec<Chooser>,
    write_hook: Option<WriteHook>,
    memory: Option<Arc<memory::Memory>>,
    longest_lag: Option<Duration>,
}

/// The calls to one cloud, over any number of servers. Clones share everything.
#[derive(Clone, Default)]
pub struct Traffic(Arc<Mutex<State>>);

impl Traffic {
    /// Serves `routes` over HTTP on a free loopback port, or in memory during a [`Run`](crate::Run).
    /// `classify` sees each request and its body.
    pub async fn serve(
        &self,
        routes: Router,
        classify: impl Fn(&Parts, &[u8]) -> Operation + Send + Sync + 'static,
    ) -> Result<Server> {
        Server::start(Front { traffic: self.clone(), routes, classify: Arc::new(classify) }, false)
            .await
    }

    /// Like [`serve`](Self::serve), over HTTPS with a new authority: see [`Server::ca_pem`].
    pub async fn serve_tls(
        &self,
        routes: Router,
        classify: impl Fn(&Parts, &[u8]) -> Operation + Send + Sync + 'static,
    ) -> Result<Server> {
        Server::start(Front { traffic: self.clone(), routes, classify: Arc::new(classify) }, true)
            .await
    }

    /// Delays every call.
    pub fn set_latency(&self, latency: Duration) {
        lock(&self.0).latency = latency;
    }

    /// Keeps the responses to reads from now on, without which [`Fault::Stale`] changes nothing.
    pub fn remember(&self) {
        lock(&self.0).memory.get_or_insert_default();
    }

    /// Sets how old a [`Fault::Stale`] response can be, and starts to [`remember`](Self::remember).
    pub fn set_longest_lag(&self, lag: Duration) {
        lock(&self.0).longest_lag = Some(lag);
        self.remember();
    }

    /// Gives `fault` to the next `times` calls of `operation`, where `*` is any.
    pub fn fail(&self, operation: &str, mut times: usize, fault: Fault) {
        let operation = operation.to_owned();
        self.inject(move |call| {
            let hit = times > 0
                && (operation == "*" || operation == call.operation)
                && fault.applies_to(call.effect);
            times -= usize::from(hit);
            hit.then_some(fault)
        });
    }

    /// Lets `choose` pick each call's fault. The earliest chooser to pick one wins. It must not call
    /// this `Traffic`.
    pub fn inject(&self, choose: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        lock(&self.0).choosers.push(Box::new(choose));
    }

    /// Runs `hook` around every write, for instance to kill the caller. It may return a fault:
    /// [`Fault::Disconnect`] at [`Moment::Before`] keeps the write from the cloud.
    pub fn around_writes(
        &self,
        hook: impl Fn(Moment, &Call) -> Option<Fault> + Send + Sync + 'static,
    ) {
        lock(&self.0).write_hook = Some(Arc::new(hook));
    }

    /// Removes every fault and the write hook.
    pub fn heal(&self) {
        let mut state = lock(&self.0);
        state.choosers.clear();
        state.write_hook = None;
    }

    /// Forgets the calls so far, and returns them.
    pub fn clear(&self) -> Vec<Call> {
        let mut state = lock(&self.0);
        state.cleared += state.calls.len();
        std::mem::take(&mut state.calls)
    }

    /// The calls since the last [`clear`](Self::clear).
    pub fn calls(&self) -> Vec<Call> {
        lock(&self.0).calls.clone()
    }

    /// How many calls there were.
    pub fn total(&self) -> usize {
        lock(&self.0).calls.len()
    }

    /// How many calls of `operation` there were.
    pub fn count(&self, operation: &str) -> usize {
        lock(&self.0).calls.iter().filter(|call| call.operation == operation).count()
    }

    /// How many calls there were of each operation.
    pub fn counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for call in &lock(&self.0).calls {
            *counts.entry(call.operation.clone()).or_default() += 1;
        }
        counts
    }

    /// The operation of each write, in order.
    pub fn writes(&self) -> Vec<String> {
        lock(&self.0)
            .calls
            .iter()
            .filter(|call| call.is_write())
            .map(|call| call.operation.clone())
            .collect()
    }

    fn admit(&self, mut call: Call) -> Admitted {
        let mut state = lock(&self.0);
        call.fault = state.choosers.iter_mut().find_map(|choose| choose(&call));
        state.calls.push(call.clone());
        let hook = state.write_hook.clone().filter(|_| call.is_write());
        Admitted {
            number: state.cleared + state.calls.len() - 1,
            latency: state.latency,
            hook,
            call,
        }
    }

    fn record(&self, number: usize, fault: Option<Fault>, status: Option<u16>) {
        let mut state = lock(&self.0);
        if let Some(call) =
            number.checked_sub(state.cleared).and_then(|index| state.calls.get_mut(index))
        {
            (call.fault, call.status) = (fault, status);
        }
    }
}

struct Admitted {
    number: usize,
    latency: Duration,
    hook: Option<WriteHook>,
    call: Call,
}

/// One server's routes, behind the traffic's rules.
#[derive(Clone)]
struct Front {
    traffic: Traffic,
    routes: Router,
    classify: Arc<Classifier>,
}

impl Front {
    /// The response to a request, or `None` to drop the connection.
    async fn respond(self, request: http::Request<Body>) -> Option<Response> {
        let (parts, body) = request.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.ok()?;
        let Operation { name: operation, effect } = (self.classify)(&parts, &body);
        let (uri, at) = (parts.uri.to_string(), Instant::now());
        let admitted = self.traffic.admit(Call {
            operation,
            effect,
            uri,
            body: body.clone(),
            at,
            fault: None,
            status: None,
        });
        if admitted.call.fault == Some(Fault::Hang) {
            return std::future::pending().await;
        }
        let work = self.carry_out(admitted, http::Request::from_parts(parts, body.into()));
        match effect {
            // A real cloud finishes a write whose caller has gone away.
            Effect::Write => tokio::spawn(work).await.ok()?,
            _ => work.await,
        }
    }

    async fn carry_out(self, admitted: Admitted, request: http::Request<Body>) -> Option<Response> {
        let Admitted { number, latency, hook, call } = admitted;
        let hooked = |moment| hook.as_ref().and_then(|hook| hook(moment, &call));
        let mut fault = call.fault.or_else(|| hooked(Moment::Before));
        let delay = if let Some(Fault::Delay(extra)) = fault { latency + extra } else { latency };
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let mut response = None;
        if fault.is_none_or(Fault::reaches_cloud) {
            response = self.routes.oneshot(request).await.ok();
            fault = hooked(Moment::After).or(fault);
            let (memory, longest_lag) = {
                let state = lock(&self.traffic.0);
                (state.memory.clone(), state.longest_lag.unwrap_or(memory::LONGEST_LAG))
            };
            if let Some(memory) = memory.filter(|_| Fault::Stale.applies_to(call.effect)) {
                let lag = if fault == Some(Fault::Stale) { longest_lag } else { Duration::ZERO };
                response = memory.pass(&call, response?, lag).await;
            }
        }
        if let Some(fault) = fault {
            response = fault.spoil(response).await;
        }
        self.traffic.record(
            number,
            fault,
            response.as_ref().map(|response| response.status().as_u16()),
        );
        response
    }
}
