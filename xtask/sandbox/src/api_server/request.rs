//! What a request's method and URI ask for.

use http::Method;
use http::request::Parts;

use super::kinds::Kind;
use crate::{Effect, Operation};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    #[default]
    Create,
    Update,
    Patch,
    Delete,
}

impl Verb {
    pub fn name(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
        }
    }
}

/// The parts of a resource's URI. One that is absent is empty.
#[derive(Default)]
pub struct Target<'a> {
    pub verb: Verb,
    pub group: &'a str,
    pub version: &'a str,
    pub namespace: &'a str,
    pub resource: &'a str,
    pub name: &'a str,
    pub subresource: &'a str,
    pub query: &'a str,
}

impl<'a> Target<'a> {
    /// `None` if the request is for no resource.
    pub fn of(request: &'a Parts) -> Option<Self> {
        let segments = Vec::from_iter(request.uri.path().split('/').skip(1));
        let (group, version, rest) = match segments[..] {
            ["api", version, ref rest @ ..] => ("", version, rest),
            ["apis", group, version, ref rest @ ..] => (group, version, rest),
            _ => return None,
        };
        let (namespace, rest) = match *rest {
            ["namespaces", namespace, ref rest @ ..] if !rest.is_empty() => (namespace, rest),
            _ => ("", rest),
        };
        let (resource, name, subresource) = match *rest {
            [resource] => (resource, "", ""),
            [resource, name] => (resource, name, ""),
            [resource, name, subresource] => (resource, name, subresource),
            _ => return None,
        };
        let query = request.uri.query().unwrap_or_default();
        let is_watch = || query.split('&').any(|pair| matches!(pair, "watch=true" | "watch=1"));
        let verb = match request.method {
            Method::GET if !name.is_empty() => Verb::Get,
            Method::GET if is_watch() => Verb::Watch,
            Method::GET => Verb::List,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE => Verb::Delete,
            _ => return None,
        };
        Some(Self { verb, group, version, namespace, resource, name, subresource, query })
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.query.as_bytes());
        pairs.find(|(key, value)| key == name && !value.is_empty()).map(|(_, value)| value.into())
    }

    /// The resource as a role names it, such as `services/status`.
    pub fn full_resource(&self) -> String {
        match self.subresource {
            "" => self.resource.to_owned(),
            subresource => format!("{}/{subresource}", self.resource),
        }
    }
}

/// An authorised request for a resource that is served.
pub struct Request<'a> {
    pub kind: &'a Kind,
    pub target: &'a Target<'a>,
    pub user: &'a str,
}

impl Request<'_> {
    /// Where the store keeps the object of this name.
    pub fn key(&self, name: &str) -> String {
        let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
        format!("{}/{name}", self.target.namespace)
    }
}

/// Names a request as `<verb> <resource>`. No listing is an [`Effect::List`], because nothing can
/// survive an API server that lies about its objects.
pub fn classify(request: &Parts, _body: &[u8]) -> Operation {
    let Some(target) = Target::of(request) else { return Operation::read("get discovery") };
    let effect = match target.verb {
        Verb::Watch => Effect::Watch,
        Verb::Get | Verb::List => Effect::Read,
        _ if target.resource.ends_with("reviews") => Effect::Read,
        _ => Effect::Write,
    };
    Operation { name: format!("{} {}", target.verb.name(), target.full_resource()), effect }
}
