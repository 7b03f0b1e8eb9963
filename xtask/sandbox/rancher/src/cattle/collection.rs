//! Filtering and paging, with Cattle's traps: unknown filters are ignored and the marker is an offset.

use serde_json::json;

use super::model::{Host, STACK, Service, Stack};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 3000;
const MODIFIERS: [&str; 11] =
    ["eq", "ne", "lt", "lte", "gt", "gte", "prefix", "like", "notlike", "null", "notnull"];

/// A query string, decoded.
pub struct Query(Vec<(String, String)>);

/// A row that lists can filter.
pub trait Filterable {
    /// The column's stored value, or `None` when the type has no such filter.
    fn column(&self, field: &str) -> Option<Option<String>>;
}

impl Query {
    pub fn parse(query: &str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    pub fn admits(&self, row: &impl Filterable) -> bool {
        self.0.iter().all(|(key, wanted)| {
            let split = key.rsplit_once('_').filter(|(_, modifier)| MODIFIERS.contains(modifier));
            let (field, modifier) = split.unwrap_or((key, "eq"));
            row.column(field).is_none_or(|stored| holds(stored.as_deref(), modifier, wanted))
        })
    }

    /// One page of `rows` as a collection. `url` is the collection's own, and `cap` lowers the largest page.
    pub fn page<T>(
        &self,
        url: &str,
        cap: Option<usize>,
        rows: impl Iterator<Item = T>,
        render: impl Fn(T) -> String,
    ) -> String {
        let limit = match self.get("limit").and_then(|limit| limit.parse::<i64>().ok()) {
            None => DEFAULT_LIMIT,
            Some(limit) => usize::try_from(limit)
                .ok()
                .filter(|n| (1..=MAX_LIMIT).contains(n))
                .unwrap_or(MAX_LIMIT),
        };
        let limit = limit.min(cap.unwrap_or(MAX_LIMIT));
        let offset = self
            .get("marker")
            .and_then(|marker| marker.strip_prefix('m')?.parse().ok())
            .unwrap_or(0);
        let mut rows = rows.skip(offset);
        let data: Vec<String> = rows.by_ref().take(limit).map(render).collect();
        let next = rows.next().map(|_| {
            let mut query = form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(self.0.iter().filter(|(key, _)| key != "marker"));
            format!(
                "{url}?{}",
                query.append_pair("marker", &format!("m{}", offset + limit)).finish()
            )
        });
        let pagination = json!({"limit": limit, "partial": next.is_some(), "next": next});
        format!(r#"{{"type":"collection","pagination":{pagination},"data":[{}]}}"#, data.join(","))
    }
}

fn holds(stored: Option<&str>, modifier: &str, wanted: &str) -> bool {
    let Some(stored) = stored else { return modifier == "null" };
    match modifier {
        "eq" => stored == wanted,
        "ne" => stored != wanted,
        "lt" => stored < wanted,
        "lte" => stored <= wanted,
        "gt" => stored > wanted,
        "gte" => stored >= wanted,
        "prefix" => stored.starts_with(wanted),
        "like" => like(stored, wanted),
        "notlike" => !like(stored, wanted),
        other => other == "notnull",
    }
}

/// SQL's `LIKE`, for the `%` wildcard.
fn like(text: &str, pattern: &str) -> bool {
    let Some((literal, rest)) = pattern.split_once('%') else { return text == pattern };
    text.strip_prefix(literal).is_some_and(|tail| {
        (0..=tail.len()).filter_map(|start| tail.get(start..)).any(|tail| like(tail, rest))
    })
}

fn removal(finished: bool) -> Option<String> {
    finished.then(|| "2020-06-30".to_owned())
}

impl Filterable for Host {
    fn column(&self, field: &str) -> Option<Option<String>> {
        Some(match field {
            "name" => self.name.clone(),
            "uuid" => Some(self.uuid.clone()),
            "state" => Some(self.state.clone()),
            "removed" => removal(self.is_removed()),
            _ => return None,
        })
    }
}

impl Filterable for Stack {
    fn column(&self, field: &str) -> Option<Option<String>> {
        match field {
            "externalId" => Some(self.external_id.clone()),
            _ => named_column(field, &self.name, self.state),
        }
    }
}

impl Filterable for Service {
    fn column(&self, field: &str) -> Option<Option<String>> {
        match field {
            "stackId" => Some(Some(STACK.format(self.stack))),
            _ => named_column(field, &self.name, self.state),
        }
    }
}

fn named_column(field: &str, name: &str, state: &str) -> Option<Option<String>> {
    match field {
        "name" => Some(Some(name.to_owned())),
        "state" => Some(Some(state.to_owned())),
        "removed" => Some(removal(state == "removed")),
        _ => None,
    }
}
