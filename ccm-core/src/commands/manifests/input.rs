//! Finds the Services in files, folders and streams, as `kubectl apply --recursive` would.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::schema;
use crate::config::file::read_limited;
use crate::config::yaml;
use crate::{Error, Flags, Result, excerpt};

/// Room for a chart's whole output, with its custom resource definitions.
const MAX_BYTES: u64 = 32 << 20;
const MAX_FILES: usize = 10_000;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// One Service, as it was written.
pub(super) struct Manifest {
    pub file: String,
    /// `namespace/name`.
    pub key: String,
    /// It has a namespace, and no field that is null.
    pub object: Value,
    /// Why kubectl or the API server would refuse it.
    pub faults: Vec<String>,
}

/// What `--filename` names.
#[derive(Default)]
pub(super) struct Input {
    pub services: Vec<Manifest>,
    /// What is wrong with the files, apart from their Services.
    pub faults: Vec<String>,
    objects: usize,
}

impl Input {
    /// `namespace` is for the objects that name none, unless `--namespace` is given.
    pub fn read(flags: &Flags, namespace: &str) -> Result<Self> {
        let namespace =
            Some(flags.text("namespace")).filter(|it| !it.is_empty()).unwrap_or(namespace);
        let (mut input, mut files) = (Self::default(), Vec::new());
        for path in flags.list("filename") {
            input.find_files(path.into(), &mut files)?;
        }
        for file in files {
            let (name, text) = match file.to_str() {
                Some("-") => {
                    ("standard input".into(), read_limited(Ok(std::io::stdin()), "it", MAX_BYTES))
                }
                _ => (
                    file.display().to_string(),
                    read_limited(std::fs::File::open(&file), "it", MAX_BYTES),
                ),
            };
            match text.and_then(|text| documents(&text)) {
                Ok(all) => all
                    .into_iter()
                    .filter(|it| !it.is_null())
                    .for_each(|it| input.add(it, &name, namespace)),
                Err(error) => input.faults.push(format!("{name}: {error}")),
            }
        }
        // A renderer that failed earlier in the pipe must not pass for a clean result.
        if input.objects == 0 && input.faults.is_empty() {
            input.faults.push("there is no object in the input".into());
        }
        Ok(input)
    }

    /// A link to a folder is not followed, since it may lead in a circle.
    fn find_files(&mut self, path: PathBuf, files: &mut Vec<PathBuf>) -> Result<()> {
        if !path.is_dir() {
            files.push(path);
            return match files.len() {
                0..=MAX_FILES => Ok(()),
                _ => {
                    Err(Error::invalid(format!("--filename: over the limit of {MAX_FILES} files")))
                }
            };
        }
        let entries = std::fs::read_dir(&path).and_then(|it| it.map(|it| Ok(it?.path())).collect());
        let mut entries: Vec<PathBuf> =
            entries.map_err(|cause| Error::from_source(cause).context(path.display()))?;
        entries.retain(|it| if it.is_dir() { !it.is_symlink() } else { extension(it).is_some() });
        entries.sort();
        for entry in entries {
            if let Some(known) =
                extension(&entry).filter(|it| entry.extension() != Some(it.as_ref()))
                && !entry.is_dir()
            {
                let name = entry.display();
                self.faults.push(format!(
                    "{name}: kubectl skips it in a folder; end its name in .{known}"
                ));
            }
            self.find_files(entry, files)?;
        }
        Ok(())
    }

    fn add(&mut self, object: Value, file: &str, namespace: &str) {
        let kind = object["kind"].as_str().unwrap_or_default().to_owned();
        let name = object["metadata"]["name"].as_str().map_or("a document".into(), excerpt);
        let mut refuse = |lack: &str| {
            self.faults.push(format!("{file}: {name} has {lack}, so kubectl refuses the file"));
        };
        if kind.is_empty() || !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            refuse("no valid kind");
        } else if object["apiVersion"].as_str().is_none_or(str::is_empty) {
            refuse("no apiVersion");
        } else if let Some((item_kind, items)) = kind.strip_suffix("List").zip(object.get("items"))
        {
            let Some(items) = items.as_array() else { return refuse("no list of items") };
            for mut item in items.iter().cloned() {
                // The API server leaves these out of a list's items.
                if item.is_object() && item["kind"].is_null() && item["apiVersion"].is_null() {
                    (item["kind"], item["apiVersion"]) =
                        (json!(item_kind), object["apiVersion"].clone());
                }
                self.add(item, file, namespace);
            }
        } else {
            self.objects += 1;
            self.services
                .extend(is_service(&object).then(|| Manifest::new(object, file, namespace)));
        }
    }
}

impl Manifest {
    fn new(mut object: Value, file: &str, namespace: &str) -> Self {
        normalize(&mut object);
        let faults = schema::faults(&object);
        if !object["metadata"].is_object() {
            object["metadata"] = json!({});
        }
        let meta = &mut object["metadata"];
        if meta["namespace"].as_str().is_none_or(str::is_empty) {
            meta["namespace"] = namespace.into();
        }
        let key = ["namespace", "name"].map(|it| meta[it].as_str().unwrap_or_default()).join("/");
        Self { file: file.to_owned(), key: excerpt(&key), object, faults }
    }
}

fn extension(path: &Path) -> Option<&'static str> {
    let given = path.extension()?;
    EXTENSIONS.into_iter().find(|known| given.eq_ignore_ascii_case(known))
}

/// JSON objects may follow one another with nothing between them, as `jq` prints them.
fn documents(text: &str) -> Result<Vec<Value>> {
    if text.trim_start().starts_with('{') {
        let json: serde_json::Result<_> =
            serde_json::Deserializer::from_str(text).into_iter().collect();
        return json.map_err(|cause| {
            Error::invalid(format!("it begins with {{, so kubectl reads it as JSON: {cause}"))
                .remedy("if it is YAML, put a line --- before it")
        });
    }
    // Files that were joined into one stream may each begin with a byte order mark.
    let text = text.replace("\n\u{feff}", "\n");
    let problem = text.lines().zip(1..).find_map(|(line, number)| {
        Some(Error::invalid(format!("line {number}: {}", unfit_for_kubectl(line)?)))
    });
    problem.map_or_else(|| yaml::manifests(&text), Err)
}

/// YAML allows these lines, and kubectl's reader does not.
fn unfit_for_kubectl(line: &str) -> Option<&'static str> {
    let is_blank = |text: &str| text.trim().is_empty() || text.trim().starts_with('#');
    match line.strip_prefix("---") {
        Some(rest) if !is_blank(rest) => {
            Some("kubectl takes only a comment after ---; break the line")
        }
        _ if line.starts_with("%YAML") => Some("kubectl takes no %YAML directive; remove it"),
        _ if line.starts_with('\t') && is_blank(line) => Some("it begins with a tab; remove that"),
        _ => None,
    }
}

/// With the objects whose kind is a slip for it. Knative and others have a Service of their own,
/// and only a custom resource's group has a dot.
fn is_service(object: &Value) -> bool {
    let [kind, version] = ["kind", "apiVersion"].map(|it| object[it].as_str().unwrap_or_default());
    !version.contains('.') && strsim::damerau_levenshtein(&kind.to_lowercase(), "service") <= 2
}

/// A template leaves `key:` behind for a value that is not set. In a map of text, the API server
/// stores that as the empty text. kubectl sends `80.0` as `80`.
fn normalize(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (name, field) in fields {
                match (name.as_str(), field) {
                    ("annotations" | "labels" | "selector", Value::Object(map)) => {
                        map.values_mut().filter(|it| it.is_null()).for_each(|it| *it = json!(""));
                    }
                    (_, field) => normalize(field),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::Number(number) => {
            let whole = number.as_f64().filter(|it| number.is_f64() && it.fract() == 0.0);
            *number = whole.map_or(number.clone(), |whole| (whole as i64).into());
        }
        _ => {}
    }
}
