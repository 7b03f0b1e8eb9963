//! A chart's values, read from their one source and written as defaults, as a schema and as a reference page.

use std::fmt::Write;
use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::folder;

const HEAD: &str = "| Value | Default | Meaning |\n| --- | --- | --- |\n";

/// One value. `charts/library/values.source.yaml` explains the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    key: String,
    #[serde(default)]
    help: String,
    default: Option<Value>,
    #[serde(default)]
    schema: Map<String, Value>,
    #[serde(default)]
    required: bool,
}

/// Values under their shared prefixes, in the order in which they were written.
enum Tree {
    Value(Entry),
    Group(Vec<(String, Tree)>),
}

/// Every value of one chart.
pub struct Values {
    members: Vec<(String, Tree)>,
}

impl Values {
    /// Reads the provider's own values, which come first, and the shared ones.
    pub fn of(provider: &str) -> Result<Self> {
        Self::with_defaults(provider, &[])
    }

    /// The same, with other defaults for some keys.
    pub fn with_defaults(provider: &str, defaults: &[(&str, &str)]) -> Result<Self> {
        let (own, mut entries) = (read(provider, "values")?, Vec::new());
        let has_kube_vip = own.iter().any(|entry| entry.key.starts_with("kube-vip."));
        let mut shared = if has_kube_vip { read("library", "kube-vip")? } else { Vec::new() };
        shared.extend(read("library", "values")?);
        for own in own {
            match shared.iter_mut().find(|entry| entry.key == own.key) {
                Some(entry) => entry.default = own.default,
                None => entries.push(own),
            }
        }
        entries.append(&mut shared);
        for (key, default) in defaults {
            let entry = entries.iter_mut().find(|entry| entry.key == *key);
            entry.with_context(|| format!("there is no value {key}"))?.default =
                Some(json!(default));
        }
        Ok(Self { members: group(entries, 0) })
    }

    /// The text of `values.yaml`.
    pub fn defaults(&self) -> Result<String> {
        let mut text = "# Written by `cargo xtask docs` from values.source.yaml.\n".to_owned();
        for (name, tree) in &self.members {
            write!(text, "\n{}", tree.defaults(name, false)?)?;
        }
        Ok(text)
    }

    /// The text of `values.schema.json`.
    pub fn schema(&self) -> Result<String> {
        let mut schema = group_schema(&self.members, false);
        schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
        schema["$comment"] = json!("Written by `cargo xtask docs` from values.source.yaml.");
        // Helm adds these two by itself.
        for name in ["ccm-library", "global"] {
            schema["properties"][name]["type"] = json!("object");
        }
        Ok(serde_json::to_string_pretty(&schema)? + "\n")
    }

    /// The reference page of the values that every chart has.
    pub fn shared_reference() -> Result<String> {
        let rows =
            |name| anyhow::Ok(String::from_iter(read("library", name)?.iter().map(Entry::row)));
        Ok(format!(
            "# Values of every chart\n\nAn unknown key or a wrong type stops the installation. Values that go to Kubernetes as they are, \
             such as `resources` and `affinity`, are not checked.\n\n{HEAD}{}\n\
             ## kube-vip\n\nHarvester's and darvaza's charts have these too.\n\n{HEAD}{}",
            rows("values")?,
            rows("kube-vip")?
        ))
    }

    /// The table of the values that a provider adds, or gives another default.
    pub fn own_reference(provider: &str) -> Result<String> {
        Ok(HEAD.to_owned() + &String::from_iter(read(provider, "values")?.iter().map(Entry::row)))
    }
}

fn read(chart: &str, name: &str) -> Result<Vec<Entry>> {
    let path = folder(chart).join(format!("{name}.source.yaml"));
    let context = || format!("reading {}", path.display());
    serde_saphyr::from_str(&fs::read_to_string(&path).with_context(context)?).with_context(context)
}

/// Groups entries by the part of their key at `depth`.
fn group(mut entries: Vec<Entry>, depth: usize) -> Vec<(String, Tree)> {
    let part = |entry: &Entry, depth| entry.key.split('.').nth(depth).map(str::to_owned);
    let mut members = Vec::new();
    while let Some(name) = entries.first().and_then(|first| part(first, depth)) {
        let mut inside: Vec<_> =
            entries.extract_if(.., |entry| part(entry, depth).as_ref() == Some(&name)).collect();
        let is_value = part(&inside[0], depth + 1).is_none();
        members.push((
            name,
            if is_value {
                Tree::Value(inside.remove(0))
            } else {
                Tree::Group(group(inside, depth + 1))
            },
        ));
    }
    members
}

/// An `open` group also takes keys that are not listed.
fn group_schema(members: &[(String, Tree)], open: bool) -> Value {
    let mut schema = json!({ "type": "object", "additionalProperties": open });
    let mut required = Vec::new();
    for (name, tree) in members {
        schema["properties"][name] = match tree {
            // `global` belongs to every chart of a release, and to whoever installs it.
            Tree::Group(members) => group_schema(members, open || name == "global"),
            Tree::Value(entry) => {
                required.extend(entry.required.then_some(name));
                entry.schema()
            }
        };
    }
    if !required.is_empty() {
        schema["if"] = json!({ "minProperties": 1 });
        schema["then"] = json!({ "required": required });
    }
    schema
}

impl Entry {
    fn row(&self) -> String {
        let default = match &self.default {
            Some(Value::String(text)) if text.is_empty() => String::new(),
            Some(default) => format!("`{default}`"),
            None if self.required => "required".to_owned(),
            None => String::new(),
        };
        // An entry with no help only gives a shared value another default.
        let help = match self.help.as_str() {
            "" => "A [shared value](../values.md), with another default in this chart.",
            help => help,
        };
        format!("| `{}` | {default} | {help} |\n", self.key)
    }

    fn schema(&self) -> Value {
        let kind = match self.default {
            Some(Value::Bool(_)) => "boolean",
            Some(Value::Number(_)) => "integer",
            Some(Value::Array(_)) => "array",
            Some(Value::Object(_)) => "object",
            _ => "string",
        };
        let mut schema = self.schema.clone();
        schema.entry("type").or_insert(json!(kind));
        schema.insert("description".into(), json!(self.help));
        schema.into()
    }
}

impl Tree {
    fn has_default(&self) -> bool {
        match self {
            Self::Value(entry) => entry.default.is_some(),
            Self::Group(members) => members.iter().any(|(_, tree)| tree.has_default()),
        }
    }

    /// `is_in_empty` says that the group around it is written as `{}`, so only comments may follow.
    fn defaults(&self, name: &str, is_in_empty: bool) -> Result<String> {
        let indent =
            |text: &str| text.lines().map(|line| format!("  {line}\n")).collect::<String>();
        Ok(match self {
            Self::Value(Entry { help, default, .. }) => match default {
                None => format!("# {help}\n# {name}:\n"),
                Some(Value::Object(map)) if !map.is_empty() => {
                    format!("# {help}\n{name}:\n{}", indent(&serde_saphyr::to_string(map)?))
                }
                Some(default) => format!("# {help}\n{name}: {default}\n"),
            },
            Self::Group(members) => {
                let inside = members
                    .iter()
                    .map(|(name, tree)| tree.defaults(name, !self.has_default()))
                    .collect::<Result<String>>()?;
                let head = match (is_in_empty, self.has_default()) {
                    (true, _) => format!("# {name}:"),
                    (false, true) => format!("{name}:"),
                    (false, false) => format!("{name}: {{}}"),
                };
                format!("{head}\n{}", indent(&inside))
            }
        })
    }
}
