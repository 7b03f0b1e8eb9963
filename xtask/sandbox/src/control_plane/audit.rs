//! What controllers asked of the API server, read from its audit log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::ControlPlane;
use crate::lock;
use crate::objects::text;

pub(super) const LOG: &str = "audit.log";

/// Where the requests that have not been cleared begin.
#[derive(Clone, Copy, Default)]
pub(super) struct Start {
    offset: u64,
    /// A request is logged after its effect can be seen, so an earlier one may follow the offset.
    time: Timestamp,
}

/// A finished request by a service account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// Such as `list` or `patch`.
    pub verb: String,
    /// Such as `nodes` or `services/status`; empty for a path that is no resource.
    pub resource: String,
    /// The object's name, if there is one.
    pub name: String,
    /// Such as `system:serviceaccount:kube-system:ccm`.
    pub user: String,
    /// The HTTP status of the response.
    pub status: u16,
}

impl Request {
    /// Whether it asks for a change. Access reviews and tokens store nothing, so they do not count.
    pub fn is_write(&self) -> bool {
        matches!(self.verb.as_str(), "create" | "update" | "patch" | "delete" | "deletecollection")
            && !self.resource.ends_with("reviews")
            && !self.resource.ends_with("/token")
    }

    fn from_entry(entry: &Value) -> Self {
        let object = &entry["objectRef"];
        let resource =
            [&object["resource"], &object["subresource"]].into_iter().filter_map(Value::as_str);
        Self {
            verb: text(&entry["verb"]).to_owned(),
            resource: resource.collect::<Vec<_>>().join("/"),
            name: text(&object["name"]).to_owned(),
            user: text(&entry["user"]["username"]).to_owned(),
            status: entry["responseStatus"]["code"]
                .as_u64()
                .and_then(|code| code.try_into().ok())
                .unwrap_or(0),
        }
    }
}

impl ControlPlane {
    /// Service accounts' requests since the last [`clear_requests`](Self::clear_requests).
    pub fn requests(&self) -> Result<Vec<Request>> {
        let start = *lock(&self.real()?.audit_start);
        let mut log = File::open(self.real()?.dir.path().join(LOG))?;
        log.seek(SeekFrom::Start(start.offset))?;
        let mut lines = Vec::new();
        log.read_to_end(&mut lines)?;
        // The first and last line may be partial, since the server is still writing.
        let entries =
            lines.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let mut requests = Vec::new();
        for entry in entries {
            let request = Request::from_entry(&entry);
            if text(&entry["requestReceivedTimestamp"]).parse::<Timestamp>()? >= start.time {
                requests.push(request);
            }
        }
        Ok(requests)
    }

    /// The writes among [`requests`](Self::requests). Events count, but not Leases or Events about them.
    pub fn writes(&self) -> Result<Vec<Request>> {
        let (leases, others): (Vec<_>, Vec<_>) =
            self.requests()?.into_iter().partition(|request| request.resource == "leases");
        // An Event's name is its object's, a dot and a serial number.
        let is_about_a_lease = |request: &Request| {
            let object = request.name.rsplit_once('.').map(|(object, _)| object);
            request.resource == "events" && leases.iter().any(|lease| object == Some(&lease.name))
        };
        Ok(others
            .into_iter()
            .filter(|request| request.is_write() && !is_about_a_lease(request))
            .collect())
    }

    /// Forgets the requests so far.
    pub fn clear_requests(&self) -> Result<()> {
        let offset = std::fs::metadata(self.real()?.dir.path().join(LOG))?.len();
        *lock(&self.real()?.audit_start) = Start { offset, time: Timestamp::now() };
        Ok(())
    }
}
