//! One API call: its parameters, and the paging that every listing shares.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde_json::{Value, json};

use crate::Cloud;
use crate::fault::{Fault, Response};

/// The length of a text column, and of a text parameter, that declares no other.
pub(crate) const COLUMN_LENGTH: usize = 255;
const DESCRIPTION_LENGTH: usize = 4096;
pub(crate) const TIME_FORMAT: &str = "%Y-%m-%dT%H:%M:%S+0000";

/// The decoded parameters, with names in lower case.
pub(crate) struct Call(BTreeMap<String, String>);

impl Call {
    pub fn new(parameters: &[(String, String)]) -> Self {
        Self(parameters.iter().map(|(name, value)| (name.to_lowercase(), value.clone())).collect())
    }

    pub fn command(&self) -> &str {
        self.get("command").unwrap_or_default()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn required(&self, name: &str) -> Result<&str, Fault> {
        let command = self.command().to_lowercase();
        let missing = || {
            Fault::parameter(format!(
                "Unable to execute API command {command} due to missing parameter {name}"
            ))
        };
        self.get(name).ok_or_else(missing)
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Fault> {
        let invalid = |_| {
            Fault::parameter(format!(
                "Unable to execute API command due to invalid value for {name}"
            ))
        };
        self.get(name).map(|text| text.parse().map_err(invalid)).transpose()
    }

    pub fn port(&self, name: &str) -> Result<u16, Fault> {
        let port = self.number(name)?.filter(|&port| port != 0);
        port.ok_or_else(|| Fault::parameter(format!("{name} is an invalid value")))
    }

    /// `startport` and `endport`, if there are any.
    pub fn port_range(&self) -> Result<Option<(u16, u16)>, Fault> {
        let end = self.number("endport")?;
        Ok(self.number("startport")?.map(|start| (start, end.unwrap_or(start))))
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        self.get(name)
            .unwrap_or_default()
            .split(',')
            .filter(|item| !item.is_empty())
            .map(str::to_owned)
            .collect()
    }

    pub fn cidrs(&self) -> Result<Vec<String>, Fault> {
        let cidrs = self.list("cidrlist");
        Fault::when(
            cidrs.iter().any(|cidr| cidr.parse::<ipnet::IpNet>().is_err()),
            "Source cidrs formatting error",
        )?;
        Ok(cidrs)
    }

    pub fn tags(&self) -> Vec<(String, Option<String>)> {
        let part = |index: usize, part: &str| {
            self.get(&format!("tags[{index}].{part}")).map(str::to_owned)
        };
        (0..).map_while(|index| Some((part(index, "key")?, part(index, "value")))).collect()
    }

    /// Whether an item with this value passes the filter `name`, which may be absent.
    pub fn selects(&self, name: &str, value: &str) -> bool {
        self.get(name).is_none_or(|wanted| wanted == value)
    }

    /// Refuses control characters, long texts, and ids that the server does not know.
    pub fn check(&self, cloud: &Cloud) -> Result<(), Fault> {
        for (name, value) in &self.0 {
            Fault::when(
                value.contains(|c: char| c.is_ascii_control()),
                "Received value containing illegal ASCII non-printable characters",
            )?;
            let longest = match name.as_str() {
                "description" => DESCRIPTION_LENGTH,
                "name" | "reason" | "keyword" => COLUMN_LENGTH,
                _ => usize::MAX,
            };
            Fault::when(
                value.chars().count() > longest,
                &format!("Value greater than max allowed length {longest} for param: {name}"),
            )?;
            let holds_ids =
                (name.ends_with("id") || name.ends_with("ids")) && name != "customjobid";
            if holds_ids
                && let Some(id) = self.list(name).iter().find(|&id| !self.is_known(cloud, name, id))
            {
                return Err(Fault::parameter(format!(
                    "Unable to execute API command {} due to invalid value. Invalid parameter {name} value={id} due to \
                     incorrect long value format, or entity does not exist or due to incorrect parameter annotation \
                     for the field in api cmd class.",
                    self.command().to_lowercase()
                )));
            }
        }
        Ok(())
    }

    /// The server keeps the record of a VM that is gone, but none of a rule, an ACL item or a route.
    /// From 4.23 it accepts a change to a rule that was deleted, and only the job fails.
    fn is_known(&self, cloud: &Cloud, parameter: &str, id: &str) -> bool {
        const FORGETTING: [&str; 5] =
            ["LoadBalancer", "FirewallRule", "deleteNetworkACL", "listNetworkACLs", "StaticRoute"];
        let changes_rule =
            ["update", "assignTo", "removeFrom"].iter().any(|it| self.command().starts_with(it));
        let forgets = FORGETTING.iter().any(|word| self.command().contains(word))
            && !(changes_rule && cloud.is_at_least(23));
        if parameter == "lbruleid" || (parameter == "id" && forgets) {
            return cloud.rules.contains_key(id)
                || cloud.firewall.contains_key(id)
                || cloud.acl_items.contains_key(id)
                || cloud.routes.contains_key(id);
        }
        cloud.issued.contains(id)
    }

    /// Whether the call looks at the project, or the account, that holds the resources.
    pub fn in_scope(&self, cloud: &Cloud) -> bool {
        self.get("projectid") == cloud.settings.in_project.then_some(cloud.project.as_str())
    }

    /// The asked-for page of a listing that `projectid` scopes.
    pub fn scoped_page<T>(
        &self,
        cloud: &Cloud,
        key: &str,
        items: impl Iterator<Item = T>,
        render: impl Fn(T) -> Value,
    ) -> Response {
        let visible = self.in_scope(cloud);
        self.page(cloud, key, items.filter(|_| visible), render)
    }

    /// The asked-for page. Without paging parameters the listing is cut silently.
    pub fn page<T>(
        &self,
        cloud: &Cloud,
        key: &str,
        items: impl Iterator<Item = T>,
        render: impl Fn(T) -> Value,
    ) -> Response {
        let most = cloud.settings.page_size;
        let (skip, take) = match (self.number::<usize>("page")?, self.number::<isize>("pagesize")?)
        {
            (None, None) => (0, most),
            (None, Some(-1)) => (0, usize::MAX),
            (Some(page @ 1..), Some(size @ 1..)) => {
                let size = size.unsigned_abs();
                Fault::when(
                    size > most,
                    &format!("Page size can't exceed max allowed page size value: {most}"),
                )?;
                ((page - 1).saturating_mul(size), size)
            }
            _ => return Err(Fault::parameter("\"page\" and \"pagesize\" must be given together")),
        };
        let items: Vec<T> = items.collect();
        Ok(listing(key, items.len(), items.into_iter().skip(skip).take(take).map(render).collect()))
    }
}

/// An empty listing has neither key, and a page past the end has only the count.
pub(crate) fn listing(key: &str, count: usize, items: Vec<Value>) -> Value {
    json!({"count": (count > 0).then_some(count), key: (!items.is_empty()).then_some(items)})
}
