//! Cattle's `v2-beta` API as a function from a request to a response: project scope and routing.

pub mod access;
mod collection;
mod lifecycle;
pub mod model;
mod render;
mod validation;
pub mod writes;

#[cfg(test)]
mod tests;

use serde_json::json;

use access::{ADMIN_ID, AccessControl, Role};
pub use collection::Query;
use model::{HOST, Kind, OTHER_PROJECT_ID, PROJECT_ID, Project, SERVICE, STACK, Service};
use render::View;
use validation::Refusal;
use writes::Fields;

const API: &str = "v2-beta";

pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub query: Query,
    /// The user and password of Basic authentication.
    pub credentials: Option<(String, String)>,
    /// Whether `X-ENFORCE-AUTHENTICATION` is `true`.
    pub enforces_authentication: bool,
    pub project_header: Option<&'a str>,
    pub body: &'a [u8],
}

pub struct Response {
    pub status: u16,
    pub body: String,
    pub headers: Vec<(&'static str, String)>,
}

#[derive(Default)]
pub struct Cattle {
    pub project: Project,
    pub other_project: Project,
    pub access: AccessControl,
    /// The origin that links name. Behind a proxy it is not the one that clients use.
    pub advertised_origin: String,
    /// Lowers the largest page, so that a small project is paged too.
    pub page_cap: Option<usize>,
}

impl Cattle {
    pub fn serve(&mut self, request: &Request) -> Response {
        self.project.advance();
        let mut headers = Vec::new();
        let (status, body) = (self.route(request, &mut headers))
            .unwrap_or_else(|refusal| (refusal.status, refusal.body().to_string()));
        Response { status, body, headers }
    }

    fn route(
        &mut self,
        request: &Request,
        headers: &mut Vec<(&'static str, String)>,
    ) -> Result<(u16, String), Refusal> {
        let credentials = request.credentials.as_ref();
        let role = self.access.authenticate(credentials, request.enforces_authentication)?;
        let segments: Vec<&str> =
            request.path.split('/').filter(|segment| !segment.is_empty()).collect();
        let mut base = format!("{}/{API}", self.advertised_origin);
        let (in_path, path) = match &segments[..] {
            // With nothing after the id, this names the project and selects none.
            [API, "projects", project, path @ ..] if !path.is_empty() => {
                base = format!("{base}/projects/{project}");
                (Some(*project), path)
            }
            [API, path @ ..] => (None, path),
            _ => return Err(Refusal::NOT_FOUND),
        };
        let account =
            role.select(request.project_header.or(request.query.get("projectId")).or(in_path))?;
        let (user, kind) = role.account();
        headers.extend([
            ("x-api-schemas", format!("{base}/schemas")),
            ("x-api-account-id", account.to_owned()),
            ("x-api-user-id", user.to_owned()),
            ("x-api-account-kind", kind.to_owned()),
        ]);

        let mut outside = Project::default();
        let project = match account {
            PROJECT_ID => &mut self.project,
            OTHER_PROJECT_ID => &mut self.other_project,
            ADMIN_ID => {
                let hosts = self.project.hosts.values().chain(self.other_project.hosts.values());
                hosts.for_each(|host| outside.add_host(host.clone()));
                &mut outside
            }
            _ => &mut outside,
        };
        // A role in a project holds only while that project is selected.
        let may_write = role != Role::ReadOnly || account != PROJECT_ID;
        let mut call = Call { project, base: &base, may_write, page_cap: self.page_cap, request };
        match (request.method, path) {
            ("GET", ["projects", id]) => {
                let id = role.select(Some(id)).map_err(|_| Refusal::NOT_FOUND)?;
                Ok((200, json!({"id": id, "type": "project"}).to_string()))
            }
            ("GET", _) => call.read(path).map(|body| (200, body)),
            _ if may_write => call.write(path),
            _ => Err(Refusal::METHOD_NOT_ALLOWED),
        }
    }
}

struct Call<'a> {
    project: &'a mut Project,
    base: &'a str,
    may_write: bool,
    page_cap: Option<usize>,
    request: &'a Request<'a>,
}

/// The kinds that a collection of services shows.
fn kinds(collection: &str) -> Result<&'static [Kind], Refusal> {
    match collection {
        "loadbalancerservices" => Ok(&[Kind::Balancer]),
        "externalservices" => Ok(&[Kind::External]),
        "services" => Ok(&[Kind::Balancer, Kind::External]),
        _ => Err(Refusal::NOT_FOUND),
    }
}

impl Call<'_> {
    fn view(&self) -> View<'_> {
        View { project: self.project, base: self.base, may_write: self.may_write }
    }

    fn page<T>(
        &self,
        path: &[&str],
        rows: impl Iterator<Item = T>,
        render: impl Fn(T) -> String,
    ) -> String {
        self.request.query.page(
            &format!("{}/{}", self.base, path.join("/")),
            self.page_cap,
            rows,
            render,
        )
    }

    fn services(&self, path: &[&str], wanted: impl Fn(u64, &Service) -> bool) -> String {
        let rows = self.project.services.iter().filter(|(id, service)| {
            service.state != "removed"
                && wanted(**id, service)
                && self.request.query.admits(*service)
        });
        self.page(path, rows, |(id, service)| self.view().service(*id, service))
    }

    fn service(&self, collection: &str, id: &str) -> Result<(u64, &Service), Refusal> {
        let kinds = kinds(collection)?;
        let found = SERVICE.parse(id).and_then(|id| Some((id, self.project.services.get(&id)?)));
        found.filter(|(_, service)| kinds.contains(&service.kind)).ok_or(Refusal::NOT_FOUND)
    }

    fn read(&self, path: &[&str]) -> Result<String, Refusal> {
        let (view, project, query) = (self.view(), &*self.project, &self.request.query);
        let host = |id| {
            HOST.parse(id)
                .and_then(|id| Some((id, project.hosts.get(&id)?)))
                .ok_or(Refusal::NOT_FOUND)
        };
        let stack = |id| {
            STACK
                .parse(id)
                .and_then(|id| Some((id, project.stacks.get(&id)?)))
                .ok_or(Refusal::NOT_FOUND)
        };
        Ok(match *path {
            [] => json!({"id": API, "type": "apiVersion"}).to_string(),
            ["schemas"] => format!(
                r#"{{"type":"collection","pagination":null,"data":[{}]}}"#,
                view.schemas().join(",")
            ),
            ["hosts"] => {
                let rows = project
                    .hosts
                    .iter()
                    .filter(|(_, host)| !host.is_removed() && query.admits(*host));
                self.page(path, rows, |(id, host)| view.host(*id, host))
            }
            ["hosts", id] => host(id).map(|(id, host)| view.host(id, host))?,
            ["hosts", id, "ipaddresses"] => {
                self.page(path, View::addresses(host(id)?.1).into_iter(), |row| row)
            }
            ["ipaddresses"] => {
                self.page(path, project.hosts.values().flat_map(View::addresses), |row| row)
            }
            ["settings"] => {
                self.page(path, project.settings.iter(), |(name, value)| View::setting(name, value))
            }
            ["settings", name] => {
                View::setting(name, project.settings.get(name).ok_or(Refusal::NOT_FOUND)?)
            }
            ["stacks"] => {
                let rows = project
                    .stacks
                    .iter()
                    .filter(|(_, stack)| stack.state != "removed" && query.admits(*stack));
                self.page(path, rows, |(id, stack)| view.stack(*id, stack))
            }
            ["stacks", id] => stack(id).map(|(id, stack)| view.stack(id, stack))?,
            ["stacks", id, "services"] => {
                stack(id).map(|(id, _)| self.services(path, |_, row| row.stack == id))?
            }
            [collection] => kinds(collection)
                .map(|kinds| self.services(path, |_, row| kinds.contains(&row.kind)))?,
            [collection, id] => {
                self.service(collection, id).map(|(id, service)| view.service(id, service))?
            }
            [collection, id, "consumedservices"] => {
                let (_, consumer) = self.service(collection, id)?;
                self.services(path, |row, _| consumer.links_to(row))
            }
            [collection, id, "consumedbyservices"] => {
                let (target, _) = self.service(collection, id)?;
                self.services(path, |_, row| row.links_to(target))
            }
            _ => return Err(Refusal::NOT_FOUND),
        })
    }

    fn write(&mut self, path: &[&str]) -> Result<(u16, String), Refusal> {
        let sent: Fields = match self.request.body {
            [] => Fields::new(),
            body => {
                serde_json::from_slice(body).map_err(|_| Refusal::new(400, "InvalidBodyContent"))?
            }
        };
        let (status, id) = match (self.request.method, path) {
            ("POST", ["stacks"]) => {
                let id = self.project.create_stack(&sent)?;
                return Ok((201, self.view().stack(id, &self.project.stacks[&id])));
            }
            ("POST", [collection]) => match kinds(collection)? {
                [kind] => (201, self.project.create_service(*kind, sent)?),
                _ => return Err(Refusal::METHOD_NOT_ALLOWED),
            },
            (method, [collection, id]) => {
                let (id, _) = self.service(collection, id)?;
                let status = match (method, self.request.query.get("action")) {
                    ("POST", Some(action)) => self.project.act(id, action, &sent)?,
                    ("PUT", _) => self.project.update_service(id, sent).map(|()| 200)?,
                    ("DELETE", _) => self.project.delete_service(id).map(|()| 200)?,
                    _ => return Err(Refusal::METHOD_NOT_ALLOWED),
                };
                (status, id)
            }
            _ => return Err(Refusal::METHOD_NOT_ALLOWED),
        };
        Ok((status, self.view().service(id, &self.project.services[&id])))
    }
}
