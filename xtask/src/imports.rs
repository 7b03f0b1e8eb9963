//! Checks that no files of a shipped crate import each other, directly or through others.
//!
//! A name counts as imported from the file that defines it, whatever re-exports it on the way.
//! Code that is compiled only for tests is left out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

/// The segments of a path, such as `crate`, `cloud`, `Cloud`.
type Segments = Vec<String>;
type Graph = BTreeMap<PathBuf, BTreeMap<PathBuf, String>>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// What each `use` binds.
    bindings: BTreeMap<String, Segments>,
    /// Every path that the file spells out.
    paths: Vec<Segments>,
}

/// A crate's modules, by their path from its root.
#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    fn load(&mut self, at: &[String], read: &impl Fn(&Path) -> Option<String>) {
        let folder = PathBuf::from_iter(at);
        let files = [folder.with_extension("rs"), folder.join("mod.rs"), folder.join("lib.rs")];
        let found = files.into_iter().find_map(|file| Some((read(&file)?, file)));
        let (source, file) = found.unwrap_or_else(|| panic!("module {at:?} has no file"));
        let (tokens, mut module) = (shipped(tokens(&source)), Module { file, ..Module::default() });
        let mut rest = &tokens[..];
        while let [token, after @ ..] = rest {
            match (token.as_str(), after) {
                ("mod", [name, end, ..]) if end == ";" => {
                    self.load(&[at, std::slice::from_ref(name)].concat(), read);
                    rest = after;
                }
                ("use", _) => rest = module.read_tree(after, Vec::new(), true),
                (_, [colons, ..]) if colons == "::" && is_word(token) => {
                    rest = module.read_tree(rest, Vec::new(), false);
                }
                _ => rest = after,
            }
        }
        self.0.insert(at.to_vec(), module);
    }

    /// The module that defines what `path` names in the module `at`, and the name of that item.
    fn resolve(&self, at: &[String], path: &[String], depth: u8) -> Option<(Segments, String)> {
        let (first, rest) = path.split_first()?;
        let child = [at, std::slice::from_ref(first)].concat();
        let binding = self.0[at].bindings.get(first).filter(|bound| bound[0] != *first);
        match first.as_str() {
            "crate" => self.resolve(&[], rest, depth + 1),
            "self" => self.resolve(at, rest, depth + 1),
            "super" => self.resolve(at.split_last()?.1, rest, depth + 1),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest, depth + 1),
            _ => match binding {
                Some(bound) => self.resolve(at, &[bound, rest].concat(), 0),
                // A path that starts with an unknown name is local, or another crate's.
                None => (depth > 0).then(|| (at.to_vec(), first.clone())),
            },
        }
    }

    fn graph(&self) -> Graph {
        let imports = |(at, module): (&Segments, &Module)| {
            let resolved = module.paths.iter().filter_map(|path| self.resolve(at, path, 0));
            let others = resolved.filter(|(from, _)| from != at);
            (
                module.file.clone(),
                others.map(|(from, it)| (self.0[&from].file.clone(), it)).collect(),
            )
        };
        self.0.iter().map(imports).collect()
    }
}

impl Module {
    /// Reads a path or a tree of paths, and returns the tokens after it.
    fn read_tree<'a>(
        &mut self,
        mut rest: &'a [String],
        mut path: Segments,
        binds: bool,
    ) -> &'a [String] {
        while is_word(&rest[0]) || rest[0] == "*" {
            path.extend((rest[0] != "self" || path.is_empty()).then(|| rest[0].clone()));
            let goes_on = rest[1] == "::";
            rest = &rest[1 + usize::from(goes_on)..];
            if !goes_on {
                let name = if rest[0] == "as" { rest.get(1) } else { path.last() };
                self.bindings.extend(name.filter(|_| binds).map(|it| (it.clone(), path.clone())));
                self.paths.push(path);
                return if rest[0] == "as" { &rest[2..] } else { rest };
            }
        }
        if rest[0] != "{" || !binds {
            self.paths.push(path);
            return rest;
        }
        while rest[0] != "}" {
            rest = if rest[1] == "}" {
                &rest[1..]
            } else {
                self.read_tree(&rest[1..], path.clone(), true)
            };
        }
        &rest[1..]
    }
}

fn is_word(token: &str) -> bool {
    token.starts_with(|it: char| it.is_alphanumeric() || it == '_')
}

/// Words, `::` and single marks, without comments, strings and characters.
fn tokens(mut source: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    while let Some(first) = source.chars().next() {
        let through = |start: usize, end: &str| {
            source[start..].find(end).map_or(source.len(), |at| start + at + end.len())
        };
        let (length, is_kept) = match first {
            '/' if source.starts_with("//") => (through(0, "\n"), false),
            'r' if source.starts_with("r#\"") => (through(3, "\"#"), false),
            'r' if source.starts_with("r\"") => (through(2, "\""), false),
            '\'' if source.starts_with("'\\") => (through(3, "'"), false),
            '\'' if source.chars().nth(2) == Some('\'') => (through(1, "'"), false),
            '"' => {
                let mut is_escaped = true;
                let end = source.find(|it| {
                    let is_end = it == '"' && !is_escaped;
                    is_escaped = it == '\\' && !is_escaped;
                    is_end
                });
                (end.map_or(source.len(), |at| at + 1), false)
            }
            ':' if source.starts_with("::") => (2, true),
            _ if is_word(source) => (
                source.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(source.len()),
                true,
            ),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        tokens.extend(is_kept.then(|| source[..length].to_owned()));
        source = &source[length..];
    }
    tokens
}

/// Drops each item or statement under `#[cfg(test)]` or `#[cfg(any(test, ...))]`.
fn shipped(tokens: Vec<String>) -> Vec<String> {
    let (mut kept, mut tokens) = (Vec::<String>::new(), tokens.into_iter());
    while let Some(token) = tokens.next() {
        kept.push(token);
        let ends_with = |end: &[&str]| kept.iter().rev().take(end.len()).eq(end.iter().rev());
        if ends_with(&["cfg", "(", "test"]) || ends_with(&["cfg", "(", "any", "(", "test"]) {
            let mut depth = 0;
            tokens.find(|token| {
                depth += i32::from(token == "{") - i32::from(token == "}");
                depth == 0 && (token == "}" || token == ";")
            });
        }
    }
    kept
}

/// The shortest cycle through each file that is on one, with a name that each import is for.
fn cycles(read: &impl Fn(&Path) -> Option<String>) -> BTreeSet<String> {
    let mut modules = Crate::default();
    modules.load(&[], read);
    let graph = modules.graph();
    let shortest = |start: &PathBuf| {
        let (mut queue, mut seen) = (VecDeque::from([(start, Vec::new())]), BTreeSet::new());
        while let Some((file, way)) = queue.pop_front() {
            for (next, name) in graph[file].iter().filter(|(next, _)| seen.insert(*next)) {
                let mut way = way.clone();
                way.push(format!("{} takes {name} from {}", file.display(), next.display()));
                if next == start {
                    way.sort();
                    return Some(way.join("; "));
                }
                queue.push_back((next, way));
            }
        }
        None
    };
    graph.keys().filter_map(shortest).collect()
}

#[test]
fn no_files_import_each_other() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let providers = ["cloudstack", "darvaza", "harvester", "rancher", "stackit"];
    let mut found = String::new();
    for name in providers.map(|it| format!("provider-{it}")).into_iter().chain(["ccm-core".into()])
    {
        let read =
            |file: &Path| std::fs::read_to_string(root.join(&name).join("src").join(file)).ok();
        found.extend(cycles(&read).iter().map(|cycle| format!("\n{name}: {cycle}")));
    }
    assert!(found.is_empty(), "these files import each other:{found}");
}

#[test]
fn a_cycle_is_found_through_a_reexport_and_not_in_tests_or_text() {
    let cycles_with = |b: &str| {
        let read = |file: &Path| match file.to_str()? {
            "lib.rs" => Some("mod a; mod b; pub use a::{self, A as Renamed};".to_owned()),
            "a.rs" => Some("use super::b::{B, C}; pub struct A;".to_owned()),
            "b.rs" => Some(b.to_owned()),
            _ => None,
        };
        Vec::from_iter(cycles(&read))
    };
    let cycle = ["a.rs takes C from b.rs; b.rs takes A from a.rs"];
    assert_eq!(cycles_with("use crate::Renamed;"), cycle);
    assert_eq!(cycles_with("use crate::a; fn f() { a::A::new::<u8>(); }"), cycle);
    assert!(cycles_with("#[cfg(test)] mod tests { use crate::Renamed; }").is_empty());
    assert!(cycles_with("// crate::a::A\nconst X: &str = \"\\\" crate::a::A\";").is_empty());
}
